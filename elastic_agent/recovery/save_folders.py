"""The folders among the job's files that go with a framework's checkpoints: one for each of the script's trainings.

A folder has the small files that the framework wants to find on disk. Once a later training begins, it also gets its
training's state as a single file, which is how older releases stored every save.
"""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

STATE_FILE = "state.pt"
_OLDER_STATE_FILE = "trainer.ckpt"  # Older releases gave Lightning's this name.
STEP_FILE = "step"


class SaveFolders:
    def __init__(self, root: Path) -> None:
        self._root = root

    def names(self) -> list[str]:
        return sorted(folder.name for folder in self._root.glob("*"))

    def newest(self, name: str) -> Path | None:
        return max((self._root / name).glob("*"), default=None)

    def has_kind(self, kind: str) -> bool:
        """Tells whether a training with a name such as `kind`-0 has a save."""
        return any(self._root.glob(f"{kind}-*/*"))

    def steps(self) -> list[int]:
        return [int(file.read_text()) for file in self._root.glob(f"*/*/{STEP_FILE}")]

    def add(self, name: str, number: int, texts: Mapping[str, str], prune: bool) -> None:
        """Makes the next save's folder. Only rank 0 has `texts`, and one rank on each node is to `prune`."""
        folder = self._root / name / f"{number:09d}"
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in texts.items():
            (folder / file).write_text(text)
        for earlier in set(folder.parent.glob("*")) - {folder} if prune else ():
            shutil.rmtree(earlier, ignore_errors=True)


def state_file(folder: Path) -> Path | None:
    return next((folder / name for name in (STATE_FILE, _OLDER_STATE_FILE) if (folder / name).exists()), None)
