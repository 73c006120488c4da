"""What a worker runs under ``mode="torch"``: torch's own fetcher, seeded as torch seeds it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchdata_ext import _compat
from torchdata_ext._plan import graph


@dataclasses.dataclass
class Fetching:
    """The arguments that torch gives its workers. A plan owns it."""

    dataset: Any
    batches: bool  # the sampler gives lists of indices
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    init_fn: Callable[[int], Any] | None
    workers: int
    persistent: bool  # the workers' generators run on into the next epoch

    @staticmethod
    def of(loader: DataLoader, world_size: int, rank: int) -> Fetching:
        init_fn = _compat.with_pipe_sharding(loader.dataset, loader.worker_init_fn, world_size, rank)
        batches, workers = loader._auto_collation, loader.num_workers
        return Fetching(
            loader.dataset,
            batches,
            loader.collate_fn,
            loader.drop_last,
            init_fn,
            workers,
            loader.persistent_workers,
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def roots(self) -> list[Any]:
        return [self.dataset, self.collate_fn, self.init_fn]

    def flow(self) -> list[str]:
        name = type(_compat.unwrap_pipe(self.dataset)).__name__
        return [
            name if self.is_stream else f"{name}[index]",
            f"collate({graph.function_name(self.collate_fn)})",
        ]

    def start_worker(self, worker: int, base_seed: int, shared_seed: int) -> None:
        _compat.seed_as_torch(base_seed, worker)
        _compat.seed_pipes_as_torch(self.dataset, shared_seed)
        _compat.set_worker_info(_compat.worker_info(worker, self.workers, base_seed + worker, self.dataset))
        _compat.collate_privately()
        if self.init_fn is not None:
            self.init_fn(worker)

    def open(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Start a pass, and return the function that makes a batch of one entry of the sampler."""
        return _compat.fetcher(self.dataset, self.batches, collate_fn, self.drop_last).fetch
