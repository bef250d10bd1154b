"""Which nodes go on when some cannot reach others, with no process and no clock."""

import itertools

import pytest

from elastic_agent.control import actions, events, placement
from elastic_agent.control.network import partitions, probing
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from tests.unit.control.test_control import READY, Driver, node


class Network(Driver):
    """Nodes are letters, and "ab" in `blocked` means that a cannot connect to b. Only a dropped packet takes time."""

    def __init__(self, nodes, **spec):
        self.blocked, self.mute, self.rejects, self.stepping, self._answers = set(), set(), False, False, []
        super().__init__(*map(node, nodes), **spec)

    def __call__(self, event):
        decided = super().__call__(event)
        for send in decided:
            if isinstance(send, actions.Send) and isinstance(probe := send.message, m.Probe):
                here = self.state.agents[send.agents[0]].node.id
                unreached = tuple(peer for peer, (there, _) in probe.peers.items() if here + there in self.blocked)
                due = self.now + probe.timeout * bool(unreached and not self.rejects)
                if here not in self.mute:
                    self._answers.append((due, *send.agents, m.Probed(number=probe.number, unreached=unreached)))
        return decided

    def greet(self, *workers):
        super().greet(*workers, probe_port=1)

    def enter(self):
        self.hear(m.Arrived(generation=self.state.mode.generation), *self.members)
        super().enter()

    def arrive(self, *nodes):
        known = set(self.state.agents)
        self.see(*self.state.nodes.values(), *map(node, nodes))
        self.greet(*(new := sorted(self.state.agents.keys() - known)))
        self.hear(READY, *new)

    def wait(self, seconds, silent=()):
        for _ in range(round(seconds * 10)):
            for answer in [answer for answer in self._answers if answer[0] <= self.now]:
                self._answers.remove(answer)
                self.hear(answer[2], answer[1])
            if self.stepping:
                self.hear(m.Progress(step=self.state.step + 1), self.state.mode.holders[0].id)
            super().wait(0.1, silent)

    def restart(self, *workers):
        self.hear(m.Exited(code=-9), *workers)
        self.hear(READY, *workers)

    @property
    def training(self):
        return "".join(worker.node.id for worker in self.state.mode.members)

    @property
    def killed(self):
        return [worker for workers, _ in self.sent(m.Kill) for worker in workers]


def training(nodes="abc", **spec):
    return Network(nodes, **spec).train(*range(1, len(nodes) + 1))


def between(these, those):
    return {a + b for a in these for b in those} | {b + a for a in these for b in those}


@pytest.mark.parametrize(
    ("blocked", "kept"),
    [({"ab"}, "acde"), ({"ba"}, "acde"), (between("a", "bcde"), "bcde"), (between("ab", "cde"), "cde")],
)
def test_the_largest_connected_set_goes_on_and_the_rest_come_back(blocked, kept):
    driver = training("abcde", max_failures=0)
    driver.blocked = blocked
    driver.wait(7.5)
    assert (driver.training, driver.status.state) == (kept, "running")
    assert placement.demand(driver.state, driver.now).draining == set("abcde") - set(kept)
    driver.enter()
    driver.restart(*driver.killed)
    driver.stepping = True
    driver.wait(20)
    assert (driver.training, driver.status.generation, driver.status.workers[-1].state) == (kept, 2, "left out")
    assert "cannot reach each other" in driver.status.reason
    driver.blocked = set()
    driver.wait(10)
    assert (sorted(driver.training), driver.status.reason, driver.status.failures) == (list("abcde"), None, 0)


def test_neither_steps_nor_an_ordinary_loss_cause_a_probe():
    driver = training()
    driver.stepping = True
    driver.wait(10)
    driver.hear(m.Broken(generation=1, reason="Connection reset."), 1)
    driver.wait(0.2)
    driver(events.AgentGone(3, "killed"))
    assert driver.training == "ab"
    driver.enter()
    driver.wait(10)
    assert driver.sent(m.Probe) == []


def test_in_a_slow_step_each_node_tries_a_few_peers_and_in_time_all(monkeypatch):
    monkeypatch.setattr(probing, "FEW_PEERS", 2)
    driver = training("abcde")
    driver.wait(8)
    probes = driver.sent(m.Probe)
    assert {len(probe.peers) for _, probe in probes} == {2}
    tried = [(worker, peer) for (worker,), probe in probes for peer in probe.peers]
    assert sorted(tried) == list(itertools.permutations(range(1, 6), 2))
    assert driver.status.generation == 1
    driver.blocked = between("a", "bcde")
    driver.wait(10)
    assert driver.training == "bcde"


def test_one_bad_round_is_no_partition():
    driver = training()
    driver.blocked = {"ab"}
    driver.wait(4)
    driver.blocked = set()
    driver.wait(10)
    assert (driver.status.generation, driver.killed) == (1, [])


