"""The start of an epoch with default arguments, at the usual size and at ten times that or more."""

import gc
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from torch.utils.data import ConcatDataset, Dataset

import torchdata_ext
from benchmarks import fronts
from benchmarks.benchmark import Benchmark, Case, Column, Figures, Scratch, Table
from benchmarks.consumer import closing
from benchmarks.options import SCALE, TURNS
from benchmarks.turns import take_turns

_FRONTS = "torch", "DataLoader", "service"
_SIZES = [(60, 120_000, 2), (600, 120_000, 2), (60_000, 120_000, 2), (60, 1_200_000, 2), (60, 120_000, 20)]


class _Part(Dataset):
    def __init__(self, items: int) -> None:
        self.items = items

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> int:
        return index


def _first_batch(front: str, dataset: Any, workers: int) -> float:
    start = time.monotonic()
    with closing(fronts.build(front, dataset, 64, workers, shuffle=True)) as loader:
        next(batches := iter(loader))
        seconds = time.monotonic() - start
        del batches
    return seconds


def _measure(parts: int, items: int, workers: int, turns: int) -> Figures:
    dataset = ConcatDataset([_Part(max(1, items // parts)) for _ in range(parts)])
    torchdata_ext.DataLoader2  # noqa: B018  (so that all are equally slow to fork)
    gc.collect()
    seconds = take_turns({front: partial(_first_batch, front, dataset, workers) for front in _FRONTS}, turns)
    return {front: 1000 * median(each) for front, each in seconds.items()}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    sizes = [
        (max(1, round(parts * options.scale)), round(items * options.scale), n) for parts, items, n in _SIZES
    ]
    label = "{:,} parts, {:,} items, {} workers".format
    cases = [Case(label(*size), partial(_measure, *size, options.turns)) for size in sizes]
    note = "From before a loader of a shuffled `ConcatDataset` is built until its first batch, in ms."
    yield Table("Starts", cases, [Column(front, front) for front in _FRONTS], note, heading="Size")


BENCHMARK = Benchmark(_tables, [SCALE, TURNS], defaults={"turns": 3})
