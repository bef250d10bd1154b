"""The driver's decisions for scripts that a resize restarts, with no process and no clock."""

import pytest

from elastic_agent.control import actions, events
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId, Layout, Shard
from elastic_agent.protocol.status import Spending
from elastic_agent.protocol.versions import VersionInfo
from tests.unit.control.test_control import READY, Driver, node


def running(nodes="ab", **spec):
    driver = Driver(*map(node, nodes), **spec)
    driver.greet(*driver.state.agents)
    answer_sync(driver)
    driver.hear(m.Started(distributed=True, may_attach=False), 1)
    return driver


def answer_sync(driver):
    """As nodes with empty folders would."""
    mode, restores = driver.state.mode, lambda: driver.state.files.restores
    while (group := mode.group) and (group.restoring or mode.round):
        answer = m.Restored(number=restores()) if group.restoring else m.Captured(number=mode.rounds, whole=True)
        driver.hear(answer, *group.agents)


def add(driver, names):
    before = set(driver.state.agents)
    driver.see(*driver.state.nodes.values(), *map(node, names))
    driver.greet(*(new := set(driver.state.agents) - before))
    return sorted(new)


def world_sizes(driver):
    return [int(launch.env["WORLD_SIZE"]) for _, launch in driver.sent(m.Launch) if launch.env["RANK"] == "0"]


def test_sigterm_gets_the_whole_notice_and_exit_0_is_then_no_success():
    driver = running()
    driver.hear(m.NoticeReport(seconds_left=100), 2)
    assert [workers for workers, _ in driver.sent(m.Terminate)] == [(1, 2)]
    driver.hear(m.Exited(code=0), 2)
    driver.wait(95)
    assert not driver.sent(m.Kill)
    driver.hear(m.Exited(code=0), 1)
    answer_sync(driver)
    assert (driver.state.outcome, driver.state.failures, world_sizes(driver)) == (None, 0, [2, 1])


def test_a_script_that_outlasts_the_notice_is_killed():
    driver = running()
    driver.hear(m.NoticeReport(seconds_left=2), 2)
    driver.wait(2.1)
    assert [workers for workers, _ in driver.sent(m.Kill)] == [(1, 2)]


def test_joiners_come_together_once_warm_and_wait_a_minute_at_most_for_a_save():
    driver = running("a")
    early, late = add(driver, "bc")
    driver.wait(70)
    driver.hear(m.Warm(), early)
    driver.wait(5)
    driver.hear(m.Warm(), late)
    driver.wait(54)
    assert not driver.sent(m.Terminate)
    assert "next save" in driver.status.reason
    driver.wait(1.2)
    driver.hear(m.Exited(code=-15), 1)
    answer_sync(driver)
    assert (world_sizes(driver), driver.state.failures) == ([1, 3], 0)


def commit_adapters_checkpoint(driver, step, request=0, serial=1):
    checkpoint, layout = CheckpointId(run=1, generation=1, step=step, serial=serial), Layout(tree="", tensors=())
    shard = {"rank": 0, "world_size": 1, "shard": Shard(file="", size=0, pieces=()), "layout_digest": 0}
    driver.hear(m.ShardSaved(checkpoint=checkpoint, request=request, layout=layout, files=(1, serial), **shard), 1)
    driver(events.Committed(checkpoint, driver.did(actions.Commit)[-1].tree, True))
    return checkpoint


def test_a_second_trainings_checkpoint_is_the_newer_although_its_step_is_lower():
    driver = running("a")
    driver.hear(m.Attached(attached=True), 1)
    first, second = commit_adapters_checkpoint(driver, 24), commit_adapters_checkpoint(driver, 2, serial=2)
    assert (driver.state.files.checkpoint, driver.state.files.older) == (second, (first,))
    assert CheckpointId.from_folder(second.folder) == second


def test_a_script_that_calls_init_does_not_take_over_an_adapters_checkpoint():
    driver = running("a")
    driver.hear(m.Attached(attached=True), 1)
    commit_adapters_checkpoint(driver, 24)
    driver.hear(m.Initialized(), 1)
    assert "now calls init()" in driver.state.outcome[1]


