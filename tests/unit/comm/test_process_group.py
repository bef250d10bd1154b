import gc
import json
import socket
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from elastic_agent.comm import nccl, tree_allreduce
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import PeerLost, UsageError
from tests.rig.story import wait_for


def test_abandoning_a_group_frees_its_threads_and_sockets_though_the_peer_stays_silent():
    def in_use():
        gc.collect()
        return psutil.Process().num_threads(), len(psutil.Process().net_connections("tcp"))

    store, values = dist.HashStore(), torch.ones(10_000_000)
    silent, waiting = (Group(store, rank, 2, "127.0.0.1") for rank in range(2))
    wait_for(lambda: silent.connected and waiting.connected, "the group")
    threads, sockets = in_use()
    work = waiting.allreduce([values])
    threading.Timer(0.2, waiting.abort_with, ["The peer is silent."]).start()
    with pytest.raises(PeerLost, match="silent"):
        work.wait()
    # Gloo's three threads and the one that closes it; its listener and its connection.
    wait_for(lambda: (now := in_use())[0] <= threads - 4 and now[1] <= sockets - 2, "them to end", seconds=30)
    silent.abort_with("Done.")


def test_small_sums_are_the_same_bits_everywhere_and_end_when_the_group_is_left(monkeypatch):
    monkeypatch.setattr(tree_allreduce, "_CHILDREN", 2)  # So that six ranks make three levels.
    store, values = dist.HashStore(), torch.randn(6, 2, 500, generator=torch.Generator().manual_seed(0))
    first = Group(store, 0, 6, "127.0.0.1")
    with socket.create_connection(tuple(json.loads(store.get("tree/0"))[:2])) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    groups = [first, *(Group(store, rank, 6, "127.0.0.1") for rank in range(1, 6))]
    with ThreadPoolExecutor(6) as ranks:
        totals = list(ranks.map(Group.sum, groups, values))
        assert all(torch.equal(total, totals[0]) for total in totals)
        torch.testing.assert_close(totals[0], values.sum(0))

        waits = [ranks.submit(group.sum, values[0]) for group in groups[:5]]  # The last rank is silent.
        assert not futures.wait(waits, timeout=0.2).done
        for group in groups:
            group.abort_with("The peer is silent.")
        assert all(isinstance(wait.exception(), PeerLost) for wait in waits)


def test_sums_of_different_lengths_are_an_error():
    store = dist.HashStore()
    groups = [Group(store, rank, 2, "127.0.0.1") for rank in range(2)]
    with ThreadPoolExecutor(1) as peer:
        waiting = peer.submit(groups[1].sum, torch.ones(1))
        with pytest.raises(UsageError, match="different places"):
            groups[0].sum(torch.ones(2))
        groups[0].abort_with("Done.")
        assert isinstance(waiting.exception(), PeerLost)


def test_the_coalesced_collectives_that_dtensors_use():
    store = dist.HashStore()
    groups = [Group(store, rank, 2, "127.0.0.1") for rank in range(2)]
    gathered, scattered = torch.zeros(2, 2, 4), torch.zeros(2, 2, 1)
    values = [[torch.tensor([1.0, 2]) * scale, torch.tensor([3.0, 4]) * scale] for scale in (1, 10)]
    for method, outputs in (
        ("allgather_into_tensor_coalesced", gathered),
        ("reduce_scatter_tensor_coalesced", scattered),
    ):
        for work in [getattr(groups[rank], method)(list(outputs[rank]), values[rank]) for rank in range(2)]:
            work.wait()
    assert gathered.tolist() == 2 * [[[1, 2, 10, 20], [3, 4, 30, 40]]]
    assert scattered.tolist() == [[[11], [33]], [[22], [44]]]
    for group in groups:
        group.abort_with("Done.")


@pytest.mark.parametrize("stuck", [False, True])
def test_nccl_is_aborted_under_a_deadline_though_an_exiting_python_starts_no_thread(monkeypatch, stuck):
    backend, aborted, restarted = mock.Mock(), threading.Event(), threading.Event()
    backend.get_error().name = "SUCCESS"
    backend.abort.side_effect = lambda: stuck and restarted.wait(30)
    monkeypatch.setattr(nccl, "torch", mock.Mock())
    monkeypatch.setattr(nccl, "_in_use", [])
    monkeypatch.setattr(nccl, "_restart", lambda _: restarted.set())
    monkeypatch.setattr(nccl, "ABORT_DEADLINE", 0.01 if stuck else 60)
    communicator = nccl.Communicator(lambda: backend, 1, torch.device("cpu"), aborted, print)
    communicator.created.wait()
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't create new thread")):
        aborted.set()
        communicator.thread.join()
    assert (backend.abort.call_count, restarted.is_set()) == (1, stuck)


def test_a_default_socket_timeout_of_the_scripts_changes_nothing(request):
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    socket.setdefaulttimeout(0.05)
    store = dist.HashStore()
    groups = [Group(store, rank, 2, "127.0.0.1") for rank in range(2)]
    wait_for(lambda: all(group.connected for group in groups), "the group")
    with ThreadPoolExecutor(1) as peer:
        waiting = peer.submit(groups[1].sum, torch.ones(1))
        assert not futures.wait([waiting], timeout=0.2).done
        assert groups[0].sum(torch.ones(1)) == waiting.result() == 2
    for group in groups:
        group.abort_with("Done.")
