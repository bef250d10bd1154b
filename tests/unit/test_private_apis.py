"""Fails when an upgrade moves something that torch_private.py or ray_private.py relies on."""

import inspect
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from autoscaler import ray_private
from elastic_agent import torch_private
from elastic_agent.comm import process_group


def test_torch():
    assert issubclass(torch.nn.BatchNorm2d, torch_private.BatchNorm)
    assert all(hasattr(dist.ProcessGroupGloo, method) for method in torch_private.BACKEND_METHODS.values())
    assert torch_private.write_count(torch.zeros(1).add_(1)) == 1
    assert len(torch_private.tensors_in({"a": (torch.ones(1), None), "b": torch.ones(1)})) == 2
    (attention := torch.nn.MultiheadAttention(2, 1)).in_proj_bias.data += 1
    torch_private.reset_parameters(attention)
    assert not attention.in_proj_bias.any()
    assert torch_private.dcp_storage_info("file", 1, 2).length == 2
    alone, layer = process_group.Group(dist.HashStore(), 0, 1, "127.0.0.1"), torch.nn.Linear(1, 1)
    ddp = torch.nn.parallel.DistributedDataParallel(layer, process_group=alone, init_sync=False)
    loss = ddp(torch.ones(1))
    torch_private.unhook(ddp)
    alone.abort_with("A reduction would now fail.")
    loss.backward()
    assert layer.weight.grad == 1


def test_each_process_group_counts_its_collectives():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for each in (None, None, dist.new_group()):
            dist.all_reduce(torch.ones(1), group=each)
        assert torch_private.collectives_started() == {"0/0": 2, "1/0": 1}
    finally:
        dist.destroy_process_group()
    assert torch_private.collectives_started() == {}


def test_a_collective_may_take_longer_than_connecting_may(monkeypatch):
    monkeypatch.setattr(process_group, "_CONNECT_TIMEOUT", timedelta(seconds=1))
    store = dist.HashStore()
    first, second = (process_group.Group(store, rank, 2, "127.0.0.1") for rank in range(2))
    (late := threading.Thread(target=lambda: (time.sleep(2), second.sum(torch.ones(1))))).start()
    assert first.sum(torch.ones(1)) == 2
    late.join()
    first.abort_with("Done.")
    second.abort_with("Done.")


def test_ray():
    assert ray_private.on_node_or_fail("0" * 55 + "1")._fail_on_unavailable
    assert callable(ray_private.state.available_resources_per_node)
    assert callable(ray_private.services.resolve_ip_for_localhost)
    assert isinstance(ray_private.ray_constants.ENABLE_RAY_CLUSTER, bool)
    for call in (ray_private.internal_kv._internal_kv_get, ray_private.internal_kv._internal_kv_put):
        assert "namespace" in inspect.signature(call).parameters
