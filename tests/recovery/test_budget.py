"""A budget, with the real driver and workers, and prices that the test sets."""

import time

from autoscaler.billing import Billing, Instance, Product, Quote
from autoscaler.demand import Grant
from elastic_agent.driver import loop
from elastic_agent.jobstore.history import reader
from tests.jobs.recipe import Recipe
from tests.rig.story import Cue, wait_for

SPOT = Product("g6.xlarge", "us-east-1a")


def bill(stage, *changes):
    """A cent a second until the changes, and a dollar a second on demand."""
    quotes = {SPOT: Quote(((0, 36.0), *changes), time.time()), SPOT.on_demand: Quote(((0, 3600.0),))}
    stage.grant = Grant(billing=Billing(0, 1, time.time(), (Instance("i-1", "127.0.0.1", SPOT, 0),), quotes))


def test_a_budget_outlives_the_driver_loses_no_step_and_counts_on_in_the_next_run(stage, monkeypatch):
    def restart_the_driver(stage, visit):
        before = wait_for(lambda: stage.status().spend, "some spend")
        stage.scale(1, 1)  # Which writes the journal.
        stage.kill_driver()
        stage.restart_driver()
        assert stage.status().spend >= before
        wait_for(lambda: stage.status().spend > before, "more spend")

    def raise_the_price(stage, visit):
        bill(stage, (time.time(), 1800.0))
        return "await an order to save"

    monkeypatch.setattr(loop, "_METER_EVERY", 0)
    bill(stage)
    cues = Cue(restart_the_driver, step=2), Cue(raise_the_price, at="after", step=4)
    first = stage.train(Recipe(), *cues, nodes="a", budget=50)
    assert (first.state, first.step, first.checkpoint_step) == ("cancelled", 5, 5)
    assert "budget of $50.00 is used up" in first.reason
    assert 0 < first.spend < min(50, first.on_demand_spend)

    bill(stage)
    second = stage.train(Recipe(), nodes="a", budget=500)
    stage.assert_matches_plain_pytorch()
    assert stage.trace.rows()[0]["step"] == 5
    assert second.spend > first.spend and second.on_demand_spend > first.on_demand_spend
    assert list(reader.read_timeline(stage.storage, print).runs.values()) == [first, second]
