"""Grain: one repeated stream, and batching last, which in processes stacks into shared memory."""

from dataclasses import replace

import grain

from benchmarks.loaders import DEEP, Loader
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
    setting, workers = workload.peer_settings.get("grain", ""), workload.workers
    if "threads" in setting:
        source, reading = (
            _Repeated(replace(workload, workers=1)),
            (workers, DEEP * workers * (1 if "samples" in setting else workload.batch_size)),
        )
    else:
        source, reading = _Repeated(workload), (0, 0)
    samples = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(*reading))
    batches = samples.batch(workload.batch_size, batch_fn=workload.collate)
    if "threads" not in setting:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, DEEP if "deep" in setting else 2))
    stream = iter(batches)
    return Epochs(workload, stream, stream.close)
