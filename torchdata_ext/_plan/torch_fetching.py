"""What a worker runs under ``mode="torch"``: torch's own fetcher, seeded as torch seeds it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._plan import graph


@dataclasses.dataclass
class TorchFetcher:
    """The arguments that torch gives its workers. A plan owns it."""

    dataset: Any
    batches: bool  # the sampler gives lists of indices
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    init_fn: Callable[[int], Any] | None
    workers: int
    persistent: bool  # the workers' generators run on into the next epoch

    @staticmethod
    def of(loader: DataLoader, world_size: int, rank: int) -> TorchFetcher:
        init_fn = torch_compat.with_pipe_sharding(loader.dataset, loader.worker_init_fn, world_size, rank)
        batches, workers = torch_compat.makes_batches(loader), loader.num_workers
        return TorchFetcher(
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
        name = type(pipes_compat.unwrap_pipe(self.dataset)).__name__
        return [
            name if self.is_stream else f"{name}[index]",
            f"collate({graph.function_name(self.collate_fn)})",
        ]

    def start_worker(self, worker: int, base_seed: int, shared_seed: int) -> None:
        torch_compat.seed_as_torch(base_seed, worker)
        torch_compat.seed_pipes_as_torch(self.dataset, shared_seed)
        torch_compat.set_worker_info(
            torch_compat.make_worker_info(worker, self.workers, base_seed + worker, self.dataset)
        )
        torch_compat.collate_privately()
        if self.init_fn is not None:
            self.init_fn(worker)

    def open(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Start a pass, and return the function that makes a batch of one entry of the sampler."""
        return torch_compat.fetcher(self.dataset, self.batches, collate_fn, self.drop_last).fetch