def test_an_adapter_is_asked_to_save_at_once_and_gets_no_signal():
    driver = running("a")
    driver.hear(m.Attached(attached=True), 1)
    driver.hear(m.Warm(), *add(driver, "b"))
    ((_, save),) = driver.sent(m.Save)
    assert save.halt
    checkpoint = commit_adapters_checkpoint(driver, 7, save.request)
    assert driver.sent(m.CheckpointStored) == [((1,), m.CheckpointStored(checkpoint=checkpoint))]
    assert (len(driver.sent(m.Kill)), driver.sent(m.Terminate), driver.sent(m.Proceed)) == (1, [], [])


@pytest.mark.parametrize(("generation", "resumed"), [(1, 9), (0, 4)])
def test_when_all_agents_are_lost_the_launch_waits_for_a_look_at_storage(generation, resumed):
    driver = running("a")
    driver.hear(m.Attached(attached=True), 1)
    known = commit_adapters_checkpoint(driver, 4)
    driver(events.AgentGone(1, "it was cut off"))
    add(driver, "b")
    assert (len(driver.did(actions.ListCheckpoints)), world_sizes(driver)) == (1, [1])
    driver(events.CheckpointsListed((CheckpointId(run=1, generation=generation, step=9, serial=2), known)))
    answer_sync(driver)
    assert CheckpointId.from_folder(driver.sent(m.Launch)[-1][1].env[m.CHECKPOINT_VARIABLE]).step == resumed


def test_migrating_a_finished_jobs_save_leaves_its_result_for_download():
    driver = Driver(node("a"))
    result = VersionInfo(run=0, number=2, final=True, resumable=False, adapted=True)
    driver(events.VersionsRead([result, VersionInfo(run=0, number=1, step=8, adapted=True)], []))
    driver.greet(1)
    answer_sync(driver)
    driver.hear(m.Attached(attached=True), 1)
    for serial, step in enumerate((8, 9), 1):
        driver.hear(m.FilesStored(stream=1, number=serial), 1)
        assert not driver.did(actions.CommitVersion)
        commit_adapters_checkpoint(driver, step, serial=serial)
    assert len(driver.did(actions.CommitVersion)) == 1


def test_only_listed_world_sizes_are_launched():
    driver = running("abc", world_sizes=(2, 4), min_workers=2, max_workers=4)
    driver.hear(m.Warm(), 3)
    driver.wait(70)
    assert (world_sizes(driver), driver.sent(m.Terminate)) == ([2], [])


@pytest.mark.parametrize(("scale", "launched"), [((1, 2), [2]), ((2, 4, (2, 4)), [2]), ((4, 4), [])])
def test_a_scale_during_the_restore_applies_to_the_launch(scale, launched):
    driver = Driver(*map(node, "abc"))
    driver(events.VersionsRead([VersionInfo(run=0, number=1)], []))
    driver.greet(1, 2, 3)
    driver.hear(m.Restored(number=1), 1)
    driver(events.ScaleRequested(*scale))
    answer_sync(driver)
    assert world_sizes(driver) == launched


@pytest.mark.parametrize("trouble", [m.Failing(traceback="reset by peer", broken=0), m.Exited(code=-6)])
@pytest.mark.parametrize(("cause", "failures"), [("silence", 0), ("notice", 0), (None, 1)])
def test_trouble_is_a_failure_only_if_no_loss_or_notice_explains_it(trouble, cause, failures):
    driver = running()
    driver.hear(trouble, 1)
    if cause == "notice":
        driver.hear(m.NoticeReport(seconds_left=30), 2)
    driver.wait(5, silent=[2] * (cause == "silence"))
    assert (driver.state.failures, driver.state.restarts) == (failures, 1)


