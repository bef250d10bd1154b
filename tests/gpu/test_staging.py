import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from elastic_agent.checkpoint.digest import digests
from elastic_agent.checkpoint.lending import Lender, Torn
from elastic_agent.checkpoint.staging import Staging


@pytest.mark.gpu
def test_a_snapshot_of_gpu_tensors_is_pinned_and_complete_through_a_resize():
    staging = Staging()
    for rows in (1000, 1000, 3000):
        sources = [torch.rand(2000, rows, device="cuda").T, torch.tensor(3), torch.ones(5, device="cuda").bfloat16()]
        copies, _ = staging.fill(sources)
        seen = [copy.values.clone() for copy in copies]  # Before anything else waits for the GPU.
        assert all(copy.values.is_pinned() for copy in copies)
        torch.testing.assert_close(seen, sources, rtol=0, atol=0, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("written", [False, True])
def test_a_side_stream_reads_what_was_queued_before_the_boundary_and_finds_a_later_write(written):
    weight, small, staging = torch.zeros(2**22, device="cuda"), torch.zeros(3, device="cuda"), Staging()
    staging.reserve(weight.nbytes, weight.device)
    torch.cuda._sleep(10**8)  # The last step's update is still queued when the loan is made.
    weight += 1
    small += 1
    loan = Lender().lend([weight, small])
    small += 1
    if written:
        weight.data[5] = 7
        torch.cuda.synchronize()

    def read():
        with loan.reading() as tensors:
            assert torch.cuda.current_stream() != torch.cuda.default_stream()
            return [copy.values for copy in staging.fill(tensors)[0]]

    with ThreadPoolExecutor(1) as pool:
        copies = pool.submit(read).result()
    assert copies[1].tolist() == [1, 1, 1]
    with pytest.raises(Torn) if written else contextlib.nullcontext():
        loan.verify(0, copies[0])
    assert copies[0].sum() == 2**22 + 6 * written


@pytest.mark.gpu
def test_a_digest_on_the_gpu_is_the_cpus_and_takes_little_memory():
    whole = torch.randn(2**26 + 3, device="cuda")
    views = [whole, whole[1:4097], whole[:15].bfloat16(), whole[:4096].view(64, 64).t(), whole[7]]
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), digests(views)
    assert torch.cuda.max_memory_allocated() - before < whole.nbytes / 2
    assert found == digests([each.cpu() for each in views])
