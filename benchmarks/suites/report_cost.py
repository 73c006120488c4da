"""What sampling the stacks for the report costs.

Three loaders take turns in one process, an epoch at a time. Two have no sampler, and so show the noise.
"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.benchmark import Benchmark, Case, Column, Figures, Scratch, Table
from benchmarks.options import Option
from benchmarks.turns import median_ratio, take_turns
from torchdata_ext import DataLoader
from torchdata_ext._report.stack_sampler import StackSampler


class _Samples:
    def __init__(self, count: int, load: Callable[[int], Any]) -> None:
        self._count, self._load = count, load

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return self._load(index)


def _python(index: int) -> int:
    return sum(number * number for number in range(20_000))


def _numpy(index: int) -> np.ndarray:
    return np.sort(np.random.rand(50_000))[:16]


_CASES = {
    "Integers in batches of 1, 2 workers": (_Samples(1000, int), 1, 2),
    "Integers in batches of 256, 2 workers": (_Samples(100_000, int), 256, 2),
    "Integers in batches of 256, no workers": (_Samples(400_000, int), 256, 0),
    "Python, 2 workers": (_Samples(320, _python), 16, 2),
    "NumPy, 2 workers": (_Samples(640, _numpy), 16, 2),
    "8 integers, so only starting 2 workers": (_Samples(8, int), 4, 2),
}


def _epoch_s(loader: DataLoader, start: Callable[[StackSampler], bool]) -> float:
    with mock.patch.object(StackSampler, "start", start):
        started = time.perf_counter()
        for _ in loader:
            pass
        return time.perf_counter() - started


def _measure(label: str, turns: int) -> Figures:
    dataset, batch_size, workers = _CASES[label]
    starts = {"with": StackSampler.start, "without": lambda _: False, "control": lambda _: False}
    make = partial(
        DataLoader,
        dataset,
        batch_size,
        num_workers=workers,
        multiprocessing_context=(workers and "fork") or None,
    )
    seconds = take_turns({name: partial(_epoch_s, make(), start) for name, start in starts.items()}, turns)
    speed, control = (median_ratio(seconds["without"], seconds[name]) for name in ("with", "control"))
    return {"speed": speed, "control": control, "epoch_s": min(seconds["with"])}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    cases = [Case(label, partial(_measure, label, options.turns)) for label in _CASES]
    columns = [
        Column("Speed over that without sampling", "speed", ".3f"),
        Column("Control", "control", ".3f"),
        Column("An epoch, s", "epoch_s", ".3f"),
    ]
    yield Table("Sampling stacks", cases, columns, heading="Samples", side_by_side=1)


BENCHMARK = Benchmark(_tables, [Option("--turns", "epochs of each loader", 40, type=int)])
