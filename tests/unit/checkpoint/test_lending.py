import functools
import resource
import threading

import pytest
import torch

from elastic_agent.checkpoint.lending import Lender, Torn
from elastic_agent.checkpoint.staging import Staging


def read(loan):
    with loan.reading() as tensors:
        return [each.clone() for each in tensors]


def swap_two_rows(weight):
    weight.data[[3, 4]] = weight.data[[4, 3]]


WRITES = {
    "one value, through .data": lambda weight: weight.data[7, 7].add_(1),
    "the last value": lambda weight: weight.data[-1, -1].add_(1),
    "max_norm": lambda weight: torch.nn.functional.embedding(torch.tensor([200]), weight, max_norm=0.5),
    "a swap": swap_two_rows,
    "signs": lambda weight: weight.data.neg_(),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_before_the_read_is_found_even_if_it_is_undone(write, dtype):
    weight = torch.nn.Parameter(torch.randn(700, 65, dtype=dtype))
    before, loan = weight.detach().clone(), Lender().lend([weight[1:], weight.t()])
    WRITES[write](weight)
    copies = read(loan)
    weight.data.copy_(before)
    for index, right in enumerate([before[1:].clone(), before.t().contiguous()]):
        loan.verify(index, right)
        with pytest.raises(Torn):
            loan.verify(index, copies[index])


def test_buffers_and_small_tensors_are_copied_at_the_boundary():
    lender, tensors = Lender(), [torch.zeros(2**16), torch.zeros(()), torch.zeros(2**16)]
    lender.buffers = lambda: tensors[:1]
    loan = lender.lend([tensors[0][5:], *tensors[1:]])
    for each in tensors:
        each.add_(1)
    assert [each.max().item() for each in read(loan)] == [0, 0, 1]


def test_an_update_waits_for_the_reader_even_if_that_fails():
    lender, order = Lender(), []
    loan = lender.lend([torch.zeros(2**16)])

    def reader():
        with pytest.raises(OSError), loan.reading():
            order.append("read")
            raise OSError

    threading.Timer(0.05, reader).start()
    lender.recall()
    assert order == ["read"]


def test_staging_memory_is_ready_before_a_save_and_stays_through_resizes():
    def pages_touched_by(action):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        return action(), resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    staging, pieces, addresses = Staging(), [torch.ones(2**20)] * 24, set()
    Staging().fill(pieces[:1])
    for count in (16, 24, 16, 24):
        staging.reserve(count * 2**22, torch.device("cpu"))
        blocks = [*staging._blocks]
        (copies, _), faults = pages_touched_by(functools.partial(staging.fill, pieces[:count]))
        assert staging._blocks == blocks
        assert faults < 1000
        addresses.add(copies[0].values.data_ptr())
    assert len(addresses) == 1
    staging.fill(pieces[:1])
    assert len(staging._blocks) == 1, "A share that has become small gives memory back."
