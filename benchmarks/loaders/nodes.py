"""torchdata.nodes: a `ParallelMapper` with processes, each of which makes whole batches."""

import functools
from typing import Any

from torch.utils.data import BatchSampler, RandomSampler, default_collate
from torchdata import nodes

from benchmarks.loaders import Loader
from benchmarks.workloads import Workload


def _load_batch(workload: Workload, indices: list[int]) -> Any:
    # Tensors, because they travel in shared memory and arrays through a pipe.
    return (workload.collate or default_collate)([workload.load(index) for index in indices])


def build(workload: Workload) -> Loader:
    batches = nodes.SamplerWrapper(BatchSampler(RandomSampler(workload), workload.batch_size, False))
    load = functools.partial(_load_batch, workload)
    return nodes.Loader(
        nodes.ParallelMapper(
            batches, load, workload.workers, in_order=True, method="process", multiprocessing_context="fork"
        )
    )
