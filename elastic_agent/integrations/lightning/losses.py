"""Reads from a loss's autograd graph whether its batch could be split among more workers with the same gradient."""

from __future__ import annotations

from typing import Any

import torch

from elastic_agent import torch_private

_LINEAR = ("AddBackward", "SubBackward", "RsubBackward", "NegBackward", "ToCopyBackward", "CloneBackward")
_RENAMING = ("TBackward", "TransposeBackward", "PermuteBackward", "ToCopyBackward")


def is_a_mean_of_samples(loss: torch.Tensor) -> bool:
    """Returns False unless the graph shows a mean. A sum that the script divides by a number does not count."""
    return _is_a_mean(loss.grad_fn, loss.output_nr) and not _relates_samples(loss.grad_fn)


def _is_a_mean(node: Any, output: int) -> bool:
    """A weighted sum of means counts as a mean too."""
    waiting = [(node, output)]
    while waiting:
        node, output = waiting.pop()
        if node is None:
            continue
        name, inputs = node.name(), list(node.next_functions)
        scales = name.startswith(("MulBackward", "DivBackward")) and not any(each for each, _ in inputs[1:])
        if name == "_DDPSinkBackward" and output < len(inputs):
            waiting.append(inputs[output])
        elif scales or name.startswith(_LINEAR) or (name == "MulBackward0" and not inputs[0][0]):
            waiting += inputs
        elif not torch_private.takes_an_even_mean(node):
            return False
    return True


def _relates_samples(root: Any) -> bool:
    """Detects a contrastive loss, which multiplies two matrices of activations. A layer multiplies one by a weight."""
    seen, waiting = {None}, [root]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += (inputs := [each for each, _ in node.next_functions])
            if node.name().startswith(("CdistBackward", "EuclideanDistBackward", "PdistBackward")):
                return True
            if node.name() == "MmBackward0" and all(map(_is_computed, inputs)):
                return True
    return False


def _is_computed(node: Any) -> bool:
    while node and node.name().startswith(_RENAMING):
        node = node.next_functions[0][0]
    return bool(node and node.next_functions)
