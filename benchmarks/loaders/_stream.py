"""For peers that are fastest on one endless stream: its order, and the epochs that are cut from it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.workloads import Sample, Workload


@functools.lru_cache(maxsize=2)
def order(items: int, epoch: int) -> list[int]:
    """The same in every process."""
    return np.random.default_rng(epoch).permutation(items).tolist()


def index_batches(workload: Workload, epoch: int) -> Iterator[list[int]]:
    indices = order(workload.items, epoch)
    for start in range(0, workload.items, workload.batch_size):
        yield indices[start : start + workload.batch_size]


def endless_batches(workload: Workload) -> Iterator[list[int]]:
    for epoch in itertools.count():
        yield from index_batches(workload, epoch)


def stack(samples: list[Sample]) -> Sample:
    """With NumPy, which is quicker than `default_collate` for a loader that needs no tensors."""
    return {key: np.array([np.asarray(sample[key]) for sample in samples]) for key in samples[0]}


def load_batch(workload: Workload, indices: list[int]) -> Sample:
    return (workload.collate or stack)([workload.load(index) for index in indices])


class Epochs:
    def __init__(self, workload: Workload, stream: Iterator[Any], shutdown: Callable[[], None]) -> None:
        self._stream, self._batches, self.shutdown = stream, workload.items // workload.batch_size, shutdown

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._stream, self._batches)
