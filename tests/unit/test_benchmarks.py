"""The benchmark's arithmetic, on histories whose answers are known."""

import itertools
import json
import random
import statistics

import pytest

from autoscaler.trace import BadTrace, Trace
from benchmarks import history, report, runs, windows
from benchmarks.history import Life, Steady, Step, Stretch
from benchmarks.jobs.workload import Workload
from benchmarks.results import Results


def steps(start, first, count, world_size, seconds):
    return [Step(start + seconds * (n + 1), first + n, world_size, 24) for n in range(count)]


def life_of(*times):
    """A node whose steps have these world sizes and take these times."""
    ends = itertools.accumulate(seconds for _, seconds in times)
    return Life(0, steps=[Step(end, n, size, 24) for n, (end, (size, _)) in enumerate(zip(ends, times, strict=True))])


def steady(began, ended, world_size, step, deviation=0):
    return Steady(began, ended, world_size, step, deviation)


def test_an_event_costs_every_slow_step_of_its_span_at_the_world_size_in_effect():
    # A notice at 10.5 s brings a checkpoint, two slowed steps and then the resize. The last slow step is after it.
    life = life_of(*[(3, 1)] * 9, (3, 1), (3, 1.25), (3, 1.125), (3, 1.125), (3, 1), (2, 2), (2, 1.5), (2, 9))
    cost = history.cost(life, 10.5, 18, [steady(4, 10, 3, 1), steady(18, 24, 2, 1.5)])
    assert cost == (0.25 + 0.125 + 0.125 + 0.5, 0, 0)


def test_going_back_to_a_checkpoint_costs_the_steps_to_redo_even_if_the_span_ends_before_they_are():
    life = Life(0, steps=steps(0, 0, 20, 3, 1) + steps(27, 10, 20, 2, 1.5))
    assert history.cost(life, 20.5, 33, [steady(14, 20, 3, 1), steady(33, 39, 2, 1.5)])[:2] == (7 + 10 * 1.5, 10)


def test_a_machine_that_slows_down_evenly_costs_nothing():
    life = life_of(*[(3, 1 + n / 200) for n in range(60)])
    early, late = (Life(0, steps=life.steps[:count]) for count in (13, 60))
    steadies = [history.find_steady(each, 3, since=0, calm=1, seconds=9) for each in (early, late)]
    assert history.cost(life, steadies[0].ended, steadies[1].began, steadies).seconds == pytest.approx(0, abs=0.15)
    assert history.cost(life, steadies[0].ended, steadies[1].began, steadies[:1]).seconds > 4


def test_the_noise_of_a_cost_is_what_an_undisturbed_span_scatters_by():
    chance, costs = random.Random(0), []
    for _ in range(200):
        life = life_of(*[(3, chance.gauss(1, 0.1)) for _ in range(63)])
        before = history.find_steady(Life(0, steps=life.steps[:23]), 3, since=0, calm=0, seconds=19)
        costs.append(history.cost(life, before.ended, life.steps[-1].ended, [before]))
    assert statistics.median(cost.seconds for cost in costs) == pytest.approx(0, abs=0.25)
    scatter = statistics.stdev(cost.seconds for cost in costs)
    assert statistics.median(cost.noise for cost in costs) == pytest.approx(scatter, rel=0.15)


def test_steps_are_steady_only_after_a_calm_of_unbroken_steps_at_the_world_size():
    life = Life(0, steps=steps(0, 0, 20, 2, 1))
    assert history.find_steady(life, 2, since=11, calm=3, seconds=6) == steady(14, 20, 2, 1)
    assert not history.find_steady(life, 2, since=11.5, calm=3, seconds=6)
    assert not history.find_steady(life, 3, since=5, calm=3, seconds=6)
    life.steps += steps(30, 15, 9, 2, 1)
    assert not history.find_steady(life, 2, since=5, calm=3, seconds=6)


def test_the_median_step_leaves_out_a_save_and_the_steps_around_the_span():
    life = life_of(*[(3, 9)] * 5, (3, 1), (3, 4), (3, 1), *[(3, 9)] * 5)
    assert history.median_step(life, steady(45, 51, 3, 2)) == 1


def test_goodput_is_whole_when_nothing_is_lost():
    alone, together = steps(10, 0, 20, 1, 2), steps(50, 20, 51, 2, 1)
    first, second = Life(0, ready=10, steps=alone + together), Life(30, ready=50, steps=together)
    assert history.trained([first, second], [Stretch(0, 100)]) == (70 * 24, 1)


def test_pauses_and_steps_that_are_redone_do_not_count_even_if_they_were_first_taken_before_the_start():
    before = steps(0, 0, 40, 2, 1)
    lives = [Life(0, ready=0, steps=before + steps(50, 30, 26, 1, 2)), Life(0, ready=0, lost=40, steps=before)]
    assert history.trained(lives, [Stretch(0, 100)]) == (55 * 24, 110 / 140)
    assert history.trained(lives, [Stretch(40, 100)]) == (15 * 24, 30 / 60)