@pytest.mark.parametrize("first", [events.Tick(), events.Received(1, m.Warm()), events.DriverRestarted()])
def test_trouble_is_not_judged_by_time_in_which_the_driver_did_not_listen(first):
    driver = running()
    driver.wait(0.1)
    driver.hear(m.Failing(traceback="reset by peer", broken=0), 1)
    driver.now += 10
    driver(first)
    driver.wait(5, silent=[2])
    assert (driver.state.failures, driver.state.restarts) == (0, 1)


def save(driver, paths_by_worker, upload=True):
    """Answers the capture that is open, or else brings one about."""
    if not driver.state.mode.round:
        driver.hear(m.Activity(state="settled"), 1)
    number = driver.state.mode.rounds
    for worker in (1, 2):
        paths = paths_by_worker.get(worker, ())
        driver.hear(
            m.Captured(number=number, whole=True, changed=bool(paths), saved=paths, has_save=bool(paths)), worker
        )
    for worker in paths_by_worker if upload else ():
        driver.hear(m.Uploaded(number=number, files=(worker, number)), worker)


def test_a_budget_waits_for_as_long_an_upload_as_the_script_has_had():
    driver = running(budget=1)
    save(driver, {1: ("model.pt",)}, upload=False)
    driver.wait(100)
    driver.hear(m.Uploaded(number=driver.state.mode.rounds, files=(1, 1)), 1)
    driver(events.SpendSeen(Spending(known=1)))
    driver.wait(290)
    assert driver.status.state == "stopping"
    driver.wait(11)
    assert driver.status.state == "cancelled"


@pytest.mark.parametrize("mid_save", [False, True])
def test_a_smaller_save_on_sigterm_counts_but_half_of_an_interrupted_one_does_not(mid_save):
    driver = running()
    save(driver, {1: ("last",), 2: ("other",)})
    if mid_save:
        save(driver, {1: ("last",)})
    driver.hear(m.NoticeReport(seconds_left=5), 2)
    assert bool(driver.sent(m.Terminate)) != mid_save
    driver.wait(2.5)
    driver.hear(m.Exited(code=143), 1, 2)
    save(driver, {} if mid_save else {1: ("last",)})
    assert sum(commit.version.has_save for commit in driver.did(actions.CommitVersion)) == 2 - mid_save


@pytest.mark.parametrize("steps", [(9,), (9, 10)])
def test_a_slow_ranks_part_is_not_taken_for_its_part_of_the_next_save(steps):
    driver = running()
    save(driver, {1: ("step-4/rank0.pt",), 2: ("step-4/rank1.pt",)})
    save(driver, {1: ("step-8/rank0.pt",)})
    quick, slow = ([f"step-{step}/rank{rank}.pt" for step in steps] for rank in (0, 1))
    save(driver, {1: quick, 2: ("step-8/rank1.pt", *slow[:-1])})
    save(driver, {2: slow[-1:]})
    stored = [[last for _, last in commit.tree.spans.values()] for commit in driver.did(actions.CommitVersion)]
    assert stored == [[1, 1], [3, 4]], "Each version ends at these captures of the two nodes."


def saves_stored(driver):
    return sum(commit.version.has_save for commit in driver.did(actions.CommitVersion))


@pytest.mark.parametrize("first", [events.Tick(), events.DriverRestarted()])
def test_half_a_save_is_not_overdue_for_time_in_which_the_driver_did_not_listen(first):
    driver = running()
    driver.wait(0.1)
    save(driver, {1: ("step-4/rank0.pt",)})
    driver.now += 15
    driver(first)
    assert saves_stored(driver) == 0
    save(driver, {2: ("step-4/rank1.pt",)})
    assert saves_stored(driver) == 1


def test_a_sharded_save_is_not_stored_if_sigterm_ended_a_rank_before_its_part():
    driver = running()
    driver.hear(m.NoticeReport(seconds_left=100), 2)
    driver.hear(m.Exited(code=-15), 1)
    driver.hear(m.Exited(code=0), 2)
    save(driver, {2: ("step-4/rank1.pt",)})
    assert (saves_stored(driver), driver.state.restarts) == (0, 1)


