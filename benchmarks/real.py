"""Real pipelines with default arguments: torch's time for an epoch over ours. Markdown goes to stdout.

Each pipeline gets a fresh process, in which the loaders take turns, an epoch at a time. An epoch's start
and end are timed with it. The first epoch of each loader only warms up.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import torchdata_ext
from benchmarks import allow_more_workers_than_cores
from benchmarks.pipelines import PIPELINES, Pipeline
from benchmarks.report import table

_FRONTS = ("DataLoader", "install()", "service")
_LEAST_UNDER_INSTALL = 0.95


def _loader(front: str, pipeline: Pipeline, dataset: Any) -> Any:
    arguments = dataset, pipeline.batch_size, pipeline.shuffle
    options = {"num_workers": pipeline.workers, "collate_fn": pipeline.collate}
    if front in ("torch", "install()"):
        return torch.utils.data.DataLoader(*arguments, **options)
    if front != "service":
        return torchdata_ext.DataLoader(*arguments, **options)
    pipe = torchdata_ext.from_dataset(dataset)
    pipe = (pipe.shuffle() if pipeline.shuffle else pipe).sharding_filter().batch(pipeline.batch_size)
    service = torchdata_ext.MemoryAwareReadingService(pipeline.workers)
    return torchdata_ext.DataLoader2(
        pipe.collate(pipeline.collate or torch.utils.data.default_collate), None, service
    )


def _epoch_s(loader: Any) -> float:
    start = time.perf_counter()
    count = sum(1 for _ in loader)
    seconds = time.perf_counter() - start
    if count != len(loader):
        raise RuntimeError(f"an epoch had {count} batches instead of {len(loader)}")
    return seconds


def _ratios(pipeline: Pipeline, dataset: Any, fronts: tuple[str, ...], rounds: int) -> tuple[float, ...]:
    """Torch's time in seconds, and then its ratio to each front's."""
    loaders = {front: _loader(front, pipeline, dataset) for front in ("torch", *fronts)}
    times: dict[str, list[float]] = {front: [] for front in loaders}
    for number in range(1 + rounds):
        for front in list(loaders)[:: -1 if number % 2 else 1]:
            with torchdata_ext.install() if front == "install()" else contextlib.nullcontext():
                times[front].append(_epoch_s(loaders[front]))
    torchs = times.pop("torch")[1:]
    ratios = ([a / b for a, b in zip(torchs, ours[1:], strict=True)] for ours in times.values())
    return statistics.median(torchs), *map(statistics.median, ratios)


def _row(name: str, rounds: int, scale: float) -> list[str]:
    allow_more_workers_than_cores()
    multiprocessing.set_start_method("fork", force=True)
    pipeline = PIPELINES[name]
    with tempfile.TemporaryDirectory() as folder:
        dataset = pipeline.make(max(4, round(pipeline.items * scale)), Path(folder))
        seconds, *ratios = _ratios(pipeline, dataset, _FRONTS[:2], rounds)
        # The service comes last, because importing torchdata makes every later fork slower.
        ratios.append(_ratios(pipeline, dataset, _FRONTS[2:], rounds)[1])
    installed = ratios[1] >= min(pipeline.target, _LEAST_UNDER_INSTALL)
    outcome = "pass" if installed and min(ratios[0], ratios[2]) >= pipeline.target else "miss"
    return [f"`{name}`", f"{1000 * seconds:,.0f}", *(f"{r:.2f}" for r in (*ratios, pipeline.target)), outcome]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real", description=__doc__)
    names = {"nargs": "+", "choices": list(PIPELINES), "metavar": "NAME"}
    parser.add_argument("--pipelines", **names, default=list(PIPELINES), help=" ".join(PIPELINES))
    parser.add_argument("--rounds", type=int, default=5, help="timed epochs of each loader (default: 5)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of items")
    options = parser.parse_args(argv)
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")
    rows = []
    for name in options.pipelines:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(_row, name, options.rounds, options.scale).result())
    print(table(["Pipeline", "Torch's epoch, ms", *_FRONTS, "Target", "Outcome"], rows))


if __name__ == "__main__":
    main()