@pytest.mark.parametrize("silent", [(), (1,)])
def test_a_node_that_does_not_answer_is_left_to_its_heartbeat(silent):
    driver = training("ab")
    driver.wait(2.5)
    driver.blocked, driver.mute = {"ba"}, {"a"}
    driver.wait(20, silent)
    assert (driver.training, driver.killed) == ("b" if silent else "ab", [])


def test_a_partition_is_not_taken_for_a_hang():
    driver = training(step_timeout=3)
    driver.blocked = {"ab"}
    for tenths in range(70):
        driver.hear(m.Stalled(collectives=8, seconds=tenths / 10, idle=0), *[1, 2, 3] * (driver.status.generation == 1))
        driver.wait(0.1)
    assert (driver.training, driver.killed) == ("ac", [2])


def test_nor_is_one_that_began_while_the_driver_stalled():
    driver = training(step_timeout=10)
    driver.wait(0.1)
    driver.blocked, driver.now = {"ab"}, 60
    driver.hear(m.Progress(step=5), 1)
    while driver.status.generation == 1 and not driver.killed:
        driver.hear(m.Stalled(collectives=8, seconds=50, idle=50), 1, 2, 3)
        driver.wait(0.1)
    assert (driver.training, driver.killed) == ("ac", [2])


@pytest.mark.parametrize("rejects", [True, False])
def test_a_script_that_a_partition_fails_under_is_not_blamed(rejects):
    driver = training(max_failures=0)
    driver.blocked, driver.rejects = {"ab"}, rejects
    for message in m.Broken(generation=1, reason="Reset."), m.Failing(traceback="", broken=1), m.Exited(code=1):
        driver.hear(message, 1)
    driver.wait(8)
    assert (driver.training, driver.status.state, driver.status.failures) == ("bc", "running", 0)


def test_nor_is_it_if_the_other_end_is_slow_to_answer():
    driver = training(max_failures=0)
    driver.blocked, driver.mute = {"ab"}, {"b"}
    for message in m.Broken(generation=1, reason="Reset."), m.Failing(traceback="", broken=1), m.Exited(code=1):
        driver.hear(message, 1)
    driver.wait(4)
    assert (driver.status.state, driver.status.failures) == ("running", 0)


def test_a_newcomer_that_a_member_cannot_reach_is_left_out_while_steps_go_on():
    driver = training("ab")
    driver.blocked, driver.stepping = {"ac"}, True
    driver.arrive("c")
    assert driver.training == "abc"
    driver.wait(7.5)
    assert (driver.training, driver.killed) == ("ab", [3])


def test_below_the_minimum_it_waits_and_says_why_and_the_node_is_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr(partitions, "STAND_BY_FOR", 10)
    driver = training(min_workers=3)
    driver.blocked = {"bc"}
    driver.wait(7.5)
    assert driver.status.state == "waiting"
    assert "2 of 3 workers. Step 0 is kept in memory. Nodes b and c cannot reach each other." in driver.status.reason
    driver.wait(10)
    assert (list(driver.state.agents), placement.demand(driver.state, driver.now).draining) == ([1, 2], {"c"})
    driver.arrive("d")
    assert driver.training == "abd"


def test_state_that_a_larger_side_cannot_reach_moves_by_a_checkpoint():
    driver = training("ab", min_workers=2, max_workers=2)
    driver.blocked = between("a", "bc")
    driver.wait(7.5)
    driver.restart(2)
    driver.arrive("c")
    driver.wait(10)
    assert (driver.training, driver.killed) == ("a", [2, 3])
    assert driver.sent(m.Save) == [((1,), m.Save(request=1, halt=True))]
    checkpoint = CheckpointId(run=1, generation=2, step=0, final=False)
    driver.restart(3)
    driver.state.checkpoints.committing[checkpoint] = 1
    driver(events.Committed(checkpoint))
    assert (driver.training, list(driver.state.agents)) == ("bc", [2, 3])


@pytest.mark.parametrize("rejects", [True, False])
def test_a_worker_group_is_restarted_on_a_connected_set_and_not_blamed(rejects):
    driver = Network("abc", max_failures=0)
    driver.greet(1, 2, 3)
    driver.blocked, driver.rejects = between("a", "bc"), rejects
    driver.hear(m.Failing(traceback="Connection reset", broken=0), *[2] * rejects)
    driver.wait(7.5)
    driver.hear(m.Exited(code=-9), 1, 2, 3)
    assert ([worker.id for worker in driver.state.mode.members], driver.status.failures) == ([2, 3], 0)


def test_a_worker_group_whose_open_connections_still_work_is_not_restarted():
    driver = Network("abc")
    driver.greet(1, 2, 3)
    driver.blocked = between("a", "bc")
    for _ in range(20):
        driver.hear(m.Stalled(collectives=8, seconds=0, idle=0), 1, 2, 3)
        driver.wait(0.5)
    assert (bool(driver.state.network.cut), driver.killed) == (True, [])
