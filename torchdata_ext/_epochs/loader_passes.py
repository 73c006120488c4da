"""One epoch of a DataLoader, under way.

A sampler is read on the consumer's thread, a fixed number of batches ahead, as torch reads it. So it draws
from the caller's generators as it does there, and timing decides nothing.
"""

import contextlib
from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._compat import torch_compat
from torchdata_ext._compat.torch_compat import TorchIterator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.errors import CannotResume, FailedBatch
from torchdata_ext._engine.ledger import NO_RECEIPT, Ledger, LeftOut
from torchdata_ext._engine.scheduling.feeds import Fed, SamplerFeed
from torchdata_ext._engine.settings import AutoWorkers
from torchdata_ext._epochs import torch_samplers
from torchdata_ext._epochs.checkpoint import LoaderPosition
from torchdata_ext._epochs.epochs import Pass
from torchdata_ext._epochs.ranks import Ranks
from torchdata_ext._epochs.sampler_reader import END, SamplerReader
from torchdata_ext._plan import torch_loader
from torchdata_ext._transport import items

_READ_AHEAD = 16  # batches for each worker. With 32, tiny samples load 10% faster, but peak above torch
_READ_AHEAD_IF_RESIZED = 2  # for each that there could be, so that the count of the moment decides nothing
_LIKE_WORKERS = 2  # "auto" reads a sampler's end when this many would, on any machine


def torchs_read_ahead(loader: DataLoader) -> int:
    workers = _LIKE_WORKERS if isinstance(loader.num_workers, AutoWorkers) else loader.num_workers
    return max(1, loader.prefetch_factor or torch_loader.TORCH_PREFETCH) * workers


class LoaderPass(Pass[LoaderPosition]):
    """An epoch of a DataLoader. As it stands it serves an ``IterableDataset``, which has no sampler."""

    reader: SamplerReader | None = None
    torchs: TorchIterator | None = None  # under torch's seeding
    group: Ranks | None = None  # of the ranks that end this epoch together

    @property
    def handed(self) -> int:
        """The batches that the caller has got in order."""
        return self.position.batches

    @property
    def taken(self) -> int:
        return self.position.batches + len(self.position.also)

    @property
    def only_peeked(self) -> bool:
        return not self.ended and self.taken <= 1

    def _note_taken(self, number: int) -> None:
        position = self.position
        position.also.append(number)
        while position.batches in position.also:
            position.also.remove(position.batches)
            position.batches += 1

    def saved_position(self, unused_batches: int) -> LoaderPosition:
        position, reader = self._position_before(unused_batches), self.reader
        position.also, position.sampler = sorted(position.also), reader.saved() if reader else None
        position.first = reader.first if reader and self.engine.plan.head else None
        position.sampler_state = reader.saved_state(position.batches) if reader else None
        return position

    def _position_before(self, unused_batches: int) -> LoaderPosition:
        return super().saved_position(unused_batches)

    def drop_iterators(self) -> None:
        if self.reader is not None:
            self.reader.close()

    def stop(self, keep_workers: bool) -> None:
        if self.group is not None and not self.engine.detached:
            self.group.close()
        if not keep_workers:
            self.drop_iterators()
            self.engine.close()
        elif self.engine.current is self.start:
            self.engine.end()


class SampledPass(LoaderPass):
    """An epoch of a map-style dataset, which reads the sampler and feeds its indices to the engine."""

    reader: SamplerReader
    is_replayed = False

    def __init__(
        self,
        engine: Engine,
        position: LoaderPosition,
        loader: DataLoader,
        ledger: Ledger | None = None,
    ) -> None:
        super().__init__(engine, position, ledger)
        self.feed, self._collate = SamplerFeed(), torch_loader.not_holding(loader, loader.collate_fn)
        self._whole = torch_loader.fetches_whole_batches(loader)
        # A sampler may draw when it ends, so its end is read no further ahead than torch would read it.
        self._end_ahead = torchs_read_ahead(loader)
        plan = engine.plan
        usual = (_READ_AHEAD_IF_RESIZED if plan.is_resized else _READ_AHEAD) * plan.workers
        usual = max(usual, 2 * plan.batches_for_all_workers + 2 if plan.concurrency else 0)
        self._ahead = max(self._end_ahead, engine.settings.fixed_prefetch() or usual)
        if engine.settings.mode not in ("auto", "pooled"):
            self._ahead = self._end_ahead
        elif torch_samplers.ends_unnoticed(torch_compat.index_sampler(loader)):
            self._end_ahead = self._ahead
        self._exhausted = False
        self._empty: set[int] = set()  # where the loader seeds, a batch of no indices needs no worker
        self._length = float("inf")

    def read_from(self, reader: SamplerReader, sampler: Any) -> None:
        self.reader = reader
        if self.engine.plan.policy.seeding.is_ours or reader.has_state:  # torch never asks, and it may draw
            with contextlib.suppress(TypeError, NotImplementedError):
                self._length = len(sampler)

    def go_to_position(self) -> None:
        self.reader.pass_over(self.position.batches)
        self.reader.require_same_start()

    @property
    def only_peeked(self) -> bool:
        return super().only_peeked and self.position.batches < self._length

    @property
    def handed(self) -> int:
        return self.position.batches - self.ledger.now.left_out

    def _position_before(self, unused_batches: int) -> LoaderPosition:
        """Its ``batches`` are the sampler's entries, and so include those that were left out."""
        unused = unused_batches if self.engine.plan.in_order else 0
        if not unused:
            self.engine.take_states()
        now, batches = self.ledger.now, self.position.batches
        record = self.ledger.after(now.batches - unused) if unused else now
        batches -= unused + (now.left_out - record.left_out if record else 0)
        return self._position_at(max(0, batches), (record or now)._replace(left_out=0))

    def __next__(self) -> Any:
        while True:
            self.read_ahead(coming=1)
            if (number := self.position.batches) in self._empty:
                return self._empty_batch(number)
            batch = next(self.batches)
            self._note_taken(self.start.counters.latest)
            if type(batch) is not LeftOut:
                return batch

    def _empty_batch(self, number: int) -> Any:
        self._empty.remove(number)
        self.ledger.note(NO_RECEIPT, one_stream=True)
        self._note_taken(number)
        self.feed.wake()
        try:
            batch = self._collate([])
            return devices.moved(batch, self.engine.settings.device) if self.engine.uploads else batch
        except Exception as error:
            return FailedBatch(error, number)

    def read_ahead(self, coming: int) -> None:
        """Fill the feed for the moment at which ``coming`` more batches have been taken."""
        taken = self.taken + coming
        while not self._exhausted:
            number = self.reader.count
            if number >= taken + (self._ahead if number + 1 < self._length else self._end_ahead):
                return
            try:
                self.feed.groups.append(self._group(number))
            except CannotResume:
                raise
            except Exception as error:
                self.feed.groups.append(m.Gap() if number in self.position.also else error)

    def _group(self, number: int) -> Fed:
        try:
            entry = self.reader.read()
        finally:
            if number + 1 >= self._length:  # a trainer that counts its steps never asks for the end
                self.reader.note_all_read()
        if entry is END:
            self._exhausted = True
            return m.Exhausted()
        if self._was_delivered(number):
            return m.Gap()
        keys = [entry] if self._whole else list(entry)
        if not keys and self.engine.plan.policy.seeding.is_ours:
            self._empty.add(number)
            return m.Gap()
        return m.Group(items.box_all(keys) if self.engine.plan.workers else keys, 0)

    def _was_delivered(self, number: int) -> bool:
        """Out of order, by the run that is resumed."""
        return number in self.position.also
