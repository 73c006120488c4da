"""A shuffled range that is never stored: a Feistel network computes the index at each position.

A position is split into two digits, in a base whose square is at least the length. Each round adds to one
digit a random number that the other picks. That can be undone, so the whole is a permutation. A result
beyond the length goes through again. Checkpoints rely on every detail.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

_ROUNDS = 8
_BLOCK = 500  # NumPy lets go of the GIL for more, and beside a busy loop takes 5 ms to get it back
_STEPS = np.arange(_BLOCK, dtype=np.int64)
_LISTED = 1024  # indices of a stored order that are Python objects at one time
_MOST_STORED = 1 << 20  # a longer order would keep the first batch waiting, so it is computed as it is read


class FeistelPermutation:
    """A permutation of ``range(length)`` for one pass of a shuffle, which owns it."""

    def __init__(self, length: int, generator: np.random.RandomState) -> None:
        self.length, self._base = length, math.isqrt(length - 1) + 1
        self._tables = list(generator.randint(self._base, size=(_ROUNDS, self._base), dtype=np.int64))

    def blocks(self, start: int, step: int) -> Iterator[list[int]]:
        """The indices at every ``step``-th position from ``start``."""
        for first in range(start, self.length, step * _BLOCK):
            count = len(range(first, self.length, step))
            found = self._permute(_STEPS[:count] * step + first).tolist()
            yield found if max(found) < self.length else list(map(self._within, found))

    def _within(self, index: int) -> int:
        while index >= self.length:
            index = int(self._permute(index))
        return index

    def _permute(self, values: Any) -> Any:
        high, low = divmod(values, self._base)
        for table in self._tables:
            high, low = low, (high + table[low]) % self._base
        return high * self._base + low


def words_of(seed: int) -> list[int]:
    """A seed for ``RandomState``, whose algorithms NumPy freezes. Those of ``Generator`` may change."""
    return [seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF]


def shuffled_range(length: int, generator: np.random.RandomState) -> np.ndarray | FeistelPermutation:
    if length > _MOST_STORED:
        return FeistelPermutation(length, generator)
    order = np.arange(length, dtype=np.min_scalar_type(length))
    generator.shuffle(order)
    return order


def walk(order: range | np.ndarray | FeistelPermutation, start: int = 0, step: int = 1) -> Iterator[int]:
    """The indices at every ``step``-th position from ``start``."""
    if isinstance(order, FeistelPermutation):
        return itertools.chain.from_iterable(order.blocks(start, step))
    if isinstance(order, range):
        return iter(order[start::step])
    share = order[start::step]
    lists = (share[first : first + _LISTED].tolist() for first in range(0, len(share), _LISTED))
    return itertools.chain.from_iterable(lists)
