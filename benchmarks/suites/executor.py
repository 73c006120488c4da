"""Throughput on an executor, as its processes grow in number.

A sample waits for 25 ms, so that the machine's cores set no limit, and a batch has 8. The limit is 40 samples
a second for each process. Times include a new loader's start, but not that of the executor's processes.
`--sample-bytes` shows what the way back costs. Dask runs on loopback.
"""

import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np

from benchmarks import dask_cluster
from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded
from benchmarks.consumer import check_once
from benchmarks.options import SCALE, Option, at_least
from benchmarks.runner.results import Results
from torchdata_ext import DataLoader

_WAIT_S, _BATCH, _BATCHES_FOR_EACH = 0.025, 8, 20
_COLUMNS = [
    Column("Samples/s", "speed"),
    Column("Of the limit", "share", ".0%"),
    Column("MiB/s", "mib_per_s", ",.1f"),
]


@dataclass
class _Waiting:
    length: int
    sample_bytes: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[int, np.ndarray]:
        time.sleep(_WAIT_S)
        return index, np.full(self.sample_bytes, index % 256, np.uint8)


def _epoch_s(executor: Executor, workers: int, dataset: _Waiting) -> float:
    seen, started = np.zeros(len(dataset), np.int32), time.perf_counter()
    for indices, _ in DataLoader(dataset, _BATCH, shuffle=True, num_workers=workers, executor=executor):
        np.add.at(seen, indices.numpy(), 1)
    seconds = time.perf_counter() - started
    check_once(seen)
    return seconds


def _measure(kind: str, workers: int, scale: float, sample_bytes: int) -> Figures:
    items = _BATCH * workers * max(1, round(_BATCHES_FOR_EACH * scale))
    with ExitStack() as stack:
        if kind == "Dask":
            executor = stack.enter_context(dask_cluster.on_loopback(workers)).get_executor()
        else:
            executor = stack.enter_context(ProcessPoolExecutor(workers))
        _epoch_s(executor, workers, _Waiting(2 * _BATCH * workers, 1))
        speed = items / _epoch_s(executor, workers, _Waiting(items, sample_bytes))
    return {"speed": speed, "share": speed * _WAIT_S / workers, "mib_per_s": speed * sample_bytes / MIB}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    obstacles = {"ProcessPoolExecutor": None, "Dask": None if find_spec("distributed") else "it needs Dask"}
    cases = [
        Case(
            f"{kind}, {workers}",
            partial(_measure, kind, workers, options.scale, options.sample_bytes),
            obstacle=obstacle,
        )
        for kind, obstacle in obstacles.items()
        for workers in options.workers
    ]
    yield Table("Samples that wait", cases, _COLUMNS, heading="Executor, processes", side_by_side=1)


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    for label in ("ProcessPoolExecutor, 8", "Dask, 8"):
        yield bounded(f"{label}: share of the limit", medians.get(label, {}).get("share"), at_least=0.8)


BENCHMARK = Benchmark(
    _tables,
    [
        Option("--workers", "numbers of processes", [1, 2, 4, 8], False, type=at_least(1), nargs="+"),
        Option("--sample-bytes", "the size of a sample", 4096, type=at_least(1)),
        SCALE,
    ],
    defaults={"timeout": 180},
    verdicts=_verdicts,
)
