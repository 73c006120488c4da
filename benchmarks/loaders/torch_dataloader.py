"""torch's DataLoader, with workers that persist."""

import random
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.loaders import Loader
from benchmarks.workloads import Sample, Workload


class _Shards(IterableDataset):
    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def __iter__(self) -> Iterator[Sample]:
        worker, paths = get_worker_info(), self._workload.paths
        own = paths[worker.id :: worker.num_workers] if worker else paths
        for path in random.sample(own, len(own)):
            yield from self._workload.load(path)


def arguments(workload: Workload) -> dict[str, Any]:
    source = {"dataset": _Shards(workload)} if workload.shards else {"dataset": workload, "shuffle": True}
    return {
        **source,
        "batch_size": workload.batch_size,
        "num_workers": workload.workers,
        "collate_fn": workload.collate,
        "persistent_workers": bool(workload.workers),
    }


def build(workload: Workload) -> Loader:
    return DataLoader(**arguments(workload))
