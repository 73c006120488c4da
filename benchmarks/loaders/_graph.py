"""A workload as a graph of DataPipes."""

import torchdata_ext  # noqa: F401  (before torchdata, whose version differences it mends)

# isort: split
from torch.utils.data import default_collate
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

from benchmarks.workloads import Workload


def graph(workload: Workload) -> IterDataPipe:
    if workload.shards:
        samples = IterableWrapper(workload.paths).shuffle().sharding_filter().flatmap(workload.load)
    else:
        samples = IterableWrapper(range(workload.items)).shuffle().sharding_filter().map(workload.load)
    return samples.batch(workload.batch_size).collate(workload.collate or default_collate)
