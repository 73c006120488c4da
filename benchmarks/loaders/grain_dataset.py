"""Grain: one repeated stream, no reader threads, and batching last, which stacks into shared memory."""

import grain

from benchmarks.loaders import Loader
from benchmarks.loaders._stream import Epochs, order
from benchmarks.workloads import Sample, Workload


class _Repeated:
    """Shuffled epochs, laid out so that no batch mixes two of them although worker n reads every nth item."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, position: int) -> Sample:
        workload = self._workload
        own, worker = divmod(position, workload.workers)
        turn, row = divmod(own, workload.batch_size)
        epoch, offset = divmod((turn * workload.workers + worker) * workload.batch_size + row, workload.items)
        return workload.load(order(workload.items, epoch)[offset])


def build(workload: Workload) -> Loader:
    stream = iter(
        grain.MapDataset.source(_Repeated(workload))
        .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        .batch(workload.batch_size, batch_fn=workload.collate)
        .mp_prefetch(grain.MultiprocessingOptions(workload.workers, per_worker_buffer_size=2))
    )
    return Epochs(workload, stream, stream.close)
