"""How near ours comes to what the cores can do at all.

The limit is one process for each worker that only makes samples and copies each once into warm memory. It
has no order, no seeds, no messages and no consumer. Its epochs alternate with ours.
"""

import ctypes
import multiprocessing
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from statistics import mean, median

import numpy as np

from benchmarks.benchmark import MIB, Benchmark, Column, Figures, Scratch, Table
from benchmarks.consumer import loader_case, read_epoch
from benchmarks.loaders import builder
from benchmarks.options import PHOTO, SCALE, TURNS, selection
from benchmarks.photo import photograph
from benchmarks.turns import median_ratio, take_turns
from benchmarks.workloads import SPEED_WORKLOADS, WORKLOADS, Workload

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NAMES = [name for name in SPEED_WORKLOADS if not WORKLOADS[name].step_s]
_COLUMNS = [Column("Limit, samples/s", "limit"), Column("Ours", "speed"), Column("Share", "share", ".0%")]


def _reuse_freed_blocks() -> None:
    """Have glibc keep the memory of one sample for the next, as our workers do."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "gnu_get_libc_version"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def _load_share(workload: Workload, worker: int) -> float:
    _reuse_freed_blocks()
    rows = {key: np.stack([value] * workload.batch_size) for key, value in workload[0].items()}
    start = time.perf_counter()
    for number, index in enumerate(range(worker, workload.items, workload.workers)):
        for key, value in workload.load(index).items():
            rows[key][number % workload.batch_size] = value
    return time.perf_counter() - start


def _measure(name: str, workload: Workload, turns: int) -> Figures:
    build, shares = builder(name), [(workload, worker) for worker in range(workload.workers)]
    with multiprocessing.get_context("fork").Pool(workload.workers) as pool, build(workload) as loader:

        def limit() -> float:
            return workload.items / mean(pool.starmap(_load_share, shares, 1))

        def ours() -> float:
            epoch = read_epoch(loader, workload)
            return workload.items / (epoch.end - epoch.start)

        limits, speeds = take_turns({"limit": limit, "ours": ours}, turns).values()
    return {"limit": median(limits), "speed": median(speeds), "share": median_ratio(speeds, limits)}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    cases = []
    for name in options.workloads:
        workload = WORKLOADS[name].scaled(options.scale)
        if workload.needs_photo:
            workload = workload.with_photo(photograph(options.photo))
        cases.append(loader_case("ours", workload, name, partial(_measure, turns=options.turns)))
    yield Table("What the cores allow", cases, _COLUMNS, heading="Workload")


BENCHMARK = Benchmark(
    _tables, [selection("--workloads", "any of", _NAMES), TURNS, SCALE, PHOTO], defaults={"turns": 7}
)
