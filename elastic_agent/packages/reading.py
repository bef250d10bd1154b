"""Reads requirements.txt, pyproject.toml and uv.lock into the lines that protocol/packages.py describes."""

from __future__ import annotations

import codecs
import functools
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.packages import CONSTRAIN, IMPORT_FROM, INDEX, PREFER

_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_LONG = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-f": "--find-links", "-i": "--index-url"}
_LOCAL = re.compile(r"(?:([\w.-]+)(\[.*?\])?\s*@\s*)?(?:file:(?://)?)?([^\[;]+?)\s*(\[.*?\])?\s*(;.*)?")
_NAMED = re.compile(r"\s*([\w.-]+)\s*(\[.*?\])?[^;]*(;.*)?", re.DOTALL)
_NEVER_REPLACED = ("elastic-train", "ray", "torch")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def find(folder: Path, warn: Callable[[str], None]) -> tuple[str, tuple[str, ...]]:
    """Returns the first of the folder's files that names packages, and its lines. What cannot be used is left out."""
    for name in ("uv.lock", "requirements.txt", "pyproject.toml"):
        if (folder / name).is_file():
            try:
                if lines := Reader(folder, warn).read(folder / name):
                    return name, lines
            except ElasticError as error:
                warn(f"The packages of {name} are not installed. {error}")
    return "", ()


class Reader:
    """Local paths in the lines start at `root`, the working folder. With no `warn`, a line of no use is an error."""

    def __init__(self, root: Path, warn: Callable[[str], None] | None = None) -> None:
        self._root, self._warn = root.resolve(), warn
        self._including: list[Path] = []
        self._projects: set[tuple[Path, str]] = set()

    def read(self, file: Path) -> tuple[str, ...]:
        _text(file)  # A project's file that is missing would otherwise read as an empty one.
        try:
            if file.name == "uv.lock":
                wanted = tuple(self._project(file.parent, ()))
                return wanted and (*wanted, *_locked(file))
            return tuple(self._project(file.parent, ()) if file.name == "pyproject.toml" else self._file(file))
        except (AttributeError, LookupError, OSError, TypeError, ValueError):
            raise ElasticError(
                f"{self._shown(file)} has an entry of the wrong form. Check it with pip or uv."
            ) from None

    def lines(self, lines: Iterable[str], folder: Path) -> Iterator[str]:
        """`folder` is where the paths of other files start."""
        for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
            match = _OPTION.fullmatch(line)
            option, value = (_LONG.get(match[1], match[1]), _unquoted(match[2])) if match else ("", line)
            is_url = bool(re.search(r"(?<!file)://|\+file://", value.partition(";")[0]))
            if option in ("", "--editable"):
                yield from [value] if is_url else self._requirement(value, folder, editable=bool(option))
            elif option == "--requirement" and not is_url:
                yield from self._file(folder / value)
            elif option == "--constraint" and not is_url:
                yield from (each if each[0] == "-" else f"{CONSTRAIN} {each}" for each in self._file(folder / value))
            elif option == "--find-links" and "://" not in value and (folder / value).exists():
                yield f"{option} {self._inside(folder / value) or (folder / value).resolve()}"
            else:
                yield f"{option} {value}".strip()

    def _file(self, file: Path) -> list[str]:
        if file.resolve() in self._including:
            raise ElasticError(f"{self._shown(file)} includes itself. Remove that line.")
        text = re.sub(r"(?m)^((?:(?!(?:^|\s)#).)*)\\\r?\n", r"\1", _text(file))  # As in pip, a backslash joins lines.
        self._including.append(file.resolve())
        try:
            return list(self.lines(text.splitlines(), file.parent))
        finally:
            self._including.pop()

    def _requirement(self, line: str, folder: Path, editable: bool) -> Iterator[str]:
        match = _LOCAL.fullmatch(line)
        if not match or not (editable or match[1] or re.match(r"[./]|[\w.-]+/", match[3]) or line.endswith(_ARCHIVES)):
            yield line
            return
        name, extras, marker = match[1], match[2] or match[4] or "", f" {match[5]}" if match[5] else ""
        # pip starts at the current folder, which is usually the working folder and otherwise the file's.
        path = next((each for each in (self._root / match[3], folder / match[3]) if each.exists()), None)
        if path and (inside := self._inside(path)):
            if path.is_dir() and (inside == "." or (editable and _dependencies(path) is not None)):
                yield from self._project(path, re.findall(r"[\w.-]+", extras))
            else:
                yield f"{inside}{extras}{marker}"
        elif os.path.isabs(match[3]) and (path or not self._warn):  # The nodes may share a disk.
            yield line
        elif name and self._warn and os.path.isabs(match[3]):  # This is how `pip freeze` lists what conda installed.
            yield f"{name}{extras}{marker}"
        elif self._warn:
            self._warn(f"The requirement {line!r} is left out, since that path is not in the working folder.")
        else:
            raise ElasticError(
                f"The requirement {line!r} names a local path, which the nodes do not have. "
                "Name a package or a URL, or put the code in the working folder."
            )

    def _project(self, folder: Path, extras: Iterable[str]) -> Iterator[str]:
        """Yields a project's dependencies. Its own code is not built, since the workers have it in their folder."""
        settings, inside = _toml(folder / "pyproject.toml"), self._inside(folder)
        if (dependencies := _dependencies(folder)) is None:
            # Only a build can tell them. A file that holds nothing but tools' settings has none.
            builds = "project" in settings or "poetry" in settings.get("tool", {})
            if inside and (builds or (folder / "setup.py").is_file()):
                yield inside + (f"[{','.join(extras)}]" if extras else "")
            return
        if (name := normalized(settings["project"].get("name", ""))) in _NEVER_REPLACED:
            yield f"{name}[{','.join(extras)}]"
            return
        optional = settings["project"].get("optional-dependencies", {})
        parts = {"": dependencies} | {normalized(name): lines for name, lines in optional.items()}
        for part in ("", *map(normalized, extras)):
            if (folder.resolve(), part) not in self._projects:
                self._projects.add((folder.resolve(), part))
                for line in parts.get(part, ()):
                    yield from self._dependency(line, folder, settings)
        if (code := self._inside(folder / "src" if (folder / "src").is_dir() else folder)) not in (None, "."):
            yield f"{IMPORT_FROM} {code}"

    def _dependency(self, line: str, folder: Path, settings: dict[str, Any]) -> Iterator[str]:
        """Takes the package from where uv.lock or `tool.uv.sources` says that it is."""
        if not (match := _NAMED.fullmatch(line)) or line.startswith("-"):
            yield from self.lines([line], folder)
            return
        name, extras, marker = normalized(match[1]), match[2] or "", f" {match[3]}" if match[3] else ""
        if name == normalized(settings["project"].get("name", "")):
            yield from self._project(folder, re.findall(r"[\w.-]+", extras))
            return
        uv = settings.get("tool", {}).get("uv", {})
        given = {normalized(key): value for key, value in uv.get("sources", {}).items()}.get(name, {})
        source = given[0] if isinstance(given, list) else given
        locked = self._locked_sources.get(name, {})
        if "git" in source:
            commit = locked.get("git", "").partition("#")[2]
            at = commit or source.get("rev") or source.get("tag") or source.get("branch")
            below = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            yield f"{name}{extras} @ git+{source['git'].removeprefix('git+')}{f'@{at}' if at else ''}{below}{marker}"
        elif "url" in source:
            yield f"{name}{extras} @ {source['url']}{marker}"
        elif "path" in source:
            path = os.path.relpath(folder / source["path"], self._root)
            yield from self._requirement(f"./{path}{extras}{marker}", folder, source.get("editable", False))
        elif source.get("workspace"):  # A package of that name on PyPI would be someone else's.
            path = locked.get("editable") or locked.get("virtual") or name
            yield from self._requirement(f"./{path}{extras}", folder, editable=True)
        else:
            urls = [index["url"] for index in uv.get("index", ()) if index.get("name", "") == source.get("index")]
            yield from (f"{INDEX} {url}" for url in urls if "download.pytorch.org" not in url)
            yield from self.lines([line], folder)

    @functools.cached_property
    def _locked_sources(self) -> dict[str, dict[str, str]]:
        return {package["name"]: package["source"] for package in _packages(self._root / "uv.lock")}

    def _inside(self, path: Path) -> str | None:
        relative = os.path.relpath(path.resolve(), self._root)
        return None if relative.split("/")[0] == ".." else "." if relative == "." else f"./{relative}"

    def _shown(self, file: Path) -> str:
        return (self._inside(file) or str(file)).removeprefix("./")


