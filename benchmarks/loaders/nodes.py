"""torchdata.nodes: a `ParallelMapper` whose workers each make whole batches."""

import functools
from typing import Any

from torch.utils.data import default_collate
from torchdata import nodes

from benchmarks.loaders import DEEP, Loader
from benchmarks.loaders._stream import Epochs, endless_batches, load_batch
from benchmarks.workloads import Workload


def _load_batch(workload: Workload, indices: list[int]) -> Any:
    # Tensors, because they travel in shared memory and arrays through a pipe.
    return (workload.collate or default_collate)([workload.load(index) for index in indices])


def build(workload: Workload) -> Loader:
    # One endless stream, because the mapper starts new processes for each pass.
    batches = nodes.IterableWrapper(endless_batches(workload))
    setting = workload.peer_settings.get("nodes", "")
    method = "thread" if "threads" in setting else "process"
    load = functools.partial(
        load_batch if "numpy" in setting or method == "thread" else _load_batch, workload
    )
    mapper = nodes.ParallelMapper(
        batches, load, workload.workers, in_order=True, method=method, multiprocessing_context="fork"
    )
    if "deep" in setting:
        mapper = nodes.Prefetcher(mapper, DEEP * workload.workers)
    return Epochs(workload, iter(nodes.Loader(mapper)), lambda: None)
