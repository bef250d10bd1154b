"""What the user asked for, and what the driver's agents and workers are told when they start."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from pydantic import Field, field_validator, model_validator

from elastic_agent.protocol.arithmetic import Pin
from elastic_agent.protocol.base import Frozen, Stored
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import KEPT
from elastic_agent.protocol.status import Spending

# The script of a job that was submitted as a function, and the name under which earlier releases stored it.
FUNCTION_MODULE, EARLIER_FUNCTION_MODULE = "elastic_agent.client.call", "elastic_agent.api.call"


def is_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name))


def check_name(name: str) -> str:
    """Names become storage keys and file names, so the alphabet is small."""
    if not is_name(name):
        raise ElasticError(
            f"{name!r} is not a job name. Use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return name


def worker_range(fewest: int, most: int | None, sizes: tuple[int, ...]) -> str:
    numbers = " or ".join(map(str, sizes)) or (str(most) if fewest == most else f"{fewest} to {most}")
    return f"{numbers} worker{'s' * (most != 1)}"


class DataSource(Frozen):
    """One --data option."""

    url: str
    folder: str

    def __str__(self) -> str:
        return f"{self.url}:{self.folder}"

    @property
    def is_in_working_dir(self) -> bool:
        return not self.folder.startswith(("/", "~"))


StepChoice = int | str  # The text is "best", or a step and the run that saved it, as in "40-run1".


class Start(Frozen):
    """The --from option. With no `step`, it means the job's newest checkpoint."""

    job: str
    step: StepChoice | None = None

    def __str__(self) -> str:
        return self.job if self.step is None else f"{self.job}@{self.step}"


class JobSpec(Frozen):
    """Times are in seconds. None leaves the choice to the driver."""

    name: str
    script: str
    module: bool = False  # `script` is then a module's name.
    args: tuple[str, ...] = ()
    resume_args: tuple[str, ...] = ()
    sync_paths: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()  # Variables that may start again after a restart.
    data: tuple[DataSource, ...] = ()
    storage: str | None = None
    min_workers: int = 1
    max_workers: int | None = None
    world_sizes: tuple[int, ...] = ()  # If any, no others are used.
    gpus_per_worker: int | None = None
    cpus_per_worker: int | None = None
    gpu_types: tuple[str, ...] = ()  # In lower case. If any, no other nodes are used.
    checkpoint_every: float | None = None
    keep: int = KEPT
    keep_every: int | None = None
    start_from: Start | None = None
    go_back_to: StepChoice | None = None  # From --step. It holds for one run, and `resume` does not repeat it.
    skip_data: tuple[tuple[int, int], ...] | None = None  # Ranges to add to the run before's. () clears those.
    drop: tuple[str, ...] = ()  # Objects that a checkpoint may hold although the script no longer tracks them.
    heartbeat_timeout: float = 3.0
    step_timeout: float | None = None
    idle_timeout: float | None = 900.0  # None means never.
    storage_timeout: float = 3600.0
    max_failures: int = 2
    on_demand_after: float | None = None
    budget: float | None = None  # In dollars, for all runs together.
    client_torch: str | None = None
    revision: str = ""  # Differs between two submissions if their code, files, arguments or variables do.

    @property
    def unsent(self) -> tuple[str, ...]:
        """Patterns for what is not sent: --exclude, and the submitter's own copies of the --data folders."""
        folders = (source.folder for source in self.data if source.is_in_working_dir)
        return *self.exclude, *("/" + re.sub(r"[\\*?\[]", r"\\\g<0>", folder) for folder in folders)

    @property
    def may_use_s3(self) -> bool:
        return bool(self.data) or self.storage is None or self.storage.startswith("s3://")

    @model_validator(mode="before")
    @classmethod
    def _read_single_sync(cls, fields: Any) -> Any:
        """Earlier releases stored one path, as `sync`."""
        if isinstance(fields, dict) and fields.get("sync") and "sync_paths" not in fields:
            return fields | {"sync_paths": (fields["sync"],)}
        return fields

    @field_validator("script")
    @classmethod
    def _read_earlier_function_module(cls, script: str) -> str:
        return FUNCTION_MODULE if script == EARLIER_FUNCTION_MODULE else script


class Submission(Frozen):
    """`env` may hold secrets and `notify` is one, so they are kept apart from the spec, which is stored."""

    spec: JobSpec
    env: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    requirements: tuple[str, ...] = Field(default=(), repr=False)  # Their URLs may hold logins.
    # With no `requirements`, the working folder's are installed if both of these hold.
    finds_requirements: bool = False
    on_cluster_of_init: bool = False
    notify: str | None = Field(default=None, repr=False)  # A webhook's URL.
    down: bool = False  # It concerns this one cluster, so no later run inherits it.

    def with_settings(self, **changes: object) -> Submission:
        """A copy in which these fields of the spec are changed."""
        return self.model_copy(update={"spec": self.spec.model_copy(update=changes)})


class Run(Stored):
    """One submission of a job. Resuming a job starts its next run."""

    spec: JobSpec
    storage: str
    number: int
    id: str
    first_id: str | None = None  # That of the job's first run.
    steps_before: int = 0  # How far earlier runs had come, whether or not they saved it.
    spent_before: Spending | None = None
    pin: Pin | None = None  # What the run before kept to, if it was bitwise and the job has a checkpoint.
    origin: Start | None = None  # The job and the numbered step that this job began from.
    skipped: tuple[tuple[int, int], ...] = ()  # The --skip-data ranges of all runs up to this one.

    @property
    def lasting_id(self) -> str:
        return self.first_id or self.id


class ScriptSetup(Frozen):
    """What an agent tells its worker, through the environment."""

    run: Run
    address: str
    gpu: bool
    unchecked_gpu: str | None = None  # CUDA_VISIBLE_DEVICES for the agent's GPU, until a worker has checked it.
    working_dir: str
    saves_dir: str
    socket: str = ""
    output_dir: str = ""
    stacks_file: str = ""


SETUP_VARIABLE = "ELASTIC_TRAIN_SETUP"
RUN_ID_VARIABLE = "ELASTIC_TRAIN_RUN_ID"
# What Kubernetes and Slurm allow by default between SIGTERM and SIGKILL.
SIGTERM_GRACE = 30.0
# How long a script that is told to stop may take over its last save.
CANCEL_DEADLINE = 120.0
# Makes a script print its stack. It is one of Linux's real-time signals, which scripts have no use for.
STACK_SIGNAL = 43


class Invitation(Frozen):
    """Tells one agent how to reach its driver."""

    worker: int
    host: str
    port: int
    secret: str
    threads: int


def is_ignored(name: str, ignore: Iterable[str]) -> bool:
    """Whether `--ignore` names this variable, or a variable that it is part of."""
    return any(name == each or name.startswith((f"{each}.", f"{each}[", f"{each} in ")) for each in ignore)
