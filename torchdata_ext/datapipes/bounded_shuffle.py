"""A shuffle whose buffer is limited by bytes."""

from __future__ import annotations

import operator
import pickle
import random
import warnings
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._pipes.resumable import open_source
from torchdata_ext._rng import generators, seeding
from torchdata_ext._state.snapshots import Unsavable, freeze
from torchdata_ext._state.sources import Keeper, SavableItems
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.measure import size_of
from torchdata_ext.datapipes._bounded import Bounded

_SLOT_BYTES = 16


class _ShuffleBuffer(NotUserData):
    def __init__(self, seed: int) -> None:
        self.held = 0
        self.dropped = self.is_used_up = False
        self._items: list[Any] = []
        self._sizes: list[int] = []
        self._random = random.Random(seed)

    def add(self, item: Any, size: int) -> None:
        self._items.append(item)
        self._sizes.append(size)
        self.held += size

    def draw(self) -> Any:
        items, sizes = self._items, self._sizes
        index = self._random.randrange(len(items))
        items[index], items[-1] = items[-1], items[index]
        sizes[index], sizes[-1] = sizes[-1], sizes[index]
        self.held -= sizes.pop()
        return items.pop()

    def frozen(self) -> bytes:
        if self.dropped and not self.is_used_up:
            raise Unsavable("bounded_shuffle has been reset")
        return freeze((self._items, self._sizes, generators.get_state(self._random)), "bounded_shuffle")

    def thaw(self, frozen: bytes) -> None:
        self._items, self._sizes, state = pickle.loads(frozen)
        self.held = sum(self._sizes)
        generators.set_state(self._random, state)

    def drop(self) -> None:
        self.held, self.dropped, self._items, self._sizes = 0, True, [], []


class BoundedShuffle(Bounded):
    """Shuffles a stream through a buffer of at most ``max_bytes`` (functional name: ``bounded_shuffle``).

    The loader seeds it, as it does ``shuffle``. It is empty after an epoch or a ``break``.

    Args:
        source: The pipe to shuffle.
        max_bytes: A number, ``"512MiB"`` or ``"10%"``. Under ``MemoryAwareReadingService`` and torch's
            ``DataLoader``, the workers that each run a copy share it evenly.
    """

    _name = "bounded_shuffle"
    _is_cheap = True

    def __init__(self, source: IterDataPipe, max_bytes: float | str) -> None:
        super().__init__(source, max_bytes)
        self._enabled = True
        self._seed: int | None = None
        self._warned = False

    def set_shuffle(self, shuffle: bool = True) -> BoundedShuffle:
        self._enabled = shuffle
        return self

    def set_seed(self, seed: int) -> BoundedShuffle:
        """Seed the next iteration and those after it. By default torch's global generator gives the seed."""
        self._seed = operator.index(seed)
        return self

    def reset(self) -> None:
        buffer, self._holder = self._holder, None
        if buffer is not None:
            buffer.drop()

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        if not self._enabled:
            return open_source(self.source, saved, keeper)
        inner, frozen = saved or (None, None)
        seed, self._seed = seeding.for_pass(self._seed)
        self._holder = buffer = _ShuffleBuffer(seed)
        if frozen is not None:
            buffer.thaw(frozen)
        source = open_source(self.source, inner, keeper)

        def save() -> Any:
            keeper.check_size(buffer.held, self._name)
            return source.save(), buffer.frozen()

        return SavableItems(self._until_reset(source.items, buffer), save)

    def _until_reset(self, items: Iterator[Any], buffer: _ShuffleBuffer) -> Iterator[Any]:
        try:
            for item in self._shuffled(items, buffer, self._limit()):
                yield item
                del item  # free it before the next one is loaded
                if buffer.dropped:
                    raise self._interrupted()
        finally:
            buffer.drop()

    def _shuffled(self, items: Iterator[Any], buffer: _ShuffleBuffer, limit: int) -> Iterator[Any]:
        while buffer.held > limit:  # it was saved while it made room
            yield buffer.draw()
        for item in items:
            size = size_of(item) + _SLOT_BYTES
            if size > limit:  # making room for it would empty the buffer and still fail
                self._warn(size, limit)
                yield item
            else:
                buffer.add(item, size)
            del item
            while buffer.held > limit:
                yield buffer.draw()
        while buffer.held:
            yield buffer.draw()
        buffer.is_used_up = True

    def _warn(self, size: int, limit: int) -> None:
        if not self._warned:
            self._warned = True
            share = "" if limit == self.max_bytes else "this worker's share of "
            warnings.warn(
                f"bounded_shuffle passes on an item of {format_size(size)} unshuffled, because {share}"
                f"max_bytes is {format_size(limit)}. Raise max_bytes, or shuffle before loading.",
                stacklevel=1,
            )
