"""Has one agent resolve and install the job's packages, and then has every other node install the same versions."""

from __future__ import annotations

from elastic_agent.control.actions import StoreLock
from elastic_agent.control.context import Context
from elastic_agent.control.preparing import needs
from elastic_agent.control.state import Agent, Need, Packages, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.packages import PackageLock

MOST_FAILURES = 4
PAUSE_AFTER_FAILURE = 30.0
_EXCLUDED_FOR = 1800.0


def order_installs(context: Context) -> None:
    if not (packages := context.state.packages):
        return
    waiting = needs.waiting_for(context.state, Need.PACKAGES)
    due = [agent for agent in (waiting if packages.settled else waiting[:1]) if agent.installing is None]
    if packages.settled or all(agent.installing is None for agent in waiting):
        context.send(due, m.Install(lines=packages.lines, lock=packages.lock, settled=packages.settled))
        for agent in due:
            agent.installing = ""


def room(state: State) -> int:
    """How many agents the job may have. Once installs keep failing, it pays for no node that it can do without."""
    if state.packages and state.packages.failures >= MOST_FAILURES:
        return min(state.most_workers, max(state.fewest_workers, needs.prepared(state)))
    return state.most_workers


def hear(context: Context, agent: Agent, message: m.Installing | m.Installed | m.InstallFailed) -> None:
    packages = context.state.packages
    assert packages
    match message:
        case m.Installing():
            agent.installing = message.doing
        case m.Installed():
            if not packages.settled:
                _settle(context, packages, message)
            count = f"{message.count} installed" if message.count else "it had them all"
            context.warn_once(f"Node {agent.node.address} has the packages of {packages.source} ({count}).", "info")
            packages.failures = 0
            agent.warm &= message.count is None  # Its spare process has been replaced.
            needs.meet(context, agent, Need.PACKAGES)
        case m.InstallFailed():
            _fail(context, packages, agent, message.reason)


def note_loss(context: Context, agent: Agent, cause: str) -> None:
    """A build that takes all of a node's memory kills the agent, which then cannot report the failure."""
    packages = context.state.packages
    was_installing = Need.PACKAGES in agent.needs and agent.installing is not None
    if packages and was_installing and agent.node.id not in context.state.notices:
        _count_failure(context, packages)
        if packages.failures >= MOST_FAILURES:
            reason = f"Workers keep being lost in mid-install: {cause}. A build may be using up the node's memory."
            _fail(context, packages, agent, reason)


def _fail(context: Context, packages: Packages, agent: Agent, reason: str) -> None:
    text = f"Node {agent.node.address} cannot install the packages of {packages.source}.\n{reason}"
    if packages.settled:
        _try_again(context, packages, agent, text)
    elif packages.optional:
        _go_on_without(context, text)
    else:
        context.finish("failed", text)


def _count_failure(context: Context, packages: Packages) -> None:
    if context.now >= packages.failed_at + PAUSE_AFTER_FAILURE:  # Nodes that fail together count once.
        packages.failures, packages.failed_at = packages.failures + 1, context.now


def _settle(context: Context, packages: Packages, report: m.Installed) -> None:
    if report.unmet:
        context.record(
            "warning",
            f"The nodes' torch and Ray stay as they are, and elastic-train must run. So unlike {packages.source}, "
            f"the job has {', '.join(report.unmet)}.",
        )
    if not packages.lock or (report.lock.request, report.lock.pins) != (packages.lock.request, packages.lock.pins):
        context.actions.append(StoreLock(report.lock))
        if packages.lock and (changed := _changes(packages.lock, report.lock)):
            context.record("resume", f"The requirements or the nodes have changed, so the job now has {changed}.")
    packages.lock, packages.settled = report.lock, True


def _changes(old: PackageLock, new: PackageLock) -> str:
    return ", ".join(pin for pin in new.pins if pin not in old.pins)


def _go_on_without(context: Context, text: str) -> None:
    """Nobody asked for these packages, and the script may not need them."""
    state = context.state
    context.record("warning", f"{text}\nThe script runs without them. To skip this, give --requirements none.")
    state.packages, state.not_installed = None, text
    for agent in needs.waiting_for(state, Need.PACKAGES):
        needs.meet(context, agent, Need.PACKAGES)


def _try_again(context: Context, packages: Packages, agent: Agent, text: str) -> None:
    """Another node has installed the same, so the cause may pass, or lie with this node."""
    state, node = context.state, agent.node.id
    _count_failure(context, packages)
    needed, last = needs.prepared(state) < state.fewest_workers, packages.failures >= MOST_FAILURES
    if needed and last:
        return context.finish("failed", text)
    if last:
        outcome = f"That has failed {MOST_FAILURES} times in a row, so the job goes on with the workers that it has."
    elif node in packages.failed_nodes and not needed:
        outcome = "The job takes another node instead."
        state.excluded_until[node] = context.now + _EXCLUDED_FOR
    else:
        outcome = f"It is tried again in {PAUSE_AFTER_FAILURE:g} s."
    packages.failed_nodes.add(node)
    context.record("warning", f"{text}\n{outcome}")
    needs.give_up_node(context, node, PAUSE_AFTER_FAILURE)
