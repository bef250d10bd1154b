"""Asks the kernel which folders have changed, so that a scan can pass over the rest."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import weakref
from pathlib import Path

_LIBC = ctypes.CDLL(None)
# This mask has every event of inotify(7) from IN_MODIFY to IN_MOVE_SELF, except IN_OPEN and IN_CLOSE_NOWRITE.
_CHANGES = 0xFCE
_OVERFLOW = -1
_EVENT = struct.Struct("iIII")


class FolderWatches:
    """Watches folders with inotify, which does not see writes through a memory map or from another machine."""

    def __init__(self) -> None:
        self._descriptor = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)

    def watch(self, folder: Path) -> int | None:
        """Returns a number that stays the same for the same folder, or None past the system's limit on watches."""
        number = int(_LIBC.inotify_add_watch(self._descriptor, os.fsencode(folder), _CHANGES))
        return number if number >= 0 else None

    def changed(self) -> set[int] | None:
        """Returns the watches with events since the last call, or None if the kernel's queue has overflowed."""
        found = set()
        with contextlib.suppress(OSError):  # No events are left.
            while events := os.read(self._descriptor, 2**20):
                offset = 0
                while offset < len(events):
                    number, _, _, name_length = _EVENT.unpack_from(events, offset)
                    found.add(number)
                    offset += _EVENT.size + name_length
        return None if _OVERFLOW in found else found
