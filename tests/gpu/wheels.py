"""`python -m tests.gpu.wheels ARGS` runs `python ARGS` with the packages that `make gpu-wheels` has gathered.

It needs only the standard library and `packaging`, which comes with pytest.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".gpu-wheels"
_LISTS = sorted(Path(__file__).parent.glob("wheels*.txt"))
REQUIRED = [line for each in _LISTS for line in each.read_text().splitlines() if line[:1].isalpha()]


def unpack(target, wheels=WHEELS, required=REQUIRED):
    """Unpacks each wheel that this Python lacks or has in an older version, and returns their names."""
    remedy = f"Run `make gpu-wheels GPU_PYTHON={sys.version_info.major}.{sys.version_info.minor}` where pip works"
    unpacked = []
    for wheel in sorted(wheels.glob("*.whl")):
        name, version, _, tags = parse_wheel_filename(wheel.name)
        if (installed := _installed(name)) and installed >= version:
            continue
        if tags.isdisjoint(sys_tags()):
            sys.exit(f"{wheel} is not for this Python. {remedy}.")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
        unpacked.append(name)
    if missing := [name for name in required if name not in unpacked and not _installed(name)]:
        sys.exit(f"This Python lacks {', '.join(missing)}. {remedy}, and bring {wheels.name} along.")
    return unpacked


def python_path(*folders):
    """Returns a PYTHONPATH that has the checkout and these folders first."""
    return os.pathsep.join(filter(None, [str(ROOT), *map(str, folders), os.environ.get("PYTHONPATH")]))


def _installed(name):
    try:
        return Version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as site:
        unpack(site)
        sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=os.environ | {"PYTHONPATH": python_path(site)}))
