"""Gives a staged tensor the framing of `torch.save`, without copying its values or reading them twice."""

from __future__ import annotations

import functools
import zlib
from typing import IO, cast

import torch

from elastic_agent.checkpoint.staging import Copy

# An upper bound on the bytes that `torch.save` adds around a tensor's values, which are about 1.5 KB.
MOST_FRAMING = 2**13
# In a zip file, this follows a record's data, and is followed by their CRC-32.
_DESCRIPTOR = b"PK\x07\x08"
_POLYNOMIAL, _ONE = 0xEDB88320, 2**31  # CRC-32 keeps the coefficient of x**0 in the highest bit.


class Framed:
    """The output of `torch.save` as chunks, and their CRC-32. A large chunk of values is the staging memory itself."""

    def __init__(self, copy: Copy) -> None:
        self._data = copy.data
        self.chunks: list[bytes | memoryview] = []
        torch.save(copy.values, cast(IO[bytes], self))
        self.crc32 = 0
        for chunk, after in zip(self.chunks, [*self.chunks[1:], b""], strict=True):
            # torch has computed the values' own CRC-32, unless the script has turned that off.
            if chunk is self._data and after[:4] == _DESCRIPTOR and (known := int.from_bytes(after[4:8], "little")):
                self.crc32 = _multiply(self.crc32, _power_of_x(8 * len(chunk))) ^ known
            else:
                self.crc32 = zlib.crc32(chunk, self.crc32)

    def write(self, data: memoryview) -> None:
        self.chunks.append(self._data if len(data) == len(self._data) > MOST_FRAMING else bytes(data))

    def flush(self) -> None:
        """Does nothing, but `torch.save` requires the method."""


def _multiply(left: int, right: int) -> int:
    """Multiplies modulo the polynomial, as zlib's `crc32_combine` does. Python has that function only from 3.15."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product


@functools.lru_cache(1024)
def _power_of_x(exponent: int) -> int:
    if exponent < 2:
        return _ONE >> exponent
    half = _power_of_x(exponent // 2)
    return _multiply(_multiply(half, half), _ONE >> exponent % 2)
