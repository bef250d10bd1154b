"""Resolves a job's packages around the node's own, and installs the rest in a virtual environment on top of those."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from elastic_agent.packages import node_packages
from elastic_agent.packages.node_packages import CUDA_LIBRARY, OWN_EXTRAS, OWN_NAME, NodePackages, applies, parsed
from elastic_agent.packages.uv import NoSolution, Uv
from elastic_agent.protocol.packages import CONSTRAIN, IMPORT_FROM, INDEX, PREFER, PackageLock

# uv takes these options of a requirements file only from its environment.
_VARIABLES = {"--pre": "UV_PRERELEASE", "--trusted-host": "UV_INSECURE_HOST", INDEX: "UV_INDEX"}
_REWRITTEN = (CONSTRAIN, PREFER, IMPORT_FROM, "--find-links", "--require-hashes", "--prefer-binary", *_VARIABLES)
_URL = re.compile(r"://([^/\s]+@)?([^/\s]+)([^@#\s]*)")  # Its login, host and path.
_INCLUDES = ("--requirement ", "--constraint ")


class Installer:
    def __init__(self, lines: Sequence[str], node: NodePackages, uv: Uv, folder: Path) -> None:
        self.request = hashlib.sha256("\n".join([node.base, *lines]).encode(errors="replace")).hexdigest()
        lines = [line for line in lines if not node.is_index_of_another_torch(line)]
        self._lines, self._node, self._uv, self._folder = lines, node, uv, folder
        self._wanted = list(_without_this_package([line for line in lines if line[0] != "-"]))
        self._options = [line for line in lines if line[0] == "-" and line.split()[0] not in _REWRITTEN]
        for place in (*self._values("--find-links"), *uv.env.get("PIP_FIND_LINKS", "").split()):
            if "://" in (path := uv.expanded(place)):
                self._options.append(f"--find-links {place}")
            elif (uv.cwd / path).exists():  # pip passes over a missing folder, and uv would fail.
                self._options.append(f"--find-links {(uv.cwd / path).as_uri()}")
        self._options += ["--no-index"] * (uv.env.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on"))
        for option, variable in _VARIABLES.items():
            if values := self._values(option):
                uv.env[variable] = " ".join(dict.fromkeys(map(uv.expanded, values))) or "allow"
        if self._values("--extra-index-url") or "PIP_EXTRA_INDEX_URL" in uv.env:
            uv.env.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # These were written for pip, which does so.

    async def resolve(self, earlier: PackageLock | None) -> PackageLock:
        """Keeps the versions of an `earlier` lock, or else the node's, wherever the lines allow them."""
        fixed = {*self._node.kept, *(each.name for each in self._named() if CUDA_LIBRARY.fullmatch(each.name))}
        if not (self._loosened(self._wanted, fixed) or any(line.startswith(_INCLUDES[0]) for line in self._options)):
            return PackageLock(request=self.request, pins=())
        await asyncio.to_thread(self._node.write_stubs, self._folder / "stubs")
        preferred = [f"{name}=={version}" for name, version in self._node.versions.items()]
        preferred += [*(earlier.pins if earlier else ()), *self._values(PREFER)]
        try:
            pins = await self._compile(fixed, preferred)
        except NoSolution:
            # A list that was frozen beside another torch also pins what goes with that torch.
            if not (tied := [each for each in self._named() if each.name in self._node.tied() - fixed]):
                raise
            exact = [str(each) for each in tied if re.fullmatch(r"==[^,*]+", str(each.specifier))]
            pins = await self._compile(fixed | {each.name for each in tied}, preferred + exact)
        return PackageLock(request=self.request, pins=tuple(pins))

    def unmet(self, lock: PackageLock) -> list[str]:
        """Names each line that the workers' packages do not meet, with what they have instead."""
        versions = dict(pin.split("==", 1) for pin in lock.pins if re.match(r"[\w.-]+==", pin)) | self._node.kept
        return [
            f"{each.name} {versions[each.name]} instead of {each.specifier or 'the given file'}"
            for each in self._named()
            if each.name in versions and not CUDA_LIBRARY.fullmatch(each.name)
            if each.url or not each.specifier.contains(versions[each.name], prereleases=True)
        ]

    async def install(self, lock: PackageLock, environment: Path, working_dir: Path) -> int | None:
        """Returns how many packages it has installed, or None if the node's own Python will do."""
        lacking = self._node.lacking(lock.pins)
        folders = [os.path.normpath(working_dir / folder) for folder in dict.fromkeys(self._values(IMPORT_FROM))]
        if not (lacking or folders):
            return None
        await asyncio.to_thread(shutil.rmtree, environment, ignore_errors=True)
        await self._uv.run("venv", "--no-project", "--python", sys.executable, environment)
        if lacking:
            hashes = {
                each.name: " ".join(["", *re.findall(r"--hash[= ]\S+", line)])
                for line in self._wanted
                if (each := parsed(line)) and applies(each) and f"{each.name}{each.specifier}" in lacking
            }
            options = [line for line in self._options if not line.startswith(_INCLUDES)]
            file = self._write("install.txt", options + [p + hashes.get(p.partition("==")[0], "") for p in lacking])
            await self._uv.run("pip", "install", "--no-deps", "--python", environment / "bin/python", "-r", file)
        # This is written last, so that uv never sees the node's packages or removes one.
        site = Path(sysconfig.get_path("purelib", "venv", {"base": environment, "platbase": environment}))
        # An editable project comes before any installed copy of it, and after the standard library.
        first = f"import site, sys; at = sys.path.index(site.getsitepackages()[0]); sys.path[at:at] = {folders!a}"
        (site / "zz-elastic-train.pth").write_text(f"{first}; {node_packages.link_to_node()}\n")
        return len(lacking)

    async def _compile(self, loose: set[str], preferred: list[str]) -> list[str]:
        """The lines' versions of the `loose` packages are ignored."""
        options = [*self._options, f"--find-links {(self._folder / 'stubs').as_uri()}"]
        wanted = self._write("wanted.txt", [*options, *self._loosened(self._wanted, loose), *self._node.needs()])
        constraints = [line for line in self._values(CONSTRAIN) if not (each := parsed(line)) or each.name not in loose]
        # uv keeps the versions that it finds in the output file.
        newest = {each.name: line for line in preferred if (each := parsed(line)) and applies(each) and not each.url}
        output = self._write("pins.txt", list(newest.values()))
        never = [f"{name} ; sys_platform == 'none'" for name in (OWN_NAME, *self._node.left_out())]
        await self._uv.run(
            *("pip", "compile", wanted, "--output-file", output, "--python", sys.executable, "--no-annotate"),
            *(["--constraint", str(self._write("constraints.txt", constraints))] if constraints else []),
            *("--override", self._write("overrides.txt", never)),
        )
        pins = [line.strip(" \\") for line in output.read_text().splitlines() if re.match(r"[^\s#-]", line)]
        unwanted = (OWN_NAME, *self._node.kept)
        return [self._with_login(pin) for pin in pins if not (each := parsed(pin)) or each.name not in unwanted]

    def _loosened(self, lines: list[str], loose: set[str]) -> list[str]:
        kept = []
        for line in lines:
            if not (each := parsed(line)) or each.name not in loose:
                kept.append(re.sub(r"\s+--hash[= ]\S+", "", line))
                continue
            is_settled = CUDA_LIBRARY.fullmatch(each.name) or (each.name in self._node.kept and not each.extras)
            if applies(each) and not is_settled:
                kept.append(f"{each.name}[{','.join(sorted(each.extras))}]")
        return kept

    def _named(self) -> list[Requirement]:
        return [each for line in self._wanted + self._values(CONSTRAIN) if (each := parsed(line)) and applies(each)]

    def _with_login(self, pin: str) -> str:
        """Puts back the variable that stands for a URL's login, which uv may have expanded or dropped."""
        urls = _URL.findall("\n".join(self._lines))
        logins = {host: login for login, host, _ in urls if login} | {host + path: login for login, host, path in urls}
        return _URL.sub(lambda url: f"://{logins.get(url[2] + url[3], logins.get(url[2], ''))}{url[2]}{url[3]}", pin)

    def _values(self, option: str) -> list[str]:
        return [line.removeprefix(option).strip() for line in self._lines if line.split()[0] == option]

    def _write(self, name: str, lines: list[str]) -> Path:
        (file := self._folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return file


def _without_this_package(lines: list[str]) -> Iterator[str]:
    """The workers run the copy that came with the job, so only its extras are left to install."""
    for line in lines:
        if not (each := parsed(line)) or each.name != OWN_NAME:
            yield line
        elif applies(each):
            yield from (needed for extra in sorted(each.extras) for needed in OWN_EXTRAS.get(extra, ()))
