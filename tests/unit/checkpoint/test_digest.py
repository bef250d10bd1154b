"""The digest that decides whether a tensor is stored or sent again."""

import pytest
import torch

from elastic_agent.checkpoint import digest
from elastic_agent.checkpoint.digest import digests


def noise(*shape, dtype=torch.uint8):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), generator=generator).byte().view(dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.complex128])
def test_strides_and_offsets_do_not_count(dtype):
    whole = noise(301, 203, dtype=dtype)
    views = [whole.t(), whole[1:], whole[:, 3], whole[:1, 3], whole[7, 5], whole[:0], whole[0].expand(3, -1)]
    found = digests(views)
    assert found == digests([view.clone(memory_format=torch.contiguous_format) for view in views])
    assert len(set(found)) == len(views)


def test_each_small_change_gives_another_digest():
    base = noise(3 * 2**13 + 5, dtype=torch.float32)
    changed = [base, base.view(torch.int32), base.view(1, -1), base.roll(2**13), base.roll(2), -base]
    for places in ([0], [-1], [2**13], [1, 3], [0, 2], [1, 2**13 + 1]):
        for bit in (1, -(2**31)):
            changed.append(base.clone())
            changed[-1].view(torch.int32)[places] ^= bit
    assert len(set(digests(changed))) == len(changed)


def test_the_digest_that_manifests_hold_stays_the_same(monkeypatch):
    values = torch.arange(100_001, dtype=torch.int32)
    assert digests([values]) == ["381d74542e6000fc4a5d242c031b0ac5"]
    monkeypatch.setattr(digest, "_CPU_BYTES", 2**16)
    assert digests([values]) == ["381d74542e6000fc4a5d242c031b0ac5"]