def test_the_last_failure_waits_for_a_save_that_is_on_its_way():
    driver = running(max_failures=0)
    save(driver, {1: ("last",)}, upload=False)
    driver.hear(m.Failing(traceback="a bug", broken=None), 1)
    driver.wait(10)
    assert not driver.state.outcome
    driver.hear(m.Uploaded(number=driver.state.mode.rounds, files=(1, 1)), 1)
    for commit in driver.did(actions.CommitVersion):
        driver(events.VersionCommitted(commit))
    assert driver.state.outcome[0] == "failed"


def test_a_notice_before_init_restarts_the_scripts_and_is_no_failure():
    driver = running("abc")
    driver.hear(m.NoticeReport(seconds_left=100), 3)
    driver.hear(m.Exited(code=-15), 2)
    driver.hear(m.Initialized(), 1)
    driver.hear(m.Exited(code=-9), 1)
    driver.hear(READY, 1, 2)
    assert (driver.state.failures, driver.members) == (0, [1, 2])


def test_what_a_rank_left_as_it_died_in_mid_write_is_not_stored():
    driver = running()
    driver.hear(m.NoticeReport(seconds_left=100), 2)
    driver.hear(m.Exited(code=0), 1)
    driver.hear(m.Exited(code=-15, tidy=False), 2)
    driver.hear(m.Captured(number=driver.state.mode.rounds, whole=True, changed=True), 1, 2)
    assert not driver.sent(m.Verdict)[-1][1].accepted
    answer_sync(driver)
    assert world_sizes(driver) == [2, 1]


def test_a_script_that_makes_no_save_is_warned_of():
    driver = running()
    driver.wait(601)
    assert "has made no save in 10 minutes" in driver.did(actions.Record)[-1].text


def restart(driver, seconds=1, save_found=None, **first_step):
    """The script trains, is killed, and begins again."""
    driver.wait(seconds)
    driver.hear(m.Exited(code=-9), *driver.state.mode.group.agents)
    driver.state.mode.group.latest_save = save_found
    driver.hear(m.FirstStep(**{"weights": 1, "loaded_a_save": False} | first_step), 1)


@pytest.mark.parametrize("first_step", [{"weights": 1, "loaded_a_save": True}, {"weights": 2, "loaded_a_save": False}])
def test_a_script_that_ignores_its_save_is_not_grown_and_fails_at_its_third_restart(first_step):
    driver = running("a")
    driver.hear(m.FirstStep(weights=1, loaded_a_save=False), 1)
    restart(driver, save_found="last.pt", **first_step)
    driver.hear(m.Warm(), *add(driver, "b"))
    driver.wait(70)
    assert (driver.sent(m.Terminate), driver.state.outcome) == ([], None)
    for _ in range(2):
        restart(driver, save_found="last.pt", **first_step)
    assert driver.state.outcome[0] == "failed"
    assert "It had last.pt" in driver.state.outcome[1] and "--resume-args" in driver.state.outcome[1]


def test_one_restart_from_zero_is_enough_if_it_would_overwrite_a_long_runs_save():
    driver = running("a")
    driver.hear(m.FirstStep(weights=1, loaded_a_save=False), 1)
    restart(driver, seconds=610, save_found="last.pt")
    assert "from step 0 once, which has cost 610 s" in driver.state.outcome[1]


def test_a_script_that_resumes_may_restart_without_limit():
    driver = running("a")
    driver.hear(m.FirstStep(weights=1, loaded_a_save=False), 1)
    for weights in (1, 1, 2, 2, 2, 3):
        restart(driver, weights=weights, loaded_a_save=weights > 1)
    assert driver.state.outcome is None


@pytest.mark.parametrize(("workers", "launched"), [({}, [3, 2]), ({"min_workers": 3, "max_workers": 3}, [3, 2])])
def test_a_script_runs_only_at_the_world_sizes_that_suit_it(workers, launched):
    driver = running("abc", **workers)
    driver.hear(m.WorldSizes(sizes=(1, 2, 4), reason="its groups must stay whole"), 1)
    driver.hear(m.Exited(code=-9), 1, 2, 3)
    assert (world_sizes(driver), driver.state.failures) == (launched, 0)
