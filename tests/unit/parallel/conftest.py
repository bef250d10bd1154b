import itertools

import pytest
import torch.distributed as dist

from elastic_agent.comm.process_group import Group


@pytest.fixture(scope="module")
def worlds():
    stores = {size: dist.HashStore() for size in (1, 2, 3, 5)}
    groups = {size: [Group(store, rank, size, "127.0.0.1") for rank in range(size)] for size, store in stores.items()}
    yield groups
    for group in itertools.chain(*groups.values()):
        group.abort_with("Done.")
