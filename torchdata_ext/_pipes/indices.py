"""Pipes of indices, which can be entered at any position without walking there."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes import graph, savable
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import Elements, SameLength
from torchdata_ext._pipes.traits import PipeTraits
from torchdata_ext._rng import permutation, seeding
from torchdata_ext._rng.blocks import BlockOrder, Blocks
from torchdata_ext._rng.permutation import FeistelPermutation
from torchdata_ext._state.sources import Keeper, SavableItems

_Order = range | np.ndarray | FeistelPermutation | BlockOrder  # a range starts at 0


class Indices(IterDataPipe, PipeTraits):
    """The pipe of a map-style dataset's indices, with which a ``from_dataset`` graph starts."""

    _is_savable = True
    _is_cheap = True

    def __init__(self, length: int) -> None:
        self.length = length

    def __iter__(self) -> Iterator[int]:
        yield from range(self.length)

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        return savable.counted(lambda start: iter(range(start, self.length)), saved)

    def __len__(self) -> int:
        return self.length

    def _describe(self) -> str:
        return f"{self.length:,} indices"


class Permutation(SameLength):
    """Shuffles all of its source's indices. It is seeded and switched off as torch's shuffle is."""

    _is_cheap = True

    def __init__(self, source: IterDataPipe) -> None:
        super().__init__(source)
        self._enabled = True
        self._seed: int | None = None

    def set_shuffle(self, shuffle: bool = True) -> Permutation:
        self._enabled = shuffle
        return self

    def set_seed(self, seed: int) -> Permutation:
        self._seed = seed
        return self

    def _order(self) -> _Order:
        order = _whole(self.source)
        if not isinstance(order, range | np.ndarray):
            order = np.fromiter(self.source if order is None else _walk(order), np.int64)
        if not self._enabled:
            return order
        seed, self._seed = seeding.for_pass(self._seed)
        return self._shuffled(order, seed)

    def _shuffled(self, order: range | np.ndarray, seed: int) -> _Order:
        """Checkpoints rely on this order."""
        generator = np.random.RandomState(permutation.words_of(seed))
        if isinstance(order, range):
            return permutation.shuffled_range(len(order), generator)
        generator.shuffle(order)
        return order

    def __iter__(self) -> Iterator[int]:
        yield from _walk(self._order())

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        shuffles = [pipe for pipe in graph.pipes(self) if isinstance(pipe, Permutation) and pipe._enabled]
        seeds, start = saved or ([pipe._seed for pipe in shuffles], 0)
        unseeded = [pipe for pipe in shuffles if pipe._seed is None]
        for pipe, seed in reversed(list(zip(shuffles, seeds, strict=True))):
            pipe._seed = seeding.draw_seed() if seed is None else seed
        seeds, order = [pipe._seed for pipe in shuffles], self._order()
        for pipe in unseeded:
            pipe._seed = None
        indices = savable.counted(lambda start: _walk(order, start), start)
        return SavableItems(indices.items, lambda: (seeds, indices.save()))

    def _describe(self) -> str:
        return "shuffle (all indices)"


class BlockPermutation(Permutation):
    """Shuffles blocks of a dataset's ``Indices``."""

    def __init__(self, source: Indices, blocks: Blocks) -> None:
        super().__init__(source)
        self._blocks = blocks
        # A graph's signature has these.
        self.block_size, self.window, self.ordered = blocks.size, blocks.window, blocks.ordered
        self._parts = blocks.checksum

    def _shuffled(self, order: range | np.ndarray, seed: int) -> _Order:
        return BlockOrder(self._blocks, seed)

    def _describe(self) -> str:
        return f"block_shuffle({self.block_size}, {self.window}{', ordered=True' if self.ordered else ''})"


def _whole(pipe: Pipe) -> _Order | None:
    if isinstance(pipe, Indices):
        return range(pipe.length)
    return pipe._order() if isinstance(pipe, Permutation) else None


def _walk(order: _Order, start: int = 0, step: int = 1) -> Iterator[int]:
    return order.walk(start, step) if isinstance(order, BlockOrder) else permutation.walk(order, start, step)


def _bare(pipe: Pipe) -> Iterator[Any]:
    """Iterate the commonest heads without torch's hooks, which cost more than they do."""
    if isinstance(pipe, Elements):
        return pipe.elements()
    if pipes_compat.kind(pipe) == "shuffle" and isinstance(pipe.datapipe, Elements):
        return pipes_compat.shuffled(pipe, pipe.datapipe.elements())
    return iter(pipe)


def items_from(head: Pipe, start: int, offset: int) -> Iterator[Any]:
    """A head's items from number ``start``. Only what follows ``offset`` items is dealt to the ranks."""
    step = 1
    if pipes_compat.kind(head) == "sharding_filter":
        step = head.num_of_instances
        head, start = head.source_datapipe, head.instance_id + start * step
    start += offset
    order = _whole(head)
    return itertools.islice(_bare(head), start, None, step) if order is None else _walk(order, start, step)


def open_head(head: Pipe, offset: int, saved: Any, keeper: Keeper) -> SavableItems:
    """As ``items_from`` the first, with a place that can be saved."""
    if pipes_compat.kind(head) == "sharding_filter":
        return savable.every(
            head.source_datapipe, offset + head.instance_id, head.num_of_instances, saved, keeper
        )
    return savable.every(head, offset, 1, saved, keeper)


def all_items(head: Pipe) -> Any:
    """The sequence that a head only shuffles and shards, if that is all it does."""
    while isinstance(head, Permutation) or pipes_compat.kind(head) in ("shuffle", "sharding_filter"):
        (head,) = graph.inputs(head)
    if isinstance(head, Indices):
        return range(head.length)
    is_sequence = isinstance(head, Elements) and not isinstance(head.container, (dict, set, frozenset))
    return head.container if is_sequence else None
