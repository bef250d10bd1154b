"""The script that workers run for a job that was submitted as a function. It loads the function and calls it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from elastic_agent.agent import payload
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import SETUP_VARIABLE, ScriptSetup
from elastic_agent.recovery import files
from elastic_agent.storage import file_checksum


def main() -> None:
    folder = Path(os.environ.pop(payload.PAYLOAD_VARIABLE))
    setup = ScriptSetup.from_json(os.environ[SETUP_VARIABLE])
    function, args, kwargs = _load(folder / "call")
    config = [_load(folder / "config")] if (folder / "config").exists() else []
    value = function(*config, *args, **kwargs)
    if value is not None and os.environ["RANK"] == "0":
        Path(setup.output_dir).mkdir(parents=True, exist_ok=True)
        payload.dump(value, partial := Path(setup.working_dir).with_name("returned"))
        partial.replace(Path(setup.working_dir, payload.returned_name(checksum := file_checksum(partial))))
        # The checksum reaches the driver over its channel, so a file that was changed in storage is never unpickled.
        files.tell(m.Returned(checksum=checksum))


def _load(file: Path) -> Any:
    # The file is mapped, so that a large model is read only as it is used, and once for all of a node's workers.
    return torch.load(file, map_location="cpu", mmap=True, weights_only=False)


if __name__ == "__main__":
    main()
