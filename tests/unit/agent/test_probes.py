import asyncio
import socket
import time

from elastic_agent.agent.probes import Prober
from elastic_agent.protocol import messages as m


def test_a_closed_port_is_unreached_and_neither_a_busy_peer_nor_a_stall_is():
    async def probe(peers):
        answers = asyncio.Queue()
        with Prober("127.0.0.1", answers.put_nowait) as prober:
            prober.orders.put_nowait(m.decode(m.Probe(number=7, peers=peers, timeout=0.15).encode()))
            running = asyncio.create_task(prober.run())
            while not prober.orders.empty():
                await asyncio.sleep(0)
            await asyncio.sleep(0)
            time.sleep(0.3)
            answer = await answers.get()
            running.cancel()
            await asyncio.wait([running])
            return answer

    with Prober("127.0.0.1", print) as busy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        peers = {1: ("127.0.0.1", busy.port), 2: closed.getsockname()}
        assert asyncio.run(probe(peers)) == m.Probed(number=7, unreached=(2,))
