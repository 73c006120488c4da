"""What a stream's state saves at a resume, and what it costs while loading.

The stream is a text file with a number on each line. Each worker reads one part of it.
"""

import itertools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from benchmarks import fronts
from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Rise, Scratch, Table
from benchmarks.options import SERVICE, TURNS, Option, at_least, selection
from benchmarks.turns import median_ratio, take_turns

_WIDTH = 10  # bytes of a line
_SHAPES = [(0, 512), (2, 64), (2, 512), (2, 2048)]  # workers, rows in a batch

Build = Callable[..., Any]  # a loader, from a dataset, a batch size and a number of workers


class Lines(IterableDataset):
    """It has no state. With ``tokens``, a row is an array of so many numbers."""

    def __init__(self, path: Path, tokens: int = 0) -> None:
        self.path, self.tokens, self.place, self.loaded = path, tokens, 0, 0

    def __iter__(self) -> Iterator[Any]:
        info, self.place, self.loaded = get_worker_info(), self.loaded, 0
        count = self.path.stat().st_size // _WIDTH // (info.num_workers if info else 1)
        with self.path.open("rb") as file:
            file.seek(((info.id if info else 0) * count + self.place) * _WIDTH)
            for line in itertools.islice(file, count - self.place):
                self.place += 1
                yield np.full(self.tokens, int(line)) if self.tokens else int(line)


class Seekable(Lines):
    """Its state is its place, and a table of ``state_bytes``."""

    def __init__(self, path: Path, tokens: int = 0, state_bytes: int = 0) -> None:
        super().__init__(path, tokens)
        self.table = np.ones(state_bytes, np.uint8) if state_bytes else None

    def state_dict(self) -> dict[str, Any]:
        return {"place": self.place, "table": self.table}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state["place"]


def _resuming(build: Build, cls: type[Lines], path: Path, rows: int, turns: int) -> Figures:
    """From making a loader to its first batch, at 1% and at 99% of the epoch."""
    loader, saved = build(cls(path), 1000, 2), {}
    batches = iter(loader)
    for place, steps in {"1%": rows // 100_000, "99%": rows * 98 // 100_000 - 1}.items():
        for _ in itertools.islice(batches, steps):
            pass
        saved[place] = loader.state_dict(), next(batches).tolist()
    del batches, loader

    def resume(state: dict[str, Any], expected: list[int]) -> float:
        started, loader = time.perf_counter(), build(cls(path), 1000, 2)
        loader.load_state_dict(state)
        batches = iter(loader)
        first, seconds = next(batches), time.perf_counter() - started
        if first.tolist() != expected:
            raise RuntimeError("the resumed loader gave another batch")
        return seconds

    times = take_turns({place: partial(resume, *each) for place, each in saved.items()}, turns, warm_up=False)
    figures = {place: median(seconds) for place, seconds in times.items()}
    return figures | {f"at {place}.speed": 1 / seconds for place, seconds in figures.items()}


def _loading(build: Build, path: Path, workers: int, size: int, turns: int) -> Figures:
    """The time of a batch without state, and the speeds of other streams. The control has no state either.

    The loaders take turns by whole epochs. A large state is taken by the clock, which also runs while a
    loader waits for its turn, so shorter turns would overstate its cost.
    """
    datasets = {
        "no state": Lines(path, 128),
        "control": Lines(path, 128),
        "small state": Seekable(path, 128),
        "large state": Seekable(path, 128, 4 * MIB),
    }
    spans: dict[str, list[tuple[float, float]]] = {name: [] for name in datasets}

    def batch_s(name: str) -> float:
        start = time.monotonic()
        batches = sum(1 for _ in build(datasets[name], size, workers))
        end = time.monotonic()
        spans[name].append((start, end))
        return (end - start) / batches

    began_at = time.monotonic()
    times = take_turns({name: partial(batch_s, name) for name in datasets}, turns, warm_up=False)
    figures: Figures = {"batch_ms": 1000 * median(times["no state"])}
    for name, seconds in times.items():
        figures[f"{name}.ratio"] = median_ratio(times["no state"], seconds)
        if name != "control":
            figures[f"{name}.speed"] = size / median(seconds)
            figures[f"{name}.peak_mib"] = Rise(began_at, spans[name])
    return figures


def _write(path: Path, rows: int) -> Path:
    with path.open("w") as file:
        file.writelines(f"{row:09}\n" for row in range(rows))
    return path


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    folder, rows, turns = scratch.folder(), options.rows, options.turns
    long, short = _write(folder / "long.txt", rows), _write(folder / "short.txt", rows // 8)
    for front in options.fronts:
        build = partial(fronts.build, front, **dict(options.service))
        imports = ["torchdata_ext.dataloader2", "torchdata_ext.reading_service"] if front == "service" else []
        cases = [
            Case("With state", partial(_resuming, build, Seekable, long, rows, turns), imports=imports),
            Case("Without", partial(_resuming, build, Lines, long, rows, 1), imports=imports),
        ]
        columns = [Column("At 1%", "1%", ".3f"), Column("At 99%", "99%", ".3f")]
        yield Table(f"{front}: resuming", cases, columns, "Seconds to the first batch.", heading="Stream")
        cases = [
            Case(
                f"{workers} workers, {size:,} rows",
                partial(_loading, build, short, workers, size, turns),
                imports=imports,
            )
            for workers, size in _SHAPES
        ]
        columns = [
            Column("A batch, ms", "batch_ms", ".2f"),
            Column("No state (control)", "control.ratio", ".2f"),
            Column("A small state", "small state.ratio", ".2f"),
            Column("A state of 4 MiB", "large state.ratio", ".2f"),
        ]
        yield Table(f"{front}: taking the state", cases, columns, heading="Workers, and rows in a batch")


BENCHMARK = Benchmark(
    _tables,
    [
        Option("--rows", "rows in the file", 10_000_000, type=at_least(200_000)),
        selection("--fronts", "any of", ["DataLoader", "service"], default=["DataLoader"]),
        *(TURNS, SERVICE),
    ],
    defaults={"turns": 15},
)
