"""Time from making a loader to its first batch, when it resumes at the end of a long epoch."""

import json
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.benchmark import Benchmark, Case, Column, Figures, Scratch, Table
from benchmarks.options import TURNS, Option, at_least
from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset
from torchdata_ext._state import checkpoint

_BATCH = 100


def _loader(items: int) -> DataLoader2:
    pipe = from_dataset(range(items)).shuffle().sharding_filter().batch(_BATCH).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(2))


def _state_before_last_batch(items: int) -> dict:
    """A real state with its count of batches moved on, which saves minutes of loading."""
    with _loader(items) as loader:
        next(iter(loader))
        state = loader.state_dict()
        service = json.loads(state["service"])
        service["position"]["batches"] = len(loader) - 1
    service = checkpoint.encode("MemoryAwareReadingService", service)
    return checkpoint.encode("DataLoader2", {**state, "service": json.dumps(service)})


def _resume_s(items: int, state: dict) -> float:
    started = time.perf_counter()
    with _loader(items) as loader:
        loader.load_state_dict(state)
        batches = iter(loader)
        last = next(batches)
        seconds = time.perf_counter() - started
        if list(batches) or len(last) != (items - 1) % _BATCH + 1:
            raise RuntimeError("the resumed epoch did not consist of its last batch")
    return seconds


def _measure(items: int, turns: int) -> Figures:
    state = _state_before_last_batch(items)
    seconds = median(_resume_s(items, state) for _ in range(turns))
    return {"seconds": seconds, "speed": 1 / seconds}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    case = Case(f"{options.items:,}", partial(_measure, options.items, options.turns))
    yield Table(
        "The last batch, after a resume", [case], [Column("Seconds", "seconds", ".2f")], heading="Items"
    )


BENCHMARK = Benchmark(
    _tables, [Option("--items", "of the epoch", 10_000_000, type=at_least(_BATCH + 1)), TURNS]
)
