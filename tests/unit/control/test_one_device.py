"""A bitwise job keeps to one kind of device."""

import dataclasses

import pytest

from elastic_agent.control import actions, events, placement
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.arithmetic import Arithmetic, Pin
from elastic_agent.protocol.batches import DataDigest
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import Start
from tests.unit.control.test_control import READY, Driver, node


def gpu(name, model):
    return dataclasses.replace(node(name, 4, 1), gpu_model=model)


def arithmetic(model, version="2.13"):
    return Arithmetic(device=f"the {model}", settings={"torch": version})


def set_up(driver, worker, bitwise, **more):
    if new := [agent.id for agent in driver.state.agents.values() if not agent.hello]:
        driver.greet(*new)
        driver.hear(m.Initialized(), *new)
    driver.hear(READY.model_copy(update={"bitwise": bitwise, **more}), worker)


def resumed(*nodes, revision):
    driver = Driver(*nodes, revision=revision)
    driver.state.pin = Pin(arithmetic=arithmetic("A10G"), gpu_model="A10G", revision="same")
    return driver


def said(driver):
    return "\n".join(record.text for record in driver.did(actions.Record))


def wanted(driver):
    return placement.demand(driver.state, driver.now).gpu_model


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (arithmetic("L4"), "it has the L4, not the A10G"),
        (arithmetic("A10G", "2.12"), "torch is 2.12, not 2.13"),
        (None, "only some workers' scripts ask for it"),
    ],
)
def test_the_first_worker_decides_and_one_that_differs_is_refused(other, difference):
    driver = Driver(gpu("a", "A10G"), gpu("b", None), gpu("c", "A10G"))
    assert wanted(driver) is None
    for worker, kind in enumerate([arithmetic("A10G"), other, arithmetic("A10G")], 1):
        set_up(driver, worker, kind)
    driver.wait(1)
    assert (driver.members, wanted(driver), driver.status.pin.gpu_model) == ([1, 3], "A10G", "A10G")
    assert f"is refused, since the job is bitwise and {difference}." in said(driver)
    assert len(driver.did(actions.StartAgent)) == 3


def test_data_that_differs_only_by_rounding_is_refused_too():
    driver = Driver(node("a"), node("b"))
    for worker in (1, 2):
        set_up(driver, worker, arithmetic("CPU"), data=DataDigest(exact="", sums=(1 + worker * 1e-7,)))
    assert "its samples differ in their last bits" in said(driver) and [*driver.state.agents] == [1]


def test_a_resume_keeps_to_the_model_unless_its_script_has_turned_bitwise_off():
    assert wanted(resumed(revision="same")) == "A10G"
    still, off = (resumed(gpu("a", "L4"), revision="edited") for _ in range(2))
    assert wanted(still) is None
    set_up(still, 1, arithmetic("L4"))
    assert (wanted(still), still.state.outcome, still.state.agents) == ("A10G", None, {})
    still(events.NodesSeen((gpu("b", "A10G"),)))
    set_up(still, 2, arithmetic("A10G", "2.14"))
    assert still.members == [2]
    assert "In this run torch is 2.14, not 2.13" in said(still)
    set_up(off, 1, None)
    assert (off.members, wanted(off), off.status.pin) == ([1], None, None)
    assert "turns bitwise off" in said(off)


@pytest.mark.parametrize("start", [None, Start(job="old", step=4)])
def test_only_a_jobs_own_earlier_steps_are_said_to_be_summed_in_any_order(start):
    driver = Driver(node("a"), start_from=start)
    driver.greet(1)
    driver.hear(m.Initialized(), 1)
    driver.state.files.checkpoint = CheckpointId(run=0, generation=1, step=4)
    set_up(driver, 1, arithmetic("CPU"))
    assert "The job is bitwise" in said(driver) and ("turns bitwise on" in said(driver)) == (start is None)
