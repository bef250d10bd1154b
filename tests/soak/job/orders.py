"""How a soak job and the test reach each other: through files in the folder that is the script's first argument."""

import json
import os
import socket
import sys
from pathlib import Path

FOLDER, HOST = Path(sys.argv[1]), socket.gethostname()


def ordered_to(verb):
    """Takes an order that is meant for one script on this host."""
    try:
        (FOLDER / HOST / verb).unlink()
    except FileNotFoundError:
        return False
    return True


def told_to_stop():
    return (FOLDER / "stop").exists()


def trace(**facts):
    with (FOLDER / "trace.jsonl").open("a") as file:
        file.write(json.dumps({"host": HOST, "pid": os.getpid(), **facts}) + "\n")
