from elastic_agent.control import actions
from elastic_agent.protocol import messages as m
from elastic_agent.telemetry.metric_history import MetricHistory
from tests.unit.control.test_control import READY, Driver, node


def test_a_newcomer_that_is_heard_first_hides_no_earlier_step():
    def log(worker, step):
        driver.hear(logged := m.Logged(rows=(m.Row(step=step, values={"loss": 1.0}),)), worker)
        history.extend(metric_history.note_logged(driver.state, driver.state.agents[worker], logged, 0))

    driver, metric_history, history = Driver(node("a")).train(1), MetricHistory(), []
    driver.see(node("a"), node("b"))
    driver.greet(2)
    driver.hear(READY, 2)
    driver.hear(m.Entered(generation=2, step=14, source="peer"), 2)
    log(2, 15)
    log(1, 14)
    driver.hear(m.Entered(generation=2, step=14, source="kept"), 1)
    log(2, 16)
    assert [row.step for report in driver.did(actions.Report) for row in report.rows] == [14, 15, 16]
    assert [point.step for point in history] == [14, 15, 16]
