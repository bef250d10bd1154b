"""The job's state: the objects that the script tracks, and how far it has come."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from elastic_agent import torch_private
from elastic_agent.checkpoint import roles, tree
from elastic_agent.checkpoint.digest import digests
from elastic_agent.checkpoint.fingerprint import fingerprint, is_plain, sample
from elastic_agent.checkpoint.strides import match_strides
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.data import resuming
from elastic_agent.data.feed import Feed
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import ElasticError, PeerLost, StateOfOtherLoop, UsageError
from elastic_agent.protocol.manifest import Best, Layout, TensorEntry
from elastic_agent.protocol.spec import Run
from elastic_agent.recovery.room import live_tensors

T = TypeVar("T")

OWN_KEY = "elastic_agent"
# Copying every weight before each evaluation would cost too much, so larger tensors are only watched for changes.
_LARGEST_COPIED = 2**20
_MANY = 1000


@dataclass(frozen=True)
class RollbackPoint:
    """The state from before a call: copies of small tensors, and the large ones themselves."""

    state: FlatState
    marks: dict[str, object]

    def intact(self) -> bool:
        return _marks(self.state) == self.marks


class Attachment(Protocol):
    """State that elastic-train keeps for itself, and saves and sends together with the script's."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Tracked:
    def __init__(self, objects: dict[str, Any], feed: Feed | None, device: torch.device) -> None:
        self.objects, self._feed, self._device = dict(objects), feed, device
        self.found: dict[str, Any] = {}  # The objects that the safeguards track, which the script did not name.
        self.run: Run | None = None  # Its options say how far a loaded state may differ from the script.
        self.unloaded: list[str] = []  # The objects that the last loaded state lacked.
        self.notes: list[str] = []  # How else it differed, in sentences.
        self.safeguards: Attachment | None = None
        self._set_up_groups = {name: len(each.param_groups) for name, each in self.named(torch.optim.Optimizer)}
        self._plan = feed.plan if feed else None
        self.step = feed.plan.first_step if feed else 0
        self.stopped = False
        self.finished = False
        self.next_call: int | None = None  # Set while a function of the user's runs between steps.
        self.best: Best | None = None
        self.owes_checkpoint = False  # This very step must be saved before the next is taken.
        self.weight_unit = 1.0  # See parallel/loss_scaling.py.
        self.trained_buffers: list[str] = []  # See parallel/buffer_trial.py.
        self.cached_buffers: list[str] = []

    def of_type(self, kind: type[T]) -> Iterator[T]:
        return (value for value in self.objects.values() if isinstance(value, kind))

    def named(self, kind: type[T]) -> Iterator[tuple[str, T]]:
        return ((name, value) for name, value in self.objects.items() if isinstance(value, kind))

    def add_found(self, name: str, value: Any) -> None:
        name += "'" * (name in self.objects)
        self.objects[name] = self.found[name] = value
        if isinstance(value, torch.optim.Optimizer):
            self._set_up_groups[name] = len(value.param_groups)

    def capture(self) -> FlatState:
        own: dict[str, Any] = {
            "step": self.step,
            "stopped": self.stopped,
            "finished": self.finished,
            "next_call": self.next_call,
            "plan": self._plan.model_dump() if self._plan else None,
            "data": self._feed.state(self.step) if self._feed else None,
            "optimizers": self._optimizer_kinds(),
            # state_dict() leaves these out, yet a script may change them as it goes.
            "frozen": [name for name, parameter in self._parameters() if not parameter.requires_grad],
            "evaluating": [name for name, module in self._modules() if not module.training],
        }
        if self.best:
            own["best"] = self.best.model_dump()
        if self.owes_checkpoint:
            own["owes_checkpoint"] = True
        if self.run and self.run.origin:
            own["job"] = self.run.lasting_id
        if self.weight_unit != 1:
            own["weight_unit"] = self.weight_unit
        if self.trained_buffers:
            own["trained_buffers"] = self.trained_buffers
        if self.cached_buffers:
            own["cached_buffers"] = self.cached_buffers
        if added := self._added_groups():
            own["added_groups"] = added
        if self.safeguards:
            own["found"], own["safeguards"] = list(self.found), self.safeguards.state_dict()
        states = {name: value.state_dict() for name, value in self.objects.items()}
        return roles.split(states | {OWN_KEY: own}, self.objects)

    def allocate(self, layout: Layout) -> list[torch.Tensor]:
        """Returns tensors for an incoming state: the live ones where they fit, which are then overwritten in place.

        Of the rest, those that have a place on the GPU already stay in host memory.
        """
        live = live_tensors(self.objects)
        present = tuple(
            f"{name}."
            for name, value in self.objects.items()
            if isinstance(value, torch.nn.Module)
            or (isinstance(value, torch.optim.Optimizer) and getattr(value, "state", None))
        )

        def room(entry: TensorEntry) -> torch.Tensor:
            own, dtype = live.get(entry.name), tree.dtype_named(entry.dtype)
            if own is not None and (own.shape, own.dtype) == (entry.shape, dtype):
                return own
            device = self._device if entry.on_gpu and not entry.name.startswith(present) else "cpu"
            return torch.empty(entry.shape, dtype=dtype, device=device)

        return list(map(room, layout.tensors))

    def load(self, flat: FlatState, trains_on: bool = True) -> None:
        """Without `trains_on`, the state is that of a loop which the job has left behind."""
        states = tree.join(flat.layout, self._placed(flat))
        own = states.pop(OWN_KEY)
        if (self._plan is None) != (own["plan"] is None):
            raise self._misfit("one of the two uses job.steps() and the other hvd.elastic.run")
        if self._plan and own["plan"].get("loop", 0) != self._plan.loop:
            raise StateOfOtherLoop
        self.notes = []
        # The state is that of the job named by --from, until this job has loaded it once.
        inherited = bool(self.run and self.run.origin and own.get("job") != self.run.lasting_id)
        if inherited:
            # As after a finished job, new settings are then refused unless the script has steps left for them.
            own |= {"finished": True, "best": None, "owes_checkpoint": False}
            own["stopped"] &= not trains_on
        if self._feed:
            saved, data = BatchPlan.model_validate(own["plan"]), own.get("data", {})
            if not inherited and (difference := resuming.misfit(self._feed.plan, saved)):
                raise self._misfit(f"{difference} as when it was saved", resuming.OTHER_DATA)
            self.notes += (resuming.inherit if inherited else resuming.go_on)(self._feed, saved, data, own["step"])
        self._check_names(states, own)
        self._match_groups(states, own.get("added_groups", {}))
        for name, value in self.objects.items():
            if name in self.unloaded:
                continue
            if getattr(type(value), "load_state_dict", None) is torch.optim.Optimizer.load_state_dict:
                value.state.clear()  # Otherwise the old state stays on the GPU until all of the new one is there.
            try:
                if not _copy_into(value, states[name]):
                    value.load_state_dict(states[name])
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, KeyError) as error:
                lines = str(error).strip().splitlines()  # torch gives a line to each tensor that does not fit.
                said = " ".join(" ".join(lines[:3]).split()).rstrip(".")
                more = f" ({len(lines) - 3} more left out)" if len(lines) > 3 else ""
                raise self._misfit(f"loading {name!r} failed. {said}{more}") from error
            if isinstance(value, torch.optim.Optimizer):
                match_strides(value)
        frozen, evaluating = set(own["frozen"]), set(own["evaluating"])
        unloaded = tuple(f"{name}." for name in self.unloaded)
        for name, parameter in self._parameters():
            if not name.startswith(unloaded):
                parameter.requires_grad_(name not in frozen)
        for name, module in self._modules():
            if not f"{name}.".startswith(unloaded):
                module.training = name not in evaluating
        self.step, self.stopped, self.finished = own["step"], own["stopped"], own["finished"]
        self.next_call, self.weight_unit = own.get("next_call"), own.get("weight_unit", 1.0)
        self.trained_buffers, self.cached_buffers = own.get("trained_buffers", []), own.get("cached_buffers", [])
        self.best = Best.model_validate(own["best"]) if own.get("best") else None
        self.owes_checkpoint = own.get("owes_checkpoint", False)
        if self.safeguards:
            self.safeguards.load_state_dict(own.get("safeguards", {}))

    def check_savable(self) -> None:
        """Refuses meta and quantized tensors, which `capture` accepts but a checkpoint could not read."""
        layout, tensors = self.capture()
        for entry, tensor in zip(layout.tensors, tensors, strict=True):
            if tensor.is_meta or tensor.is_quantized:
                kind = "meta" if tensor.is_meta else "quantized"
                raise UsageError(
                    f"The tracked state {entry.name} is a {kind} tensor, which cannot be saved. "
                    "Have state_dict() return an ordinary tensor for it, or leave it out."
                )

    def remember(self) -> RollbackPoint:
        layout, tensors = self.capture()
        kept = FlatState(layout, [each if each.nbytes > _LARGEST_COPIED else each.clone() for each in tensors])
        return RollbackPoint(kept, _marks(kept))

    def put_back(self, point: RollbackPoint) -> None:
        if not point.marks.items() <= _marks(self.capture()).items():
            raise PeerLost("A worker was lost during a call that had changed large tensors.")
        self.load(point.state)

    def covers(self) -> Callable[[torch.Tensor], bool]:
        """Tells whether a tensor is part of the state as it is now."""
        saved = {_place(tensor) for tensor in self.capture().tensors}
        return lambda tensor: _place(tensor) in saved

    def digest_uncovered(self, replicated: list[torch.nn.Parameter]) -> str | None:
        """Returns a digest of the parameters that are no part of the state, and so cannot be sent to a newcomer."""
        covered = self.covers()
        found = digests([each for each in replicated if is_plain(each) and not covered(each)])
        return hashlib.sha256("".join(found).encode()).hexdigest() if found else None

    def check_covers(self, replicated: list[torch.nn.Parameter]) -> None:
        """Refuses untracked or unreplicated parameters, which would silently change the model at the first resize."""
        covered = self.covers()
        if any(parameter.requires_grad and not covered(parameter) for parameter in replicated):
            raise UsageError("A sharded or replicated model is not tracked. Add it to job.track(model=model, ...).")
        reduced = set(replicated)
        for optimizer in self.of_type(torch.optim.Optimizer):
            for group in optimizer.param_groups:
                if any(parameter.requires_grad and parameter not in reduced for parameter in group["params"]):
                    raise UsageError(
                        f"{type(optimizer).__name__} updates a parameter that is in no replicated module, so each "
                        "worker would train a copy of its own. Pass its module to job.replicate() or job.shard()."
                    )

    def _check_names(self, states: dict[str, Any], own: dict[str, Any]) -> None:
        """Objects may be added. One may go only by --drop, since it may just have been given another name."""
        self.unloaded = [name for name in self.objects if name not in states]
        gone = [name for name in states if name not in self.objects]
        dropped = [name for name in gone if self.run and name in self.run.spec.drop]
        # A value that the safeguards found is dropped once it is gone or ignored, unless it may only have moved.
        found = () if self.unloaded else own.get("found", ())
        if missing := [name for name in gone if name not in (*dropped, *found)]:
            added = f", and it lacks {', '.join(self.unloaded)}" if self.unloaded else ""
            flags = " ".join(f"--drop {shlex.quote(name)}" for name in missing)
            raise self._misfit(
                f"it holds {', '.join(missing)}, which the script no longer tracks{added}",
                f"Track what it holds under the same name. To give that up and go on without it, add {flags}.",
            )
        for name, module in self.named(torch.nn.Module):
            # One that was built on the meta device has been left without values, for the checkpoint to fill.
            if name not in states and name not in self.found and any(map(tree.is_sharded, module.parameters())):
                raise self._misfit(f"it lacks {name}, and a resume cannot add a sharded module")
        if dropped:
            self.notes.append(f"The job goes on without the checkpoint's {', '.join(dropped)} (--drop).")
        kinds = self._optimizer_kinds()
        if any(own["optimizers"].get(name) != kinds.get(name) for name in states.keys() & self.objects):
            raise self._misfit(f"its optimizers are {own['optimizers']}, not {kinds}")

    def _added_groups(self) -> dict[str, list[list[str | None]]]:
        """The names of the parameters in each group that an optimizer was given after the set-up."""
        added = {
            name: groups
            for name, optimizer in self.named(torch.optim.Optimizer)
            if name in self._set_up_groups and (groups := optimizer.param_groups[self._set_up_groups[name] :])
        }
        names = {parameter: name for name, parameter in self._parameters()} if added else {}
        return {name: [[names.get(each) for each in group["params"]] for group in added[name]] for name in added}

    def _match_groups(self, states: dict[str, Any], added: dict[str, list[list[str]]]) -> None:
        """Adds or removes parameter groups, since an optimizer loads only a state with the groups that it has."""
        parameters = dict(self._parameters()) if added else {}
        for name, optimizer in self.named(torch.optim.Optimizer):
            if name in states and name in self._set_up_groups and "param_groups" in states[name]:
                saved, present = len(states[name]["param_groups"]), optimizer.param_groups
                del present[max(saved, self._set_up_groups[name]) :]
                groups = added.get(name, [])
                for names in groups[len(groups) - min(len(groups), saved - len(present)) :]:
                    if not set(names) <= parameters.keys():
                        raise self._misfit(f"{name!r} was given a parameter during training that no tracked module has")
                    present.append({"params": [parameters[each] for each in names]})

    def _placed(self, flat: FlatState) -> list[torch.Tensor]:
        """Modules and optimizers move what they load. Other objects expect it where it was."""
        movers = tuple(
            f"{name}."
            for name, value in self.objects.items()
            if isinstance(value, torch.nn.Module | torch.optim.Optimizer)
        )
        return [
            tensor.to(self._device) if entry.on_gpu and not entry.name.startswith(movers) else tensor
            for entry, tensor in zip(flat.layout.tensors, flat.tensors, strict=True)
        ]

    def _misfit(self, cause: str, remedy: str | None = None) -> ElasticError:
        whose, undo = "The job's checkpoint", "Undo the change, or start over under another --name."
        if self.run and self.run.origin and not self.run.steps_before:
            whose = f"The checkpoint of --from {self.run.origin}"
            undo = "Give the script that job's model and optimizer, or leave out --from."
        return ElasticError(f"{whose} does not fit this script: {cause}. {remedy or undo}")

    def _optimizer_kinds(self) -> dict[str, str]:
        return {name: type(optimizer).__name__ for name, optimizer in self.named(torch.optim.Optimizer)}

    def _modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for name, value in self.objects.items():
            if isinstance(value, torch.nn.Module):
                yield from value.named_modules(prefix=name)

    def _parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for name, value in self.objects.items():
            if isinstance(value, torch.nn.Module):
                yield from value.named_parameters(prefix=name)


