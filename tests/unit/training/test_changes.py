"""What training changes outside the model is saved, and put back into a fresh set-up."""

import copy
import time
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch

from elastic_agent.protocol.errors import UsageError
from elastic_agent.training.changes import ChangedState

CPU = torch.device("cpu")


def set_up(ignore=()):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    holder = SimpleNamespace(teacher=copy.deepcopy(model), frozen=copy.deepcopy(model), count=0, best=None)
    vars(holder).update(window=deque(maxlen=2), scores=defaultdict(list), alias=model.state_dict(), ready=False)
    return model, holder, ChangedState({"model": model, "holder": holder}, list(model.parameters()), ignore)


def test_only_what_changed_is_saved_and_containers_stay_themselves():
    model, holder, changes = set_up()
    holder.teacher.weight.data += 1
    holder.count, holder.best, holder.began = 3, {"bias": torch.ones(2)}, time.time()
    holder.window.extend([1, 2, 3])
    holder.scores["a"].append(0.5)
    saved, lost = changes.read()
    assert not lost
    assert not [name for name in saved if "frozen" in name or name.startswith("the model")]

    _, fresh, again = set_up()
    again.load(saved, CPU)
    assert torch.equal(fresh.teacher.weight, model.weight + 1)
    assert (fresh.count, fresh.best["bias"].tolist()) == (3, [1, 1])
    assert (fresh.window.maxlen, list(fresh.window), fresh.scores["a"], fresh.scores["b"]) == (2, [2, 3], [0.5], [])


def test_a_copy_that_replaced_a_view_of_the_model_does_not_overwrite_the_model():
    _, holder, changes = set_up()
    holder.alias = {name: value + 1 for name, value in holder.alias.items()}
    model, fresh, again = set_up()
    before = model.weight.detach().clone()
    again.load(changes.read()[0], CPU)
    assert torch.equal(model.weight, before)
    assert torch.equal(fresh.alias["weight"], before + 1)


def test_a_flag_starts_again_with_the_object_that_it_stands_for():
    _, holder, changes = set_up()
    holder.ready = True
    assert "the holder.ready" in changes.read()[0]
    holder.writer = object()
    assert "the holder.ready" not in changes.read()[0]


def test_a_new_module_of_another_kind_is_reported_as_lost():
    _, holder, changes = set_up()
    holder.critic = torch.nn.Conv1d(1, 1, 1)
    assert list(changes.read()[1]) == ["the holder.critic"]


def test_weights_with_no_place_to_go_are_refused_unless_ignored():
    saved = {"gone.weight": {"value": torch.ones(2), "on_device": False}}
    with pytest.raises(UsageError, match=r"--ignore 'gone\.weight'"):
        set_up()[2].load(saved, CPU)
    set_up(ignore=["gone"])[2].load(saved, CPU)
