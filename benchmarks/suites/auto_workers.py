"""Where `num_workers="auto"` settles, and how long the consumer then waits.

The exit status is 1 if a case misses its target.
"""

import itertools
import math
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.benchmark import Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded
from benchmarks.runner.results import Results
from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

_BATCH = 32
_SETTLING, _SETTLED = 150, 75  # batches
_CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_COLUMNS = [
    Column("Step, ms", "step_ms"),
    Column("Workers", "counts"),
    Column("From batch", "last_change"),
    Column("Mean wait, ms", "wait_ms", ".2f"),
]


class Samples:
    """Each sample waits and computes for these times."""

    def __init__(self, wait_s: float, compute_s: float) -> None:
        self.wait_s, self.compute_s = wait_s, compute_s

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> int:
        if self.wait_s:
            time.sleep(self.wait_s)
        if self.compute_s:
            until = time.thread_time() + self.compute_s
            while time.thread_time() < until:
                pass
        return index


class Trial(NamedTuple):
    """A workload, with the counts that it may settle at and the longest mean wait."""

    make: Callable[[Samples], Any]
    samples: Samples
    step_s: float
    counts: range
    wait_ms: float = math.inf


def _loader(samples: Samples) -> Any:
    return DataLoader(samples, _BATCH, num_workers="auto")


def _service(samples: Samples) -> Any:
    pipe = from_dataset(samples).sharding_filter().batch(_BATCH).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService("auto"))


_TRIALS = {
    "Waits 10 ms, DataLoader": Trial(_loader, Samples(0.01, 0), 0.04, range(6, 17), 4),
    "Waits 10 ms, service": Trial(_service, Samples(0.01, 0), 0.04, range(6, 17), 4),
    "Costs nothing": Trial(_loader, Samples(0, 0), 0.02, range(1, 3), 4),
    "Computes for 0.4 ms": Trial(_loader, Samples(0, 0.0004), 0.002, range(1, _CPUS + 1)),
}


def _measure(trial: Trial) -> Figures:
    loader, counts, waits = trial.make(trial.samples), [], []
    batches = iter(loader)
    for _ in range(_SETTLING + _SETTLED):
        started = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - started)
        counts.append(len(loader.stats().worker_pids))
        time.sleep(trial.step_s)
    loader.shutdown()
    return {
        "step_ms": 1000 * trial.step_s,
        "counts": ", ".join(str(count) for count, _ in itertools.groupby(counts)),
        "workers": counts[-1],
        "last_change": max((n for n in range(1, len(counts)) if counts[n] != counts[n - 1]), default=0),
        "wait_ms": 1000 * statistics.mean(waits[_SETTLING:]),
    }


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    cases = [Case(label, partial(_measure, trial)) for label, trial in _TRIALS.items()]
    note = f"Batches of {_BATCH}, and the mean of {_SETTLED} waits after {_SETTLING}."
    yield Table('`num_workers="auto"`', cases, _COLUMNS, note, heading="Each sample")


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    for label in filter(medians.__contains__, _TRIALS):
        trial, figures = _TRIALS[label], medians[label]
        yield bounded(f"{label}: batch of the last change", figures["last_change"], at_most=_SETTLING)
        yield bounded(f"{label}: workers", figures["workers"], at_least=trial.counts[0])
        yield bounded(f"{label}: workers", figures["workers"], at_most=trial.counts[-1])
        if trial.wait_ms < math.inf:
            yield bounded(f"{label}: mean wait in ms", figures["wait_ms"], at_most=trial.wait_ms)


BENCHMARK = Benchmark(_tables, verdicts=_verdicts, strict=True)
