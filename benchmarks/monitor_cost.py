"""The share of a core that MemoryMonitor takes: `python -m benchmarks.monitor_cost`. Linux only.

CPU time includes the kernel's. The calling thread takes the samples on entering and leaving.
"""

import argparse
import threading
import time

import torch

from benchmarks import allow_more_workers_than_cores
from torchdata_ext.monitor.memory_monitor import MemoryMonitor

_CASES = ((0, 0), (4, 0), (4, 1024))  # workers, MiB of heap that they inherit
_STEP_S = 0.1


def measure(workers: int, heap_mib: int, seconds: float) -> str:
    heap = b"x" * (heap_mib << 20)
    images = torch.zeros(()).expand(10**6, 3, 224, 224)
    batches = iter(torch.utils.data.DataLoader(images, batch_size=8, num_workers=workers))
    others = set(threading.enumerate())
    start, cpu_s = time.monotonic(), -time.thread_time()
    with MemoryMonitor() as monitor:
        cpu_s += time.thread_time()
        (sampler,) = set(threading.enumerate()) - others
        while time.monotonic() < start + seconds:
            next(batches)
            time.sleep(_STEP_S)
        thread_s = time.clock_gettime(time.pthread_getcpuclockid(sampler.ident))
        cpu_s -= time.thread_time()
    cpu_s += time.thread_time() + thread_s
    wall_s, samples = time.monotonic() - start, len(monitor.history)
    rss = sum(process.rss for process in monitor.history[-1].processes)
    del heap
    return (
        f"{workers} workers, {rss / 2**30:.1f} GiB summed RSS: {1000 * cpu_s / samples:.0f} ms a sample, "
        f"one every {wall_s / (samples - 1):.1f} s; of a core over {wall_s:.0f} s: "
        f"{thread_s / wall_s:.2%} in the background, {cpu_s / wall_s:.2%} with entering and leaving"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each of the three cases")
    seconds = parser.parse_args().seconds
    allow_more_workers_than_cores()
    for case in _CASES:
        print(measure(*case, seconds), flush=True)
