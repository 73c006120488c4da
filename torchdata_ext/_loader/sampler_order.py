"""Reads a sampler on the consumer's thread, a fixed number of batches ahead, and queues its entries.

So it draws from the caller's generators as it does under torch, and timing decides nothing.
"""

import contextlib
import math
import pickle
from collections import deque
from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._compat import torch_compat
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.order import QueuedOrder
from torchdata_ext._engine.settings import AutoWorkers
from torchdata_ext._loader import torch_loader, torch_samplers
from torchdata_ext._loader.padding import Padding
from torchdata_ext._loader.sampler_cursor import SamplerCursor
from torchdata_ext._objects.digest import glance
from torchdata_ext._plan.plan import Plan
from torchdata_ext._report.clues import COMPARED_ITEMS
from torchdata_ext._state import places
from torchdata_ext._state.checkpoint import LoaderPosition
from torchdata_ext._state.cursor import END, CannotResume
from torchdata_ext._transport import items

_READ_AHEAD = 16  # batches for each worker. With 32, tiny samples load 10% faster, but peak above torch
_READ_AHEAD_IF_RESIZED = 2  # for each that there could be, so that the count of the moment decides nothing
_LIKE_WORKERS = 2  # "auto" reads a sampler's end when this many would, on any machine


def _torchs_read_ahead(loader: DataLoader) -> int:
    workers = _LIKE_WORKERS if isinstance(loader.num_workers, AutoWorkers) else loader.num_workers
    return max(1, loader.prefetch_factor or torch_loader.TORCH_PREFETCH) * workers


class SamplerOrder:
    """Fills the queue before each batch. An exception of the sampler's takes its entry's place."""

    cursor: SamplerCursor
    skips_delivered = True  # entries whose batches the run that is resumed has handed over

    def __init__(self, loader: DataLoader, engine: Engine[Plan], position: LoaderPosition) -> None:
        self.queue, self._plan, self._position = QueuedOrder(), engine.plan, position
        self.empty: set[int] = set()  # where the loader seeds, an entry of no indices needs no worker
        self.length, self._loaders = math.inf, engine.plan.workers or engine.plan.remote_calls
        self.first_items: list[int] = []  # digests, by which the report tells epochs that repeat
        self.padding = Padding.of(loader, engine.settings, position)
        self._is_whole, self._is_exhausted = torch_loader.fetches_whole_batches(loader), False
        # A sampler may draw when it ends, so its end is read no further ahead than torch would read it.
        self._ahead = self._end_ahead = _torchs_read_ahead(loader)
        if engine.settings.is_declared:
            self._ahead = max(self._end_ahead, engine.settings.fixed_prefetch() or self._usually_ahead())
            if torch_samplers.ends_unnoticed(torch_compat.index_sampler(loader)):
                self._end_ahead = self._ahead

    def _usually_ahead(self) -> int:
        plan = self._plan
        for_workers = (_READ_AHEAD_IF_RESIZED if plan.is_resized else _READ_AHEAD) * self._loaders
        return max(for_workers, 2 * plan.batches_for_all_workers + 2 if plan.overlaps_samples else 0)

    def read_from(self, cursor: SamplerCursor) -> None:
        self.cursor, sampler = cursor, cursor.sampler
        with contextlib.suppress(Exception):  # reading the sampler raises it
            self.queue.length = torch_samplers.known_length(sampler)
        if self._plan.policy.seeds_globals or cursor.has_state:  # torch never asks, and it may draw
            with contextlib.suppress(TypeError, NotImplementedError):
                self.length = len(sampler)

    def seek(self, reads_ahead: bool) -> None:
        """Go to the position, and check that the sampler has begun as it did in the run that is resumed."""
        if self.skips_delivered:
            used = self._position.batches
            self.cursor.seek(min(used, self.padding.entries or used) if self.padding else used)
        if reads_ahead:
            self.fill()
        self.cursor.require_same_start()

    def fill(self) -> None:
        """Read what the epoch's start needs. Without workers, that is the first entry."""
        self.read_ahead(coming=0 if self._loaders else 1)

    def before_batch(self) -> None:
        self.read_ahead(coming=1)
        if self.padding and self._is_exhausted and self._position.taken >= self.cursor.count:
            self.queue.put(self._after_the_last())

    def _after_the_last(self) -> m.Entry | m.Exhausted:
        keys = self.padding.next(self._position.taken) if self.padding else None
        return m.Exhausted() if keys is None else self._entry(keys)

    def after_batch(self) -> None:
        """An exception that this raises takes the batch's place."""

    def outstanding(self) -> str | None:
        """For ``left_with``: the entries that workers load even if the consumer leaves now."""
        return None

    def read_ahead(self, coming: int) -> None:
        """Fill the queue for the moment at which ``coming`` more batches have been taken."""
        taken = self._position.taken + coming
        while not self._is_exhausted:
            number = self.cursor.count
            if number >= taken + (self._ahead if number + 1 < self.length else self._end_ahead):
                return
            try:
                if (entry := self._read(number)) is not None:
                    self.queue.entries.append(entry)
            except CannotResume:
                raise
            except Exception as error:
                self.queue.entries.append(m.Gap() if number in self._position.also else error)

    def _read(self, number: int) -> m.Entry | m.Gap | m.Exhausted | None:
        """None at the end, if only the batches that are yet to come can tell whether padding follows."""
        try:
            entry = self.cursor.next()
        finally:
            if number + 1 >= self.length:  # a trainer that counts its steps never asks for the end
                self.cursor.note_all_read()
        if entry is END:
            self._is_exhausted = True
            if self.padding is None:
                return m.Exhausted()
            self.padding.entries = number
            return None
        if self.skips_delivered and number in self._position.also:
            return m.Gap()
        keys = [entry] if self._is_whole else list(entry)
        if not keys and self._plan.policy.seeds_globals:
            self.empty.add(number)
            return m.Gap()
        if number < COMPARED_ITEMS and len(self.first_items) < COMPARED_ITEMS:
            self._note_first(entry if self._is_whole and type(entry) is list else keys)
        if self.padding:
            self.padding.note_entry(number, keys)
        return self._entry(keys)

    def _note_first(self, keys: list[Any]) -> None:
        for key in keys[: COMPARED_ITEMS - len(self.first_items)]:
            self.first_items.append(key if type(key) is int else glance(key))

    def _entry(self, keys: list[Any]) -> m.Entry:
        return m.Entry(items.box_all(keys) if self._loaders else keys, 0)


