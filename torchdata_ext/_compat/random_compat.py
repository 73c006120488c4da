"""Where Python's and NumPy's global generators are, and where they keep their states in memory.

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


def _python_state() -> memoryview | None:
    start = object.__basicsize__
    if random.Random.__basicsize__ < start + STATE_BYTES:
        return None
    memory = _memory(id(PYTHON) + start, STATE_BYTES)
    *words, position = PYTHON.getstate()[1]
    return memory if memory.cast("I").tolist() == [position, *words] else None


def _numpy_has_gauss() -> memoryview | None:
    """The flag for a spare normal. It is found in another generator, by the number that follows it."""
    probe, spare, size = np.random.RandomState(0), 0.123456789, np.random.RandomState.__basicsize__
    state: Any = probe.get_state(legacy=False)
    probe.set_state({**state, "has_gauss": 1, "gauss": spare})
    memory = _memory(id(probe), size)
    at = memory.tobytes().find(struct.pack("d", spare)) - 8
    if type(NUMPY) is not type(probe) or at < 0 or memory[at : at + 4].cast("i")[0] != 1:
        return None
    return _memory(id(NUMPY) + at, 4).cast("i")


@functools.lru_cache(maxsize=1)  # which also keeps the memory's owner alive
def numpy_state(bits: Any) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    with bits.lock:
        memory, state = _memory(bits.ctypes.state_address, STATE_BYTES), bits.state["state"]
        return memory if memory.cast("I").tolist() == [*state["key"].tolist(), state["pos"]] else None


PYTHON_STATE = _python_state() if sys.implementation.name == "cpython" else None
HAS_GAUSS = _numpy_has_gauss() if sys.implementation.name == "cpython" else None
