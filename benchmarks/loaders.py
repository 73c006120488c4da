"""The loaders under comparison.

To add one, write a function from a workload to an object that gives one shuffled epoch of dicts each time it
is iterated, and name it in `LOADERS`. Its `shutdown()`, if it has one, is called at the end.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torchdata_ext  # before torchdata, whose version differences it mends

# isort: split
import torch.utils.data
from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

from benchmarks.workloads import Workload

Loader = Iterable[dict[str, Any]]


def _graph(workload: Workload) -> IterDataPipe:
    indices = IterableWrapper(range(workload.items))
    return indices.shuffle().sharding_filter().map(workload.load).batch(workload.batch_size).collate()


def _torch(workload: Workload) -> Loader:
    return torch.utils.data.DataLoader(
        workload, workload.batch_size, shuffle=True, num_workers=workload.workers, persistent_workers=True
    )


def _stock(workload: Workload) -> Loader:
    return DataLoader2(_graph(workload), reading_service=MultiProcessingReadingService(workload.workers))


def _ours(workload: Workload) -> Loader:
    arguments = {"num_workers": workload.workers, **workload.service_arguments}
    service = torchdata_ext.MemoryAwareReadingService(**arguments)
    return torchdata_ext.DataLoader2(_graph(workload), reading_service=service)


LOADERS: dict[str, Callable[[Workload], Loader]] = {"torch": _torch, "stock": _stock, "ours": _ours}
