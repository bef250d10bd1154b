"""A preemption notice, and the interface of each cloud's source of notices."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Notice:
    deadline: float | None = None  # The time.time() at which the node goes; None without a notice.
    source: str | None = None  # Who gave the notice or the recommendation, for use in messages.
    rebalance: bool = False  # EC2 recommends leaving, but names no deadline.
    blind: str | None = None  # Why a notice would now be missed.


class NoticeSource(Protocol):
    name: str

    def look(self) -> Notice:
        """Raises unless the answer is clear: junk is neither a notice nor the lack of one."""
