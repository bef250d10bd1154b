import asyncio

import pytest

from elastic_agent.driver.server import Channel, DriverAddress
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.exchange import Exchange, frame


@pytest.mark.parametrize("holder", [True, False])
def test_only_a_holder_of_the_jobs_secret_is_heard_or_answered(holder):
    async def knock():
        channel = Channel(address, {1: Exchange()}, lambda: None, lambda *said: heard.append(said), lambda worker: None)
        await channel.open()
        reader, writer = await asyncio.open_connection(address.host, address.port)
        secret = address.secret if holder else DriverAddress(address.host).secret
        writer.write(secret.encode() + b"1\n" + frame(1, m.Warm().encode()))
        writer.write_eof()
        answer = await reader.read()
        writer.close()
        channel.close()
        return answer

    address, heard = DriverAddress("127.0.0.1"), []
    assert bool(asyncio.run(knock())) == holder
    assert heard == [(1, 1, m.Warm())] * holder
