"""Why a node could not be had, what the user can do about it, and when to ask again. It uses no clock or I/O."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from autoscaler.node_types import NodeType

# A pool that has refused a launch, or is being reclaimed, goes to the back for this long.
COOL_DOWN = 180.0
# No more nodes than this are launched in a row that never join. The first of them may boot together.
MOST_FAILED_BOOTS, FIRST_BOOTS = 6, 4
# A job that can train without them tries such nodes again after this long.
SET_UP_PAUSE = 3600.0
# An instance that has ended may count against the account's quota for a while longer.
QUOTA_LAG = 300.0
# The pause before asking again doubles from the first to the longest. EC2 is never asked again sooner than the first.
FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_LASTING_PAUSE = 10.0, 60.0, 600.0


class Cause(Enum):
    """The values are the user's next moves."""

    CAPACITY = "More types for `elastic-train init --gpu-types`, or --on-demand-after, would help."
    QUOTA = "Ask for more vCPUs in the Service Quotas console. `elastic-train doctor` names the quota."
    PERMISSION = "Run `elastic-train init` to renew the head's role, and check the organization's policies."
    IMAGE = "Run `elastic-train init --image latest`, and then `ray up`."
    SETTINGS = "Correct cluster.yaml, which `elastic-train doctor` checks, and run `ray up`."
    SET_UP = "Correct the set-up commands or the image in cluster.yaml, and run `ray up`."
    OTHER = "That may pass."

    @property
    def lasting(self) -> bool:
        """Whether waiting cannot fix it. Unless a subnet is at fault, it holds for a type in every zone."""
        return self not in (Cause.CAPACITY, Cause.OTHER)


# EC2's error codes, by the first pattern that matches.
_CODES = {
    Cause.CAPACITY: r"$|Insufficient|Unsupported$|SpotMaxPriceTooLow|UnfulfillableCapacity",
    Cause.QUOTA: r"MaxSpotInstanceCountExceeded|(Vcpu|Instance|Volume|NetworkInterface|Resource)(Limit|Count)Exceeded",
    Cause.IMAGE: r"InvalidAMI|OptInRequired|InvalidSnapshot",
    Cause.PERMISSION: r"UnauthorizedOperation|AuthFailure|AccessDenied|Blocked",
    Cause.SETTINGS: r"Invalid|Missing|Unknown|Unsupported|ParamValidation",
}


@dataclass(frozen=True)
class Reason:
    """EC2's error code and message. Other clouds give none, and are taken to lack capacity."""

    code: str = ""
    text: str = ""

    @property
    def cause(self) -> Cause:
        return next((cause for cause, codes in _CODES.items() if re.match(codes, self.code)), Cause.OTHER)


@dataclass(frozen=True)
class FailedBoot:
    """An instance that never joined. `text` says how it failed, and ends with its log if that is known."""

    instance: str
    type: str
    at: float
    text: str


@dataclass(frozen=True)
class _Streak:
    """Failures in a row for one cause."""

    cause: Cause
    text: str
    at: float
    count: int = 1

    @property
    def pause(self) -> float:
        if self.cause is Cause.SET_UP:
            return SET_UP_PAUSE * (self.count > 1)
        longest = _LONGEST_LASTING_PAUSE if self.cause.lasting else _LONGEST_PAUSE
        return min(longest, FIRST_PAUSE * 2.0 ** min(self.count - 1, 10))

    @property
    def advice(self) -> str:
        return self.text + ("\n" if "\n" in self.text else " ") + self.cause.value


