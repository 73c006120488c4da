"""What a loader costs beside the loading itself, and how that grows with workers and with data.

Also whether a training loop that is busy in Python, and so holds the GIL, starves the workers.
Markdown goes to stdout, progress to stderr. Each figure is from one run, in a forked process of its own.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import allow_more_workers_than_cores
from benchmarks.consumer import read_epoch
from benchmarks.loaders import LOADERS, Loader, builder
from benchmarks.report import table
from benchmarks.results import machine
from benchmarks.workloads import WORKLOADS, Sample, Workload

_LIGHT = replace(WORKLOADS["tokens"], items=25_600, batch_size=128)  # so light that the loader's cost shows
_MORE_DATA = 10
_STEPS_S = (0.008, 0.04)  # around and far above the 5 ms after which Python makes a thread give up the GIL
_EPOCH_S = 1.6


def _slow_sample(seconds: float, index: int) -> Sample:
    time.sleep(seconds)
    return {"image": np.full((3, 64, 64), index, np.float32), "index": index}


def _paced(step_s: float) -> Workload:
    """Workers that sleep, so that they need no core, and that can load twice what the steps take."""
    batch_size, workers = 16, 8
    load = functools.partial(_slow_sample, step_s * workers / batch_size / 2)
    return Workload(load, round(_EPOCH_S / step_s) * batch_size, batch_size, workers, step_s, epochs=2)


def _spin(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


@contextmanager
def _built(name: str, workload: Workload) -> Iterator[Loader]:
    loader = builder(name)(workload)
    try:
        yield loader
    finally:
        if hasattr(loader, "shutdown"):
            loader.shutdown()


def overheads(name: str, workload: Workload) -> list[float]:
    """Milliseconds to the first batch, for an epoch boundary, and of this process's CPU for each batch."""
    started = time.monotonic()
    with _built(name, workload) as loader:
        first = read_epoch(loader, workload)
        cpu_before = time.process_time()
        second = read_epoch(loader, workload)
        cpu_s, asked = time.process_time() - cpu_before, time.monotonic()
        batches = iter(loader)
        next(batches)
        boundaries_s = first.closing_s + second.waits_s[0] + second.closing_s + time.monotonic() - asked
        del batches
    seconds = first.start - started + first.waits_s[0], boundaries_s / 2, cpu_s / len(second.waits_s)
    return [1000 * value for value in seconds]


def waiting(name: str, workload: Workload) -> list[float]:
    """The share of an epoch, after its first batch, that the loop waits: if it sleeps, and if it spins."""
    with _built(name, workload) as loader:
        for _ in itertools.islice(loader, len(workload) // workload.batch_size // 4):
            time.sleep(workload.step_s)  # starts the workers
        epochs = [read_epoch(loader, workload, step) for step in (time.sleep, _spin)]
    return [sum(e.waits_s[1:]) / (e.end - e.start - e.waits_s[0] - e.closing_s) for e in epochs]


def _forked(function: Callable[[str, Workload], list[float]], name: str, workload: Workload) -> list[float]:
    what = f"{workload.workers} workers, {workload.items:,} items"
    print(f"{function.__name__}: {name}, {what}", file=sys.stderr, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, name, workload).result()


def _table(cases: dict[str, Workload], function: Any, loaders: list[str], columns: dict[str, str]) -> str:
    rows = []
    for (label, workload), name in itertools.product(cases.items(), loaders):
        values = _forked(function, name, workload)
        rows.append([name, label, *map(format, values, columns.values())])
    rows.sort(key=lambda row: loaders.index(row[0]))
    return table(["Loader", "Case", *columns], rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    names = [name for name, entry in LOADERS.items() if entry.folder is None]
    add = parser.add_argument
    add(
        "--loaders",
        nargs="+",
        choices=names,
        default=["torch", "ours", "dataloader"],
        help="default: not stock",
    )
    add("--workers", nargs="+", type=int, default=[2, 4, 8, 16, 32, 64], metavar="N", help="default: 2 to 64")
    add("--scale", type=float, default=1.0, help="multiplies the number of items (default: 1)")
    options = parser.parse_args(argv)
    if min(options.workers) < 1 or not 0 < options.scale < math.inf:
        parser.error("--workers and --scale must be above 0")
    allow_more_workers_than_cores()
    for name in options.loaders:
        builder(name)  # imports, once for all the runs

    light = _LIGHT.scaled(options.scale)
    sizes = [replace(light, workers=workers) for workers in options.workers]
    sizes.append(sizes[0].scaled(_MORE_DATA))
    cases = {f"{size.workers} workers, {size.items:,} items": size for size in sizes}
    columns = {"First batch, ms": ",.0f", "Epoch boundary, ms": ",.1f", "CPU per batch, ms": ".2f"}
    print(
        f"{machine()}.",
        "## Workers and data",
        f"`tokens` in batches of {light.batch_size}. The first batch counts from before the loader is built. "
        "A boundary runs from the end of an epoch's last step to the next epoch's first batch. CPU is that "
        "of all threads of the training process in the second epoch, reading the batch included.",
        _table(cases, overheads, options.loaders, columns),
        sep="\n\n",
        flush=True,
    )
    cases = {f"step of {step_s * 1000:g} ms": _paced(step_s).scaled(options.scale) for step_s in _STEPS_S}
    print(
        "\n## A training loop that is busy in Python",
        "The share of an epoch, after its first batch, for which the loop waits. The workers can load twice "
        "what it takes.",
        _table(cases, waiting, options.loaders, {"Step sleeps": ".1%", "Step holds the GIL": ".1%"}),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
