"""Everything random that a sample or a batch of a tail can reach, seeded from its position."""

import abc
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._pipes import lookups
from torchdata_ext._rng import generators, seeding
from torchdata_ext._rng.generators import AnyGenerator
from torchdata_ext._rng.owned import OwnedGenerators
from torchdata_ext._rng.twister import Twisters
from torchdata_ext._samples.tail import Tail
from torchdata_ext._state.epoch import Epoch


class SampleSeeds(abc.ABC):
    """Gives each sample of an epoch the random numbers of its position."""

    has_owned = False  # ``seed_owned`` has anything to do

    def __init__(self, stream: int = 0, first: int = 0, ranks: int = 1) -> None:
        self._sample_stream, self._first, self._ranks = stream, first, ranks

    def seed_at(self, position: int) -> int:
        return seeding.mix(self._sample_stream, self._among_ranks(position))

    def _among_ranks(self, position: int) -> int:
        return self._first + position * self._ranks

    @abc.abstractmethod
    def in_turn(self, position: int, count: int) -> Iterator[int]:
        """Seed each of these samples as it is reached, and give its seed."""

    @abc.abstractmethod
    def seed_owned(self, item: Any, seed: int) -> None:
        """Seed the generators of the user's that this item can reach."""

    @abc.abstractmethod
    def seed_chunk(self, items: list[Any], position: int) -> None:
        """Seed everything for one call of ``__getitems__``."""

    @abc.abstractmethod
    def seed_alone(self, item: Any, seed: int) -> None:
        """Seed everything for a sample that has no position."""


class ConcurrentSeeds(SampleSeeds):
    """Seeds only what a running sample has to itself: ``rng()``, and OpenCV's generator on its thread.

    Other samples are in flight, and would see any other generator change. Any thread may use this.
    """

    def __init__(self, uses_opencv: bool, stream: int, first: int = 0, ranks: int = 1) -> None:
        super().__init__(stream, first, ranks)
        self._uses_opencv = uses_opencv

    def in_turn(self, position: int, count: int) -> Iterator[int]:
        for seed in map(self.seed_at, range(position, position + count)):
            self.seed_alone(None, seed)
            yield seed

    def seed_owned(self, item: Any, seed: int) -> None:
        """They are shared."""

    def seed_chunk(self, items: list[Any], position: int) -> None:
        self.seed_alone(None, seeding.mix(~self._sample_stream, self._among_ranks(position)))

    def seed_alone(self, item: Any, seed: int) -> None:
        generators.seed_rng_of_context(seed)
        if self._uses_opencv:
            sys.modules["cv2"].setRNGSeed(seed >> 33)


class SampleRandomness(SampleSeeds):
    """Seeds the global generators, ``rng()`` and the user's own generators.

    The draws of a generator that the user's code owns follow from the sample's seed and from its place among
    the others, never from its first state, which may have come from the system's entropy. Those in equal
    states share a place, so that an image and its mask still get the same augmentation.

    The policy may leave the user's generators alone, and under torch's seeding the global ones too.
    """

    def __init__(self, tail: Tail, in_caller: bool) -> None:
        self._rank, ranks = tail.rank or (0, 1)
        super().__init__(ranks=ranks)
        self._tail, self._policy, self._twisters = tail, tail.policy, functools.cache(Twisters)
        # In the calling process: how to put back each group that was seeded since the last ``restore``.
        self._undo: dict[OwnedGenerators, Callable[[], None]] | None = {} if in_caller else None
        self._batch_stream = 0

    def find_generators(self, scan: UserObjectScan) -> None:
        scan = scan if self._policy.seeds_owned else UserObjectScan(())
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
        if not self._policy.seeds_globals:
            seeds = range(self._sample_stream + position, self._sample_stream + position + count)
            return iter(seeds) if self._policy.seeds_rng_by_batch else generators.rng_seeded_in_turn(seeds)
        positions = range(self._among_ranks(position), self._among_ranks(position + count), self._ranks)
        distinct = self._policy.distinct_torch_seeds
        return generators.seeded_in_turn(self._twisters(), self._sample_stream, positions, distinct)

    def concurrent(self) -> ConcurrentSeeds:
        """This epoch's seeds, for samples that run at the same time."""
        return ConcurrentSeeds(self._seed_opencv is not None, self._sample_stream, self._first, self._ranks)

    def seed_shared(self, worker: int) -> None:
        """Seed what a worker's running samples share, so that at least workers and epochs differ."""
        seed = self._seed_globals(~self._batch_stream, worker)
        self._seed(OwnedGenerators([*self._by_id.values()]), seed)

    def seed_owned(self, item: Any, seed: int) -> None:
        """Of a concatenation's, only those of the part that has the item."""
        if not self.has_owned:
            return None
        if self._dataset is None:
            return self._seed(self._for_samples, seed)
        try:
            part = lookups.part_of(self._dataset, item)
        except (LookupError, TypeError, ValueError):  # the look-up will raise it again
            part = self._dataset
        if id(part) not in self._for_parts:
            self._for_parts[id(part)] = part, self._group_of_part(part)
        return self._seed(self._for_parts[id(part)][1], seed)

    def seed_chunk(self, items: list[Any], position: int) -> None:
        seed = self._seed_globals(~self._sample_stream, position)
        for item in items[:1] if self._dataset is None else items:
            self.seed_owned(item, seed)

    def seed_alone(self, item: Any, seed: int) -> None:
        if self._policy.seeds_globals:
            generators.seed_globals(seed)
        else:
            generators.seed_rng(seed)
        self.seed_owned(item, seed)

    def seed_batch(self, number: int) -> None:
        self._seed(self._for_batches, self._seed_globals(self._batch_stream, number))

    def _seed_globals(self, stream: int, position: int) -> int:
        seed = seeding.mix(stream, self._among_ranks(position))
        if self._policy.seeds_globals:
            for_torch = seeding.distinct_in_32_bits(seed, stream, self._among_ranks(position))
            generators.seed_globals(seed, for_torch if self._policy.distinct_torch_seeds else None)
        elif not self._policy.seeds_rng_by_batch:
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
            next(reversed(self._undo.values()))()
            self._undo.popitem()

    def release(self) -> None:
        self._twisters.cache_clear()
