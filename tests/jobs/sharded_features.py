"""Several small sharded jobs in one process. Each asserts for itself, and rank 0 saves the meta model's start."""

import copy
import io
import os
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import elastic_agent
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import standalone
from elastic_agent.training import job as job_module

group = standalone.launched_group()
standalone.launched_group = lambda: group  # torchrun's store serves one job.
DATA = torch.arange(7 * 4).view(7, 4) % 11


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.words.weight
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(6, 2, 5, 0.0, batch_first=True) for _ in range(2))
        self.register_buffer("offsets", torch.arange(4.0)[:, None], persistent=False)

    def forward(self, text, blocks=slice(None)):
        hidden = self.words(text)
        hidden = hidden + self.offsets.to(hidden)
        for block in self.blocks[blocks]:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return self.head(hidden)


def init(module):
    if isinstance(module, Language):
        module.offsets.copy_(torch.arange(4.0)[:, None])


def start(model, optimizer=torch.optim.SGD, total=2, **options):
    job_module._job = None
    job = elastic_agent.init()
    optimizer = optimizer(model.parameters(), lr=0.1)
    job.track(model=job.shard(model, **options), optimizer=optimizer)
    return job, optimizer, job.steps(DATA, global_batch=7, micro_batch=2, total=total, shuffle=False)


def on_meta():
    with torch.device("meta"):
        return Language()


def whole(model):
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in model.state_dict().items()
    }


def loss_of(model, text, **options):
    """Only some words count, and none in the last micro-batch."""
    labels = text.where(text > 5, -100).flatten()
    return nn.functional.cross_entropy(model(text, **options).flatten(0, 1).double(), labels), (labels >= 0).sum()


def train(model, optimizer, steps):
    for step in steps:
        for text in step:
            loss, words = loss_of(model, text)
            step.backward(loss, weight=words)
        optimizer.step()


def starts_from_meta():
    """Gives the first weights, having checked that no two blocks were ever whole at once."""
    model, wholes = on_meta(), []

    def watch(module):
        init(module)
        if module in model.blocks:
            assert all(earlier() is None for earlier in wholes)
            wholes.append(weakref.ref(module.linear1.weight.untyped_storage()))

    wrap = nn.TransformerEncoderLayer if group.size() > 1 else "blocks.1"
    job, _, steps = start(model, total=0, wrap=wrap, init=watch if group.size() > 1 else init)
    list(steps)
    assert model.head.weight is model.words.weight
    torch.save(whole(model), job.output_dir / "start.pt")


def matches_plain_pytorch(tolerance, dtype, **options):
    torch.manual_seed(0)
    plain = copy.deepcopy(model := Language().to(dtype))
    seen = set()
    model.head.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    kind = torch.optim.SGD if options else lambda *args, lr: torch.optim.Adagrad(*args, lr, initial_accumulator_value=1)
    train(model, *start(model, kind, wrap=model.blocks, **options)[1:])
    optimizer = kind(plain.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(plain, DATA)[0].backward()
        optimizer.step()
    torch.testing.assert_close(whole(model), plain.state_dict(), rtol=0, atol=tolerance)
    assert seen == {options.get("mixed_precision", dtype)}


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))


def set_up_goes_on_after_shard():
    """It swaps the head and reads its own pid. Then a layer thaws beside BatchNorm, in bfloat16, on a stream."""

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DATA)

    job_module._job = None
    job, origin = elastic_agent.init(), nn.Module()
    model = job.shard(small(), wrap="0", mixed_precision=torch.bfloat16)
    model[1] = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(6, 11))
    model.register_buffer("table", torch.arange(3, dtype=torch.int16))
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=1)
    origin.register_buffer("pid", torch.tensor(os.getpid()))
    job.track(model=model, optimizer=optimizer, origin=origin)
    for step in job.steps(Rows(), global_batch=7, micro_batch=2, total=2, shuffle=False):
        model[0].requires_grad_(step.index > 0)
        train(model, optimizer, [step])
        plain[0].requires_grad_(step.index > 0)
        plain.zero_grad()
        parts = [loss_of(plain, text) for text in DATA.split(2)]
        (sum(loss * words for loss, words in parts if words) / sum(words for _, words in parts)).backward()
        torch.optim.SGD(plain.parameters(), lr=1).step()
    torch.testing.assert_close(whole(model), plain.state_dict(), rtol=0, atol=0.02)
    assert group.sum(origin.pid) == group.size() * origin.pid


