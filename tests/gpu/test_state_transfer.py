from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.lending import Lender
from elastic_agent.comm.process_group import Group
from elastic_agent.recovery.state_transfer import Transfer, claims_for


@pytest.mark.gpu
def test_gpu_tensors_are_read_on_a_side_stream_and_relayed_into_live_ones():
    def take_part(group):
        if group.rank():
            live = [torch.zeros_like(each) for each in state.tensors[:2]] + [state.tensors[2].clone()]
            transfer = Transfer(group, [0], None, claims_for({"1": live[1], "2": live[2]}))
            transfer.use(live)
            transfer.run(on_refuted=refuted.append)
            return live
        (transfer := Transfer(group, [0], state.layout, {})).use(state.tensors)
        torch.cuda._sleep(2**28)
        state.tensors[0].add_(1)  # The last update is still queued at the boundary.
        with transfer.borrow(Lender()).reading():
            transfer.run()
        return state.tensors

    state = tree.split([torch.rand(3000, 2000, device="cuda").T, *torch.rand(2, 1500, 1500, device="cuda").bfloat16()])
    store, refuted = dist.HashStore(), []
    groups = [Group(store, rank, 3, "127.0.0.1") for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        sent, *received = pool.map(take_part, groups)
    for group in groups:
        group.abort_with("The test is over.")
    torch.testing.assert_close(received, [sent, sent], rtol=0, atol=0)
    assert refuted == ["1", "1"]
