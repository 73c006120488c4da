"""Seeds the generators that a sample can reach.

A generator's own ``seed`` hashes its argument, which takes longer than many samples do. So the common kinds
are given a whole state, made by multiplying the seed with fixed odd numbers. Checkpoints rely on them.
States go through public methods. Only a plain ``random.Random`` of the expected layout is written directly,
as the global one is: ``setstate`` takes 625 Python integers, and an augmentation pipeline may own a dozen.
"""

import functools
import random
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchdata_ext._compat import random_compat
from torchdata_ext._rng import generators, seeding
from torchdata_ext._rng.generators import AnyGenerator

Salted = tuple[AnyGenerator, int]  # generators with equal salts get equal states

_WORDS = 624  # of a twister. At this position, it mixes them all before the next draw
_PYTHON_WORDS = struct.Struct(f"4x{_WORDS + 1}I")  # with the position
_MASK = (1 << 64) - 1
_NO_SPARES = {"has_uint32": 0, "uinteger": 0, "has_gauss": 0, "gauss": 0.0}  # left over from the last draw


@functools.lru_cache(maxsize=1024)
def _factors(salt: int, count: int) -> np.ndarray:
    return seeding.mix_all(seeding.mix(count, salt), np.arange(count, dtype=np.uint64)) | np.uint64(1)


@functools.lru_cache(maxsize=1024)
def _pcg_factors(salt: int) -> list[int]:
    return _factors(salt, 4).tolist()


def _words(seed: int, salt: int, pairs: int) -> np.ndarray:
    return (_factors(salt, pairs) * np.uint64(seed | 1)).view(np.uint32)


def _python_state(seed: int, salt: int) -> Any:
    words = _words(seed, salt, _WORDS // 2 + 1)
    words[-1] = _WORDS
    return 3, _PYTHON_WORDS.unpack(words.data), None


def _write_python_state(generator: random.Random, memory: memoryview, seed: int, salt: int) -> None:
    words = _words(seed, salt, _WORDS // 2 + 1)[:-1]
    words[0] = _WORDS
    memory[:], generator.gauss_next = words.data.cast("B"), None  # type: ignore[attr-defined]


def _twister_state(seed: int, salt: int) -> Any:
    state = {"key": _words(seed, salt, _WORDS // 2).tolist(), "pos": _WORDS}
    return {"bit_generator": "MT19937", "state": state, **_NO_SPARES}


def _pcg_state(name: str, seed: int, salt: int) -> Any:
    (first, second, third, fourth), odd = _pcg_factors(salt), seed | 1  # an increment must be odd
    state = {
        "state": first * odd & _MASK | (second * odd & _MASK) << 64,
        "inc": third * odd & _MASK | (fourth * odd & _MASK) << 64,
    }
    return {"bit_generator": name, "state": state, **_NO_SPARES}


_MAKERS: dict[type, Callable[[int, int], Any]] = {
    random.Random: _python_state,
    np.random.MT19937: _twister_state,
    np.random.PCG64: functools.partial(_pcg_state, "PCG64"),
    np.random.PCG64DXSM: functools.partial(_pcg_state, "PCG64DXSM"),
}


def _kind(generator: Any) -> type:
    if type(generator) is np.random.Generator:
        return type(generator.bit_generator)
    return type(
        random_compat.bit_generator(generator) if type(generator) is np.random.RandomState else generator
    )


class OwnedGenerators:
    """Generators of the user's that are always seeded together."""

    def __init__(self, salted: Sequence[Salted]) -> None:
        # Salts are counted anew within the group, so that the parts of a dataset share their factors.
        ranks = {salt: rank for rank, salt in enumerate(sorted({salt for _, salt in salted}))}
        self._mask = seeding.mix(0, min(ranks, default=0))
        self._all = [generator for generator, _ in salted]
        self._written: list[tuple[Any, memoryview, int]] = []
        self._set: list[tuple[AnyGenerator, int, Callable[[int, int], Any] | None]] = []
        for generator, salt in salted:
            if type(generator) is random.Random and (memory := random_compat.python_state(generator)):
                self._written.append((generator, memory, ranks[salt]))
            else:
                self._set.append((generator, ranks[salt], _MAKERS.get(_kind(generator))))

    def seed(self, seed: int) -> None:
        """``seed`` must be well mixed."""
        seed ^= self._mask
        for generator, memory, salt in self._written:
            _write_python_state(generator, memory, seed, salt)
        states: dict[tuple[object, int], Any] = {}
        for generator, salt, make_state in self._set:
            if make_state is None:
                generators.reseed(generator, seeding.mix(seed, salt))
                continue
            if (state := states.get((make_state, salt))) is None:
                state = states[make_state, salt] = make_state(seed, salt)
            generators.set_state(generator, state)

    def save(self) -> Callable[[], None]:
        """Return a function that puts all of them back as they are now."""
        return generators.SavedStates(self._all, with_globals=False).restore
