"""A Stage whose nodes each have a network namespace, with nftables between them. Each agent runs in a thread."""

import asyncio
import contextlib
import dataclasses
import os
import socketserver
import subprocess
import threading
from functools import partial
from unittest import mock

from tests.cloud import network
from tests.rig import processes, stage
from tests.rig.scripts import run_alone
from tests.rig.story import wait_for

_ADDRESSES = {node: f"172.31.9.{number}" for number, node in enumerate("abc", 1)}
_FIRST, _HOST, _MAIN = stage.JournalRecord.first, stage.Host, processes._main


class WiredStage(stage.Stage):
    def __init__(self, folder, cleanup):
        super().__init__(folder)
        self._cleanup, self._pids, self._served = cleanup, {}, set()
        # Start the fork server now. The first fork waits for imports, and would hold up an agent's heartbeats.
        (folder / "empty.py").touch()
        run_alone(folder, folder / "empty.py")
        network.make_bridge()
        cleanup.callback(network.ip, "link delete vpc")
        for node, address in _ADDRESSES.items():
            holder = cleanup.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
            self._pids[node] = pid = holder.pid
            wait_for(lambda pid=pid: not os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"), "a namespace")
            network.plug_in(pid, f"cable-{node}", address)
            cleanup.callback(network.unplug, f"cable-{node}")
            with network.network_of(pid):
                network.ip("link set lo up")
            self.node_env[node] = {"NETWORK_OF": str(pid)}
            self._nft(node, "add table ip wall; add chain ip wall in { type filter hook input priority 0; }")
        for patch in (
            mock.patch.object(stage.JournalRecord, "first", lambda run, _: _FIRST(run, network.GATEWAY)),
            mock.patch.object(stage, "Host", lambda node, _, *rest: _HOST(node, _ADDRESSES[node], *rest)),
            mock.patch.object(processes, "_main", _main_on_its_node),
        ):
            cleanup.enter_context(patch)

    def block(self, *ways, how="drop"):
        """Blocks packets in each of `ways`, where "ab" means from node a to node b."""
        for source, target in ways:
            self._nft(target, f"add rule ip wall in ip saddr {_ADDRESSES[source]} ip protocol tcp {how}")

    def heal(self):
        for node in _ADDRESSES:
            self._nft(node, "flush chain ip wall in")

    def _nft(self, node, command):
        with network.network_of(self._pids[node]):
            subprocess.run(["nft", command], check=True)

    async def survey(self, demand):
        seen = await super().survey(demand)
        nodes = tuple(dataclasses.replace(node, address=_ADDRESSES[node.id]) for node in seen.nodes)
        return dataclasses.replace(seen, nodes=nodes)

    async def run_agent(self, order, invitation):
        def work(running):
            with network.network_of(self._pids[order.node]):
                self._serve_cues(order.node)
                return asyncio.run(running)

        return await asyncio.to_thread(work, super().run_agent(order, invitation))

    async def stop_agent(self, agent):
        while agent in self._agents and not self._agents[agent].done():
            await asyncio.sleep(0.02)

    def _serve_cues(self, node):
        """Serves the director's port in the node's namespace, since scripts look for it on their own loopback."""
        if node not in self._served:
            self._served.add(node)
            director = self._director._server
            server = socketserver.TCPServer(director.server_address, None)
            server.process_request = director.process_request
            threading.Thread(target=partial(self._cleanup.enter_context(server).serve_forever, 0.05)).start()
            self._cleanup.callback(server.shutdown)


def _main_on_its_node(command, env, folder):
    with network.network_of(env["NETWORK_OF"]):
        _MAIN(command, env, folder)


@contextlib.contextmanager
def wired_stage(folder):
    with contextlib.ExitStack() as cleanup:
        yield WiredStage(folder, cleanup)
