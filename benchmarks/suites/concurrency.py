"""Threads and coroutines against worker processes.

`sleep` and `http` are the workload `remote_store`, with 64 samples in flight in every loader. `jpeg`
computes. The loaders are measured as in `synthetic`.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import remote_store
from benchmarks.benchmark import Benchmark, Column, Figures, Scratch, Table
from benchmarks.consumer import consume, loader_case
from benchmarks.options import PHOTO, SCALE, selection
from benchmarks.photo import photograph
from benchmarks.workloads import WORKLOADS, AsyncWorkload, Workload

_IN_FLIGHT = 64
_ALONE = "Neither workers nor threads"
_COLUMNS = [
    Column("Samples/s", "speed"),
    Column("Of the limit", "share", ".0%"),
    Column("Peak MiB", "peak_mib"),
]

Rows = dict[str, tuple[str, Workload]]  # by label: a loader's name, and its workload


def _ours(workload: Workload, workers: int, concurrency: int | None) -> tuple[str, Workload]:
    return "dataloader", replace(workload, workers=workers, service_arguments={"concurrency": concurrency})


def _remote_store(load: Callable[..., Any], load_async: Callable[..., Any]) -> Rows:
    settings = {"spdl": "samples", "grain": "threads samples"}
    shared = {"items": 6400, "batch_size": 32, "workers": _IN_FLIGHT, "step_s": 0, "epochs": 2}
    plain = Workload(load, **shared, peer_settings=settings)
    awaited = AsyncWorkload(load_async, **shared, peer_settings=settings)
    return {
        "Ours, threads, no workers": _ours(plain, 0, _IN_FLIGHT),
        "Ours, coroutines, no workers": _ours(awaited, 0, _IN_FLIGHT),
        "Ours, threads, 1 worker": _ours(plain, 1, _IN_FLIGHT),
        "Ours, coroutines, 1 worker": _ours(awaited, 1, _IN_FLIGHT),
        "SPDL, threads": ("spdl", plain),
        "SPDL, coroutines": ("spdl", awaited),
        "Grain, threads": ("grain", plain),
        f"Torch, {_IN_FLIGHT} workers": ("torch", plain),
    }


def _jpeg(photo: bytes) -> Rows:
    workload = replace(WORKLOADS["jpeg"], items=1024).with_photo(photo)
    return {
        _ALONE: _ours(workload, 0, None),
        "2 threads": _ours(workload, 0, 2),
        "4 threads": _ours(workload, 0, 4),
        "2 workers": _ours(workload, 2, None),
    }


def _beside_the_limit(name: str, workload: Workload) -> Figures:
    figures = consume(name, workload)
    return {**figures, "share": figures["speed"] / (_IN_FLIGHT / remote_store.LATENCY_S)}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    for name in options.workloads:
        measure = _beside_the_limit
        if name == "sleep":
            rows = _remote_store(remote_store.sleep, remote_store.sleep_async)
        elif name == "http":
            port = scratch.enter_context(remote_store.server())
            rows = _remote_store(partial(remote_store.get, port), partial(remote_store.get_async, port))
        else:
            rows, measure = _jpeg(photograph(options.photo)), consume
        cases = [
            loader_case(loader, workload.scaled(options.scale), label, measure)
            for label, (loader, workload) in rows.items()
        ]
        yield Table(f"`{name}`", cases, _COLUMNS, reference=_ALONE, watches_memory=True)


BENCHMARK = Benchmark(
    _tables,
    [selection("--workloads", "any of", ["sleep", "http", "jpeg"]), SCALE, PHOTO],
    defaults={"timeout": 120},
)