class TorchSamplerOrder(SamplerOrder):
    """Reads as torch's workers have it done: one entry after each batch, whose exception loses that batch."""

    def __init__(self, loader: DataLoader, engine: Engine[Plan], position: LoaderPosition) -> None:
        super().__init__(loader, engine, position)
        self._outstanding: deque[list[Any]] = deque()  # the items of entries whose batches are yet to come
        self._turn = position.batches  # of the first of those

    def outstanding(self) -> str | None:
        entries = self._turn % self._plan.workers, list(self._outstanding)
        return places.as_text(pickle.dumps(entries, 4)) if self._outstanding else None

    def fill(self) -> None:
        for _ in range(self._plan.most_ahead or 0):
            self._send_entry()

    def before_batch(self) -> None:
        if not self._outstanding:  # the sampler has ended, or has raised at every attempt to read on
            self.queue.put(entry := self._after_the_last())
            if type(entry) is m.Entry:
                self._outstanding.append(entry.items)

    def after_batch(self) -> None:
        self._outstanding.popleft()
        self._turn += 1
        self._send_entry()

    def _send_entry(self) -> None:
        while not self._is_exhausted:
            number = self.cursor.count
            try:
                entry = self._read(number)
            except Exception:
                self.queue.put(m.Gap(takes_turn=False))
                if number in self._position.also:  # the run that is resumed has had this error
                    continue
                self._position.note_taken(number)
                raise
            if entry is not None:
                self.queue.put(entry)
            if type(entry) is m.Entry:
                self._outstanding.append(entry.items)
                return


def left_with(outstanding: str) -> QueuedOrder:
    """An order that gives each of those entries to the worker that had it."""
    order, (turn, entries) = QueuedOrder(), pickle.loads(places.of_text(outstanding))
    order.entries += [m.Gap()] * turn + [m.Entry(boxed, 0) for boxed in entries] + [m.Exhausted()]
    return order