def test_steps_that_turn_out_after_the_end_to_have_been_lost_do_not_count():
    lost, successor = Life(0, ready=0, lost=40, steps=steps(0, 0, 40, 1, 1)), Life(60, 70, steps=steps(70, 29, 1, 1, 1))
    assert history.trained([lost, successor], [Stretch(0, 60)]) == (30 * 24, 30 / 40)


def test_skipping_steady_time_gives_what_running_through_it_gives():
    def lives(count):
        return [Life(0, ready=0, steps=steps(10, 0, count, 2, 0.5))] * 2

    skipping = [Stretch(0, 30, 70, like=steady(20, 30, 2, 0.5)), Stretch(30, 30, 500)]
    assert history.trained(lives(41), skipping) == history.trained(lives(181), [Stretch(0, 100)]) == (180 * 24, 0.9)


def test_the_machines_speed_is_compared_within_each_world_size():
    times = [(2, 1)] * 61 + [(2, 2)] * 60 + [(2, 0.5)] * 60 + [(3, 7)] * 31
    assert history.speed_quartiles([life_of(*times)]) == (0.75, 1.5)
    assert history.speed_quartiles([life_of(*times[:9])]) == (1, 1)


def test_a_window_pays_for_each_boot_and_never_starts_a_node_that_is_gone_by_then():
    window = windows.plan("busy", Trace(300, (1, 1, 0, 1, 1, 1, 0, 2, 2, 2, 3)))
    assert window.changes == (
        (150, "add", 0, 0),
        (168, "warn", 0, 12),
        (180, "kill", 0, 0),
        (270, "add", 1, 0),
        (270, "add", 2, 0),
    )
    assert (window.ends, window.paid) == ([168, 180, 270, 270, 330], 14 * 30)


def test_a_drop_takes_a_running_node_before_one_that_is_booting():
    window = windows.plan("busy", Trace(300, (1, 1, 6, 5, 5)))
    assert [change[:3] for change in window.changes[:3]] == [(60, "add", 0), (78, "warn", 0), (90, "kill", 0)]


def test_the_systems_take_each_part_in_turn_and_only_the_parts_that_they_can():
    chosen = runs.choose(
        ["warned", "killed", "large", "step"], ["ray-train-torchft", "torchft", "ours"], 2, Workload(), []
    )
    assert [run.name for run in chosen] == [
        *("ours-killed-warned", "torchft-killed-warned", "ray-train-torchft-killed"),
        *("ours-large", "torchft-large", "step"),
    ]
    assert [work.state_bytes for work, _ in runs.LARGE.values()] == pytest.approx([1e9, 1e9], rel=0.01)


def test_a_window_holds_both_of_its_ticks_and_a_bad_one_is_refused(tmp_path):
    (file := tmp_path / "a: b.json").write_text(json.dumps({"metadata": {"gap_seconds": 600}, "data": [0, 1, 2, 9]}))
    window = windows.read_window(f"{file}: 1 - 2", most_nodes=6)
    assert (window.name, window.seconds) == ("a: b:1-2", 120)
    for ticks, cause in [
        ("", "FIRST-LAST"),
        ("2-1", "0-3"),
        ("1-4", "0-3"),
        ("0-0", "at 0"),
        ("1-3", "at 9"),
        ("1-1", "boot"),
    ]:
        with pytest.raises(BadTrace, match=cause):
            windows.read_window(f"{file}:{ticks}", most_nodes=6)


def test_targets_are_judged_by_medians_and_never_without_the_peer():
    figures = {
        "cost, killed": {"ours": [0.1, 0.15, 9], "torchft": [1, 1, 2], "ours-unchanged": [1]},
        "cost, warned": {"ours": [0.1], "torchft": [1]},
        "noise, warned": {"ours": [0.2]},
        "cost, joins, 1 GB frozen": {"ours": [0.7]},
        "redone, killed, groups": {"ours": [0, 0, 1]},
        "upload": {"ours": [70], "boto3": [100]},
        "samples a paid second, won": {"ours": [22], "torchft": [20]},
        "samples a paid second, kills": {"ours": [20.5], "torchft": [20]},
    }
    results = Results(machine="", workload={}, figures=figures)
    verdicts = {target.title: report.verdict(target, results) for target in report.targets(results)}
    assert {
        title: verdict.removesuffix(" \u00d7") for title, verdict in verdicts.items() if verdict != "not measured"
    } == {
        "Samples for each paid node-second, a kill a minute": "**missed**: 1.02",
        "Samples for each paid node-second, trace won": "met: 1.1",
        "Node killed": "met: 0.15",
        "Node warned, with its checkpoint": "**missed**, within the noise: 0.1",
        "Node joins, 1 GB of which 0.9 is frozen": "**missed**",
        "Their finished steps that are redone": "**missed**",
        "Checkpoint upload": "**missed**: 0.7",
    }
    assert "| 0.15 s (0.1 to 9) | tuned torchft: 1 s (1 to 2) |" in report.markdown(results)
