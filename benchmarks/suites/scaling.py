"""What a loader costs beside the loading itself, and how that grows with workers and with data.

Also whether a training loop that is busy in Python, and so holds the GIL, starves the workers.
"""

import functools
import itertools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from benchmarks.benchmark import Benchmark, Case, Column, Figures, Scratch, Table
from benchmarks.consumer import closing, loader_case, read_epoch
from benchmarks.loaders import LOADERS, builder
from benchmarks.options import SCALE, Option, at_least, selection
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


def _overheads(name: str, workload: Workload) -> Figures:
    started = time.monotonic()
    with closing(builder(name)(workload)) as loader:
        first = read_epoch(loader, workload)
        cpu_before = time.process_time()
        second = read_epoch(loader, workload)
        cpu_s, asked = time.process_time() - cpu_before, time.monotonic()
        batches = iter(loader)
        next(batches)
        boundaries_s = first.closing_s + second.waits_s[0] + second.closing_s + time.monotonic() - asked
        del batches
    return {
        "first_ms": 1000 * (first.start - started + first.waits_s[0]),
        "boundary_ms": 1000 * boundaries_s / 2,
        "cpu_ms": 1000 * cpu_s / len(second.waits_s),
        "speed": workload.items / (second.end - second.start),
    }


def _waiting(name: str, workload: Workload) -> Figures:
    """The share of an epoch, after its first batch, that the loop waits: if it sleeps, and if it spins."""
    shares = {}
    with closing(builder(name)(workload)) as loader:
        for _ in itertools.islice(loader, len(workload) // workload.batch_size // 4):
            time.sleep(workload.step_s)  # starts the workers
        for figure, step in {"sleeps": time.sleep, "spins": _spin}.items():
            start, end, (first_s, *waits_s), closing_s = read_epoch(loader, workload, step)
            shares[figure] = sum(waits_s) / (end - start - first_s - closing_s)
    return shares


def _cases(
    loaders: list[str], workloads: dict[str, Workload], measure: Callable[[str, Workload], Figures]
) -> list[Case]:
    """Every process imports all the loaders, so that all are equally slow to fork."""
    imports = [LOADERS[name].module_name for name in loaders]
    return [
        replace(loader_case(name, workload, f"{name}, {label}", measure), imports=imports)
        for label, workload in workloads.items()
        for name in loaders
    ]


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    light = _LIGHT.scaled(options.scale)
    sizes = [replace(light, workers=workers) for workers in options.workers]
    sizes.append(sizes[0].scaled(_MORE_DATA))
    workloads = {f"{size.workers} workers, {size.items:,} items": size for size in sizes}
    yield Table(
        "Workers and data",
        _cases(options.loaders, workloads, _overheads),
        [
            Column("First batch, ms", "first_ms"),
            Column("Epoch boundary, ms", "boundary_ms", ",.1f"),
            Column("CPU per batch, ms", "cpu_ms", ".2f"),
        ],
        f"`tokens` in batches of {light.batch_size}. The first batch counts from before the loader is built. "
        "A boundary runs from the end of an epoch's last step to the next epoch's first batch. CPU is that "
        "of all threads of the training process in the second epoch, reading the batch included.",
    )
    workloads = {f"step of {step_s * 1000:g} ms": _paced(step_s).scaled(options.scale) for step_s in _STEPS_S}
    yield Table(
        "A training loop that is busy in Python",
        _cases(options.loaders, workloads, _waiting),
        [Column("Step sleeps", "sleeps", ".1%"), Column("Step holds the GIL", "spins", ".1%")],
        "The share of an epoch, after its first batch, for which the loop waits. The workers can load twice "
        "what it takes.",
    )


BENCHMARK = Benchmark(
    _tables,
    [
        selection("--loaders", "any of", [name for name, entry in LOADERS.items() if entry.folder is None]),
        Option("--workers", "numbers of workers", changes_figures=False, nargs="+", type=at_least(1)),
        SCALE,
    ],
    defaults={"loaders": ["torch", "ours", "dataloader"], "workers": [2, 4, 8, 16, 32, 64]},
)
