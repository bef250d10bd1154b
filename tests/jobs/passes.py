"""`passes.py KIND STEPS [shard]` makes several passes over each step.

The point "between" comes after a step's first pass, and "later" in each micro-batch of the passes after it.
"""

import sys

import passes_recipe as recipe
import torch
from points import add_points_inside_the_library, point, trace, where
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import TensorDataset

import elastic_agent

add_points_inside_the_library()
job = elastic_agent.init()
data, modules, optimizer, critic_optimizer = recipe.build()
if "shard" in sys.argv:
    job.shard(modules.model), job.shard(modules.critic)
    optimizer = torch.optim.Adam(modules.model.parameters(), 0.01)
else:
    job.replicate(modules)
job.track(**modules, optimizer=optimizer, critic_optimizer=critic_optimizer)


def gan(step):
    for x, y in step:
        step.backward(recipe.critic_loss(modules, x, y))
    critic_optimizer.step()
    yield step.loss
    point("between")
    for x, y in step:
        point("later")
        step.backward(recipe.generator_loss(modules, x, y))
    optimizer.step()
    yield step.loss


def sam(step):
    parameters = list(modules.model.parameters())
    for x, y in step:
        step.backward(-recipe.log_likelihood(modules, x, y).mean())
        x.zero_()  # The next pass must not see this.
    yield step.loss
    ascent = [each.grad for each in parameters]  # The next pass must not overwrite these.
    recipe.move(parameters, ascent, 0.05)
    point("between")
    for x, y in step:
        point("later")
        step.backward(-recipe.log_likelihood(modules, x, y).mean())
    recipe.move(parameters, ascent, -0.05)
    optimizer.step()
    yield step.loss


def ppo(step):
    with torch.no_grad():
        old = step.gather(lambda batch: (point("gathering"), recipe.log_likelihood(modules, *batch))[1])
    advantage, seen = old.mean() - old, []
    while len(seen) < 2 or (len(seen) < 4 and seen[-1] < seen[-2]):
        for x, y in step:
            if seen:
                point("later")
            step.backward(recipe.policy_loss(modules, x, y, old[step.rows], advantage[step.rows]))
        optimizer.step()
        seen.append(step.loss)
    return seen


def contrastive(step):
    def embed(batch):
        point(place)
        return recipe.embed(modules, *batch)

    place = "gathering"
    one, other, labels = step.gather(embed)
    point("between")
    place = "later"
    step.backward(recipe.contrastive_loss(modules, one, other, labels))
    optimizer.step()
    yield step.loss


kind = {each.__name__: each for each in (gan, sam, ppo, contrastive)}[sys.argv[1]]
sizes = {"global_batch": recipe.GLOBAL_BATCH, "micro_batch": recipe.MICRO_BATCH, "total": int(sys.argv[2])}
for step in job.steps(TensorDataset(*data), shuffle=False, num_workers=int(kind is sam), **sizes):
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    point("before")
    losses = list(kind(step))
    trace(step=step.index, attempt=step.attempt, rank=job.rank, world_size=job.world_size, losses=losses)
    if point("after") == "stop":
        job.stop()

weights = get_model_state_dict(modules, options=StateDictOptions(full_state_dict=True))
if job.rank == 0:
    torch.save(weights, job.output_dir / "result.pt")
