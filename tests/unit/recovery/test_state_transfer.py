"""What a newcomer receives, and where it puts it."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.lending import Lender, Torn
from elastic_agent.comm import relay
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import state_transfer
from elastic_agent.recovery.room import Room
from elastic_agent.recovery.state import Tracked
from elastic_agent.recovery.state_transfer import Transfer

CPU = torch.device("cpu")


@pytest.fixture
def on_nodes(monkeypatch):
    """Runs `work(group)` with a rank for each letter. Returns the results, and the bytes sent between each pair."""

    def run(nodes, work):
        def exchange(method, data, peer, tag, gloo):
            assert data.untyped_storage().nbytes() <= relay.CHUNK_BYTES
            messages.extend([((gloo.rank(), peer), data.nbytes)] if method == "send" else [])
            real(method, data, peer, tag, gloo)

        def take_part(group):
            try:
                return work(group)
            except BaseException:
                close()
                raise

        def close():
            for group in groups:
                group.abort_with("The test is over.")

        messages, sent, store = [], Counter(), dist.HashStore()
        monkeypatch.setattr(relay, "exchange_chunk", exchange)
        monkeypatch.setattr(Group, "node", property(lambda group: nodes[group.rank()]))
        groups = [Group(store, rank, len(nodes), "127.0.0.1") for rank in range(len(nodes))]
        with ThreadPoolExecutor(len(nodes)) as pool:
            results = list(pool.map(take_part, groups))
        close()
        for pair, size in messages:
            sent[pair] += size
        return results, sent

    real = relay.exchange_chunk
    return run


def entering(node, nodes, sent):
    return sum(size for (source, target), size in sent.items() if nodes[source] != nodes[target] == node)


def test_any_shape_reaches_every_newcomer_in_bounded_chunks_and_enters_a_node_once(on_nodes, monkeypatch):
    def take_part(group):
        if group.rank() in (0, 2):
            return state_transfer.send_state(group, [0, 2], state)
        return state_transfer.receive_state(group, [0, 2])

    monkeypatch.setattr(relay, "CHUNK_BYTES", 208)
    odd = [torch.rand(3) > 0.5, torch.tensor(1j), torch.zeros(0, 4), torch.rand(7).bfloat16(), torch.tensor(2)]
    state = tree.split([*odd, torch.rand(1, 2, 150), torch.rand(9, 30).double().T, *odd])
    results, sent = on_nodes(nodes := "acbdca", take_part)
    for rank in (1, 3, 4, 5):
        torch.testing.assert_close(results[rank].tensors, state.tensors, rtol=0, atol=0)
    copies = [entering(node, nodes, sent) / sum(each.nbytes for each in state.tensors) for node in "abcd"]
    assert copies == pytest.approx([0, 0, 1, 1], abs=0.05)


def test_ranks_that_have_each_read_a_part_exchange_them_around_a_ring(on_nodes, monkeypatch):
    def take_part(group):
        transfer = Transfer(group, [], state.layout, {})
        transfer.use(tensors := [torch.zeros_like(each) for each in state.tensors])
        for rows in transfer.own_rows():
            rows.of(tensors).copy_(rows.of(state.tensors))
        read = sum(int(each.count_nonzero()) for each in tensors)
        transfer.run()
        torch.testing.assert_close(tensors, state.tensors, rtol=0, atol=0)
        return read

    monkeypatch.setattr(relay, "CHUNK_BYTES", 64)
    state = tree.split([torch.rand(70, 4) + 1, torch.rand(120) + 1])
    results, sent = on_nodes(nodes := "abab", take_part)
    assert results == [100] * 4
    assert entering("a", nodes, sent) == entering("b", nodes, sent) == 1200


def lora():
    torch.manual_seed(0)
    base = torch.nn.ModuleList(torch.nn.Linear(128, 128, bias=False) for _ in range(3)).requires_grad_(False)
    model = torch.nn.ModuleDict({"base": base, "adapter": torch.nn.Linear(128, 40, bias=False)})
    # This average begins with the model's own memory, and has other memory on a worker that has trained.
    average = {"first": base[0].weight.detach()}
    optimizer = torch.optim.Adam(model.adapter.parameters())
    return Tracked({"model": model, "optimizer": optimizer, "average": Holder(average)}, None, CPU)


class Holder:
    def __init__(self, values):
        self.state_dict, self.load_state_dict = lambda: values, values.update


def test_only_the_frozen_weights_that_differ_are_sent_and_all_land_in_the_live_tensors(on_nodes):
    def take_part(group):
        tracked = made[group.rank()]
        model, optimizer, average = tracked.objects.values()
        if group.rank() < 2:
            model.base[1].weight.data[5, 5] += 1
            model.adapter.weight.grad = torch.ones(40, 128)
            optimizer.step()
            average.load_state_dict({"first": torch.ones(128, 128)})
            state_transfer.send_state(group, [0, 1], tracked.capture())
            return tracked.capture().tensors
        model.base[2].weight.data[0, 0] += group.rank() == 3
        (room := Room(tracked.allocate)).claim_frozen(tracked.capture(), [model], [optimizer])
        room.touch_for([optimizer])
        transfer = Transfer(group, [0, 1], None, room.claims)
        transfer.use(tensors := room.allocate(transfer.layout))
        transfer.run()
        assert [each.data_ptr() for each in tensors[:4]] == [each.data_ptr() for each in model.parameters()]
        tracked.load(tree.FlatState(transfer.layout, tensors))
        return tracked.capture().tensors

    with torch.random.fork_rng():
        made = [lora() for _ in range(4)]
    results, sent = on_nodes("abcd", take_part)
    torch.testing.assert_close(results[2:], results[:2], rtol=0, atol=0)
    layers = [(entering(node, "abcd", sent) - 3 * 40 * 128 * 4) / 128**2 / 4 for node in "cd"]
    assert layers == pytest.approx([2, 3], abs=0.01)


@pytest.mark.parametrize("claimed", [False, True])
def test_a_write_after_the_boundary_is_never_passed_on(on_nodes, claimed):
    """With `claimed`, the write makes the tensor equal to the newcomer's, which it was not at the boundary."""

    def take_part(group):
        if group.rank():
            transfer = Transfer(group, [0], None, state_transfer.claims_for({"0": zeros}) if claimed else {})
            transfer.use([zeros])
            with pytest.raises(PeerLost):
                transfer.run()
            return
        (transfer := Transfer(group, [0], state.layout, {})).use(state.tensors)
        loan = transfer.borrow(Lender())
        state.tensors[0].data.zero_()
        with loan.reading():
            transfer.run()

    state, zeros = tree.split([torch.ones(2**15)]), torch.zeros(2**15)
    with pytest.raises(Torn):
        on_nodes("ab", take_part)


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
    def exchange(method, data, peer, tag, gloo):
        if (method, tag % 2**10) == ("send", 3):
            raise RuntimeError("The holder is lost.")
        real(method, data, peer, tag, gloo)

    def allocate(layout):
        held.extend(map(weakref.ref, tensors := tree.allocate(layout)))
        return tensors

    held, real, store = [], relay.exchange_chunk, dist.HashStore()
    monkeypatch.setattr(relay, "CHUNK_BYTES", 400)
    monkeypatch.setattr(relay, "exchange_chunk", exchange)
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
