"""Reseeding, for each sample, the generators that the user's look-ups, maps and collate function own."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from torchdata_ext._plan import datasets
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._rng import seeding
from torchdata_ext._rng.generators import get_state, set_state

_Salted = list[tuple[Any, int]]


class OwnedGenerators:
    """The generators in one tail's scan. Its runner owns this.

    A generator's draws follow from the sample's seed and from its place among the others, never from its
    first state, which may have come from the system's entropy. Those in equal states share a place, so
    that an image and its mask still get the same augmentation.
    """

    def __init__(
        self, scan: UserObjectScan, loading: Sequence[Any], collating: Sequence[Any], restores: bool
    ) -> None:
        places: dict[int, int] = {}
        self._all = [(g, places.setdefault(seeding.state_digest(g), len(places))) for g in scan.generators]
        self._by_id = {id(generator): (generator, salt) for generator, salt in self._all}
        self._opencv = sys.modules["cv2"].setRNGSeed if scan.uses_opencv else None
        self._before: dict[int, tuple[Any, Any]] | None = {} if restores else None
        self.any = bool(self._all) or scan.uses_opencv
        self._dataset = datasets.with_parts(loading[0]) if loading and self._all else None
        self._of_maps = self._reached(loading[1:] if self._dataset is not None else loading)
        self._of_batches = self._reached(collating)
        self._of_parts: dict[int, tuple[Any, _Salted]] = {}

    def _reached(self, roots: Sequence[Any]) -> _Salted:
        found = UserObjectScan(roots).generators if self._all else ()
        return [self._by_id[id(generator)] for generator in found if id(generator) in self._by_id]

    def knows(self, generator: object) -> bool:
        return id(generator) in self._by_id

    def seed_all(self, seed: int) -> None:
        self._seed(self._all, seed)

    def seed_batch(self, seed: int) -> None:
        self._seed(self._of_batches, seed)

    def seed_sample(self, index: Any, seed: int) -> None:
        """Of a concatenated dataset's generators, seed only those of the part that has this index."""
        if self._dataset is not None:
            part = self._dataset
            with contextlib.suppress(LookupError, TypeError, ValueError):  # the look-up itself will tell
                part = datasets.part_of(part, index)
            if id(part) not in self._of_parts:
                self._of_parts[id(part)] = part, self._reached([part])
            self._seed(self._of_parts[id(part)][1], seed)
        self._seed(self._of_maps, seed)

    def _seed(self, generators: _Salted, seed: int) -> None:
        before = self._before
        for generator, salt in generators:
            if before is not None and id(generator) not in before:
                before[id(generator)] = generator, get_state(generator)
            seeding.reseed(generator, seeding.mix(seed, salt))
        if self._opencv is not None:
            self._opencv(seed >> 33)

    def restore(self) -> None:
        """In the calling process, put back the generators that were seeded since the last call."""
        while self._before:
            set_state(*self._before.popitem()[1])
