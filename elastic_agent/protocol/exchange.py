"""Makes the messages between an agent and its driver arrive once and in order, even if the driver is restarted."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field

from elastic_agent.protocol.messages import Message

# The number of a message that is not worth sending again.
UNNUMBERED = 0


@dataclass
class Exchange:
    """One end of the exchange. On a new connection it sends `unconfirmed` again, and the other end drops repeats."""

    sent: int = 0
    received: int = 0
    unconfirmed: list[tuple[int, Message]] = field(default_factory=list)  # A deque is slow to pickle.

    def number(self, message: Message) -> int:
        self.sent += 1
        self.unconfirmed.append((self.sent, message))
        return self.sent

    def confirm(self, received: int) -> None:
        """The other end has received so many messages, and will not forget them."""
        if self.unconfirmed:
            del self.unconfirmed[: bisect.bisect(self.unconfirmed, received, key=lambda numbered: numbered[0])]

    def is_new(self, number: int) -> bool:
        if number == self.received + 1:
            self.received = number
            return True
        return number == UNNUMBERED


def frame(number: int, line: bytes) -> bytes:
    return b"%d %s" % (number, line)


def unframe(data: bytes) -> tuple[int, bytes]:
    number, _, line = data.partition(b" ")
    return int(number), line
