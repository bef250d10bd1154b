"""Encodes TensorBoard's event files. This is done by hand, since a head has no package that knows the format."""

from __future__ import annotations

import ctypes
import math
import struct

from elastic_agent.protocol.history import Point, Rewind

# Fields of tensorflow.Event.
_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_SESSION_START = b"\x08\x01"


def opening(time: float) -> bytes:
    return _record(time, 0, _field(_VERSION, b"brain.Event:2"))


def event(item: Point | Rewind) -> bytes:
    if isinstance(item, Rewind):  # TensorBoard forgets what it has read for this step and later ones.
        return _record(item.time, item.step + 1, _field(_SESSION_LOG, _SESSION_START))
    values = (
        _field(1, _field(1, name.encode(errors="replace")) + b"\x15" + _single(value))
        for name, value in item.values.items()
    )
    return _record(item.time, item.step, _field(_SUMMARY, b"".join(values)))


def _single(value: float | None) -> bytes:
    # ctypes turns too large a number into infinity, where struct would raise.
    return struct.pack("<f", ctypes.c_float(math.nan if value is None else value).value)


def _record(time: float, step: int, content: bytes) -> bytes:
    data = b"\x09" + struct.pack("<d", time) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _remainder(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as in a TFRecord."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _REMAINDERS[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
