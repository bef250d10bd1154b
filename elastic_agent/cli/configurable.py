"""`submit --config`: puts a job file's entries ahead of the typed options, so that a file can hold any option."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args, get_type_hints

import typer
from typer.core import TyperCommand, TyperOption

from elastic_agent.client import options
from elastic_agent.protocol.errors import ElasticError

if TYPE_CHECKING:
    from elastic_agent.cli.job_file import Entry

_REMOTE, _LOCAL = {"address", "cluster"}, {"local", "chaos", "replay"}


class ConfigurableCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args if ctx.resilient_parsing else self._with_file(ctx, args))
        except typer.TyperException as error:
            if hasattr(error, "possibilities"):  # Only the error for an unknown option has this.
                ctx.fail(f"{error.format_message()}. If it is the script's, put -- before it.")
            raise

    def _with_file(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        typed = self.make_parser(ctx).parse_args(args[:end])[0]
        if not typed.get("config") or typed.get("help"):
            return args

        from elastic_agent.cli import job_file  # YAML is slow to import.

        known = {
            max(option.opts, key=len).lstrip("-"): option
            for option in self.params
            if isinstance(option, TyperOption) and option.name != "config"
        }
        file = Path(os.path.expanduser(typed["config"]))
        entries = job_file.read(file, ["script", "args", *known])
        entries = {key: entry for key, entry in entries.items() if key not in _displaced(typed)}
        words = [word for key in known if key in entries for word in self._words(ctx, key, known[key], entries[key])]
        script = []
        if "script" in entries:
            module = typed.get("module") or "--module" in words
            script = [entries["script"].text().strip() if module else _beside(entries["script"])]
            if module and "working-dir" not in entries:
                words.append(f"--working-dir={file.parent}")
        elif not typed.get("script"):
            raise ElasticError(f"{file} names no script. Add a line such as `script: train.py`, or give one here.")
        script_args = args[end + 1 :]
        if "args" in entries and end == len(args) and not typed.get("args"):
            script_args = entries["args"].words()
        return [*words, *args[:end], "--", *script, *script_args]

    def _words(self, ctx: Any, key: str, option: TyperOption, entry: Entry) -> list[str]:
        if option.is_flag:
            return [f"--{key}"] if entry.truth() else option.secondary_opts[:1]
        hint = get_type_hints(self.callback)[option.name]
        if key == "env":
            values = entry.settings()
        elif option.multiple:
            values = entry.texts()
        elif key == "resume-args":
            values = [shlex.join(entry.words())]
        elif key == "workers":
            values = [",".join(entry.texts())]
        elif key == "requirements":
            values = ["none" if entry.text().strip().lower() == "none" else _beside(entry)]
        elif Path in (hint, *get_args(hint)) or (key == "storage" and _is_relative_folder(entry.text())):
            values = [_beside(entry)]
        else:
            values = [entry.text().strip()]
        try:
            value = option.process_value(ctx, values if option.multiple else values[0])
            if key == "env":
                options.environment(values)
            elif key == "notify":
                options.webhook(value)
            elif option.name in options.JobOptions.__annotations__:
                options.job_spec("", False, (), "", cast(options.JobOptions, {option.name: value}), False)
        except (typer.TyperException, ElasticError) as error:
            raise entry.error(f"{entry.key}: {str(error).rstrip('.')}.") from None
        return [f"--{key}={value}" for value in values]


def _displaced(typed: Mapping[str, Any]) -> set[str]:
    """The job file's keys that are ignored, because they would clash with the typed options."""
    keys = {"script", "module"} if typed.get("script") else set()
    if typed.keys() & _REMOTE:
        keys |= _REMOTE | _LOCAL | {"speed"}
    if typed.keys() & _LOCAL:
        keys |= _REMOTE | {"detach", "down"}
    return keys


def _is_relative_folder(storage: str) -> bool:
    return bool(storage.strip()) and ":" not in storage and not storage.strip().startswith("~")


def _beside(entry: Entry) -> str:
    return str(entry.file.parent / os.path.expanduser(entry.text().strip().replace("\\", "/")))
