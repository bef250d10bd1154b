"""What a newcomer receives, and where it puts it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from elastic_agent.checkpoint import tree
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import state_transfer
from elastic_agent.recovery.state import Tracked


def test_any_shape_reaches_every_newcomer_in_bounded_chunks(monkeypatch):
    def exchange(method, messages, *rest):
        sizes.extend(data.untyped_storage().nbytes() for data in messages.values())
        real(method, messages, *rest)

    def take_part(rank):
        group = groups[rank]
        return (
            state_transfer.send_state(group, [0, 2], state)
            if rank in (0, 2)
            else state_transfer.receive_state(group, [0, 2])
        )

    sizes, real, store = [], state_transfer.exchange_chunks, dist.HashStore()
    monkeypatch.setattr(state_transfer, "ROUND_BYTES", 400)
    monkeypatch.setattr(state_transfer, "exchange_chunks", exchange)
    odd = [torch.rand(3) > 0.5, torch.tensor(1j), torch.zeros(0, 4), torch.rand(7).bfloat16(), torch.tensor(2)]
    state = tree.split([*odd, torch.rand(1, 2, 150), torch.rand(9, 30).double().T, *odd])
    groups = [Group(store, rank, 4, "127.0.0.1") for rank in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(take_part, range(4)))
    for group in groups:
        group.abort_with("The test is over.")
    for received in results[1::2]:
        torch.testing.assert_close(received.tensors, state.tensors, rtol=0, atol=0)
    assert max(sizes) == 200


def test_a_newcomer_puts_nothing_on_its_gpu_that_is_there_already():
    def set_up():
        model = torch.nn.Linear(2, 2, bias=False)
        parts = {"adam": torch.optim.Adam(model.parameters()), "adagrad": torch.optim.Adagrad(model.parameters())}
        return parts | {"model": model}

    holder, newcomer, old_state = set_up(), set_up(), []
    holder["model"].weight.grad = torch.ones(2, 2)
    holder["adam"].step()
    state = Tracked(holder, None, torch.device("cpu")).capture()
    entries = [entry.model_copy(update={"on_gpu": bool(entry.shape)}) for entry in state.layout.tensors]
    room = Tracked(newcomer, None, torch.device("meta")).allocate(state.layout.model_copy(update={"tensors": entries}))
    on_device = [entry.name for entry, tensor in zip(entries, room, strict=True) if tensor.is_meta]
    assert on_device == ["adam.state.0.exp_avg", "adam.state.0.exp_avg_sq"]
    newcomer["adagrad"].register_load_state_dict_pre_hook(lambda optimizer, _: old_state.append(len(optimizer.state)))
    Tracked(newcomer, None, torch.device("cpu")).load(state)
    assert (old_state, len(newcomer["adagrad"].state)) == ([0], 1)


def test_a_transfer_that_breaks_off_frees_what_had_come(monkeypatch):
    def exchange(method, messages, tag, gloo):
        if (method, tag) == ("send", 2):
            raise RuntimeError("The holder is lost.")
        real(method, messages, tag, gloo)

    def allocate(layout):
        held.extend(map(weakref.ref, tensors := tree.allocate(layout)))
        return tensors

    held, real, store = [], state_transfer.exchange_chunks, dist.HashStore()
    monkeypatch.setattr(state_transfer, "ROUND_BYTES", 400)
    monkeypatch.setattr(state_transfer, "exchange_chunks", exchange)
    newcomer = Group(store, 1, 2, "127.0.0.1")
    holder = Group(store, 0, 2, "127.0.0.1", on_failure=newcomer.abort_with)
    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(PeerLost):
            pool.submit(state_transfer.send_state, holder, [0], tree.split([torch.ones(1000)]))
            state_transfer.receive_state(newcomer, [0], allocate)
        assert [each() for each in held] == [None]
    finally:
        gc.enable()
