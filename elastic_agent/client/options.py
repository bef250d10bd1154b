"""Turns options as users type them into values, or into one clear message."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shlex
from collections.abc import Iterable, Sequence
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import TypedDict
from urllib.parse import urlsplit

from elastic_agent import debug
from elastic_agent.client import checkpoint_options
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import KEPT
from elastic_agent.protocol.spec import DataSource, JobSpec, check_name
from elastic_agent.protocol.versions import OWN

_SECONDS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}


class JobOptions(TypedDict, total=False):
    """The options of `submit` that the command line and Python share. A number for a time means seconds."""

    name: str | None
    workers: str | int | None
    gpus_per_worker: int | None
    cpus_per_worker: int | None
    gpu: str | Sequence[str] | None
    storage: str | None
    sync: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    data: str | Sequence[str] | None
    resume_args: str | Sequence[str] | None
    checkpoint_every: str | float
    keep: str | int
    keep_every: str | int | None
    start_from: str | None
    step: str | int | None
    skip_data: str | Sequence[str] | None
    drop: str | Sequence[str] | None
    heartbeat_timeout: str | float
    step_timeout: str | float
    idle_timeout: str | float
    storage_timeout: str | float
    max_failures: int
    on_demand_after: str | float | None
    budget: str | float | None


def job_spec(
    script: str, module: bool, args: Iterable[str], title: str, given: JobOptions, on_this_machine: bool
) -> JobSpec:
    if unknown := given.keys() - JobOptions.__optional_keys__:
        raise ElasticError(f"There is no option {min(unknown)!r}. There are {', '.join(JobOptions.__annotations__)}.")
    fewest, most, sizes = workers(given.get("workers"))
    name, fallback = given.get("name"), given.get("on_demand_after")
    gpus, cpus, failures = given.get("gpus_per_worker"), given.get("cpus_per_worker"), given.get("max_failures", 2)
    if gpus not in (None, 0, 1) or (cpus is not None and cpus < 1) or failures < 0:
        raise ElasticError("A worker has 0 or 1 GPUs and at least 1 CPU, and --max-failures is at least 0.")
    synced = tuple(dict.fromkeys(path for path in map(sync, _several(given.get("sync"))) if path != "."))
    spec = JobSpec(
        name=_new_name(title) if name is None else check_name(name),
        script=script,
        module=module,
        args=tuple(args),
        resume_args=resume_args(given.get("resume_args")),
        sync_paths=synced,
        exclude=tuple(map(exclude, _several(given.get("exclude")))),
        ignore=_names(given.get("ignore")),
        data=tuple(dict.fromkeys(map(data, _several(given.get("data"))))),
        storage=storage(given.get("storage"), on_this_machine),
        min_workers=fewest,
        max_workers=most,
        world_sizes=sizes,
        gpus_per_worker=gpus,
        cpus_per_worker=cpus,
        gpu_types=gpu_types(given.get("gpu")),
        checkpoint_every=duration_unless("auto", "--checkpoint-every", given.get("checkpoint_every", "auto")),
        keep=checkpoint_options.count("--keep", given.get("keep", KEPT), "checkpoints"),
        keep_every=checkpoint_options.keep_every(given.get("keep_every")),
        start_from=checkpoint_options.start(given.get("start_from")),
        go_back_to=checkpoint_options.step(given.get("step")),
        skip_data=checkpoint_options.skip_data(_several(given.get("skip_data"))),
        drop=_names(given.get("drop")),
        step_timeout=duration_unless("auto", "--step-timeout", given.get("step_timeout", "auto"), least=1),
        idle_timeout=duration_unless("never", "--idle-timeout", given.get("idle_timeout", "15m"), least=1),
        heartbeat_timeout=duration("--heartbeat-timeout", given.get("heartbeat_timeout", 3), least=0.5),
        storage_timeout=duration("--storage-timeout", given.get("storage_timeout", 3600), least=1),
        max_failures=failures,
        on_demand_after=None if fallback is None else duration_unless("never", "--on-demand-after", fallback, least=0),
        budget=budget(given.get("budget")),
        client_torch=_torch_version(),
    )
    for path in spec.sync_paths:
        if spec.storage and Path(spec.storage).is_relative_to(path):
            raise ElasticError(f"--storage {spec.storage} is inside --sync {path}. Give each a folder of its own.")
    _check_data_folders(spec)
    return spec


def _check_data_folders(spec: JobSpec) -> None:
    """Nothing in a --data folder is sent or stored, so it must hold nothing else that the job needs."""
    for source in spec.data:
        others = {other.folder: f"--data {other}" for other in spec.data if other is not source}
        others |= {path: f"--sync {path}" for path in spec.sync_paths} | {spec.script: "the script"}
        for path, what in (others | ({spec.storage: "--storage"} if spec.storage else {})).items():
            if Path(path).is_relative_to(source.folder):
                raise ElasticError(f"The folder of --data {source} would also hold {what}. Give it one of its own.")


def _several(given: str | Sequence[str] | None) -> list[str]:
    """Python callers may give one value where the command line repeats an option."""
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given or ())]


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for names in _several(given) for name in names.split(","))


def duration_unless(word: str, option: str, given: str | float, least: float = 0.001) -> float | None:
    return None if str(given).strip().lower() == word else duration(option, given, least)


def _torch_version() -> str | None:
    try:
        return version("torch")
    except PackageNotFoundError:  # A cluster's head may have no torch.
        return None


def duration(option: str, given: str | float, least: float = 0.001) -> float:
    text = given if isinstance(given, str) else f"{given:f}s"
    part = r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*"
    cleaned = text.strip().lower()
    parts = re.findall(part, cleaned) if len(cleaned) < 50 and re.fullmatch(f"(?:{part})+", cleaned) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ElasticError(f"{option} takes a time with its unit, such as 5s, 10m or 1h, not {text!r}.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds < least:
        raise ElasticError(f"{option} must be at least {least:g}s, not {text.strip()}.")
    return seconds


def budget(given: str | float | None) -> float | None:
    """Returns dollars. A comma must set off thousands, since 1,50 may mean one and a half."""
    if (text := str(given).strip()).lower() == "none":
        return None
    amount = r"((?:[1-9]\d{0,2}(?:,\d{3}){1,3}|\d{1,12})(?:\.\d{0,20})?|\.\d{1,20})"
    match = re.fullmatch(rf"(?:us\$|usd|\$)? ?{amount} ?(?:usd|\$|dollars?)?", " ".join(text.lower().split()))
    if match and (dollars := float(match[1].replace(",", ""))) >= 0.01:
        return dollars
    shell = " A shell makes 00 of $200, so leave the $ out." if re.fullmatch(r"[0,.]*|-\D.*", text) else ""
    raise ElasticError(f"--budget takes dollars from 0.01 up, such as 200 or 12.50, or none, not {text!r}.{shell}")


def workers(given: str | int | None, option: str = "--workers") -> tuple[int, int | None, tuple[int, ...]]:
    """Returns the minimum, the maximum, and the allowed world sizes if the user listed them."""
    if given is None:
        return 1, None, ()
    text = str(given)
    if re.fullmatch(r"(\s*\d{1,6}\s*,)+(\s*\d{1,6})?\s*", text, re.ASCII):
        sizes = tuple(sorted({int(size) for size in re.findall(r"\d+", text)}))
        if not sizes[0]:
            raise ElasticError(f"{option} {text.strip()}: a job needs at least 1 worker.")
        return sizes[0], sizes[-1], sizes
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*(?::\s*(\d{1,6})\s*)?", text)):
        raise ElasticError(f"{option} takes N, MIN:MAX or a list, such as 4, 2:8 or 2,4,8, not {text!r}.")
    fewest, most = int(match[1]), int(match[2] or match[1])
    if fewest < 1:
        raise ElasticError(f"{option} {text.strip()}: a job needs at least 1 worker.")
    if fewest > most:
        raise ElasticError(
            f"{option} {text.strip()}: the minimum is above the maximum. Write MIN:MAX, as in {most or 1}:{fewest}."
        )
    return fewest, most, ()


def gpu_types(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The cluster knows which names there are, so only their form is checked here."""
    names = [name.strip().lower() for text in _several(given) for name in text.split(",")]
    names = [re.sub(r"^(nvidia|tesla)[ -]+", "", name) for name in names if name]
    if _several(given) and not (names and all(re.fullmatch(r"[\w.-]{1,63}", name, re.ASCII) for name in names)):
        raise ElasticError(f"--gpu takes a GPU or an instance type, such as A10G, g5 or g5.xlarge, not {given!r}.")
    return () if names == ["any"] else tuple(dict.fromkeys(names))


