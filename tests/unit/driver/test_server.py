import asyncio
import socket

from elastic_agent.driver.server import Channel, DriverAddress
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.exchange import Exchange, frame


def test_workers_that_connect_together_share_a_write_of_the_journal_and_are_heard_to_the_end():
    async def talk():
        exchanges, ended = {worker: Exchange() for worker in range(20)}, asyncio.Queue()
        channel = Channel(
            address, exchanges, lambda: writes.append(1), lambda *said: heard.append(said), ended.put_nowait
        )
        await channel.open()
        connections = [socket.create_connection((address.host, address.port)) for _ in exchanges]
        for worker, connection in enumerate(connections):
            connection.sendall(b"%s%d\n%s" % (address.secret.encode(), worker, frame(1, m.Warm().encode())))
        for connection in connections:
            _, writer = await asyncio.open_connection(sock=connection)
            writer.write(frame(2, long.encode()) + b"3 half a line")
            writer.write_eof()
            await ended.get()
            writer.close()
        channel.close()

    address, long, writes, heard = DriverAddress("127.0.0.1"), m.Warn(text="x" * 300_000), [], []
    asyncio.run(talk())
    assert len(writes) == 1
    assert sorted(heard, key=lambda said: said[:2]) == [
        (worker, *said) for worker in range(20) for said in ((1, m.Warm()), (2, long))
    ]
