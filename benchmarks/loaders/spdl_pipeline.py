"""SPDL: workers that each make whole batches, in input order, in one pipeline that outlives the epochs."""

import functools
import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from spdl.pipeline import PipelineBuilder

from benchmarks.loaders import DEEP, Loader
from benchmarks.loaders._stream import index_batches, load_batch, stack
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


def _by_sample(workload: Workload) -> Loader:
    """For samples that wait: each is a call of its own, on a thread or as a coroutine."""
    return _Running(
        PipelineBuilder()
        .add_source(_Sampler(workload), continuous=True)
        .disaggregate()
        .pipe(workload.load, concurrency=workload.workers, output_order="input")
        .aggregate(workload.batch_size)
        .pipe(stack)
        .add_sink(3)
        .build(num_threads=workload.workers + 1, use_thread_output_queue=True)
    )


def build(workload: Workload) -> Loader:
    setting, load = workload.peer_settings.get("spdl", ""), functools.partial(load_batch, workload)
    if "samples" in setting:
        return _by_sample(workload)
    executor = None
    if "processes" in setting:
        executor = ProcessPoolExecutor(workload.workers, multiprocessing.get_context("fork"))
        executor.submit(int).result()  # forks before the pipeline has threads
    return _Running(
        PipelineBuilder()
        .add_source(_Sampler(workload), continuous=True)
        .pipe(load, concurrency=workload.workers, executor=executor, output_order="input")
        .add_sink(DEEP * workload.workers if "deep" in setting else 3)
        .build(num_threads=workload.workers, use_thread_output_queue=True)
    )
