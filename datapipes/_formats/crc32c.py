"""CRC-32C, which TFRecord files use and the standard library lacks.

The checksum is linear: each byte contributes a value that depends only on the byte and on its distance
from the end. So one NumPy look-up and one XOR do a whole block.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

_POLYNOMIAL = 0x82F63B78
_BLOCK = 512  # its table takes 512 kB, which stays in the processor's cache
_BLOCKS_AT_ONCE = 128
_SHORT = 48  # up to here, a plain loop beats the fixed cost of NumPy's calls


@functools.cache
def _tables() -> tuple[Any, Any, list[int], list[list[int]]]:
    """Each byte's share at each place of a block; each place's offset; the last and first rows as lists."""
    single = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        single = (single >> 1) ^ (single & 1) * np.uint32(_POLYNOMIAL)
    table = np.empty((_BLOCK, 256), np.uint32)
    table[-1] = single
    for place in range(_BLOCK - 2, -1, -1):
        table[place] = (table[place + 1] >> 8) ^ single[table[place + 1] & 255]
    return table.ravel(), np.arange(_BLOCK) * 256, single.tolist(), table[:4].tolist()


def crc32c(data: bytes) -> int:
    """The checksum of `data`.

    >>> hex(crc32c(b"123456789"))
    '0xe3069283'
    """
    table, offsets, single, (first, second, third, fourth) = _tables()
    crc, odd = 0xFFFFFFFF, len(data) % _BLOCK
    if odd <= _SHORT:
        for byte in data[:odd]:
            crc = (crc >> 8) ^ single[(crc ^ byte) & 255]
    else:
        places = np.frombuffer(data, np.uint8, odd) + offsets[-odd:]
        places[:4] ^= 255  # the starting value, folded into the first bytes
        crc = int(np.bitwise_xor.reduce(table.take(places)))
    for start in range(odd, len(data), _BLOCK * _BLOCKS_AT_ONCE):
        blocks = np.frombuffer(data, np.uint8, min(_BLOCK * _BLOCKS_AT_ONCE, len(data) - start), start)
        for part in np.bitwise_xor.reduce(table.take(blocks.reshape(-1, _BLOCK) + offsets), axis=1).tolist():
            crc = (
                part ^ first[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255] ^ fourth[crc >> 24]
            )
    return crc ^ 0xFFFFFFFF
