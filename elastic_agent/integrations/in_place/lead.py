"""Lets rank 0 run code before the other ranks, where a script may act on rank 0 alone: to log a row or save a model.

The others wait at a commit point until rank 0 has done that and its files are safe. If it is lost before, the new
rank 0 has not run the code yet, and does so in its place. So nothing is dropped, and no process runs anything twice.
"""

from __future__ import annotations

import pickle

import torch

from elastic_agent.comm.process_group import Group
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.in_place.rank_0_copy import Rank0Copy


class Lead:
    def __init__(self, live: InPlace, copy: Rank0Copy) -> None:
        self._live, self._copy = live, copy
        self._ahead = False  # This is rank 0, and the others wait for it.
        self._released = False  # The others were let go early, so all ranks meet again at the end.
        self._informed: Group | None = None  # The group that has been sent all of rank 0's values.
        self._usual_hook = Group.before_collective

    def begin(self) -> None:
        """Collective."""
        self.end()
        if self._live.is_part_of_other_work() or self._live.group.size() == 1:
            return
        if self._live.group.rank():
            self._released = not self._meet(done=False)
        else:
            self._ahead, Group.before_collective = True, self._before_collective

    def release(self) -> None:
        """Lets the others go, if this rank is ahead of them."""
        if self._ahead:
            self._released = not self._meet(done=False)

    def end(self) -> None:
        """Collective, but it does nothing within other work, where a later call must make up for it."""
        if (self._ahead or self._released) and not self._live.is_part_of_other_work():
            self._released = False
            self._meet(done=True)

    def _before_collective(self, method: str) -> None:
        group = self._live.group
        self.release()
        if self._live.group is not group:
            self._live.start_again()

    def _meet(self, done: bool) -> bool:
        """Returns whether rank 0 is `done`. One that has just taken the place of a lost one may not have begun."""
        live, ahead, received = self._live, self._ahead, [b""]
        leads = not live.group.rank()
        self._ahead, Group.before_collective = False, self._usual_hook
        appended = live.secure_files()

        def exchange() -> torch.Tensor:
            group = live.group
            changes = self._copy.changes(everything=group is not self._informed) if leads else b""
            self._informed = group if leads else None
            text = pickle.dumps((changes, appended)) if changes or appended else b""
            received[0] = group.broadcast_bytes(text, 0) if group.gather_rows([len(text)])[0][0] else b""
            return torch.tensor([done and ahead], dtype=torch.float64, device="cpu")

        all_done = bool(live.summed(exchange))
        if not leads:
            changes, appended = pickle.loads(received[0]) if received[0] else (b"", b"")
            self._copy.note(changes)
            live.appends.keep(appended)
        return all_done
