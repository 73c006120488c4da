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

_TWISTER_WORDS = 624
_HALF = np.uint64(32)


@functools.lru_cache(maxsize=64)
def _factors(salts: tuple[int, ...], each: int) -> np.ndarray:
    """A row of odd numbers for each salt. The hash is applied twice, or the rows would be shifted copies."""
    numbers = np.array(salts, np.uint64)[:, None] * np.uint64(each) + np.arange(each, dtype=np.uint64)
    return seeding.mix_all(each, seeding.mix_all(0, numbers)) | np.uint64(1)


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
        self._flags = np.array([at for place in self._places for at in place.flags], np.intp)
        pcgs = [(place, salt) for place, _, salt in places if place and not place.is_twister]
        self._pcg_words = np.array([place.words + n for place, _ in pcgs for n in range(4)], np.intp)
        self._pcg_factors = _factors(tuple(salt for _, salt in pcgs), 4).ravel() if pcgs else None
        twisters = [(place, salt) for place, _, salt in places if place and place.is_twister]
        self._keys = np.array([place.words for place, _ in twisters], np.intp)
        self._positions = np.array([place.position for place, _ in twisters], np.intp)
        self._key_factors = _factors(tuple(s for _, s in twisters), _TWISTER_WORDS // 2) if twisters else None

    def seed(self, seed: int) -> None:
        """``seed`` must be well mixed."""
        seed ^= self._mask
        if self._places:
            odd = np.uint64(seed | 1)  # a PCG's increment must be odd
            if self._pcg_factors is not None:
                random_compat.write_64(self._pcg_words, self._pcg_factors * odd)
            if self._key_factors is not None:
                keys = self._key_factors * odd
                keys ^= keys >> _HALF  # a product's low half is poorly mixed
                random_compat.write_keys(self._keys, keys.view(np.uint32))
                random_compat.write_32(self._positions, _TWISTER_WORDS)
            random_compat.write_32(self._flags, 0)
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
