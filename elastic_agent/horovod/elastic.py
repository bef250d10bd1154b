"""`hvd.elastic`: a training function that is entered again, in the same process, whenever the workers change."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from elastic_agent.integrations.horovod import sampler, world
from elastic_agent.integrations.horovod.elastic_run import ElasticRun, HostsUpdatedInterrupt
from elastic_agent.integrations.horovod.refusals import refuse_name
from elastic_agent.integrations.horovod.sampler import ElasticSampler
from elastic_agent.integrations.horovod.states import ObjectState, TorchState
from elastic_agent.protocol.errors import ElasticError, UsageError
from elastic_agent.recovery import agent_client

__all__ = ["ElasticSampler", "ObjectState", "TorchState", "run"]

T = TypeVar("T")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorates a function whose first argument is its state."""

    @functools.wraps(func)
    def call(state: ObjectState, *args: Any, **kwargs: Any) -> T:
        if not isinstance(state, ObjectState):
            raise UsageError(
                f"An hvd.elastic.run function takes a TorchState or ObjectState first, not a {type(state).__name__}."
            )
        if agent_client.current:
            raise UsageError(
                "A job may call one hvd.elastic.run function, once, and not elastic_agent.init() as well. "
                "Put all training in that call, and remove the decorator from functions that follow it."
            )
        world.end_set_up()
        if (client := agent_client.join()) is None:
            state.sync()
            return func(state, *args, **kwargs)
        return _through_generations(lambda: func(state, *args, **kwargs), state, client)

    return call


def _through_generations(function: Callable[[], T], state: ObjectState, client: agent_client.AgentClient) -> T:
    samplers = sampler.samplers_for_this_rank()
    elastic_run = ElasticRun(state._committed, client)
    while True:
        elastic_run.regroup()
        try:
            reset = elastic_run.enter()
            returned = state._committed.returned
            if returned is None:
                elastic_run.sync_boundary(committed=True)  # The generation may exist only to save before a halt.
            if reset:
                for each in samplers:
                    sampler.aim_at_this_rank(each)
                state.on_reset()
            if returned is None:
                return _to_the_end(function, state, elastic_run)
            elastic_run.end(final=None)
            value: T = returned[0]
            return value
        except HostsUpdatedInterrupt:
            continue
        except Exception as error:
            # Code between the script and the collective may have turned PeerLost into anything.
            if isinstance(error, ElasticError) or not elastic_run.broken:
                raise


def _to_the_end(function: Callable[[], T], state: ObjectState, elastic_run: ElasticRun) -> T:
    elastic_run.before_function()
    alone, state._sync_boundary = state._sync_boundary, elastic_run.sync_boundary
    try:
        value = function()
    except SystemExit as ending:
        if not ending.code:
            elastic_run.store_final(None)
        raise
    finally:
        state._sync_boundary = alone
    elastic_run.store_final((value,))
    return value


def __getattr__(name: str) -> NoReturn:
    refuse_name("hvd.elastic", name)
