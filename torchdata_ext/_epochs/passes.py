"""One epoch of a DataLoader, under way: what has been handed over, and how the next batch is got.

A sampler is read on the consumer's thread, a fixed number of batches ahead, as torch reads it. So it draws
from the caller's generators as it does there, and timing decides nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._epochs.sampler_reader import END, SamplerReader
from torchdata_ext._transport import items


class Pass:
    """An epoch that the engine runs without a sampler. The loader's iterator owns it."""

    reader: SamplerReader | None = None

    def __init__(self, engine: Engine, position: dict[str, Any] | None) -> None:
        self.engine, self.ended = engine, False
        self.done = (
            position["batches"] if position else 0
        )  # the batches before this one have been handed over
        self.also_done: set[int] = set(position["also"] if position else ())  # and these, out of order
        self.facts: dict[str, Any] = {}  # for a checkpoint
        self._batches: Iterator[Any] = iter(())
        self.counters = EpochCounters(0)

    def attach(self) -> None:
        """Call this once the engine has begun the epoch."""
        self._batches, self.counters = self.engine.batches(), self.engine.history[-1]

    @property
    def only_peeked(self) -> bool:
        return not self.ended and self.done + len(self.also_done) <= 1

    def next(self) -> Any:
        """The next batch, or a ``FailedBatch`` in its place."""
        batch = next(self._batches)
        self.done += 1
        return batch

    def _note_taken(self, number: int) -> None:
        self.also_done.add(number)
        while self.done in self.also_done:
            self.also_done.remove(self.done)
            self.done += 1

    def drop_iterators(self) -> None:
        if self.reader is not None:
            self.reader.close()

    def stop(self, keep_workers: bool) -> None:
        if not keep_workers:
            self.drop_iterators()
            self.engine.close()
        elif self.engine.batches() is self._batches:
            self.engine.end()


class Reach(NamedTuple):
    """How many batches ahead to read."""

    usual: int
    last: int  # torch's: a sampler may draw when it ends, and must end only where it would under torch


class SampledPass(Pass):
    """An epoch of a map-style dataset, whose sampler's indices go to the engine."""

    reader: SamplerReader

    def __init__(
        self,
        engine: Engine,
        position: dict[str, Any] | None,
        reader: SamplerReader,
        sampler: Any,
        whole: bool,
        reach: Reach,
        collate: Callable[[Any], Any],
    ) -> None:
        """With ``whole``, each entry goes to the dataset in one piece."""
        super().__init__(engine, position)
        self.reader, self.supply = reader, SamplerFeed()
        self._whole, self._reach, self._collate = whole, reach, collate
        self._exhausted = False
        self._empty: set[int] = set()  # a batch of no indices needs no worker
        self._length = float("inf")
        with contextlib.suppress(TypeError, NotImplementedError):
            self._length = len(sampler)

    @property
    def only_peeked(self) -> bool:
        return super().only_peeked and self.done < self._length

    def next(self) -> Any:
        self.read_ahead(coming=1)
        if self.done not in self._empty:
            batch = next(self._batches)
            self._note_taken(self.counters.latest)
            return batch
        self._empty.remove(number := self.done)
        self._note_taken(number)
        self.supply.wake()
        try:
            return self._collate([])
        except Exception as error:
            return FailedBatch(error, number)

    def read_ahead(self, coming: int) -> None:
        taken, reader = self.done + len(self.also_done) + coming, self.reader
        while not self._exhausted:
            number = reader.count
            if number >= taken + (self._reach.usual if number + 1 < self._length else self._reach.last):
                return
            try:
                group = self._group(number)
            except Exception as error:
                group = error
            self._exhausted = isinstance(group, m.Exhausted)
            self.supply.groups.append(
                m.Group([], 0) if number in self.also_done and not self._exhausted else group
            )

    def _group(self, number: int) -> m.Group | m.Exhausted | Exception:
        entry = self.reader.read()
        if entry is END:
            return m.Exhausted()
        keys = [entry] if self._whole else list(entry)
        if not keys and number not in self.also_done:
            self._empty.add(number)
        return m.Group(items.box_all(keys) if self.engine.plan.workers else keys, 0)
