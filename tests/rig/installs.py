"""Makes virtual environments from links to the installed packages, so that no test downloads anything."""

import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def bare_python(folder, *requirements):
    """Returns the path of a Python that has these packages, their dependencies, and nothing else."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    wanted, seen = list(map(Requirement, requirements)), set()
    while wanted:
        requirement = wanted.pop()
        if (key := (requirement.name.lower(), frozenset(requirement.extras))) in seen:
            continue
        seen.add(key)
        installed = distribution(requirement.name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(installed.locate_file(top))
        for needed in map(Requirement, installed.requires or ()):
            if not needed.marker or any(
                needed.marker.evaluate({"extra": extra}) for extra in {"", *requirement.extras}
            ):
                wanted.append(needed)
    return folder / "bin" / "python"