def _copy_into(module: object, state: Any) -> bool:
    """Loads a module with many tensors, for which torch takes quadratic time. False means that it was not done."""
    if not (isinstance(module, torch.nn.Module) and len(state) > _MANY and torch_private.loads_by_copying(module)):
        return False
    targets, own = module.state_dict(keep_vars=True), {*map(id, module.parameters()), *map(id, module.buffers())}
    if targets.keys() != state.keys() or not all(
        id(target) in own and target.shape == getattr(state[name], "shape", None) for name, target in targets.items()
    ):
        return False
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(state[name])
    return True


def _place(tensor: torch.Tensor) -> object:
    """Returns a key that a parameter shares with its entry in a state dict. Meta tensors have no address."""
    return tensor.untyped_storage() if tensor.is_meta else tensor.data_ptr()


def _marks(flat: FlatState) -> dict[str, object]:
    """Returns marks that change when a large tensor does. torch counts no write through `.data`, so we sample too."""
    marks: dict[str, object] = {}
    for entry, tensor in zip(flat.layout.tensors, flat.tensors, strict=True):
        if tensor.nbytes > _LARGEST_COPIED:
            values = fingerprint([sample(tensor)], ())
            marks[entry.name] = tree.local_part(tensor).data_ptr(), torch_private.write_count(tensor), values
    return marks
