"""Everything random that a sample or a batch of a tail can reach, seeded from its position."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.tail import Tail
from torchdata_ext._rng import generators, seeding
from torchdata_ext._rng.generators import AnyGenerator
from torchdata_ext._rng.owned import OwnedGenerators
from torchdata_ext._rng.seeding import Seeding
from torchdata_ext._rng.twister import Twisters
from torchdata_ext._stages import lookups
from torchdata_ext._stages.epoch import Epoch


class SampleSeeds(NamedTuple):
    """One epoch's seeds, for samples that run at the same time. Any thread may use it."""

    stream: int
    uses_opencv: bool
    first: int = 0
    ranks: int = 1

    def of_sample(self, position: int) -> int:
        return seeding.mix(self.stream, self.first + position * self.ranks)

    def of_chunk(self, position: int) -> int:
        """For the call of ``__getitems__`` that starts here."""
        return seeding.mix(~self.stream, self.first + position * self.ranks)

    def use(self, seed: int) -> None:
        """Seed what a running sample has to itself: ``rng()``, and OpenCV's generator on its thread."""
        generators.seed_rng_of_context(seed)
        if self.uses_opencv:
            sys.modules["cv2"].setRNGSeed(seed >> 33)


class SampleRandomness:
    """Seeds the global generators, ``rng()`` and the user's own generators. A ``TailRunner`` owns it.

    The draws of a generator that the user's code owns follow from the sample's seed and from its place among
    the others, never from its first state, which may have come from the system's entropy. Those in equal
    states share a place, so that an image and its mask still get the same augmentation.

    The policy may leave the user's generators alone, and under torch's seeding the global ones too.
    """

    def __init__(self, tail: Tail, in_caller: bool) -> None:
        self._tail, self._twisters = tail, functools.cache(Twisters)
        self.seeds_globals, self._distinct = (
            tail.policy.seeding.is_ours,
            tail.policy.seeding is Seeding.GLOBALS,
        )
        # In the calling process: how to put back each group that was seeded since the last ``restore``.
        self._undo: dict[OwnedGenerators, Callable[[], None]] | None = {} if in_caller else None
        self._rank, self._ranks = tail.rank or (0, 1)
        self._sample_stream = self._batch_stream = self._first = 0

    def find_generators(self, scan: UserObjectScan) -> None:
        scan = scan if self._tail.policy.seeding is Seeding.ALL else UserObjectScan(())
        places: dict[int, int] = {}
        salts = (places.setdefault(generators.state_digest(g), len(places)) for g in scan.generators)
        self._by_id = {id(g): (g, salt) for g, salt in zip(scan.generators, salts, strict=True)}
        self._seed_opencv = sys.modules["cv2"].setRNGSeed if scan.uses_opencv else None
        self.has_owned = bool(self._by_id) or scan.uses_opencv
        loading = self._tail.loading()
        self._dataset = lookups.with_parts(loading[0]) if loading and self._by_id else None
        self._of_maps = self._reached(loading[1:] if self._dataset is not None else loading)
        self._for_samples = self._group(self._of_maps)
        self._for_batches = self._group(self._reached(self._tail.collating()))
        self._of_classes: dict[type, list[AnyGenerator]] = {}
        self._for_parts: dict[int, tuple[Any, OwnedGenerators]] = {}

    def _reached(self, roots: Sequence[Any], without: Iterable[object] = ()) -> list[AnyGenerator]:
        return UserObjectScan(roots, without).generators if self._by_id and roots else []

    def _group(self, found: Iterable[AnyGenerator]) -> OwnedGenerators:
        return OwnedGenerators([self._by_id[key] for key in set(map(id, found)) if key in self._by_id])

    def _group_of_part(self, part: Any) -> OwnedGenerators:
        """What a sample of this part of a concatenation can reach. Each class is searched only once."""
        if (cls := type(part)) not in self._of_classes:
            self._of_classes[cls] = self._reached([cls])
        return self._group([*self._reached([part], [cls]), *self._of_classes[cls], *self._of_maps])

    def unknown_generators(self) -> list[AnyGenerator]:
        """Those that the user's code has made while it loaded, and that nothing reseeds."""
        return [g for g in UserObjectScan(self._tail.roots()).generators if id(g) not in self._by_id]

    def begin(self, epoch: Epoch, has_hooks: bool) -> None:
        """Take the epoch's seeds, and seed everything for its ``set_epoch`` hooks."""
        seed = (epoch.shared if self._tail.rank else epoch.local)[0]
        self._sample_stream = seeding.mix(seed, seeding.SAMPLES)
        self._batch_stream = seeding.mix(seed, seeding.BATCHES)
        self._first = epoch.offset + self._rank
        if has_hooks:
            self._seed(OwnedGenerators([*self._by_id.values()]), self._seed_globals(self._batch_stream, -1))

    def in_turn(self, position: int, count: int) -> Iterator[int]:
        """Seed the global generators for each of these samples as it is reached, and give its seed."""
        first = self._first + position * self._ranks
        positions = range(first, first + count * self._ranks, self._ranks)
        if not self.seeds_globals:
            return self._rng_in_turn(position, count)
        return generators.seeded_in_turn(self._twisters(), self._sample_stream, positions, self._distinct)

    def _rng_in_turn(self, position: int, count: int) -> Iterator[int]:
        seeds = range(first := self._sample_stream + position, first + count)
        return iter(seeds) if self._tail.policy.seeds_rng_by_batch else generators.rng_seeded_in_turn(seeds)

    def seed_at(self, position: int) -> int:
        """The seed of the sample at this position."""
        return seeding.mix(self._sample_stream, self._first + position * self._ranks)

    def seeds(self) -> SampleSeeds:
        return SampleSeeds(self._sample_stream, self._seed_opencv is not None, self._first, self._ranks)

    def seed_shared(self, worker: int) -> None:
        """Seed what a worker's running samples share, so that at least workers and epochs differ."""
        seed = self._seed_globals(~self._batch_stream, worker)
        self._seed(OwnedGenerators([*self._by_id.values()]), seed)

    def seed_owned(self, index: Any, seed: int) -> None:
        """Seed a sample's other generators: of a concatenation's, only those of the part with this index."""
        if self._dataset is None:
            return self._seed(self._for_samples, seed)
        try:
            part = lookups.part_of(self._dataset, index)
        except (LookupError, TypeError, ValueError):  # the look-up will raise it again
            part = self._dataset
        if id(part) not in self._for_parts:
            self._for_parts[id(part)] = part, self._group_of_part(part)
        return self._seed(self._for_parts[id(part)][1], seed)

    def seed_chunk(self, indices: list[Any], position: int) -> None:
        """Seed everything for one call of ``__getitems__``."""
        seed = self._seed_globals(~self._sample_stream, position)
        for index in indices[: 1 if self._dataset is None else None] if self.has_owned else ():
            self.seed_owned(index, seed)

    def seed_batch(self, number: int) -> None:
        self._seed(self._for_batches, self._seed_globals(self._batch_stream, number))

    def _seed_globals(self, stream: int, position: int) -> int:
        seed = seeding.mix(stream, self._first + position * self._ranks)
        if self.seeds_globals:
            for_torch = seeding.distinct_in_32_bits(seed, stream, self._first + position * self._ranks)
            generators.seed_globals(seed, for_torch if self._distinct else None)
        elif not self._tail.policy.seeds_rng_by_batch:
            generators.seed_rng(seed)
        return seed

    def _seed(self, owned: OwnedGenerators, seed: int) -> None:
        if self._undo is not None and owned not in self._undo and self._by_id:
            self._undo[owned] = owned.save()
        owned.seed(seed)
        if self._seed_opencv is not None:
            self._seed_opencv(seed >> 33)

    def restore(self) -> None:
        """In the calling process, put back the user's generators that were seeded since the last call."""
        while self._undo:  # the last first, since groups may share generators
            self._undo.popitem()[1]()

    def release(self) -> None:
        self._twisters.cache_clear()
