"""Sends a state from the ranks that hold it to all others. `protocol.plan_routes` says who sends what to whom.

A receiver may claim to have some tensors already, by their digests. The sender checks those, tells the receivers which
of them differ, and then sends only these.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.digest import digests
from elastic_agent.checkpoint.lending import Lender, Loan
from elastic_agent.checkpoint.restore import Allocate
from elastic_agent.checkpoint.shards import RowRange, portion
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.comm import relay
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import UNEQUAL_STATE, UsageError
from elastic_agent.protocol.manifest import Layout
from elastic_agent.recovery import protocol

Claims = Mapping[str, str]  # What `claims_for` gives for each tensor's name.
_NOTHING = torch.empty(0, device="cpu")


@dataclass
class _Share:
    """What one sender's chain carries. This rank gets it from `source`, and passes it on to `target`."""

    source: int | None
    target: int | None
    rows: list[RowRange]  # These are sent in any case.
    claimed: dict[int, str]  # The tensors that are sent only if they differ from these digests.
    pieces: list[torch.Tensor]
    claimed_pieces: list[list[torch.Tensor]]


class Transfer:
    """One rank's part in a transfer. Creating it is collective, and the rest may be done on any one thread.

    A holder passes its `layout`, and every other rank its `claims`. With no `holders`, every rank passes both, and
    has read the part that `own_rows` names, which it gives to all others.
    """

    def __init__(self, group: Group, holders: list[int], layout: Layout | None, claims: Claims) -> None:
        self._group, text = group, json.dumps(claims, sort_keys=True)
        rows = group.gather_rows([layout.digest if layout else 0, _hash(group.node), _hash(text) if claims else 0])
        layouts, nodes, kinds = map(list, zip(*rows, strict=True))
        if len({layouts[rank] for rank in holders}) > 1:
            raise UsageError(UNEQUAL_STATE)
        if holders:
            sent = layout.to_json() if layout and group.rank() == holders[0] else b""
            sent = group.broadcast_bytes(sent, holders[0])
            self.layout = layout or Layout.from_json(sent)
            known = {
                kind: json.loads(group.broadcast_bytes(text.encode(), kinds.index(kind)))
                for kind in dict.fromkeys(filter(None, kinds))
            }
            routes = protocol.plan_routes(nodes, holders, kinds)
            self._routes = [(paths, known.get(kinds[paths[0][-1]], {})) for paths in routes]
        else:
            assert layout
            self.layout = layout
            self._routes = [(protocol.plan_ring(nodes), claims if len(set(kinds)) == 1 else {})]
        self._shares: list[_Share] = []
        self._check: Callable[[torch.Tensor, torch.Tensor], None] = lambda piece, copy: None

    def use(self, tensors: Sequence[torch.Tensor], align: Callable[[RowRange], RowRange] = lambda rows: rows) -> None:
        """Takes the tensors that this rank reads or writes. `align` may move the edges between the senders' parts."""
        rank = self._group.rank()
        for paths, claims in self._routes:
            claimed = {at: claims[each.name] for at, each in enumerate(self.layout.tensors) if each.name in claims}
            rest = [_NOTHING if at in claimed else each for at, each in enumerate(tensors)]
            judges = _divide({at: tensors[at].nbytes for at in claimed}, len(paths))
            for part, path in enumerate(paths):
                if rank in path:
                    place = path.index(rank)
                    rows = [each for each in map(align, portion(rest, part, len(paths))) if each.count]
                    share = _Share(
                        source=path[place - 1] if place else None,
                        target=path[place + 1] if place + 1 < len(path) else None,
                        rows=rows,
                        claimed={at: claimed[at] for at in judges[part]},
                        pieces=[piece for each in rows for piece in relay.cut(each.of(tensors))],
                        claimed_pieces=[list(relay.cut(tensors[at])) for at in judges[part]],
                    )
                    self._shares.append(share)

    def own_rows(self) -> list[RowRange]:
        """Returns the rows that this rank sends or checks."""
        own, entries = [share for share in self._shares if share.source is None], self.layout.tensors
        whole = [RowRange.whole(at, entries[at].shape) for share in own for at in share.claimed]
        return [*(rows for share in own for rows in share.rows), *whole]

    def borrow(self, lender: Lender) -> Loan:
        """Lets a holder go on training. Call `run` while reading the loan, where it may raise `Torn`."""
        lists = [pieces for share in self._shares for pieces in (share.pieces, *share.claimed_pieces)]
        loan = lender.lend([piece for pieces in lists for piece in pieces])
        lent, places = iter(loan.tensors), {id(piece): at for at, piece in enumerate(loan.tensors)}
        for pieces in lists:
            pieces[:] = [next(lent) for _ in pieces]

        def check(piece: torch.Tensor, copy: torch.Tensor) -> None:
            if id(piece) in places:
                loan.verify(places[id(piece)], copy)

        self._check = check
        return loan

    def run(
        self, on_write: Callable[[], None] = lambda: None, on_refuted: Callable[[str], None] = lambda name: None
    ) -> None:
        """Sends and receives. `on_refuted` is given each wrong claim's name before its tensor is overwritten."""
        shares, self._shares = self._shares, []
        carrier = relay.Relay(self._group, self._check, on_write)

        def carry(contents: Iterable[Sequence[torch.Tensor]]) -> None:
            pairs = zip(contents, shares, strict=True)
            carrier.run([relay.Stream(pieces, share.source, share.target) for pieces, share in pairs])

        carry(share.pieces for share in shares)
        verdicts = [self._judge(share) for share in shares]
        carry(list(relay.cut(verdict)) for verdict in verdicts)
        late: list[list[torch.Tensor]] = [[] for _ in shares]
        for share, verdict, wanted in zip(shares, verdicts, late, strict=True):
            for at, pieces, differs in zip(share.claimed, share.claimed_pieces, verdict.tolist(), strict=True):
                if differs:
                    on_refuted(self.layout.tensors[at].name)
                    wanted += pieces
        carry(late)

    def _judge(self, share: _Share) -> torch.Tensor:
        """On the sender, says which claims are wrong. On other ranks, it makes room for that answer."""
        differs = [False] * len(share.claimed)
        if share.source is None:
            shapes = [self.layout.tensors[at].shape for at in share.claimed]
            found = _joined_digests(shapes, share.claimed_pieces)
            differs = [own != theirs for own, theirs in zip(found, share.claimed.values(), strict=True)]
            for pieces, wrong in zip(share.claimed_pieces, differs, strict=True):
                for piece in () if wrong else pieces:  # The script may have made it equal since the boundary.
                    self._check(piece, piece)
        return torch.tensor(differs, dtype=torch.bool, device="cpu")


