"""What the node's own Python has installed, and which of that a job may not replace."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import site
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from elastic_agent.packages.reading import normalized

OWN_NAME = "elastic-train"
# What this package's code imports in a worker, and its extras. A test holds both equal to pyproject.toml.
OWN_NEEDS = ("boto3>=1.36", "psutil>=6", "pydantic>=2.5,<3", "tenacity>=8.2")
OWN_EXTRAS = {
    "examples": ["scikit-learn"],
    "lightning": ["lightning>=2.5,<2.7"],
    "huggingface": ["accelerate>=1.12,<2", "transformers>=5.3,<6"],
    "parquet": ["pyarrow>=15"],
    "datasets": ["datasets>=5.2"],
    "tune": ["ray[tune]>=2.61"],
}
CUDA_LIBRARY = re.compile(
    r"nvidia-(cu(blas|da-(cupti|nvrtc|runtime)|dnn|fft|file|rand|solver|sparse(lt)?)|nccl|nv(jitlink|shmem|tx))(-cu\d+)?"
)
_KEPT = re.compile(rf"torch|ray|(pytorch-)?triton|cuda-(toolkit|bindings)|{CUDA_LIBRARY.pattern}")
# These have the same files for every CUDA, and torch loads the first ones on the import path.
_FOR_ANY_CUDA = re.compile(r"(nvidia-(?:cudnn|cusparselt|nccl|nvshmem))(?:-cu\d+)?")
_TORCH_INDEX = re.compile(r"--(?:(?:extra-)?index-url|find-links) \S*download\.pytorch\.org/(\S*)")
# Each release of these is built for one release of torch.
_FOLLOW_TORCH = ("torchaudio", "torchcodec", "torchvision", "xformers")


def parsed(line: str) -> Requirement | None:
    """Returns the requirement in a line, or None if the line has no name that can be read."""
    line = re.sub(r"\s+--\w.*", "", line)
    in_url = re.search(r"[#&]egg=([\w.-]+)|([\w.]+)-\d[^/]*\.whl", line)
    if in_url and not re.match(r"[\w.-]+\s*(\[.*?\])?\s*@", line):
        line = f"{in_url[1] or in_url[2]} @ {line}"
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return None
    requirement.name = normalized(requirement.name)
    return requirement


def applies(requirement: Requirement) -> bool:
    return not requirement.marker or requirement.marker.evaluate({"extra": ""})


def site_folders() -> list[str]:
    """Where the node's Python finds installed packages, in its order."""
    return [path for path in sys.path if path in (site.getusersitepackages(), *site.getsitepackages())]


def link_to_node() -> str:
    """The line of a .pth file that puts the node's packages after an environment's own."""
    return "; ".join(["import site", *(f"site.addsitedir({folder!a})" for folder in site_folders())])


class NodePackages:
    def __init__(self) -> None:
        # The agent's whole path also has Ray's private copies, which a worker does not see.
        found = reversed(list(importlib.metadata.distributions(path=site_folders())))
        self._installed = {normalized(name): each for each in found if (name := each.name)}
        self._installed.pop(OWN_NAME, None)
        # PYTHONPATH or a .pth file may lead to the node's torch or Ray.
        elsewhere = importlib.metadata.distributions(path=[path for path in sys.path if path not in site_folders()])
        for each in elsewhere:
            if _KEPT.fullmatch(name := normalized(each.name or "")):
                self._installed[name] = importlib.metadata.distribution(name)
        self.versions = {name: each.version for name, each in self._installed.items()}
        self.kept = {name: version for name, version in self.versions.items() if _KEPT.fullmatch(name)}

    @property
    def base(self) -> str:
        """What a resolution holds for."""
        python = f"{sys.version_info[:2]} {platform.machine()}"
        return f"{python} torch {self.kept.get('torch')} ray {self.kept.get('ray')}"

    def needs(self) -> list[str]:
        """Requirements that keep torch, Ray and this package working, whatever else is installed."""
        own = [line for line in OWN_NEEDS if re.split("[<>]", line)[0] in self.versions]
        return [*(f"{name}=={version}" for name, version in self.kept.items()), *own]

    def left_out(self) -> list[str]:
        """What is never resolved: the node's CUDA libraries, and packages that have its files under another name."""
        names = {name for name in self.kept if CUDA_LIBRARY.fullmatch(name)}
        for library in filter(None, map(_FOR_ANY_CUDA.fullmatch, self.kept)):
            names |= {library[1], *(f"{library[1]}-cu{cuda}" for cuda in range(11, 16))}
        if tritons := {"triton", "pytorch-triton"} & self.kept.keys():
            names |= {"triton", "pytorch-triton"} - tritons
        return sorted(names)

    def is_index_of_another_torch(self, line: str) -> bool:
        """Such an index has a torchvision for another CUDA, which the node's torch would refuse."""
        index, build = _TORCH_INDEX.match(line), self.kept.get("torch", "").partition("+")[2]
        return bool(index and not (build and build in index[1].split("/")))

    def tied(self) -> set[str]:
        """The packages of which only some versions go with `needs`."""
        names, waiting = set(_FOLLOW_TORCH), self.needs()
        while waiting:
            if (needed := parsed(waiting.pop())) and applies(needed) and needed.name not in names:
                names.add(needed.name)
                waiting += self._requirements_of(needed.name)
        return names

    def lacking(self, pins: Iterable[str]) -> list[str]:
        has = {f"{name}=={version}" for name, version in self.versions.items()}
        return [pin for pin in pins if pin not in has and pin.partition("==")[0] not in self.kept]

    def write_stubs(self, folder: Path) -> None:
        """Writes a wheel with only the metadata of each package, so that uv can choose it though no index has it.

        uv may also install one to build a source package, so each leads to the node's copy.
        """
        os.makedirs(folder, exist_ok=True)
        for name, installed in self._installed.items():
            version = self.versions[name]
            stem = f"{name.replace('-', '_')}-{version}"
            fields = [
                f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
                *(f"Provides-Extra: {extra}" for extra in installed.metadata.get_all("Provides-Extra", ())),
                *(f"Requires-Dist: {re.sub(r'@ *[^ ]+', '', line)}" for line in self._requirements_of(name)),
            ]
            with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(fields) + "\n")
                wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
                wheel.writestr(f"{stem}.dist-info/RECORD", "")
                wheel.writestr(f"{stem}.dist-info/entry_points.txt", installed.read_text("entry_points.txt") or "")
                wheel.writestr(f"{stem}.pth", link_to_node())

    def _requirements_of(self, name: str) -> list[str]:
        return (name in self._installed and self._installed[name].requires) or []