def init_reaches_every_module():
    """Also one in a unit that has nothing on the meta device, which here is the compiled root."""
    seen, model = [], torch.compile(small().to("meta"), backend="eager")
    list(start(model, total=0, wrap=[nn.Embedding, nn.Linear], init=seen.append)[2])
    assert set(seen) == set(model.modules())


def saves_whole_weights_or_none():
    plain, file = small(), io.BytesIO()
    list(start(model := small(), total=0)[2])
    best = copy.deepcopy(model.state_dict())
    if group.size() > 1:
        with pytest.raises(UsageError, match="only some of its rows"):
            torch.save(best, file)
    else:
        with pytest.warns(UserWarning, match="only with one worker"):
            torch.save(best, file)
        file.seek(0)
        torch.testing.assert_close(torch.load(file), plain.state_dict(), rtol=0, atol=0)


def refuses(text, inner=None, model=None, **options):
    model = model or Language()
    with pytest.raises(UsageError, match=text):
        job, _, steps = start(model, **options)
        for step in steps:
            for batch in step:
                inner(job, step, model, batch)


def skips_a_block(job, step, model, text):
    step.backward(loss_of(model, text, blocks=slice(job.rank == 0, None))[0])


def swaps_blocks_later(job, step, model, text):
    """The blocks have equal shapes, so FSDP itself mixes them up without a word."""
    step.backward(loss_of(model, text, blocks=slice(None, None, -1 if (step.index, job.rank) == (3, 0) else 1))[0])


def later_steps_wait_for_no_module():
    model, waits = Language(), []
    for step in start(model, total=3, wrap="blocks")[2]:
        for text in step:
            with mock.patch.object(group, "sum", wraps=group.sum) as summed:
                step.backward(loss_of(model, text)[0])
        waits.append(summed.call_count)
    assert waits[1] > 0 == waits[2]


def decays_outside(job, step, model, text):
    step.backward(loss_of(model, text)[0] + model.head.weight.full_tensor().square().sum())


starts_from_meta()
saves_whole_weights_or_none()
if group.size() > 1:
    set_up_goes_on_after_shard()
    matches_plain_pytorch(1e-9, torch.float64)
    matches_plain_pytorch(0.02, torch.float32, mixed_precision=torch.bfloat16)
    later_steps_wait_for_no_module()
    refuses("By step 3, the ranks had run different modules", swaps_blocks_later, wrap="blocks", total=4)
    refuses("must run the same wrapped modules", skips_a_block, wrap="blocks")
else:
    init_reaches_every_module()
    (hooked := small())[1].bias.register_hook(torch.zeros_like)
    refuses("model.1.bias has a gradient hook", model=hooked)
    (uneven := small())[1].double()
    refuses("model trains torch.float32 and torch.float64", model=uneven)
    refuses("every micro-batch needs", lambda job, step, model, text: loss_of(model, text)[0].backward())
    refuses("outside its module's forward", decays_outside)
    refuses("model.offsets is on the meta device", model=on_meta())
    refuses("Adafactor needs whole parameters", optimizer=torch.optim.Adafactor)
    refuses("not the class, name or object", wrap="block")
    refuses("is a scalar", model=nn.ParameterList([torch.zeros(())]))
    refuses("has no forward", model=nn.ModuleList([Language()]))

    def reaches_in(module):
        init(module)
        if isinstance(module, Language):
            module.blocks[0].linear1.weight.zero_()

    refuses("is in a wrapped submodule", model=on_meta(), wrap="blocks", init=reaches_in)
job_module._job = None  # Or its unfinished step would be refused at the exit.