def sync(text: str) -> str:
    if "://" in text:
        raise ElasticError(f"--sync takes the path that the script saves to, not {text!r}. See --storage for S3.")
    path = Path(os.path.normpath(text.strip()))
    if Path.cwd().is_relative_to(os.path.expanduser(path)) or ".." in path.parts or path in (Path("~"), Path("/tmp")):
        raise ElasticError(
            f"--sync {text!r} holds more than the script's saves. The working folder is stored without it. "
            "For saves outside that, give the absolute path of a folder or file of their own, such as /scratch/run."
        )
    return str(path)


def data(text: str) -> DataSource:
    """The last colon sets off the folder, since a prefix may have colons too."""
    if not (match := re.fullmatch(r"(?i:s3)://([\w.-]+)(/.*)?:(.+)", text.strip())) or "\0" in text:
        raise ElasticError(f"--data takes s3://BUCKET/PREFIX:FOLDER, such as s3://sets/cifar:data, not {text!r}.")
    folder = re.sub("^//", "/", os.path.normpath(match[3].strip()))
    parts = Path(folder).parts
    if folder in (".", "/", "/tmp") or ".." in parts or parts[0] == OWN or re.match(r"~(?!/)", folder):
        raise ElasticError(
            f"--data {text.strip()} needs a FOLDER of its own: one inside the working folder, such as data, "
            "or an absolute path, such as /scratch/data."
        )
    return DataSource(url=f"s3://{match[1]}{(match[2] or '').rstrip().rstrip('/')}", folder=folder)


