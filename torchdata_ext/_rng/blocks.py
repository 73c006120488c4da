"""An order that shuffles blocks of neighbouring indices, and mixes a window of them at a time.

Each part of a dataset is cut into full blocks and at most one short one. The full blocks are only numbered,
and a permutation gives their order. So memory grows with the parts and the window, but not with the indices.

Ranks are dealt one block each at a time, the longest blocks first. Their shares then differ by at most one
block, and the longest possible share is the same for every seed. Checkpoints rely on every detail.
"""

import bisect
import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from torchdata_ext._rng import permutation


class Blocks:
    """How a dataset is cut and dealt. It never changes."""

    def __init__(
        self, ends: np.ndarray, indices: np.ndarray | None, size: int, window: int, ordered: bool, ranks: int
    ) -> None:
        """Part n ends at place ``ends[n]``. The index at each place is in ``indices``, or is the place."""
        self.length, self.indices, self.window, self.ordered = int(ends[-1]), indices, window, ordered
        self.ranks = min(ranks, max(1, self.length))
        lengths = np.diff(ends, prepend=0)
        self.size = min(size, max(1, self.length))
        if 0 < (-(-lengths // self.size)).sum() < self.ranks:  # or some ranks would get nothing
            self.size = self.length // self.ranks
        full, rests = np.divmod(lengths, self.size)
        self._part_starts, self._full_before = ends - lengths, np.append(0, full.cumsum())
        self.full_count = int(self._full_before[-1])
        self.short_starts, self.short_sizes = (ends - rests)[rests > 0], rests[rests > 0]
        sizes = np.append(np.full(self.full_count % self.ranks, self.size), np.sort(self.short_sizes)[::-1])
        self.longest_share = self.full_count // self.ranks * self.size + int(sizes[:: self.ranks].sum())
        self.checksum = zlib.crc32(ends.astype("<i8").tobytes())

    def start_of(self, full_block: int) -> int:
        part = bisect.bisect_right(self._full_before, full_block) - 1
        return self._part_starts.item(part) + (full_block - self._full_before.item(part)) * self.size


class BlockOrder:
    """One rank's indices in one pass, which can be entered at any position."""

    def __init__(self, blocks: Blocks, seed: int, rank: int = 0) -> None:
        self._blocks, self._seed, self._rank = blocks, seed, rank % blocks.ranks
        generator = np.random.RandomState(permutation.words_of(seed))
        self._full_order = permutation.shuffled_range(blocks.full_count, generator)
        full_count = blocks.full_count // blocks.ranks
        self._odd_starts, self._odd_sizes = self._deal_odd_blocks(generator)
        count = len(self._odd_sizes)
        # Where the odd blocks lie among all of this rank's, and how many indices they have lacked up to each.
        self._odd_slots = np.sort(generator.randint(full_count + 1, size=count, dtype=np.int64))
        self._odd_slots += np.arange(count)
        self._lacking = np.append(0, (blocks.size - self._odd_sizes).cumsum())
        self._count = full_count + count
        self.length = self._position_of(self._count)

    def _deal_odd_blocks(self, generator: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """This rank's share of the short blocks, and of the full ones that are too few to go round."""
        blocks, ranks = self._blocks, self._blocks.ranks
        spare = permutation.walk(self._full_order, blocks.full_count - blocks.full_count % ranks)
        spare_starts = np.fromiter(map(blocks.start_of, spare), np.int64)
        starts = np.append(spare_starts, blocks.short_starts)
        sizes = np.append(np.full(len(spare_starts), blocks.size), blocks.short_sizes)
        mixed = generator.permutation(len(sizes))
        longest_first = mixed[np.argsort(-sizes[mixed], kind="stable")]
        deals = np.arange(0, len(sizes), ranks)
        seats = deals + (generator.randint(ranks, size=len(deals), dtype=np.int64) + self._rank) % ranks
        own = generator.permutation(longest_first[seats[seats < len(sizes)]])
        return starts[own], sizes[own]

    def _position_of(self, slot: int) -> int:
        return slot * self._blocks.size - self._lacking.item(bisect.bisect_left(self._odd_slots, slot))

    def walk(self, start: int = 0, step: int = 1) -> Iterator[int]:
        """The indices at every ``step``-th position from ``start``."""
        firsts = range(0, self._count, self._blocks.window)
        number = max(0, bisect.bisect_right(firsts, start, key=self._position_of) - 1)
        places = itertools.chain.from_iterable(self._windows(firsts[number:]))
        places_wanted = itertools.islice(places, start - self._position_of(number * firsts.step), None, step)
        indices = self._blocks.indices
        return places_wanted if indices is None else map(indices.item, places_wanted)

    def _windows(self, firsts: range) -> Iterator[Iterator[int]]:
        blocks, generator = self._blocks_from(firsts.start), np.random.RandomState(0)
        for first in firsts:
            generator.seed([*permutation.words_of(self._seed), *permutation.words_of(first), self._rank])
            window = list(itertools.islice(blocks, min(firsts.step, self._count)))
            yield _mixed(window, generator, self._blocks.ordered)

    def _blocks_from(self, first: int) -> Iterator[range]:
        blocks, odd = self._blocks, bisect.bisect_left(self._odd_slots, first)
        full = permutation.walk(self._full_order, (first - odd) * blocks.ranks + self._rank, blocks.ranks)
        for slot in range(first, self._count):
            if odd < len(self._odd_slots) and self._odd_slots[odd] == slot:
                start, size = self._odd_starts.item(odd), self._odd_sizes.item(odd)
                odd += 1
            else:
                start, size = blocks.start_of(next(full)), blocks.size
            yield range(start, start + size)


def _mixed(window: list[range], generator: np.random.RandomState, ordered: bool) -> Iterator[int]:
    bounds = [0, *itertools.accumulate(map(len, window))]
    readers = list(map(iter, window))
    for drawn in permutation.walk(permutation.shuffled_range(bounds[-1], generator)):
        block = bisect.bisect_right(bounds, drawn) - 1
        yield next(readers[block]) if ordered else window[block][drawn - bounds[block]]
