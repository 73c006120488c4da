"""Where Python's and NumPy's generators keep their states in memory, and where the global ones are.

Each layout is checked against the generator's public state. One that differs is None, and is not used.
"""

import ctypes
import functools
import random
import struct
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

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
    return at - 8 if at and _memory(id(probe) + at - 8, 4).cast("i")[0] == 1 else None


@functools.cache
def _offsets(cls: Any) -> tuple[int, int] | None:
    """Where a bit generator has its words, and then a twister's position or a PCG's flag for spare bits."""
    if cls is np.random.MT19937:
        state = (probe := cls(1)).state["state"]
        words = _find(probe, struct.pack("625I", *state["key"], state["pos"]))
        return (words, words + STATE_BYTES - 4) if words else None
    if cls not in (np.random.PCG64, np.random.PCG64DXSM):
        return None
    probe = cls(1)
    probe.state = {**probe.state, "has_uint32": 1, "uinteger": 0x12345678}
    numbers = b"".join(probe.state["state"][name].to_bytes(16, "little") for name in ("state", "inc"))
    words, flag = _find(probe, numbers), _find(probe, struct.pack("II", 1, 0x12345678))
    return (words, flag) if words and flag and words % 8 == 0 else None


@functools.lru_cache(maxsize=1)  # which also keeps the memory's owner alive
def numpy_state(bits: Any) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    with bits.lock:
        memory, state = _memory(bits.ctypes.state_address, STATE_BYTES), bits.state["state"]
        return memory if memory.cast("I").tolist() == [*state["key"].tolist(), state["pos"]] else None


_IS_CPYTHON = sys.implementation.name == "cpython"
PYTHON_STATE = _python_state() if _IS_CPYTHON else None
_GAUSS_AT = _has_gauss_offset() if _IS_CPYTHON and type(NUMPY) is np.random.RandomState else None
HAS_GAUSS = _memory(id(NUMPY) + _GAUSS_AT, 4).cast("i") if _GAUSS_AT else None

# ---- writing to many generators at once

_FIRST_ADDRESS, _ADDRESSES = 8, 1 << 52


def _writer(dtype: str, *row: int) -> Any:
    """``write(indices, values)`` for memory as one array. The array is hidden: printing it would crash."""
    size = int(dtype[2:])
    layout = {"shape": (_ADDRESSES // size, *row), "strides": (size,) * (1 + len(row)), "typestr": dtype}
    interface = {"version": 3, "data": (_FIRST_ADDRESS, False), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).__setitem__


write_32, write_64, write_keys = _writer("=u4"), _writer("=u8"), _writer("=u4", 624)


class StatePlace(NamedTuple):
    """Where one generator's state lies, as indices for the three functions above. It keeps that alive."""

    owners: tuple[object, ...]
    is_twister: bool
    words: int  # a twister's key, for ``write_keys``; or the first of a PCG's four, for ``write_64``
    position: int  # a twister's, for ``write_32``
    flags: list[int]  # for ``write_32``; each says that a number is left over from the last draw
    memory: list[memoryview]  # all of the state


def state_place(generator: Any) -> StatePlace | None:
    """None for a subclass, or a layout that is not known."""
    cls, flags, memory = type(generator), [], []
    if PYTHON_STATE is None or _GAUSS_AT is None or id(generator) >= _ADDRESSES:
        return None
    if cls is random.Random:
        bits, is_twister, second = generator, True, id(generator) + object.__basicsize__
        words = second + 4
    elif cls in (np.random.Generator, np.random.RandomState):
        bits = bit_generator(generator) if cls is np.random.RandomState else generator.bit_generator
        if (offsets := _offsets(bits.__class__)) is None:
            return None
        is_twister, (words, second) = type(bits) is np.random.MT19937, (id(bits) + at for at in offsets)
    else:
        return None
    if not is_twister:
        flags, memory = [second], [_memory(second, 8)]
    if cls is np.random.RandomState:
        flags.append(id(generator) + _GAUSS_AT)
        memory.append(_memory(flags[-1], 16))
    memory.append(_memory(min(words, second), STATE_BYTES) if is_twister else _memory(words, 32))
    first, position, *flags = ((address - _FIRST_ADDRESS) // 4 for address in (words, second, *flags))
    return StatePlace((generator, bits), is_twister, first // (2 - is_twister), position, flags, memory)
