"""A small filter beside each long part of a key, which tells which parts a key may be in.

It is a Bloom filter in which all of a key's bits lie in one 64-bit word, so one read answers. Nothing trusts
it: a key that it points to is compared, and one that it misses is looked for in every part.
"""

import os
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.values import hashing

SHORTEST = 2048
"""A part with fewer rows is read instead."""
_KEYS_PER_WORD = 4

Hashes = NDArray[np.uint64]


def hashes_of(keys: pa.Array) -> Hashes | None:
    """None unless they are whole numbers or text, with no null."""
    if keys.null_count:
        return None
    if pa.types.is_integer(keys.type):
        numbers = keys.to_numpy().astype(np.uint64)
    elif hashing.is_bytes(keys.type):
        numbers = np.fromiter(map(crc32, keys.cast(pa.large_binary()).to_pylist()), np.uint64, len(keys))
    else:
        return None
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        numbers = (numbers ^ (numbers >> 31)) * np.uint64(factor)
    return np.asarray(numbers ^ (numbers >> 31))


def _bits(hashes: Hashes) -> Hashes:
    return np.bitwise_or.reduce([np.uint64(1) << ((hashes >> shift) & 63) for shift in (0, 6, 12, 18, 24)])  # type: ignore[no-any-return]


def make_filter(hashes: Hashes) -> bytes:
    words = np.zeros(len(hashes) // _KEYS_PER_WORD + 1, "<u8")
    np.bitwise_or.at(words, (hashes >> 32) % len(words), _bits(hashes))
    return words.tobytes()


def may_hold(paths: list[str | Path], wanted: Hashes) -> list[bool]:
    """For each filter: whether its part may have the one key that is `wanted`."""
    place, bits, answers = int(wanted[0]) >> 32, int(_bits(wanted)[0]), []
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            file.seek(place % max(file.seek(0, os.SEEK_END) // 8, 1) * 8)
            answers.append(int.from_bytes(file.read(8), "little") & bits == bits)
    return answers
