"""Give Python's global generator a new state quickly.

``random.seed`` takes longer than loading a tiny sample. Here the states for many seeds are made at once, by
multiplying each seed with fixed odd numbers. A state is written straight into the generator where its
layout proves to be CPython's, and through ``setstate`` otherwise, to the same effect.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys

import numpy as np

_WORDS = 624
STATE_BYTES = 4 * _WORDS
_GENERATOR = vars(random)["_inst"]
_ONE, _HALF = np.uint64(1), np.uint64(32)
_FACTORS = np.frombuffer(np.random.RandomState(0).bytes(STATE_BYTES), "<u8") | _ONE


def _memory() -> tuple[memoryview, memoryview] | None:
    """The generator's position and its words."""
    start, size = object.__basicsize__, 4 + STATE_BYTES
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < start + size:
        return None
    memory = memoryview((ctypes.c_char * size).from_address(id(_GENERATOR) + start)).cast("B")
    *words, position = _GENERATOR.getstate()[1]
    return (memory[:4].cast("I"), memory[4:]) if memory.cast("I").tolist() == [position, *words] else None


MEMORY = _memory()


def states(seeds: np.ndarray) -> memoryview:
    """``STATE_BYTES`` for each of these well-mixed 64-bit seeds."""
    words = (seeds | _ONE)[:, None] * _FACTORS
    words ^= words >> _HALF  # a product's low half is poorly mixed
    return words.data.cast("B")


def put(state: memoryview) -> None:
    if MEMORY is None:
        _GENERATOR.setstate((3, (*struct.unpack(f"{_WORDS}I", state), _WORDS), None))
    else:
        MEMORY[0][0], MEMORY[1][:], _GENERATOR.gauss_next = _WORDS, state, None
