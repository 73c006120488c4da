"""The fast path of ``generators``: new states for Python's and NumPy's global Mersenne Twisters.

Seeding them takes longer than loading a tiny sample. Here the states for many seeds are made at once, by
multiplying each seed with fixed odd numbers. A state is written straight into a generator whose layout
proves to be the expected one, and through its public methods otherwise, to the same effect.
"""

import mmap
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext._compat import random_compat
from torchdata_ext._compat.random_compat import HAS_GAUSS, NUMPY, PYTHON, PYTHON_STATE, STATE_BYTES

_WORDS, _BLOCK, _ALL = 624, 32, slice(None)
_ONE, _HALF = np.uint64(1), np.uint64(32)

# A row: padding, Python's position and words, NumPy's words and position, padding.
_FACTORS = np.pad(np.frombuffer(np.random.RandomState(0).bytes(8 * _WORDS), "<u8") | _ONE, 1)


class TwisterStates(NamedTuple):
    """Both generators' states, for ``restore`` in this process. Equal states give equal fields."""

    python: Any
    numpy: Any


def snapshot() -> TwisterStates:
    """Copy the states as bytes where their layout is known, which is many times quicker than asking."""
    python = PYTHON.getstate() if PYTHON_STATE is None else (bytes(PYTHON_STATE), PYTHON.gauss_next)
    bits = random_compat.bit_generator(NUMPY)
    memory = random_compat.numpy_state(bits)
    if memory is None or HAS_GAUSS is None or HAS_GAUSS[0]:  # a spare normal lies outside those bytes
        return TwisterStates(python, pickle.dumps(np.random.get_state(legacy=False)))
    return TwisterStates(python, (bits, bytes(memory)))


def restore(saved: TwisterStates) -> None:
    if PYTHON_STATE is None:
        PYTHON.setstate(saved.python)
    else:
        PYTHON_STATE[_ALL], PYTHON.gauss_next = saved.python
    if isinstance(saved.numpy, bytes):
        np.random.set_state(pickle.loads(saved.numpy))
        return
    bits, words = saved.numpy
    memory = random_compat.numpy_state(bits)
    assert memory is not None and HAS_GAUSS is not None
    with bits.lock:
        memory[_ALL], HAS_GAUSS[0] = words, 0


class Twisters:
    """Room for the states of a block of seeds, owned by a ``SampleRandomness``."""

    def __init__(self) -> None:
        memory = mmap.mmap(-1, 2 * _BLOCK * _FACTORS.nbytes, mmap.MAP_PRIVATE)
        self._rows, self._scratch = np.frombuffer(memory, np.uint64).reshape(2, _BLOCK, -1)
        rows = [row.data.cast("B") for row in self._rows]
        self._states = [(row[4 : 4 + STATE_BYTES], row[4 + STATE_BYTES : -4]) for row in rows]

    def _make(self, seeds: np.ndarray) -> np.ndarray:
        rows, scratch = self._rows[: len(seeds)], self._scratch[: len(seeds)]
        np.multiply((seeds | _ONE)[:, None], _FACTORS, rows)
        rows ^= np.right_shift(rows, _HALF, scratch)  # a product's low half is poorly mixed
        words = rows.view(np.uint32)
        words[:, 1] = words[:, -2] = _WORDS
        return words

    def in_turn(self, seeds: np.ndarray) -> Iterator[int]:
        """Set both generators from each of these well-mixed 64-bit seeds as it is reached, and give it."""
        bits = random_compat.bit_generator(NUMPY)
        python, numpy, has_gauss, lock = PYTHON_STATE, random_compat.numpy_state(bits), HAS_GAUSS, bits.lock
        for start in range(0, len(seeds), _BLOCK):
            block = seeds[start : start + _BLOCK]
            words = self._make(block)
            if python is None or numpy is None or has_gauss is None:
                for seed, row in zip(block.tolist(), words, strict=True):
                    _set_slowly(row, seed)
                    yield seed
                continue
            for seed, (for_python, for_numpy) in zip(block.tolist(), self._states, strict=False):
                python[_ALL], PYTHON.gauss_next = for_python, None
                with lock:  # NumPy draws without the GIL
                    numpy[_ALL], has_gauss[0] = for_numpy, 0
                yield seed


def _set_slowly(row: np.ndarray, seed: int) -> None:
    python, numpy = row[2:-2].reshape(2, _WORDS).tolist()
    PYTHON.setstate((3, (*python, _WORDS), None))
    if type(random_compat.bit_generator(NUMPY)) is np.random.MT19937:
        np.random.set_state(("MT19937", numpy, _WORDS, 0, 0.0))
    else:
        seed_legacy(NUMPY, seed)


def seed_legacy(generator: Any, seed: int) -> None:
    """Seed a ``RandomState``. With another bit generator, ``seed()`` would keep its spare normal."""
    if isinstance(bits := random_compat.bit_generator(generator), np.random.MT19937):
        generator.seed(seed >> 32)
    else:
        generator.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})


def has_long_key(words: list[int]) -> bool:
    """Whether Python has made this fresh state of a key as long as the state, as it does without a seed.

    The reference ``init_by_array`` mixes the key into a fixed state in two passes, and repeats a short key.
    Undoing both passes gives the key's words, each plus its place in the key.
    """

    def spread(earlier: np.ndarray, factor: int) -> np.ndarray:
        return (earlier ^ earlier >> 30) * np.uint32(factor)

    final, fixed = np.array(words, np.uint32), np.random.RandomState(19650218).get_state()[1]  # type: ignore[index]
    between = (final[3:] + np.arange(3, _WORDS, dtype=np.uint32)) ^ spread(final[2:-1], 1566083941)
    key = between[1:] - (fixed[4:] ^ spread(between[:-1], 1664525))
    return len(set(key.tolist())) > _WORDS - _BLOCK
