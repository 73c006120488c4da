"""Torch's DataLoader on this package's engine. It needs nothing from torchdata."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch.utils.data
from torch.utils.data.graph_settings import apply_shuffle_settings

from torchdata_ext import _lightning
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Stats
from torchdata_ext._epochs.loader_epochs import LoaderEpochs, Pass
from torchdata_ext._plan import graph
from torchdata_ext.monitor._diagnosis import Diagnosis, diagnose


class DataLoader(torch.utils.data.DataLoader):
    """``torch.utils.data.DataLoader``, with workers that cooperate on each batch under one memory limit.

    Torch's arguments mean what they do there. The others are those of ``MemoryAwareReadingService``, except
    that ``between_epochs`` follows ``persistent_workers`` unless it is given: ``"release"`` with it, and
    without it ``"restart"``, where each epoch's workers see the dataset as it then is.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        memory_budget: float | str = "auto",
        prefetch_batches: int | Literal["auto"] = "auto",
        between_epochs: Literal["release", "restart", "keep"] | None = None,
        worker_memory_limit: float | str | None = "auto",
        mode: Literal["auto", "pooled", "replicas"] = "auto",
        max_restarts: int = 3,
    ) -> None:
        if shuffle and isinstance(dataset, torch.utils.data.IterDataPipe) and not graph.shuffles(dataset):
            # Torch says that it adds a shuffle to a pipe that has none, but keeps the pipe without it.
            dataset = apply_shuffle_settings(dataset, True)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.prefetch_factor = prefetch_factor  # None stays None, also when a trainer rebuilds the loader
        self.in_order = in_order
        self.memory_budget = memory_budget
        self.prefetch_batches = prefetch_batches
        self.between_epochs = between_epochs
        self.worker_memory_limit = worker_memory_limit
        self.mode = mode
        self.max_restarts = max_restarts
        self._epochs, self._resumption = LoaderEpochs(), _lightning.Resumption()
        self._epochs.new_engine(self, self._settings())  # wrong arguments fail here

    def _settings(self) -> Settings:
        default = "release" if self.persistent_workers or not self.num_workers else "restart"
        settings = Settings(
            num_workers=self.num_workers,
            multiprocessing_context=self.multiprocessing_context,
            memory_budget=self.memory_budget,
            prefetch_batches=self.prefetch_batches,
            between_epochs=default if self.between_epochs is None else self.between_epochs,
            worker_memory_limit=self.worker_memory_limit,
            mode=self.mode,
            pin_memory=bool(self.pin_memory),
            timeout=self.timeout or None,
            max_restarts=self.max_restarts,
        )
        if self.prefetch_factor is not None:
            if settings.fixed_window() is not None:
                raise ValueError(
                    f"prefetch_batches={self.prefetch_batches!r} conflicts with prefetch_factor="
                    f"{self.prefetch_factor!r}, which sets the same limit for each worker. Give one of them."
                )
            settings.prefetch_batches = max(1, self.prefetch_factor * self.num_workers)
        return settings

    def check_worker_number_rationality(self) -> None:
        """More workers than CPUs cost little here, and hide slow storage."""

    def __iter__(self) -> Any:
        self._resumption.before_epoch(self)
        return _Iterator(self)

    def explain(self) -> str:
        """Say which stage runs where, and why."""
        return (self._epochs.engine or self._epochs.new_engine(self, self._settings())).explain()

    def stats(self) -> Stats:
        """Return a frozen record of the workers, what is in flight, and each epoch so far."""
        return (self._epochs.engine or self._epochs.new_engine(self, self._settings())).stats()

    def diagnose(self) -> Diagnosis:
        """Return what slows the loader or takes its memory, each with its evidence and the change to make."""
        return diagnose(self._epochs.tallies, self._settings().fixed_window())

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was handed over, as plain data."""
        return self._epochs.save(self, _lightning.has_ended_epoch(), _lightning.unused_batches())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next ``iter()`` go on from a state."""
        self._epochs.load(self, state_dict)

    def shutdown(self) -> None:
        """Stop the workers now, instead of when the loader is collected. A later epoch starts new ones."""
        if self._epochs.engine is not None:
            self._epochs.engine.close()

    def __getstate__(self) -> dict[str, Any]:
        fresh = LoaderEpochs()
        fresh.pending = self._epochs.pending
        return {**vars(self), "_epochs": fresh}


class _Iterator:
    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._pass: Pass | None = None
        # A trainer that resumes makes its iterator before it sets the sampler's epoch, and may never use it.
        if loader._epochs.pending is None:
            self._start()

    def _start(self) -> Pass:
        settings = self._loader._settings()
        keep_workers = bool(settings.num_workers) and settings.between_epochs != "restart"
        self._pass = self._loader._epochs.start(self._loader, settings, keep_workers)
        self._stop = weakref.finalize(self, self._pass.stop, keep_workers)
        self._stop.atexit = False  # type: ignore[misc]
        return self._pass

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        current = self._pass or self._start()
        try:
            return current.next()
        except Exception as error:
            current.ended = isinstance(error, StopIteration)
            self._stop()
            raise

    def __len__(self) -> int:
        return len(self._loader)
