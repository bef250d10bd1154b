"""A module to preload, which gives each node a GPU. That stands still and fails its check while $BROKEN_GPU exists."""

import os
import threading
from types import SimpleNamespace
from unittest import mock

from elastic_agent.comm import gpu_progress
from elastic_agent.recovery import gpu_check, watchdog


def _is_broken():
    return os.path.exists(os.environ["BROKEN_GPU"])


def _multiply(device):
    if _is_broken():
        raise RuntimeError("CUDA error: unknown error")


def _event(blocking):
    return mock.Mock(cuda_event=0, synchronize=lambda: _is_broken() and threading.Event().wait())


gpu_check._is_only_declared, gpu_check._multiply = lambda: False, _multiply
gpu_check._select = gpu_check._reduce_alone = watchdog._gpu_of = lambda _: "cuda"
gpu_progress.torch, gpu_progress._driver = SimpleNamespace(cuda=mock.Mock(Event=_event)), mock.Mock
