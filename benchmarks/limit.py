"""How near ours comes to what the cores can do at all. Markdown goes to stdout.

The limit is one process for each worker that only makes samples and copies each once into warm memory. It
has no order, no seeds, no messages and no consumer. Its epochs alternate with ours.
"""

import argparse
import multiprocessing
import statistics
import time

import numpy as np

from benchmarks.consumer import read_epoch
from benchmarks.loaders import builder
from benchmarks.photo import as_jpeg, sample_photo
from benchmarks.report import table
from benchmarks.workloads import SPEED_WORKLOADS, WORKLOADS, Workload
from torchdata_ext._system import heap

_NAMES = [name for name in SPEED_WORKLOADS if not WORKLOADS[name].step_s]


def _load_share(workload: Workload, worker: int) -> float:
    heap.reuse_freed_blocks()
    rows = {key: np.stack([value] * workload.batch_size) for key, value in workload[0].items()}
    start = time.perf_counter()
    for number, index in enumerate(range(worker, workload.items, workload.workers)):
        for key, value in workload.load(index).items():
            rows[key][number % workload.batch_size] = value
    return time.perf_counter() - start


def _row(name: str, workload: Workload, rounds: int) -> list[str]:
    shares = [(workload, worker) for worker in range(workload.workers)]
    limits, rates = [], []
    with (
        multiprocessing.get_context("fork").Pool(workload.workers) as pool,
        builder("ours")(workload) as loader,
    ):
        read_epoch(loader, workload)
        for _ in range(rounds):
            limits.append(workload.items / statistics.mean(pool.starmap(_load_share, shares, 1)))
            epoch = read_epoch(loader, workload)
            rates.append(workload.items / (epoch.end - epoch.start))
    share = statistics.median(rate / limit for rate, limit in zip(rates, limits, strict=True))
    return [name, f"{statistics.median(limits):,.0f}", f"{statistics.median(rates):,.0f}", f"{share:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limit", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="epochs of each (default: 7)")
    options = parser.parse_args()
    if options.rounds < 1 or (photo := sample_photo()) is None:
        parser.error("--rounds must be at least 1, and `make bench` must have installed its photograph")
    workloads = {name: WORKLOADS[name] for name in _NAMES}
    workloads = {name: w.with_photo(as_jpeg(photo)) if w.needs_photo else w for name, w in workloads.items()}
    rows = [_row(name, workload, options.rounds) for name, workload in workloads.items()]
    print(table(["Workload", "Limit, samples/s", "Ours", "Share of the limit"], rows))


if __name__ == "__main__":
    main()
