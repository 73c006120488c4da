"""MemoryMonitor's cost, and how well it keeps its interval. Linux only.

CPU time includes the kernel's. In each run the training process also holds 500 MiB for one second.
The page walk on entering `with`, which the caller waits for, counts neither as cost nor as a gap.
"""

import itertools
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Scratch, Table
from benchmarks.options import Option, positive
from torchdata_ext import DataLoader, MemoryMonitor

_CASES = ((0, 0), (4, 0), (4, 1024), (16, 1024), (64, 1024))  # workers, MiB of heap that they inherit
_STEP_S = 0.1
_PEAK_MIB = 500
_COLUMNS = [
    Column("Summed RSS, GiB", "rss_gib", ".1f"),
    Column("Of a core", "cpu_share", ".1%"),
    Column("Longest gap, s", "gap_s", ".2f"),
    Column("A mark, ms", "mark_ms", ".1f"),
    Column("A page walk, ms", "walk_ms", ",.1f"),
    Column("One walk every", "walk_every"),
    Column(f"MiB seen of a peak of {_PEAK_MIB}", "seen_mib"),
]


def _train(batches: Iterator[Any], seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        next(batches)
        time.sleep(_STEP_S)


def _cpu_ms(function: Callable[[], Any]) -> float:
    before = time.thread_time()
    function()
    return 1000 * (time.thread_time() - before)


def _measure(workers: int, heap_mib: int, seconds: float) -> Figures:
    heap = b"x" * (heap_mib << 20)
    images = torch.zeros(()).expand(10**6, 3, 224, 224)
    batches = iter(DataLoader(images, batch_size=8, num_workers=workers))
    _train(batches, 3)
    others = set(threading.enumerate())
    with MemoryMonitor() as monitor:
        started = time.monotonic()
        _train(batches, seconds / 2)
        before = monitor.history[-1]
        peak = np.ones(_PEAK_MIB << 20, np.uint8)
        time.sleep(1)
        after = monitor.history[-1]
        del peak
        _train(batches, seconds / 2)
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in set(threading.enumerate()) - others]
        cpu_s, wall_s = sum(map(time.clock_gettime, clocks)), time.monotonic() - started
        history = monitor.history
        mark, walk = _cpu_ms(lambda: monitor.mark("end")), _cpu_ms(monitor.snapshot)
    del heap
    walks = sum(not each.estimated for each in history[1:])
    seen = (
        max(each.total_pss + each.unmapped for each in history if before.time <= each.time <= after.time)
        - before.total_pss
        - before.unmapped
    )
    return {
        "rss_gib": sum(process.rss for process in history[-1].processes) / 2**30,
        "cpu_share": cpu_s / wall_s,
        "gap_s": max(b.time - a.time for a, b in itertools.pairwise(history[1:])),
        "mark_ms": mark,
        "walk_ms": walk,
        "walk_every": f"{wall_s / walks:.0f} s" if walks else f"over {seconds:.0f} s",
        "seen_mib": seen / MIB,
    }


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    cases = [
        Case(f"{workers} workers, {heap_mib} MiB", partial(_measure, workers, heap_mib, options.seconds))
        for workers, heap_mib in _CASES
    ]
    yield Table(
        "MemoryMonitor", cases, _COLUMNS, heading="Workers, and the heap that they inherit", side_by_side=1
    )


BENCHMARK = Benchmark(_tables, [Option("--seconds", "for each case", 60, type=positive)])