class LaunchHistory:
    """What has gone wrong with each pool, which is one type in one zone, since it last gave a node.

    What failed for a lasting cause gets another try at once when a job has since fallen below its minimum
    (`urgent_since`), and a quota does when an instance has since gone (`shrank_at`).
    """

    def __init__(self, backs_off: bool) -> None:
        self._backs_off = backs_off
        self._pools: dict[str, _Streak] = {}  # Refusals that concern one zone, by the pool's name.
        self._types: dict[str, _Streak] = {}  # The others, by the type's title.
        self._boots: dict[str, _Streak] = {}  # Failed boots, likewise.
        self._any_boots: _Streak | None = None
        self._refused_at: dict[str, float] = {}
        self._reclaimed_at: dict[str, float] = {}
        self._last_refusal = self.urgent_since = self.shrank_at = -math.inf

    def note_refusal(self, kind: NodeType, at: float, reason: Reason) -> None:
        if at <= self._refused_at.get(kind.name, -math.inf):
            return
        self._refused_at[kind.name], self._last_refusal = at, max(at, self._last_refusal)
        cause = reason.cause
        everywhere = cause.lasting and not reason.code.startswith("InvalidSubnet")
        table, key = (self._types, kind.title) if everywhere else (self._pools, kind.name)
        known = table.get(key)
        self.note_launch(kind)
        if known and known.cause is cause and not self._is_outdated(known):
            # Ray repeats a launch before it can be told not to, and that is no new try.
            table[key] = _Streak(cause, known.text, at, known.count + (at >= known.at + FIRST_PAUSE / 2))
        elif cause is Cause.CAPACITY:
            table[key] = _Streak(cause, reason.code, at)
        else:
            table[key] = _Streak(cause, f"AWS refused {kind.title} ({reason.code}): {reason.text.rstrip('.')}.", at)

    def note_failed_boot(self, kind: NodeType, boot: FailedBoot) -> None:
        def extended(known: _Streak | None) -> _Streak:
            return _Streak(
                Cause.SET_UP, f"A node of {kind.title} {boot.text}", boot.at, known.count + 1 if known else 1
            )

        self._boots[kind.title], self._any_boots = extended(self._boots.get(kind.title)), extended(self._any_boots)

    def note_launch(self, kind: NodeType) -> None:
        self._pools.pop(kind.name, None)
        self._types.pop(kind.title, None)

    def note_arrival(self, kind: NodeType) -> None:
        self._boots.pop(kind.title, None)
        self._any_boots = None

    def note_reclaim(self, kind: NodeType, at: float) -> None:
        self._reclaimed_at[kind.name] = at

    def troubled_at(self, kind: NodeType, now: float) -> float:
        """When the pool last failed or was reclaimed. Minus infinity if it has cooled down since."""
        times = [each.at for each in self._streaks(kind) if now - each.at < max(COOL_DOWN, each.pause)]
        reclaimed = self._reclaimed_at.get(kind.name, -math.inf)
        return max([*times, reclaimed if now - reclaimed < COOL_DOWN else -math.inf])

    def allowance(self, kind: NodeType, booting: Sequence[NodeType], now: float) -> float:
        """How many nodes the pool may be asked for now. After a failure, one shows whether it has recovered."""
        if not (self._backs_off and (streaks := self._streaks(kind))):
            return math.inf
        if kind.title in self._boots and any(other.title == kind.title for other in booting):
            return 0
        return int(now >= self._last_refusal + FIRST_PAUSE and all(self._has_waited(each, now) for each in streaks))

    def most_booting(self, proven: bool, now: float) -> float:
        """How many nodes may boot at once. `proven` says whether any node's set-up has ever worked."""
        if not (boots := self._any_boots):
            return math.inf if proven else FIRST_BOOTS
        return int(boots.count < MOST_FAILED_BOOTS or self._has_waited(boots, now))

    def verdict(self, kinds: Sequence[NodeType], since: float, shares_quota: bool) -> str | None:
        """Why none of these can be had, if each has shown again since that time that waiting will not help."""
        quota_since = math.inf if shares_quota else self.shrank_at + QUOTA_LAG

        def is_final(streak: _Streak) -> bool:
            earliest = max(since, quota_since) if streak.cause is Cause.QUOTA else since
            return streak.cause.lasting and streak.count > 1 and streak.at >= earliest

        if (boots := self._any_boots) and boots.count >= MOST_FAILED_BOOTS and is_final(boots):
            return f"{boots.count} nodes in a row never joined the cluster. {boots.advice}"
        finals = [list(filter(is_final, self._streaks(kind))) for kind in kinds]
        return _summary([each[0] for each in finals]) if finals and all(finals) else None

    def meets_quota(self, kinds: Sequence[NodeType]) -> bool:
        return any(each.cause is Cause.QUOTA for kind in kinds for each in self._streaks(kind))

    def news(self, kinds: Sequence[NodeType]) -> str:
        """What stands in the way of these pools. It names no zone, since each change goes into the job's log."""
        streaks = [(kind, each) for kind in kinds for each in self._streaks(kind) if not self._is_outdated(each)]
        lacking = {kind.title: each.text for kind, each in streaks if each.cause is Cause.CAPACITY}
        codes = ", ".join(sorted(set(filter(None, lacking.values()))))
        capacity = f"There is no capacity for {', '.join(lacking)}{f' ({codes})' * bool(codes)}." * bool(lacking)
        advice = Cause.CAPACITY.value * bool(codes and all(map(self._streaks, kinds)))
        others = _summary([each for _, each in streaks if each.cause is not Cause.CAPACITY])
        return " ".join(filter(None, [capacity, advice, others]))

    def _streaks(self, kind: NodeType) -> list[_Streak]:
        found = self._types.get(kind.title), self._boots.get(kind.title), self._pools.get(kind.name)
        return [streak for streak in found if streak]

    def _has_waited(self, streak: _Streak, now: float) -> bool:
        return now >= streak.at + streak.pause or self._is_outdated(streak)

    def _is_outdated(self, streak: _Streak) -> bool:
        freed = streak.cause is Cause.QUOTA and streak.at < self.shrank_at
        return freed or (streak.cause.lasting and streak.at < self.urgent_since)


def _summary(streaks: list[_Streak]) -> str:
    """One failure for each cause."""
    return " ".join({each.cause: each.advice for each in streaks}.values())
