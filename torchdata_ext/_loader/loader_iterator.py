"""The iterators of a DataLoader, with the parts of torch's protocol that libraries rely on.

As under torch, the workers belong to the object that ``_get_iterator`` returns, and end with it. A loader
with persistent workers keeps that object in ``_iterator``. The caller then gets a handle on it, because
dropping the handle is the only sign of a ``break``.

Both inherit from torch's iterator only for its type, by which Lightning leaves them out of a pickle.
"""

from __future__ import annotations

import contextlib
import signal
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import psutil
from torch.utils.data import DataLoader, IterableDataset

from torchdata_ext._compat import torch_compat
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.settings import Settings
from torchdata_ext._loader.loader_epochs import LoaderEpochs, LoaderPass
from torchdata_ext._loader.loader_settings import seeds_as_torch


class _Slot:
    """Holds an iterator's epoch once it has started. Finalizers hold this, and not the iterator."""

    def __init__(self, current: LoaderPass | None = None) -> None:
        self.current = current

    def stop(self, keep_workers: bool) -> None:
        if self.current is not None:
            self.current.stop(keep_workers)


def _on_drop(owner: object, slot: _Slot, keep_workers: bool) -> None:
    weakref.finalize(owner, slot.stop, keep_workers).atexit = False  # type: ignore[misc]


class LoaderIterator(torch_compat.BASE_ITERATOR):
    """Runs one epoch or, with persistent workers, one after each ``_reset``. It owns the workers."""

    def __init__(
        self, loader: DataLoader, epochs: LoaderEpochs, settings_of: Callable[[Any], Settings]
    ) -> None:
        self._epochs, self._settings_of = epochs, settings_of
        self._latest = _Slot()  # the epoch that has the workers
        self._slot = _Slot()  # the epoch that ``next`` goes on with, which may not have started yet
        self._handle: Callable[[], PersistentIterator | None] = lambda: None
        self._handles: list[WorkerHandle] = []
        _on_drop(self, self._latest, keep_workers=False)
        self._reset(loader)

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        self._settings = settings = self._settings_of(loader)
        self._dataset, self._num_workers, self._num_yielded = loader.dataset, loader.num_workers, 0
        # They may be the loader's own methods, which the plan holds weakly.
        self._collate_fn, self._worker_init_fn = loader.collate_fn, loader.worker_init_fn
        self._index_sampler = torch_compat.index_sampler(loader)
        self._reported_length = torch_compat.reported_length(loader)
        # A loader may hold its iterator, and must not need the cycle collector to be freed. Only a stream's
        # length cannot be told without it.
        needed = isinstance(loader.dataset, IterableDataset) and not settings.keeps_workers
        self._loader = (lambda: loader) if needed else weakref.ref(loader)
        if seeds_as_torch(settings):  # there, an earlier ``iter()`` goes on with the new epoch
            self._slot.current = None
        else:
            self._slot, self._handle = _Slot(), lambda: None
        self._unstarted: DataLoader | None = loader
        # A trainer that resumes makes its iterator before it sets the sampler's epoch, and may never use it.
        if self._epochs.pending is None:
            self._start(self._slot)

    def _start(self, slot: _Slot) -> LoaderPass:
        if self._unstarted is None or slot is not self._slot:
            raise RuntimeError("A later iter(loader) has taken this iterator's place.")
        loader, self._unstarted, latest = self._unstarted, None, self._latest
        try:
            slot.current = latest.current = self._epochs.start(loader, self._settings, latest.current)
        except BaseException:
            self._unstarted = loader if self._epochs.pending is not None else None
            raise
        self._handles = slot.current.engine.workers()
        return slot.current

    def start(self) -> None:
        """A resumed epoch otherwise starts when its first batch is asked for."""
        if self._slot.current is None:
            self._start(self._slot)

    def handle(self, loader: DataLoader) -> PersistentIterator:
        if (handle := self._handle()) is None:
            handle = PersistentIterator(self, self._slot, loader)
            self._handle = weakref.ref(handle)
        return handle

    def __next__(self) -> Any:
        return self._next(self._slot)

    def _next(self, slot: _Slot) -> Any:
        current, settings = slot.current or self._start(slot), self._settings
        try:
            if torch_compat.is_profiling():
                with torch_compat.profiled(bool(self._num_workers)):
                    batch = next(current)
            else:
                batch = next(current)
        except Exception as error:
            current.ended = isinstance(error, StopIteration)
            # After such an error, workers under torch's seeding are in a state that torch's never have.
            current.has_lost_workers = bool(
                self._num_workers and seeds_as_torch(settings) and not current.ended
            )
            current.stop(settings.keeps_workers and not current.has_lost_workers)
            raise
        if type(batch) is FailedBatch:
            raise batch.take()
        self._num_yielded += 1
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            self._warn_of_length()
        return batch if settings.device is None else current.on_device(batch)

    def _warn_of_length(self) -> None:
        # It begins as torch's does, so that programs' filters for that one still apply.
        text = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._reported_length}"
            f"(when accessing len(dataloader)), but {self._num_yielded} samples have been fetched."
        )
        hint = " Each worker iterates the whole dataset, unless it takes its share by get_worker_info()."
        warnings.warn(text + hint * bool(self._num_workers), stacklevel=4)

    def __len__(self) -> int:
        loader = self._loader()
        return len(self._index_sampler if loader is None else loader)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(
            "A DataLoader's iterator cannot be pickled. Save loader.state_dict() instead."
        )

    @property
    def _workers(self) -> list[WorkerProcess]:
        current = self._latest.current
        self._handles = (current and current.engine.workers()) or self._handles
        return list(map(WorkerProcess, self._handles))

    def __getattr__(self, name: str) -> Any:
        """Under torch's seeding, fields such as ``_base_seed`` are those of torch's own iterator."""
        current = vars(self)["_latest"].current
        if current and current.torch_iterator and name in current.torch_iterator.fields:
            return current.torch_iterator.fields[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _shutdown_workers(self) -> None:
        self._latest.stop(keep_workers=False)


class PersistentIterator(torch_compat.BASE_ITERATOR):
    """What ``iter(loader)`` gives with persistent workers. Dropping it ends the epoch."""

    def __init__(self, iterator: LoaderIterator, slot: _Slot, loader: DataLoader) -> None:
        self._iterator, self._slot, self._loader = iterator, slot, loader
        _on_drop(self, slot, keep_workers=True)

    def __next__(self) -> Any:
        return self._iterator._next(self._slot)

    def __len__(self) -> int:
        return len(self._iterator)

    def __getstate__(self) -> NoReturn:
        self._iterator.__getstate__()

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        self._iterator._reset(loader)
        if self._slot is not self._iterator._slot:
            self._slot = self._iterator._slot
            _on_drop(self, self._slot, keep_workers=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class WorkerProcess:
    """One worker, with the methods of a ``multiprocessing.Process`` that programs use on torch's."""

    def __init__(self, handle: WorkerHandle) -> None:
        self._handle, self.pid = handle, handle.pid

    @property
    def exitcode(self) -> int | None:
        return self._handle.exit_code

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._handle.alive and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)

    def kill(self) -> None:
        self._handle.send_signal(signal.SIGKILL)

    terminate = kill  # a worker outlives SIGTERM where the program handles that