def without(given: str | Sequence[str] | None) -> list[str]:
    return [exclude(text, "--without") for text in _several(given)]


def exclude(text: str, option: str = "--exclude") -> str:
    pattern = re.sub(r"^(!?)\./+", r"\1/", text.strip())  # A shell completes ./data, which git would never match.
    if not pattern.strip("!/.") or ".." in pattern.split("/"):
        raise ElasticError(f"{option} takes a pattern as in .gitignore, such as data/ or '*.tmp', not {text!r}.")
    return pattern


def resume_args(given: str | Sequence[str] | None) -> tuple[str, ...]:
    try:
        words = shlex.split(given.replace("\xa0", " ")) if isinstance(given, str) else [str(w) for w in given or ()]
    except ValueError as error:
        raise ElasticError(f"--resume-args cannot be split into words ({error}). Check its quotes.") from None
    if mistyped := re.search(r"\{(?!latest\})\s*(latest|last|newest)\w*\s*\}", " ".join(words), re.IGNORECASE):
        raise ElasticError(f"--resume-args has {mistyped[0]}. Write {{latest}} for the path of the newest save.")
    return tuple(words)


def storage(text: str | None, on_this_machine: bool) -> str | None:
    if text is None:
        return None
    text = os.fspath(text)
    scheme, separator, rest = text.strip().partition("://")
    if separator and scheme.lower() == "s3" and re.fullmatch(r"[\w.-]+(/.*)?", rest):
        return "s3://" + "/".join(filter(None, rest.split("/")))
    if separator or not scheme or scheme.lower().startswith("s3:"):
        raise ElasticError(f"--storage takes s3://BUCKET/PREFIX or a folder, not {text!r}.")
    # A `~` that the shell left alone means the home on the cluster's head.
    if scheme.startswith("~") and not on_this_machine:
        return scheme
    return os.path.abspath(os.path.expanduser(scheme))


def address(text: str) -> str:
    scheme, separator, rest = text.strip().rstrip("/").partition("://")
    if not separator and scheme == "auto":
        return scheme
    url = f"{scheme.lower()}://{rest}" if separator else f"http://{scheme}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https"):
            valid = bool(parts.hostname) and parts.port != 0 and " " not in url
        else:  # Ray hands it to the module of that name, as with ray://.
            valid = parts.scheme.isidentifier() and find_spec(parts.scheme) is not None
    except ValueError:
        valid = False
    if not valid:
        raise ElasticError(f"--address and RAY_ADDRESS take a URL such as http://127.0.0.1:8265, not {text!r}.")
    return url


def webhook(given: str | None) -> str | None:
    """The URL is a secret, so the error does not repeat it."""
    if given is None or (url := str(given).strip()).lower() == "none":
        return None
    url = url.removeprefix("<").removesuffix(">")  # Slack puts these around a URL that is copied from a message.
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url):
            return url
    problem = "What was given is not one" if url else "It is empty, as it is when a shell variable is not set"
    raise ElasticError(f"--notify takes a webhook's URL, such as https://hooks.slack.com/services/T/B/X. {problem}.")


def check_down(down: object, location: str | None, embedded: bool) -> None:
    """Refuses what is known here. The driver checks that its head can end the cluster."""
    if not isinstance(down, bool):
        raise ElasticError(f"down takes True or False, not {down!r}.")
    if down and embedded:
        raise ElasticError("--down ends a cluster that `ray up` started on AWS. An embedded cluster ends by itself.")
    if down and location and not location.startswith("s3://"):
        raise ElasticError(f"--down would put {location} out of reach with the cluster. Give a --storage on S3.")


def environment(settings: list[str]) -> dict[str, str]:
    env = {debug.VARIABLE: value} if (value := os.environ.get(debug.VARIABLE)) else {}
    for setting in settings:
        name, separator, value = setting.partition("=")
        # What was typed may be a secret, so no message repeats it, unless it is spelled as variables are.
        if not re.fullmatch(r"[A-Za-z_]\w*", name := name.strip(), re.ASCII):
            raise ElasticError("--env takes NAME=VALUE or NAME, where NAME has only letters, digits and '_'.")
        if not separator and name not in os.environ:
            which = name if re.fullmatch(r"[A-Z_]+\d?", name) else "a variable of that name"
            raise ElasticError(f"--env takes NAME=VALUE, or a NAME that the shell exports. It does not export {which}.")
        env[name] = value if separator else os.environ[name]
    return env


def _new_name(title: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", title).strip("-")[:40]
    return f"{stem or 'job'}-{secrets.token_hex(3)}"
