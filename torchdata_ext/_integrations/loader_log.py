"""Which loaders have run under ``install()``. A log holds their counters, and never a loader or its data."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from torchdata_ext._compat import torchdata_compat
from torchdata_ext._engine.settings import AutoWorkers, Settings
from torchdata_ext._epochs import ranks
from torchdata_ext._graph.graph_epochs import GraphEpochs
from torchdata_ext._integrations import loader_traits, origin
from torchdata_ext._integrations.loader_traits import Front, LoaderTraits
from torchdata_ext._integrations.origin import Origin
from torchdata_ext._integrations.totals import Totals
from torchdata_ext._loader import torch_loader
from torchdata_ext._loader.loader_epochs import LoaderEpochs
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._report.stats import Counters, Stats

_ATTRIBUTE = "_torchdata_ext"
_KEPT = 1000  # epochs of a loader, and loaders that are gone. A program may start one of either at each step


class Attachment(NotUserData):
    """What ``install()`` keeps for one loader, which owns it. A pickle or a copy of the loader lacks it.

    A table of all loaders would keep those alive whose datasets refer to them.
    """

    def __init__(self, loader: object) -> None:
        self._loader = weakref.ref(loader)
        self.origin = origin.find(loader, lambda other: getattr(Attachment.find(other), "origin", None))
        self.made_at = time.perf_counter()
        self.epochs = LoaderEpochs()
        self.front: Front | None = None  # of a DataLoader2, if a service of ours stands in for its own
        self.left_to_torch: str | None = None  # the reason

    @staticmethod
    def find(loader: object) -> Attachment | None:
        found = vars(loader).get(_ATTRIBUTE)
        return found if found is not None and found._loader() is loader else None

    @staticmethod
    def of(loader: object) -> Attachment:
        found = vars(loader)[_ATTRIBUTE] = Attachment.find(loader) or Attachment(loader)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclasses.dataclass
class LoaderRecord:
    """One loader's entry in a ``LoaderLog``."""

    origin: Origin
    made_at: float  # by ``perf_counter``
    description: str
    owner: Callable[[], LoaderEpochs | GraphEpochs | None]  # weakly
    history: list[Counters]
    first: int  # the epochs before this one ran before the log began
    totals: Totals = dataclasses.field(default_factory=lambda: Totals(loaders=1))  # of forgotten epochs
    traits: LoaderTraits = dataclasses.field(default_factory=LoaderTraits)
    left_to_torch: str | None = None  # the reason

    @property
    def epochs(self) -> list[Counters]:
        return [counters.so_far() for counters in self.history[self.first :]]

    @property
    def place(self) -> tuple[Origin, str | None]:
        """Loaders with the same one may share an entry of the report."""
        return self.origin, self.left_to_torch

    @property
    def number(self) -> int | None:
        """None for a loader that has not run on the engine."""
        return next((counters.loader for counters in self.history[-1:]), None)

    def add_to(self, totals: Totals) -> None:
        totals.add(self.totals)
        totals.add_epochs(self.epochs)

    def stats(self) -> Stats:
        epochs, owner = self.epochs, self.owner()
        now = owner.engine.stats() if owner and owner.engine else Stats(self.traits.mode)
        rows = tuple(counters.freeze() for counters in epochs)
        return dataclasses.replace(now, memory_budget=epochs[-1].budget_bytes if epochs else 0, epochs=rows)


class LoaderLog:
    """The options of one ``install()``, and the loaders that have run since."""

    def __init__(self, options: dict[str, Any], before_epoch: Callable[[], None] = lambda: None) -> None:
        self.options, self.before_epoch = options, before_epoch
        self.records: dict[int, LoaderRecord] = {}  # by the id of their history
        self.forgotten: dict[tuple[Origin, str | None], Totals] = {}  # by the place of their records
        self.rank: int | None = None  # noted early, since a program ends its process group before it exits
        self._forget_at = 2 * _KEPT

    def add(self, record: LoaderRecord) -> None:
        self.records[id(record.history)] = record
        if len(self.records) >= self._forget_at:
            self._forget_old_loaders()
            self._forget_at = len(self.records) + _KEPT

    def _forget_old_loaders(self) -> None:
        """The latest from each line stays, for the report to describe."""
        records = list(self.records.items())
        latest = {record.place: record for _, record in records}
        for key, record in records[:-_KEPT]:
            if record.owner() is None and latest[record.place] is not record:
                record.add_to(self.forgotten.setdefault(record.place, Totals()))
                self.records.pop(key, None)

    def close(self) -> None:
        for record in self.records.values():
            record.history, record.first = record.epochs, 0


