"""batchgenerators: `MultiThreadedAugmenter`, the one that keeps order, on an endless stream."""

import itertools
from typing import Any

from batchgenerators.dataloading.data_loader import SlimDataLoaderBase
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter

from benchmarks.loaders import DEEP, Loader
from benchmarks.loaders._stream import Epochs, endless_batches, load_batch
from benchmarks.workloads import Workload


class _Batches(SlimDataLoaderBase):
    def set_thread_id(self, thread_id: int) -> None:
        workload = self._data
        self._own = itertools.islice(endless_batches(workload), thread_id, None, workload.workers)

    def generate_train_batch(self) -> dict[str, Any]:
        return load_batch(self._data, next(self._own))


def build(workload: Workload) -> Loader:
    depth = DEEP if "deep" in workload.peer_settings.get("batchgenerators", "") else 2
    augmenter = MultiThreadedAugmenter(_Batches(workload, workload.batch_size), None, workload.workers, depth)
    return Epochs(workload, augmenter, augmenter._finish)