def _unquoted(value: str) -> str:
    return re.sub(r"^([\"'])(.*)\1$", r"\2", value)


def _dependencies(folder: Path) -> list[str] | None:
    """A project's dependencies, or None if its pyproject.toml does not state them."""
    settings = _toml(folder / "pyproject.toml")
    if "project" not in settings:
        return None
    if "dependencies" not in settings["project"].get("dynamic", ()):
        return list(settings["project"].get("dependencies", ()))
    files = settings.get("tool", {}).get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file")
    return [f"-r {file}" for file in ([files] if isinstance(files, str) else files)] if files else None


def _locked(file: Path) -> Iterator[str]:
    for package in _packages(file):
        if "registry" in package["source"]:
            markers = " or ".join(f"({marker})" for marker in package.get("resolution-markers", ()))
            yield f"{PREFER} {package['name']}=={package['version']}{f' ; {markers}' if markers else ''}"


def _packages(lock: Path) -> list[dict[str, Any]]:
    return list(_toml(lock).get("package", ()))


def _toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(file)) if file.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise ElasticError(f"{file.name} is not valid TOML: {error}. Correct it.") from None


def _text(file: Path) -> str:
    try:
        data = file.read_bytes()
        # PowerShell's `>` writes UTF-16, which pip knows by its byte order mark.
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ElasticError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise ElasticError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
