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
    if random.Random.__base__.__basicsize__ < start + STATE_BYTES + 4:  # type: ignore[union-attr]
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
    return at - 8 if at and at % 8 == 0 and _memory(id(probe) + at - 8, 4).cast("i")[0] == 1 else None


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
    return (words, flag) if words and flag and words % 8 == flag % 8 == 0 else None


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

# ---- writing to generators that the user owns

_ADDRESSES = 1 << 52
_LAYOUT = {"version": 3, "data": (8, False), "shape": (_ADDRESSES // 8,), "typestr": "=u8"}
# ``write_words(indices, values)`` treats all memory as one array, which is hidden since printing it crashes.
write_words = np.asarray(SimpleNamespace(__array_interface__=_LAYOUT)).__setitem__


class StatePlace(NamedTuple):
    """Where one generator's state lies. Its holder keeps that memory alive through it."""

    owners: tuple[object, ...]
    words: list[int]  # a PCG's four, as indices for ``write_words``
    flags: list[int]  # likewise; each says that a number is left over from the last draw
    key: np.ndarray | None  # a twister's 64-bit words, which may cover its position too
    position: memoryview | None  # a twister's
    memory: list[memoryview]  # all of the state


def state_place(generator: Any) -> StatePlace | None:
    """None for a subclass, or a layout that is not known."""
    cls, at = type(generator), id(generator)
    if PYTHON_STATE is None or _GAUSS_AT is None or at >= _ADDRESSES:
        return None
    if cls is random.Random:  # its position comes first, and padding makes the state whole words
        memory = _memory(at + object.__basicsize__, STATE_BYTES + 4)
        return StatePlace((generator,), [], [], np.frombuffer(memory, np.uint64), memory.cast("I"), [memory])
    if cls not in (np.random.Generator, np.random.RandomState):
        return None
    bits = generator.bit_generator if cls is np.random.Generator else bit_generator(generator)
    if (offsets := _offsets(bits.__class__)) is None:
        return None
    (first, second), owners = (id(bits) + offset for offset in offsets), (generator, bits)
    flags = [at + _GAUSS_AT] * (cls is np.random.RandomState)
    spares = [_memory(flag, 16) for flag in flags]
    if type(bits) is np.random.MT19937:
        memory = _memory(first, STATE_BYTES)
        key, position = np.frombuffer(memory[:-4], np.uint64), memory[-4:].cast("I")
        return StatePlace(owners, [], [flag // 8 - 1 for flag in flags], key, position, [memory, *spares])
    words, flags = [first // 8 - 1 + n for n in range(4)], [flag // 8 - 1 for flag in (second, *flags)]
    return StatePlace(owners, words, flags, None, None, [_memory(first, 32), _memory(second, 8), *spares])
