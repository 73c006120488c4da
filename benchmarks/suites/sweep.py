"""A sweep over shapes of work, which lists every cell where we are more than 5% slower or larger.

The cells are drawn so that each pair of values of two dimensions occurs. Each runs as a dataset beside
torch's DataLoader, and as a graph beside torchdata's service, by default and pooled.
"""

import itertools
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import torchdata_ext
from benchmarks import races
from benchmarks.benchmark import (
    MIB,
    Benchmark,
    Case,
    Column,
    Figures,
    Scratch,
    Table,
    Verdict,
    bounded,
    ratio,
)
from benchmarks.options import SCALE, TURNS, Option
from benchmarks.runner.changes import NOISE_MIB, TOLERANCE
from benchmarks.runner.results import Results

_EPOCH_S = 0.5  # roughly, under torch
_MOST_BATCH_BYTES = 32 * MIB


class Cell(NamedTuple):
    sample_bytes: int
    cost: str
    batch_size: int
    collate: str
    getitems: bool
    workers: int
    step_ms: int

    def __str__(self) -> str:
        batch = f"{self.sample_bytes / 1024:g} KiB x {self.batch_size}{', at once' * self.getitems}"
        return f"{batch}, {self.cost}, {self.collate}, {self.workers} workers, step {self.step_ms} ms"


_COSTS = {"free": (0.0, 0.0), "computes": (0.0005, 0.0), "waits": (0.0, 0.002)}  # seconds of each
_COLLATES = {"stack": torch.utils.data.default_collate, "join": torch.cat, "list": list}
_VALUES = (256, 64 << 10, 2 * MIB), _COSTS, (1, 8, 128), _COLLATES, (False, True), (0, 2, 8), (0, 10)


def cells(seed: int) -> list[Cell]:
    every = [Cell(*values) for values in itertools.product(*_VALUES)]
    every = [cell for cell in every if cell.sample_bytes * cell.batch_size <= _MOST_BATCH_BYTES]
    random.Random(seed).shuffle(every)
    pairs = {cell: set(itertools.combinations(enumerate(cell), 2)) for cell in every}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        chosen.append(max(every, key=lambda cell: len(pairs[cell] & missing)))
        missing -= pairs[chosen[-1]]
    return sorted(chosen)


class _Samples(torch.utils.data.Dataset):
    def __init__(self, cell: Cell, scale: float) -> None:
        self.floats, (self.computes_s, self.waits_s) = cell.sample_bytes // 4, _COSTS[cell.cost]
        sample_s = self.computes_s + self.waits_s / max(1, cell.workers) + cell.sample_bytes / 1e9 + 1e-5
        batch_s = max(cell.step_ms / 1000, cell.batch_size * sample_s + (5e-4 if cell.workers else 2e-5))
        self.items = cell.batch_size * max(2 * cell.workers, 2, round(scale * _EPOCH_S / batch_s))

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.waits_s:
            time.sleep(self.waits_s)
        if self.computes_s:
            until = time.thread_time() + self.computes_s
            while time.thread_time() < until:
                pass
        return torch.from_numpy(np.full(self.floats, index, np.float32))


class _ManyAtOnce(_Samples):
    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        return [self[index] for index in indices]


def _graph(cell: Cell, dataset: Any) -> Any:
    from torchdata.datapipes.iter import IterableWrapper

    indices = IterableWrapper(range(len(dataset))).shuffle().sharding_filter()
    if cell.getitems:
        return indices.batch(cell.batch_size).map(dataset.__getitems__).collate(_COLLATES[cell.collate])
    return indices.map(dataset.__getitem__).batch(cell.batch_size).collate(_COLLATES[cell.collate])


def _measure(cell: Cell, names: tuple[str, ...], options: Namespace) -> Figures:
    dataset = (_ManyAtOnce if cell.getitems else _Samples)(cell, options.scale)
    if names == races.OF_GRAPHS:
        torchdata_ext.DataLoader2  # noqa: B018  (imported before the memory is read)
        dataset.items -= dataset.items % (cell.batch_size * max(1, cell.workers))  # stock batches each shard
        opened = partial(races.of_graph, pipe=partial(_graph, cell, dataset), workers=cell.workers)
    else:
        arguments = {"batch_size": cell.batch_size, "shuffle": True, "num_workers": cell.workers}
        collate = None if cell.collate == "stack" else _COLLATES[cell.collate]
        opened = partial(races.of_dataset, dataset=dataset, collate_fn=collate, **arguments)
    return races.race(opened, names, options.turns, cell.step_ms / 1000)


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    for names in (races.OF_DATASETS, races.OF_GRAPHS):
        cases = [Case(str(cell), partial(_measure, cell, names, options)) for cell in cells(options.seed)]
        columns = [Column(f"Speed, {name}", f"{name}.ratio", ".2f") for name in names[1:]]
        columns += [Column(f"MiB, {name}", f"{name}.peak_mib") for name in names]
        yield Table(f"Beside {names[0]}", cases, columns, heading="Cell", watches_memory=True, side_by_side=4)


def _losses(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    theirs, *ours = races.OF_GRAPHS if "stock" in title else races.OF_DATASETS
    for (label, figures), name in itertools.product(medians.items(), ours):
        if (speed := figures.get(f"{name}.ratio", 1)) < 1 - TOLERANCE:
            yield bounded(f"{label}: speed, {name} / {theirs}", speed, at_least=1 - TOLERANCE)
        peak, limit = figures[f"{name}.peak_mib"], figures[f"{theirs}.peak_mib"]
        if peak > max(limit * (1 + TOLERANCE), limit + NOISE_MIB):
            yield bounded(f"{label}: peak, {name} / {theirs}", ratio(peak, limit), at_most=1 + TOLERANCE)


BENCHMARK = Benchmark(
    _tables,
    [SCALE, TURNS, Option("--seed", "another one draws other cells", 0, type=int)],
    defaults={"turns": 3},
    verdicts=_losses,
)