def claims_for(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    shapes, pieces = [each.shape for each in tensors.values()], [list(relay.cut(each)) for each in tensors.values()]
    return dict(zip(tensors, _joined_digests(shapes, pieces), strict=True))


def send_state(group: Group, holders: list[int], state: FlatState) -> None:
    transfer = Transfer(group, holders, state.layout, {})
    transfer.use(state.tensors)
    transfer.run()


def receive_state(group: Group, holders: list[int], allocate: Allocate = tree.allocate) -> FlatState:
    transfer = Transfer(group, holders, None, {})
    transfer.use(tensors := allocate(transfer.layout))
    transfer.run()
    return FlatState(transfer.layout, tensors)


def broadcast_state(group: Group, root: int, state: FlatState | None) -> FlatState:
    """Returns the root's state on every rank. The others pass None, and need not know its structure."""
    if group.rank() != root:
        return receive_state(group, [root])
    assert state
    send_state(group, [root], state)
    return state


def _joined_digests(shapes: Sequence[Sequence[int]], tensors: Sequence[Sequence[torch.Tensor]]) -> list[str]:
    """Takes each tensor as its pieces, since a loan has only those."""
    found = iter(digests([piece for pieces in tensors for piece in pieces]))
    parts = ([*shape, *(next(found) for _ in pieces)] for shape, pieces in zip(shapes, tensors, strict=True))
    return [hashlib.sha256(repr(each).encode()).hexdigest()[:32] for each in parts]


def _divide(sizes: Mapping[int, int], parts: int) -> list[list[int]]:
    """Divides the keys into runs of about equal size."""
    runs: list[list[int]] = [[] for _ in range(parts)]
    total, start = sum(sizes.values()) + 1, 0
    for key, size in sizes.items():
        runs[(start + size // 2) * parts // total].append(key)
        start += size
    return runs


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) + 1
