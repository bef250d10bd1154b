import json
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from autoscaler.trace import Trace
from autoscaler.zones import IN_PLACE_FOR
from elastic_agent.cli.commands.simulate import simulate
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.simulator.comparison import compare
from elastic_agent.simulator.scenario import Delays, Scenario
from elastic_agent.simulator.simulation import Simulation

DELAYS = Delays(stall=1, resize=0.5, pause=0, save=5, restore=20, boot=60, set_up=10)


def scenario(*nodes, **changes):
    usual = Scenario((Trace(600, nodes),), 120, DELAYS, 4, None, None, 1, max(nodes), checkpoint_every=200)
    return replace(usual, **changes)


@pytest.fixture
def command(tmp_path):
    def command(*options, nodes=(2, 2, 0, 2)):
        (file := tmp_path / "trace.json").write_text(json.dumps({"metadata": {"gap_seconds": 600}, "data": nodes}))
        (app := typer.Typer()).command()(simulate)
        return CliRunner().invoke(app, [str(file), *options], catch_exceptions=False).output

    return command


@pytest.mark.parametrize(("workers", "micro_batches", "step"), [(4, None, 1), (3, 4, 2), (16, None, 0.25)])
def test_an_undisturbed_job_takes_its_start_its_steps_and_its_last_save(workers, micro_batches, step):
    for result in compare(scenario(workers, steps=1000, micro_batches=micro_batches, on_demand_after=300)).values():
        seconds = 60 + 10 + 1 + 1000 * step + 5
        assert result.seconds == pytest.approx(seconds)
        assert result.goodput == pytest.approx(4000 / (workers * (seconds - 70)))
        assert result.paid_share == pytest.approx(4000 / (workers * seconds))
        assert result.cost((3600,), 3600) == pytest.approx(workers * seconds)


def test_losing_every_node_costs_the_steps_since_the_last_checkpoint_only_without_a_notice():
    warned, unwarned = (Simulation(scenario(4, 0, 4, notice=notice)).run() for notice in (120, 0))
    after = 600 - 60 - 10 - 20
    assert (warned.preemptions, warned.restores) == (unwarned.preemptions, unwarned.restores) == (4, 1)
    # The driver halts in time for two steps and two saves, with 10 s in hand.
    assert warned.steps - after == pytest.approx(600 - 71 - (2 + 2 * 6 + 10), abs=2)
    assert unwarned.steps - after == pytest.approx(400, abs=2)


def test_the_fallback_holds_the_minimum_after_its_delay_and_gives_it_back():
    results = compare(scenario(4, 0, 0, 4, 4, 4, fewest=2, on_demand_after=300))
    assert results["on_demand"].seconds < results["fallback"].seconds < results["spot"].seconds
    assert results["spot"].on_demand == results["on_demand"].spot == 0
    # From 300 s after the notice until spot nodes are back, have started, and the idle timeout has passed.
    assert results["fallback"].on_demand == pytest.approx(2 * (1800 + 60 + 10 + 120 - (480 + 300)), abs=10)


@pytest.mark.parametrize("changes", [{}, {"fewest": 3, "on_demand_after": 45}, {"fewest": 2, "sizes": (2, 4, 10)}])
def test_asking_the_policies_far_more_often_changes_nothing(changes):
    busy = scenario(0, traces=(Trace(200, (3, 10, 4, 1, 0, 5, 2)),), most=10, notice=60, **changes)
    asked_often = Simulation(busy)
    for second in range(0, 1400, 2):
        asked_often.clock.at(second + 0.123, asked_often.survey if second % 20 == 0 else asked_often.tick)
    often, rarely = asked_often.run(), Simulation(busy).run()
    assert (often.steps, often.spot, often.on_demand) == pytest.approx((rarely.steps, rarely.spot, rarely.on_demand))


def in_zones(*zones, **changes):
    return scenario(*zones[0], traces=tuple(Trace(600, nodes) for nodes in zones), **{"most": 4} | changes)


def test_a_job_whose_zone_empties_goes_on_in_another_with_no_step_lost():
    """The simulation itself fails if one generation spans two zones."""
    moved, calm = (Simulation(in_zones(first, (4,) * 4)).run() for first in [(4, 4, 0, 0), (4,) * 4])
    assert (moved.moves, moved.restores, calm.moves) == (1, 1, 0)
    assert calm.steps - moved.steps == pytest.approx(DELAYS.save + DELAYS.restore, abs=2)


def test_the_cheapest_zone_that_has_nodes_is_chosen():
    result = Simulation(in_zones((4, 4), (4, 4), (0, 0), spot_prices=(3, 2, 1))).run()
    assert [bool(seconds) for seconds in result.spot_by_zone] == [False, True, False]


@pytest.mark.parametrize(("here", "there", "moves"), [(2, 4, 1), (3, 4, 0), (2, 2, 0)])
def test_a_job_that_can_train_moves_only_for_many_more_workers(here, there, moves):
    result = Simulation(in_zones((here,) * 72, (there,) * 72)).run()
    assert result.moves == moves
    # Trials that find too few nodes become rare.
    assert moves or result.spot_by_zone[1] < 0.03 * result.spot_by_zone[0]


def test_a_job_does_not_flap_between_zones_that_take_turns():
    result = Simulation(in_zones((4, 4, 1, 1) * 12, (1, 1, 4, 4) * 12)).run()
    assert 0 < result.moves <= 48 * 600 / IN_PLACE_FOR


def test_a_job_leaves_a_zone_that_cannot_hold_its_minimum():
    result = Simulation(in_zones((2,) * 3, (1,) * 3, (3,) * 3, fewest=3)).run()
    assert result.steps == pytest.approx((1800 - 71) * 3 / 4, abs=2)


def test_nodes_that_never_last_long_enough_do_not_finish():
    assert Simulation(scenario(1, *[0] * 50, steps=100, delays=replace(DELAYS, boot=700))).run().seconds is None


def test_a_cost_is_unknown_unless_every_price_that_it_needs_is_given(command):
    figures = json.loads(command("--json", "--spot-price", "2", "--on-demand-after", "0s"))
    assert figures["spot"]["cost"] == pytest.approx(2 * figures["spot"]["spot_hours"])
    assert figures["fallback"]["cost"] is figures["on_demand"]["cost"] is None
    assert command().count("unknown") == 3


def test_ticks_and_speed_choose_a_part_and_shorten_it(command):
    figures = json.loads(command("--json", "--ticks", "1:2", "--speed", "2", nodes=(0, 3, 3, 9)))
    assert (figures["spot"]["seconds"], figures["spot"]["spot_hours"]) == pytest.approx((600, 3 * 600 / 3600))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--ticks 2:9", "within 0:3"),
        ("--ticks 2:2", "never have more than 0"),
        ("--workers 3", "never has more than 2"),
        ("--workers 1:999", "Up to 256"),
        ("--work 99999h", "more than 366 days"),
        ("--work 5", "with its unit"),
        ("--spot-price 1 --spot-price 2", "once for each"),
        ("--spot-price nan", "price of 0 or more"),
        ("--micro-batches 1", "too few"),
        ("--boot 1h", "at most 15m"),
        ("--speed 100", "keep no step"),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, options, complaint):
    with pytest.raises(ElasticError, match=complaint):
        command(*options.split())
