"""What a stream's state saves at a resume, and what it costs while loading. Markdown goes to stdout.

The stream is a text file with a number on each line. Each worker reads one part of it.
"""

import argparse
import itertools
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from benchmarks.report import table
from torchdata_ext import DataLoader

_WIDTH = 10  # bytes of a line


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


def _resume_seconds(cls: type[Lines], path: Path, rows: int, rounds: int) -> list[float]:
    """From making a loader to its first batch, at 1% and at 99% of the epoch."""
    loader, saved = DataLoader(cls(path), 1000, num_workers=2), []
    batches = iter(loader)
    for steps in (rows // 100_000, rows * 98 // 100_000 - 1):
        for _ in itertools.islice(batches, steps):
            pass
        saved.append((loader.state_dict(), next(batches).tolist()))
    del batches, loader

    def resume(state: dict[str, Any], expected: list[int]) -> float:
        started, loader = time.perf_counter(), DataLoader(cls(path), 1000, num_workers=2)
        loader.load_state_dict(state)
        batches = iter(loader)
        first, seconds = next(batches), time.perf_counter() - started
        if first.tolist() != expected:
            raise SystemExit("The resumed loader gave another batch.")
        return seconds

    times = [[resume(*one) for one in saved] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


def _speeds(path: Path, workers: int, size: int, rounds: int) -> list[str]:
    """The time of a batch without state, and the speeds of other streams. The first has no state either.

    The loaders take turns by whole epochs. A large state is taken by the clock, which also runs while a
    loader waits for its turn, so shorter turns would overstate its cost.
    """
    datasets = [Lines(path, 128), Lines(path, 128), *(Seekable(path, 128, n) for n in (0, 4 << 20))]

    def epoch(dataset: Lines) -> float:
        started = time.perf_counter()
        batches = sum(1 for _ in DataLoader(dataset, size, num_workers=workers))
        return (time.perf_counter() - started) / batches

    plain, *others = zip(*[list(map(epoch, datasets)) for _ in range(rounds)], strict=True)
    speeds = (statistics.median(map(operator.truediv, plain, times)) for times in others)
    return [f"{statistics.median(plain) * 1000:.2f}", *(f"{speed:.2f}" for speed in speeds)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streams", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.rows < 200_000 or options.rounds < 1:
        parser.error("--rows must be at least 200000, and --rounds at least 1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.txt")
        with path.open("w") as file:
            file.writelines(f"{row:09}\n" for row in range(options.rows))
        rows = [
            [name, *(f"{seconds:.3f}" for seconds in _resume_seconds(cls, path, options.rows, rounds))]
            for name, cls, rounds in [("With state", Seekable, options.rounds), ("Without", Lines, 1)]
        ]
        print(table(["Seconds to the first batch", "At 1%", "At 99%"], rows), end="\n\n")
        os.truncate(path, options.rows // 8 * _WIDTH)
        rows = [
            [str(workers), str(size), *_speeds(path, workers, size, options.rounds)]
            for workers, size in [(0, 512), (2, 64), (2, 512), (2, 2048)]
        ]
        states = ["No state (control)", "A small state", "A state of 4 MiB"]
        print(table(["Workers", "Rows in a batch", "A batch, ms", *states], rows))


if __name__ == "__main__":
    main()
