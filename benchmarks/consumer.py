"""One loader on one synthetic workload, read as a training loop reads it."""

import mmap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.benchmark import Case, Figures, Rise
from benchmarks.loaders import LOADERS, OURS, Loader, builder, obstacle
from benchmarks.workloads import Workload

_SETTLE_S = 0.2
_IDLE_S = 1.0


class Epoch(NamedTuple):
    start: float
    end: float
    waits_s: list[float]  # one for each batch; the first includes `iter(loader)`
    closing_s: float  # from the end of the last step until the loop is left


def touch(batch: dict[str, Any]) -> int:
    """Read one byte from every page, as a copy to a GPU would."""
    total = 0
    for value in batch.values():
        data = np.asarray(value).reshape(-1).view(np.uint8)
        total += int(data[:: mmap.PAGESIZE].sum()) + int(data[-1])
    return total


def read_epoch(loader: Loader, workload: Workload, step: Callable[[float], None] = time.sleep) -> Epoch:
    """Return the epoch's times, and raise unless it held every item exactly once."""
    seen = np.zeros(workload.items, np.int32)
    waits_s = []
    start = ready = time.monotonic()
    for batch in loader:
        waits_s.append(time.monotonic() - ready)
        touch(batch)
        np.add.at(seen, np.asarray(batch["index"]), 1)
        if workload.step_s:
            step(workload.step_s)
        ready = time.monotonic()
    end = time.monotonic()
    check_once(seen)
    return Epoch(start, end, waits_s, closing_s=end - ready)


def check_once(seen: np.ndarray) -> None:
    """`seen` counts how often each item came."""
    if (seen != 1).any():
        raise RuntimeError(f"an epoch lost {(seen == 0).sum()} and repeated {(seen > 1).sum()} items")


@contextmanager
def closing(loader: Loader) -> Iterator[Loader]:
    try:
        yield loader
    finally:
        if hasattr(loader, "shutdown"):
            loader.shutdown()


def figures_of(epochs: list[Epoch], items: int, built_at: float, idle_at: float) -> Figures:
    """Times leave out the first epoch. Memory is the rise above the level before the loader was built."""
    timed = epochs[1:]
    elapsed_s = timed[-1].end - timed[0].start
    waits_s = [wait for epoch in timed for wait in epoch.waits_s]
    return {
        "speed": items * len(timed) / elapsed_s,
        "wait_share": (sum(waits_s) + sum(epoch.closing_s for epoch in timed)) / elapsed_s,
        "wait_p95_ms": float(np.percentile(waits_s, 95)) * 1000,
        "peak_mib": Rise(built_at, [(built_at, timed[-1].end)]),
        "idle_mib": Rise(built_at, [(idle_at, idle_at)]),
        "epoch_peaks_mib": [Rise(built_at, [(epoch.start, epoch.end)]) for epoch in epochs],
    }


def consume(name: str, workload: Workload) -> Figures:
    time.sleep(_SETTLE_S)
    built_at = time.monotonic()
    with closing(builder(name)(workload)) as loader:
        epochs = [read_epoch(loader, workload) for _ in range(workload.epochs)]
        time.sleep(_IDLE_S)
        return figures_of(epochs, workload.items, built_at, idle_at=time.monotonic())


def loader_case(
    name: str, workload: Workload, label: str = "", measure: Callable[[str, Workload], Figures] = consume
) -> Case:
    """The case in which the loader of this name reads the workload."""
    entry = LOADERS[name]
    return Case(
        label or name,
        partial(measure, name, workload),
        ours=name in OURS,
        imports=(entry.module_name, "torch"),  # a training process has torch, whatever loads its data
        folder=entry.folder,
        obstacle=obstacle(name, workload),
        about="" if label else f"{entry.title} {entry.version()}",
    )
