"""MemoryMonitor's cost, and how well it keeps its interval: `python -m benchmarks.monitor_cost`. Linux only.

CPU time includes the kernel's. In each run the training process also holds 500 MiB for one second.
The page walk on entering `with`, which the caller waits for, counts neither as cost nor as a gap.
"""

import argparse
import itertools
import threading
import time

import numpy as np
import torch

from benchmarks import allow_more_workers_than_cores
from benchmarks.report import table
from torchdata_ext import DataLoader, MemoryMonitor

_CASES = ((0, 0), (4, 0), (4, 1024), (16, 1024), (64, 1024))  # workers, MiB of heap that they inherit
_STEP_S = 0.1
_PEAK_MIB = 500
_HEADER = [
    *("Workers", "Summed RSS", "Of a core", "Longest gap", "A mark", "A page walk", "One walk every"),
    f"Seen of a {_PEAK_MIB} MiB peak",
]


def _train(batches, seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        next(batches)
        time.sleep(_STEP_S)


def _cpu_ms(function) -> str:
    before = time.thread_time()
    function()
    return f"{1000 * (time.thread_time() - before):.1f} ms"


def measure(workers: int, heap_mib: int, seconds: float) -> list[str]:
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
    return [
        str(workers),
        f"{sum(process.rss for process in history[-1].processes) / 2**30:.1f} GiB",
        f"{cpu_s / wall_s:.1%}",
        f"{max(b.time - a.time for a, b in itertools.pairwise(history[1:])):.2f} s",
        mark,
        walk,
        f"{wall_s / walks:.0f} s" if walks else f"over {seconds:.0f} s",
        f"{seen / 2**20:.0f} MiB",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each case")
    seconds = parser.parse_args().seconds
    allow_more_workers_than_cores()
    print(table(_HEADER, [measure(*case, seconds) for case in _CASES]))
