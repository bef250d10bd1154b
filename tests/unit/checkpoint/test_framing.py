import zlib

import pytest
import torch

from elastic_agent.checkpoint.framing import Framed
from elastic_agent.checkpoint.staging import Staging


@pytest.mark.parametrize("torch_computes_it", [True, False])
@pytest.mark.parametrize("length", [1, 8193, 100_003, 2**20])
def test_a_pieces_crc_covers_all_its_bytes_and_reads_its_values_once(request, monkeypatch, length, torch_computes_it):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(torch_computes_it)
    [copy], _ = Staging().fill([torch.randint(256, (length,), dtype=torch.uint8)])
    read, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data, start: read.append(len(data)) or crc32(data, start))
    framed = Framed(copy)
    assert framed.crc32 == crc32(b"".join(framed.chunks))
    assert not torch_computes_it or sum(read) < 2**13
