"""Python's and NumPy's global generators, and where they keep their states in memory.

Each layout is checked against the generator's public state. One that differs is None, and is not used.
"""

import ctypes
import functools
import random
import struct
import sys
from typing import Any

import numpy as np

PYTHON, NUMPY = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
STATE_BYTES = 4 + 4 * 624  # a Mersenne Twister's words, with its position before (Python) or after (NumPy)


def bit_generator(generator: np.random.RandomState) -> Any:
    return generator._bit_generator


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def python_state(generator: random.Random) -> memoryview | None:
    """The caller must keep the generator alive for as long as it uses the result."""
    start, size = object.__basicsize__, random.Random.__base__.__basicsize__  # type: ignore[union-attr]
    if not _IS_CPYTHON or size < start + STATE_BYTES + 4:
        return None
    memory = _memory(id(generator) + start, STATE_BYTES)
    *words, position = generator.getstate()[1]
    return memory if memory.cast("I").tolist() == [position, *words] else None


def _find(probe: object, pattern: bytes) -> int | None:
    """Where in an object these bytes lie."""
    at = _memory(id(probe), type(probe).__basicsize__).tobytes().find(pattern)
    return at if at >= 0 else None


def _has_gauss_offset() -> int | None:
    """Where a ``RandomState`` has its flag for a spare normal, which follows eight bytes later."""
    probe, spare = np.random.RandomState(0), 0.123456789
    state: Any = probe.get_state(legacy=False)
    probe.set_state({**state, "has_gauss": 1, "gauss": spare})
    at = _find(probe, struct.pack("d", spare))
    return at - 8 if at and at % 8 == 0 and _memory(id(probe) + at - 8, 4).cast("i")[0] == 1 else None


@functools.lru_cache(maxsize=1)  # which also keeps the memory's owner alive
def numpy_state(bits: Any) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    with bits.lock:
        memory, state = _memory(bits.ctypes.state_address, STATE_BYTES), bits.state["state"]
        return memory if memory.cast("I").tolist() == [*state["key"].tolist(), state["pos"]] else None


_IS_CPYTHON = sys.implementation.name == "cpython"
PYTHON_STATE = python_state(PYTHON)
_GAUSS_AT = _has_gauss_offset() if _IS_CPYTHON and type(NUMPY) is np.random.RandomState else None
HAS_GAUSS = _memory(id(NUMPY) + _GAUSS_AT, 4).cast("i") if _GAUSS_AT else None
