"""The values of a generation's rendezvous store, as they travel in messages.

Each rank's address in gloo ends with a 64-bit number for each peer, counting up, and every rank needs every address.
For 1,000 ranks that is 8 GB. The difference between neighbouring numbers compresses to almost nothing.
"""

from __future__ import annotations

import zlib

_WORD = 64


def pack(value: bytes) -> str:
    """Compresses the value, and returns it in hexadecimal."""
    number = int.from_bytes(value)
    return zlib.compress((number ^ number >> _WORD).to_bytes(len(value))).hex()


def unpack(text: str) -> bytes:
    differences = zlib.decompress(bytes.fromhex(text))
    number, shift = int.from_bytes(differences), _WORD
    while shift < 8 * len(differences):
        number ^= number >> shift
        shift *= 2
    return number.to_bytes(len(differences))
