import random
import struct

from elastic_agent.protocol import store_codec


def test_any_value_comes_back():
    draw = random.Random(0)
    for value in (bytes(9), *map(draw.randbytes, [*range(70), 4096])):
        assert store_codec.unpack(store_codec.pack(value)) == value


def test_gloos_number_for_each_peer_takes_almost_no_room():
    assert len(store_codec.pack(b"node" + struct.pack("<1000q", *range(1000)))) < 400