open_logs: list[LoaderLog] = []  # the latest is last
_places: dict[weakref.ref[LoaderEpochs | GraphEpochs], str] = {}
_starting: dict[int, threading.RLock] = {}  # by pid, since a fork may inherit one that is held


def latest() -> LoaderLog | None:
    """None in a worker too, whose dataset may use a loader of its own."""
    return open_logs[-1] if open_logs and get_worker_info() is None else None


def note_loader(
    loader: DataLoader, epochs: LoaderEpochs, settings: Settings | None, left_to_torch: str | None = None
) -> None:
    """Call this before each epoch."""
    for record in _records(epochs, loader, lambda: _describe(loader)):
        record.left_to_torch = left_to_torch
        if settings is not None:
            is_ours = epochs is not Attachment.of(loader).epochs
            record.traits = loader_traits.of_loader(loader, settings, is_ours)


def forget_old_epochs(history: list[Counters]) -> None:
    """For torch's loaders, whose history only the logs read."""
    if len(history) >= 2 * _KEPT:
        for record in filter(None, (log.records.get(id(history)) for log in open_logs)):
            record.totals.add_epochs(history[record.first : _KEPT])
            record.first = max(0, record.first - _KEPT)
        del history[:_KEPT]


def note_service(epochs: GraphEpochs) -> None:
    """Call this before each epoch."""
    plan, settings, traits = epochs.engine.plan, epochs.engine.settings, None
    if (loader := torchdata_compat.loader_being_iterated()) is None:  # the program calls the service itself
        loader = epochs
    if latest():
        front = Attachment.of(loader).front or "service"
        traits = dataclasses.replace(loader_traits.of_service(plan, settings), front=front)
    workers = "'auto'" if settings.auto_workers else plan.workers or plan.remote_calls
    note_graph(loader, epochs, workers, traits)


def note_graph(
    loader: object,
    epochs: LoaderEpochs | GraphEpochs,
    workers: int | str | None,
    traits: LoaderTraits | None,
    left_to_torch: str | None = None,
) -> None:
    """The same for any ``DataLoader2``."""
    description = "DataLoader2" if workers is None else f"DataLoader2, num_workers={workers}"
    for record in _records(epochs, loader, lambda: description):
        record.left_to_torch, record.traits = left_to_torch, traits or record.traits


def places() -> dict[int, str]:
    """By its number, where each loader of this process comes from, with or without ``install()``."""
    alive = ((reference(), text) for reference, text in _places.copy().items())
    return {epochs.history[-1].loader: text for epochs, text in alive if epochs and epochs.history}


def _note_place(epochs: LoaderEpochs | GraphEpochs, loader: object) -> None:
    if weakref.ref(epochs) not in _places and get_worker_info() is None:
        made, kind = Attachment.find(loader), "DataLoader2"
        if isinstance(loader, DataLoader):
            kind = type(torch_loader.dataset_of(loader)).__name__
        place = f"made at {made.origin}" if made else f"first read at {origin.find(loader)}"
        _places[weakref.ref(epochs, _places.pop)] = f"{kind}, {place}"


def _records(
    epochs: LoaderEpochs | GraphEpochs, loader: object, describe: Callable[[], str]
) -> list[LoaderRecord]:
    _note_place(epochs, loader)
    logs, history = open_logs.copy() if latest() else [], epochs.history
    for log in logs:
        if id(history) not in log.records:
            made, owner = Attachment.of(loader), weakref.ref(epochs)
            log.add(LoaderRecord(made.origin, made.made_at, describe(), owner, history, len(history)))
            log.rank = rank.number if (rank := ranks.current()) and rank.total > 1 else log.rank
        with _starting.setdefault(os.getpid(), threading.RLock()):  # it starts the report's threads, once
            log.before_epoch()
    return [log.records[id(history)] for log in logs]


def _describe(loader: DataLoader) -> str:
    dataset = torch_loader.dataset_of(loader)
    parts = [type(dataset).__name__]
    if not isinstance(dataset, IterableDataset):  # a stream may have to be read to be counted
        with contextlib.suppress(Exception):
            parts[0] += f" of {len(dataset):,} items"
    batcher: Any = loader
    while batcher is not None and getattr(batcher, "batch_size", None) is None:  # trainers wrap samplers
        batcher = getattr(batcher, "batch_sampler", None)
    if batcher is not None and isinstance(batcher.batch_size, int):
        parts.append(f"batch_size={batcher.batch_size}")
    workers = "'auto'" if isinstance(loader.num_workers, AutoWorkers) else loader.num_workers
    return ", ".join([*parts, f"num_workers={workers}"])


def _forget_the_parents_loaders() -> None:
    for log in open_logs:
        log.records, log.forgotten = {}, {}


os.register_at_fork(after_in_child=_forget_the_parents_loaders)
