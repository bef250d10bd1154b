"""Finds the packages that `submit` sends along with a job, for clusters that have only Ray and torch."""

from __future__ import annotations

import sys
from importlib.util import find_spec

CARRIED_PACKAGES = "elastic_agent_carried"


def make_importable(package: str) -> None:
    """Falls back on the carried copy. A copy that the node has installed wins, since the script may need that one."""
    if find_spec(package) is None and (carried := find_spec(CARRIED_PACKAGES)):
        sys.path.extend(carried.submodule_search_locations or ())
