"""SPDL: threads that each make whole batches, in input order, in one pipeline that outlives the epochs."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from spdl.pipeline import PipelineBuilder

from benchmarks.loaders import Loader
from benchmarks.loaders._stream import index_batches, load_batch
from benchmarks.workloads import Workload


class _Sampler:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._epochs = workload, itertools.count()

    def __iter__(self) -> Iterator[list[int]]:
        return index_batches(self._workload, next(self._epochs))


class _Running:
    def __init__(self, pipeline: Any) -> None:
        pipeline.start()
        self._pipeline, self.shutdown = pipeline, pipeline.stop

    def __iter__(self) -> Iterator[Any]:
        return iter(self._pipeline)


def build(workload: Workload) -> Loader:
    return _Running(
        PipelineBuilder()
        .add_source(_Sampler(workload), continuous=True)
        .pipe(functools.partial(load_batch, workload), concurrency=workload.workers, output_order="input")
        .add_sink()
        .build(num_threads=workload.workers, use_thread_output_queue=True)
    )
