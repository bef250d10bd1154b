"""`hvd.elastic`: a training function that is entered again, in the same process, whenever the workers change."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from elastic_agent.integrations.horovod import sampler, world
from elastic_agent.integrations.horovod.generations import ElasticRun, HostsUpdatedInterrupt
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
        if (driver := agent_client.join()) is None:
            state.sync()
            return func(state, *args, **kwargs)
        return _through_generations(lambda: func(state, *args, **kwargs), state, driver)

    return call


def _through_generations(function: Callable[[], T], state: ObjectState, driver: agent_client.AgentClient) -> T:
    samplers = sampler.samplers_for_this_rank()
    generations = ElasticRun(state._ledger, driver)
    while True:
        try:
            reset = generations.enter()
            returned = state._ledger.returned
            if returned is None:
                generations.vote(committed=True)  # The generation may exist only to save before a halt.
            if reset:
                for each in samplers:
                    sampler.aim_at_this_rank(each)
                state.on_reset()
            if returned is None:
                return _to_the_end(function, state, generations)
            generations.end(saved=None)
            value: T = returned[0]
            return value
        except HostsUpdatedInterrupt:
            continue
        except Exception as error:
            # Code between the script and the collective may have turned PeerLost into anything.
            if isinstance(error, ElasticError) or not generations.broken:
                raise


def _to_the_end(function: Callable[[], T], state: ObjectState, generations: ElasticRun) -> T:
    generations.before_function()
    alone, state._vote = state._vote, generations.vote
    try:
        value = function()
    except SystemExit as ending:
        if not ending.code:
            generations.store_final(None)
        raise
    finally:
        state._vote = alone
    generations.store_final((value,))
    return value


def __getattr__(name: str) -> NoReturn:
    refuse_name("hvd.elastic", name)
