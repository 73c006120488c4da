"""Real pipelines with default arguments: torch's time for an epoch over ours.

Each pipeline gets a fresh process, in which the loaders take turns, an epoch at a time. An epoch's start
and end are timed with it. The first epoch of each loader only warms up.
"""

import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torchdata_ext
from benchmarks import fronts
from benchmarks.benchmark import Benchmark, Case, Column, Figures, Rise, Scratch, Table, Verdict, bounded
from benchmarks.fronts import OUR_FRONTS
from benchmarks.options import SCALE, SERVICE, TURNS, WORKERS, selection
from benchmarks.pipelines import PIPELINES, Pipeline
from benchmarks.runner.results import Results
from benchmarks.turns import median_ratio, take_turns

_LEAST_UNDER_INSTALL = 0.95


def _epoch(front: str, loader: Any) -> tuple[float, float]:
    """When it started, and when it ended."""
    with torchdata_ext.install() if front == "install()" else nullcontext():
        start = time.monotonic()
        count = sum(1 for _ in loader)
        end = time.monotonic()
        if count != len(loader):
            raise RuntimeError(f"an epoch had {count} batches instead of {len(loader)}")
    return start, end


def race(pipeline: Pipeline, dataset: Any, names: list[str], turns: int, **arguments: Any) -> Figures:
    """Let these fronts take turns. Each of ours gets a ratio if "torch" is among them."""
    settings = pipeline.batch_size, pipeline.workers, pipeline.shuffle, pipeline.collate
    loaders = {name: fronts.build(name, dataset, *settings, **arguments) for name in names}
    built_at = time.monotonic()
    epochs = take_turns({name: partial(_epoch, name, loader) for name, loader in loaders.items()}, turns)
    seconds = {name: [end - start for start, end in each] for name, each in epochs.items()}
    figures: Figures = {f"{name}.ms": 1000 * median(each) for name, each in seconds.items()}
    for name in [name for name in names if name != "torch"]:
        figures[f"{name}.speed"] = len(dataset) / median(seconds[name])
        figures[f"{name}.peak_mib"] = Rise(built_at, epochs[name])
        if "torch" in names:
            figures[f"{name}.ratio"] = median_ratio(seconds["torch"], seconds[name])
    return figures


def _measure(name: str, options: Namespace, folder: Path) -> Figures:
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")
    multiprocessing.set_start_method("fork", force=True)
    pipeline = PIPELINES[name]
    if options.workers is not None:
        pipeline = pipeline._replace(workers=options.workers)
    items = max(4, round(pipeline.items * options.scale))
    dataset = pipeline.make(items, Path(tempfile.mkdtemp(dir=folder)))
    figures: Figures = {}
    # The service comes last, because importing torchdata makes every later fork slower.
    for group in (["DataLoader", "install()"], ["service"]):
        if chosen := [front for front in group if front in options.fronts]:
            names = chosen if options.ours else ["torch", *chosen]
            figures = race(pipeline, dataset, names, options.turns, **dict(options.service)) | figures
    return figures


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    cases = [Case(name, partial(_measure, name, options, scratch.folder())) for name in options.pipelines]
    if options.ours:
        columns = [Column(f"{front}: an epoch, ms", f"{front}.ms") for front in options.fronts]
    else:
        columns = [Column("Torch's epoch, ms", "torch.ms")]
        columns += [Column(front, f"{front}.ratio", ".2f") for front in options.fronts]
    note = f"{', '.join(options.fronts)}{'' if options.ours else ', in turns with torch'}."
    yield Table("Real pipelines", cases, columns, note, heading="Pipeline")


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    for name in filter(PIPELINES.__contains__, medians):
        for front in OUR_FRONTS:
            target = PIPELINES[name].target
            if front == "install()":
                target = min(target, _LEAST_UNDER_INSTALL)
            if value := medians[name].get(f"{front}.ratio"):
                yield bounded(f"`{name}`: speed, {front} / torch", value, at_least=target)


BENCHMARK = Benchmark(
    _tables,
    [
        selection("--pipelines", "any of", PIPELINES),
        selection("--fronts", "any of", OUR_FRONTS),
        *(TURNS, SCALE, WORKERS, SERVICE),
    ],
    verdicts=_verdicts,
)
