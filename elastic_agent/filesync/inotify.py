"""Asks the kernel which folders have changed, so that a scan can pass over the rest."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import weakref
from pathlib import Path

_LIBC = ctypes.CDLL(None)
# From inotify(7): every event from IN_MODIFY to IN_MOVE_SELF, but for opening and for closing after a read.
_CHANGES = 0xFCE
_OVERFLOW = -1
_EVENT = struct.Struct("iIII")


class FolderWatches:
    """It does not see writes through a memory map or from another machine."""

    def __init__(self) -> None:
        self._descriptor = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)

    def watch(self, folder: Path) -> int | None:
        """The same number for as long as it is the same folder. None past the system's limit on watches."""
        number = int(_LIBC.inotify_add_watch(self._descriptor, os.fsencode(folder), _CHANGES))
        return number if number >= 0 else None

    def changed(self) -> set[int] | None:
        """Since the last call. None if the kernel has lost count."""
        found = set()
        with contextlib.suppress(OSError):  # There are no more.
            while events := os.read(self._descriptor, 2**20):
                offset = 0
                while offset < len(events):
                    number, _, _, name_length = _EVENT.unpack_from(events, offset)
                    found.add(number)
                    offset += _EVENT.size + name_length
        return None if _OVERFLOW in found else found
