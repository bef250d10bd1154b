"""What must hold in every schedule. It is judged by what happened in the simulation, not by the driver's state."""

from collections import Counter, defaultdict, deque

from elastic_agent.control import actions, events
from elastic_agent.control.inplace.mode import InPlaceMode
from elastic_agent.protocol import messages as m
from tests.simulation.file_sync import folders_of


class Invariants:
    def __init__(self, world):
        self._world, self._elastic = world, world.schedule.script == "elastic"
        self.bugs = 0  # Exceptions that the scripts raised by themselves.
        self.finished = set()  # Scripts that ran to their last line.
        self.largest_size, self._cancelled = 0, False
        self._running = set()  # Agents with a worker, as far as the driver can know.
        self._holders = set()  # Those that have told it that they have the state.
        self._members, self._generation, self._stepped_in, self._failures = set(), 0, 0, 0
        self._stored_step = self._launched_with = self._furthest = 0
        self._heard = Counter()  # How many of each agent's messages the driver has handled.
        self._orders = defaultdict(deque)  # What each agent has yet to get.
        self._harmless, self._group_size, self._launched = world.schedule.harmless, 0, set()
        self._sharded_size = self.repairs = 0
        self._groups = {}  # Each agent's shard group, if its last generation had groups.
        self._replicas = {}  # Of the first rank that saved each checkpoint.

    def mark(self):
        """What the driver knows now, and may go back to when it is killed."""
        return [known.copy() for known in (self._running, self._holders, self._members, self._heard)]

    def go_back(self, mark):
        self._running, self._holders, self._members, self._heard = (known.copy() for known in mark)

    def check_heard(self, agent, message):
        said = self._world.agents[agent].said
        assert said[self._heard[agent]] is message, "The driver did not get each message once and in order."
        self._heard[agent] += 1

    def check_obeyed(self, agent, order):
        due = self._orders[agent] and self._orders[agent].popleft()
        assert due is order or due == order, "A worker did not get each message once and in order."

    def check_decision(self, event, decided):
        self._learn(event)
        if decided:
            self._check_actions(event, decided)

    def _check_actions(self, event, decided):
        sent = [(agent, a.message) for a in decided if isinstance(a, actions.Send) for agent in a.agents]
        released = {action.agent for action in decided if isinstance(action, actions.ReleaseAgent)}
        dismissed = released | {agent for agent, message in sent if isinstance(message, m.Kill | m.StoreLast)}
        self._running -= released
        for agent, message in sent:
            self._orders[agent].append(message)
        if self._harmless and not self._world.state.outcome:
            self._check_no_harm(released, sent)
        if dismissed:
            self._check_state_is_kept(event, dismissed)
        if sent:
            self._check_generations([(w, message) for w, message in sent if isinstance(message, m.Generation)])
            self._check_launches([(w, message.env) for w, message in sent if isinstance(message, m.Launch)])
        self._failures = self._world.state.failures
        assert self._failures <= self.bugs, "A preemption counted as a failure."

    def check_step(self, script):
        self._furthest = max(self._furthest, script.tracked.step + 1)
        if script.agent.id in self._holders:
            assert script.session.generation >= self._stepped_in, "Two generations train at once."
            self._stepped_in = script.session.generation

    def check_restore(self, script):
        if script.agent.id in self._members and script.agent.id in self._running:
            ahead = [other for other in self._survivors(self._holders) if other.tracked.step > script.tracked.step]
            assert not ahead, "The job went back to a checkpoint while a survivor had more."
            # The script's own collectives cannot outlive their generation, and `break` hides the last step.
            if self._world.schedule.gentle and not (script.habits.own_collectives or script.habits.breaks):
                assert script.tracked.step >= self._furthest, "Steps were lost, though every loss was warned of."

    def check_restart(self, script):
        """A framework has loaded its checkpoint."""
        if self._world.schedule.gentle:
            assert script.tracked.step >= self._furthest, "Steps were lost, though every loss was warned of."

    def check_replica(self, saved, replica, group_size):
        first = self._replicas.setdefault((saved.checkpoint, saved.rank % (group_size or 1)), replica)
        assert replica == first, "A checkpoint was put together from replicas that differ."

    def check_checkpoint(self, manifest):
        store, size = self._world.store, len(manifest.shards)
        whole = [shard.file for shard in manifest.shards] == [f"{rank}/{size}" for rank in range(size)]
        states = {store.shards.get((manifest.checkpoint, rank)) for rank in range(size)}
        assert whole and None not in states and len(states) == 1, "An incomplete checkpoint was committed."
        assert manifest.checkpoint not in store.checkpoints, "A checkpoint was committed twice."

    def check_version(self, version, files):
        step = max(map(_newest_save, folders_of(self.contents(files)).values()))
        assert step >= self._stored_step, "A version went back behind the one before."
        self._stored_step = step

    def check_start(self, folder):
        """Returns the step that a restarted script resumes from."""
        step = _newest_save(folder)
        assert step >= self._launched_with, "A worker group started behind the stored version."
        return step

    def contents(self, files):
        stored = self._world.store.files
        assert all(file.key in stored for file in files.values()), "A version lists a file that is not stored."
        return {path: stored[file.key][1] for path, file in files.items()}

    def check_end(self):
        world, (outcome, reason) = self._world, self._world.state.outcome
        assert world.agents.keys() == world.released, "A worker was never released."
        if outcome == "failed":
            assert self.bugs > world.state.spec.max_failures, f"The job failed through no fault of its own: {reason}"
        elif outcome == "cancelled":
            assert self._cancelled, "Nobody cancelled the job."
        else:
            self._check_success()

    def _check_success(self):
        world, steps, complaint = self._world, self._world.schedule.steps, "The job succeeded before its last step."
        assert self.finished, complaint
        if self._elastic:
            assert world.store.newest == (steps, False, True), complaint
            return
        if world.schedule.script == "framework":
            assert world.store.newest.step == steps, complaint
            return
        last = max(self.finished, key=lambda script: script.launched_at)
        assert sum(script.launch == last.launch for script in self.finished) == last.size, complaint
        assert world.schedule.script != "synced" or self._stored_step == steps, (
            "The job succeeded without its last save."
        )

    def _check_no_harm(self, released, sent):
        """Only the driver has been killed or stalled. A job may still grow, and give up workers that it cannot use."""
        state, sharded = self._world.state, self._world.schedule.sharded
        if any(self._heard[agent] for agent in released):
            assert sum(bool(self._heard[agent]) for agent in state.agents) >= state.most_workers, (
                "The driver's own trouble cost a worker."
            )
        for agent, message in sent:
            if (
                isinstance(message, m.Generation) and sharded and not message.planned
            ):  # It grows by a restart, as in restart mode.
                if message.rank == 0:
                    before, self._sharded_size = self._sharded_size, message.world_size
                    assert self._sharded_size > before, "The driver's own trouble restarted a sharded job."
            elif isinstance(message, m.Generation):
                carried_on = self._world.schedule.script == "framework" and not self._generation  # From restart mode.
                assert message.planned or message.number == 1 or carried_on, "The driver's own trouble cost a step."
            elif isinstance(message, m.Launch):
                if isinstance(state.mode, InPlaceMode):
                    growing = not self._groups.get(agent) and 0 < self._sharded_size < len(state.agents)
                    assert growing or agent not in self._launched, "The driver's own trouble restarted a script."
                elif message.env["RANK"] == "0":
                    before, self._group_size = self._group_size, int(message.env["WORLD_SIZE"])
                    assert self._group_size > before, "The driver's own trouble restarted a worker group."
                self._launched.add(agent)

    def _learn(self, event):
        match event:
            case events.Received(message=m.Entered()) if event.agent in self._members:
                self._holders.add(event.agent)
            case events.Received(message=m.Exited()) | events.AgentGone():
                for agents in (self._running, self._holders, self._members):
                    agents.discard(event.agent)
            case events.CancelRequested():
                self._cancelled = True

    def _survivors(self, agents):
        scripts = [self._world.agents[agent].script for agent in sorted(agents)]
        sound = [s for s in scripts if s and s.alive and not (s.node.silent or s.left or s.failing or s.hangs)]
        ids = {script.agent.id for script in sound}
        return [script for script in sound if self._is_whole(self._groups.get(script.agent.id, ()), ids)]

    def _is_whole(self, group, sound):
        """A group that a partition has split cannot even save."""
        nodes = {self._world.agents[agent].node.name for agent in group}
        return sound.issuperset(group) and not any(nodes.issuperset(pair) for pair in self._world.state.network.cut)

    def _check_state_is_kept(self, event, dismissed):
        world = self._world
        lost, self._holders, self._members = (
            self._holders & dismissed,
            self._holders - dismissed,
            self._members - dismissed,
        )
        if world.schedule.sharded and not any(map(self._groups.get, lost)):
            # Any loss takes the state. `check_restore` sees that a warned one takes no step.
            assert not (lost and self._holders), "Some shards were given up, and the rest kept."
            return
        if (
            self._holders
            or world.state.outcome not in (None, ("cancelled", None))
            or world.state.failures > self._failures
        ):
            return
        unheard = {agent for agent in lost if world.clock.now - world.beaten[agent] > 1.5}
        stored = world.store.newest.step if world.store.newest else 0
        ahead = [s for s in self._survivors(lost - unheard) if s.tracked.step > stored and not s.tracked.finished]
        assert not ahead, "The driver gave up the last workers that had the state."

    def _check_generations(self, orders):
        for number in sorted({order.number for _, order in orders}):
            ranks = {agent: order for agent, order in orders if order.number == number}
            places = sorted((order.rank, order.world_size) for order in ranks.values())
            assert places == [(rank, len(ranks)) for rank in range(len(ranks))], "A generation's ranks do not add up."
            assert number > self._generation, "A generation's number was used again."
            self._check_zone(ranks)
            # After a loss the survivors regroup at once, even if they are about to shrink or to halt.
            if not ranks.keys() <= self._members or any(order.planned for order in ranks.values()):
                self._check_size(len(ranks))
            elif not self._world.state.mode.halting:
                self._check_listed(len(ranks))
            self._check_groups(ranks)
            self._generation = number
            self._members |= ranks.keys()

    def _check_groups(self, ranks):
        agents, size = sorted(ranks, key=lambda agent: ranks[agent].rank), next(iter(ranks.values())).group_size
        for rank, agent in enumerate(agents):
            group = tuple(agents[rank - rank % size :][:size]) if size else ()
            assert agent not in self._members or group == self._groups[agent], "A worker was put in another group."
            self._groups[agent] = group

    def _check_launches(self, launches):
        if launches and not isinstance(self._world.state.mode, InPlaceMode):
            assert not self._running, "Two worker groups run at once."
            assert [int(env["RANK"]) for _, env in launches] == list(range(int(launches[0][1]["WORLD_SIZE"])))
            self._check_size(len(launches))
            self._check_zone(agent for agent, _ in launches)
            self._launched_with = self._stored_step
        self._running |= {agent for agent, _ in launches}

    def _check_zone(self, agents):
        assert len({self._world.agents[agent].node.zone for agent in agents}) == 1, "A generation spans two zones."

    def _check_size(self, size):
        self.largest_size = max(self.largest_size, size)
        assert size <= self._world.state.spec.max_workers, "The world size is above MAX."
        assert size >= self._world.state.fewest_workers, "The world size is below MIN."
        self._check_listed(size)

    def _check_listed(self, size):
        sizes = self._world.state.spec.world_sizes
        # With too few micro-batches for any listed size, the job says so and uses fewer workers.
        useful, group = self._world.habits.micro_batches, self._world.schedule.group_size or 1
        excused = not sizes or (self._elastic and useful < min(sizes) and size == max(group, useful - useful % group))
        assert excused or size in sizes, "The world size is not a listed one."


def _newest_save(folder):
    """Its step. That is the one that a script would load, so it must be whole."""
    step = max((content.step for content in folder.values()), default=0)
    files = [content for content in folder.values() if content.step == step]
    saves = [[file for file in files if file.launch == launch] for launch in {file.launch for file in files}]
    whole = any(len(save) == save[0].files for save in saves) and all(file.finished for file in files)
    assert whole or not folder, f"A torn save was stored: {folder}"
    return step
