"""Seeds all the generators that a sample can reach at once, in a few array operations.

A generator's own ``seed`` takes 6 to 16 microseconds, which is more than many samples do. So a state is made
by multiplying the seed with fixed odd numbers, and written straight into each generator whose layout is
known. Any other generator is seeded through its public methods.
"""

import functools
import random
from collections.abc import Callable, Sequence

import numpy as np

from torchdata_ext._compat import random_compat
from torchdata_ext._rng import generators, seeding
from torchdata_ext._rng.generators import AnyGenerator

Salted = tuple[AnyGenerator, int]  # generators with equal salts get equal states

_TWISTER_END = 624  # at this position, a twister mixes its whole key before the next draw


@functools.lru_cache(maxsize=1024)
def _factors(salt: int, count: int) -> np.ndarray:
    return seeding.mix_all(seeding.mix(count, salt), np.arange(count, dtype=np.uint64)) | np.uint64(1)


class OwnedGenerators:
    """Generators of the user's that are always seeded together. A ``SampleRandomness`` owns it."""

    def __init__(self, salted: Sequence[Salted]) -> None:
        # Salts are counted anew within the group, so that the parts of a dataset share their factors.
        ranks = {salt: rank for rank, salt in enumerate(sorted({salt for _, salt in salted}))}
        self._mask = seeding.mix(0, min(ranks, default=0))
        places = [(random_compat.state_place(g), g, ranks[salt]) for g, salt in salted]
        self._others = [(generator, salt) for place, generator, salt in places if place is None]
        self._places = [place for place, _, _ in places if place]  # they keep that memory alive
        self._pythons = [g for place, g, _ in places if place and isinstance(g, random.Random)]
        self._twisters = []
        words: list[int] = []
        factors: list[int] = []
        for place, _, salt in places:
            if place is not None:
                words += place.words + place.flags
                factors += _factors(salt, 4).tolist()[: len(place.words)] + [0] * len(place.flags)
            if place is not None and place.key is not None and place.position is not None:
                self._twisters.append((_factors(salt, len(place.key)), place.key, place.position))
        self._words, self._factors = np.array(words, np.intp), np.array(factors, np.uint64)
        self._seed = np.zeros((), np.uint64)

    def seed(self, seed: int) -> None:
        """``seed`` must be well mixed."""
        seed ^= self._mask
        if self._places:
            (odd := self._seed)[()] = seed | 1  # a PCG's increment must be odd
            random_compat.write_words(self._words, self._factors * odd)
            for factors, key, position in self._twisters:
                np.multiply(factors, odd, key)
                position[0] = _TWISTER_END
            for generator in self._pythons:
                generator.gauss_next = None  # type: ignore[attr-defined]
        for other, salt in self._others:
            generators.reseed(other, seeding.mix(seed, salt))

    def save(self) -> Callable[[], None]:
        """Return a function that puts all of them back as they are now."""
        spares = [generator.gauss_next for generator in self._pythons]  # type: ignore[attr-defined]
        memory = [bytes(view) for place in self._places for view in place.memory]
        others = generators.SavedStates([generator for generator, _ in self._others], with_globals=False)
        return functools.partial(self._restore, spares, memory, others)

    def _restore(self, spares: list[object], memory: list[bytes], others: generators.SavedStates) -> None:
        for generator, spare in zip(self._pythons, spares, strict=True):
            generator.gauss_next = spare  # type: ignore[attr-defined]
        for view, saved in zip(
            (view for place in self._places for view in place.memory), memory, strict=True
        ):
            view[:] = saved
        others.restore()
