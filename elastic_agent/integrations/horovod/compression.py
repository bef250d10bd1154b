"""`hvd.Compression`, which casts tensors to a smaller dtype for an all-reduce."""

from __future__ import annotations

from typing import Any, Protocol

import torch


class Compressor(Protocol):
    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]: ...

    def decompress(self, tensor: torch.Tensor, context: Any) -> torch.Tensor: ...


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        return tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() else tensor, tensor.dtype

    def decompress(self, tensor: torch.Tensor, context: torch.dtype) -> torch.Tensor:
        return tensor.to(context)


class Compression:
    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
