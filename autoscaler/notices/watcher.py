"""Polls the cloud for preemption notices once a second for each node, however many agents run there."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace

from autoscaler.notices.board import Board, Look
from autoscaler.notices.detect import find_source
from autoscaler.notices.notice import Notice, NoticeSource
from autoscaler.notices.notice_file import NoticeFile

_INTERVAL = 1.0
_BLIND_AFTER = 3  # Failed looks in a row.
_STALE_AFTER = 6.0  # Well over two looks that both time out.


class NodeWatcher:
    """Each agent makes a watcher. Watchers with the same `node_id` take turns to ask, and share the answers."""

    def __init__(self, node_id: str, env: Mapping[str, str] = os.environ) -> None:
        self._source = find_source(env)
        self._board = Board(node_id)
        self._last = Look()
        self._made = time.monotonic()

    def poll(self) -> Notice:
        """Blocks for two seconds at most and never raises.

        A recommendation stays once it has been seen. A deadline is final, so the source is not asked again after one.
        """
        source = self._source
        if source is None or self._last.notice.deadline is not None:
            return self._last.notice
        if isinstance(source, NoticeFile):  # The file is as cheap to read as the board would be.
            self._look(source)
            return self._last.notice
        try:
            self._share(source)
        except OSError:
            # A full or unusable temporary folder must not cost a notice, so look alone.
            if self._due():
                self._look(source)
        seen = self._last.notice
        if seen.deadline is None and time.monotonic() - max(self._last.began, self._made) > _STALE_AFTER:
            return replace(seen, blind=f"the worker that is asking {source.name} for notices is stuck")
        return seen

    def close(self) -> None:
        """Stops looking. The board stays, so that the node's next agent knows of a notice at once."""
        self._source = None

    def _share(self, source: NoticeSource) -> None:
        with self._board.try_lock() as ours:
            posted = self._board.read()
            newer = self._last.began < posted.began <= time.monotonic()  # A future time is from before a reboot.
            if newer or posted.notice.deadline is not None:
                self._last = posted
            if ours and self._due():
                self._look(source)
                self._board.write(self._last)

    def _due(self) -> bool:
        return self._last.notice.deadline is None and time.monotonic() - self._last.began >= _INTERVAL

    def _look(self, source: NoticeSource) -> None:
        began, before = time.monotonic(), self._last.notice
        try:
            seen = source.look()
        except Exception as error:  # Junk can break a parser in any number of ways.
            failures = self._last.failures + 1
            why = f"cannot read notices from {source.name} ({type(error).__name__}: {str(error)[:200]})"
            self._last = Look(replace(before, blind=why if failures >= _BLIND_AFTER else None), began, failures)
        else:
            rebalance = seen.rebalance or before.rebalance
            self._last = Look(replace(seen, source=seen.source or before.source, rebalance=rebalance), began)
