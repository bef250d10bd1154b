"""The embedded cluster's notice: a file that appears, holding `{"deadline": epoch_seconds}`."""

import json
import math
from pathlib import Path

from autoscaler.notices.notice import Notice


class NoticeFile:
    name = "the embedded cluster"

    def __init__(self, path: Path) -> None:
        self._path = path

    def look(self) -> Notice:
        try:
            deadline = json.loads(self._path.read_text())["deadline"]
        except FileNotFoundError:
            return Notice()
        if type(deadline) not in (int, float) or not math.isfinite(deadline):
            raise ValueError(f"the deadline in {self._path} is not a time")
        return Notice(float(deadline), self.name)
