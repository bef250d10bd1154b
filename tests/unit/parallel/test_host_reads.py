"""Counts the calls that would make the host wait for a GPU."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from elastic_agent.parallel.buffers import Buffers
from elastic_agent.parallel.loss_scaling import nothing_if_weightless

ALONE = SimpleNamespace(gather_rows=lambda row: [row], rank=lambda: 0)


class OnHost(torch.Tensor):
    """Stands for a tensor in host memory, where all plain ones stand for a GPU's."""


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == "to" and isinstance(args[0], OnHost):
            self.count += 1
            return result.as_subclass(torch.Tensor)
        self.count += function.__name__ in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__")
        return result


def test_a_steps_batch_norms_cost_three_waits_however_many_there_are():
    model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(3) for _ in range(53))).double()
    plain, buffers, batch = copy.deepcopy(model), Buffers([model]), torch.arange(12.0).double().view(4, 3)
    with Waits() as waits:
        buffers.begin([], 1)
        model(batch)
        buffers.after_micro_batch(0, 4)
        inputs = buffers.allreduce_inputs(ALONE)
        buffers.roll_back()
        buffers.apply(torch.cat(inputs).as_subclass(OnHost), 4)
    plain(batch)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)
    assert waits.count == 3


@pytest.mark.parametrize("tokens", [0, 2])
def test_a_tensor_as_weight_costs_one_wait_and_touches_gradients_only_if_it_is_zero(tokens):
    parameter, weight = torch.ones(3, requires_grad=True), torch.tensor(float(tokens))
    arriving = []
    parameter.register_hook(lambda gradient: arriving.append(gradient.data_ptr()))
    loss = (parameter * torch.arange(3.0)).sum() / weight * weight
    with Waits() as waits, nothing_if_weightless(loss, weight):
        loss.backward()
    assert (waits.count, parameter.grad.tolist()) == (1, [0, 1, 2] if tokens else [0, 0, 0])
    assert (arriving == [parameter.grad.data_ptr()]) == bool(tokens)
