"""Pacing, graphs beside torchdata's service, and shapes of work on which a loader easily loses."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import races, shapes
from benchmarks.benchmark import Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded, ratio
from benchmarks.options import SCALE, TURNS, selection
from benchmarks.runner.results import Results


class Shape(NamedTuple):
    make: Callable[[float, Path], shapes.Opened]
    names: tuple[str, ...]  # the first is the loader that the others replace
    speed: float = 1.0  # at least, over the first's
    peak: float | None = None  # at most, over that of the first's first epoch
    wait_p95: float | None = None  # at most, over the first's
    wait_share: float | None = None  # at most
    step_s: float = 0.0
    epochs: int = 1
    is_long: bool = False  # it gets one turn


_DEFAULT, _INSTALLED, _SERVICE = ("torch", "default"), ("torch", "install()"), ("stock", "service")
SHAPES = {
    "clips": Shape(
        partial(shapes.workload, "clips", 600), _DEFAULT, 0.97, 0.35, None, 0.06, 0.1, is_long=True
    ),
    "lidar": Shape(
        partial(shapes.workload, "lidar", 400), _DEFAULT, 0.97, None, 0.3, None, 0.02, is_long=True
    ),
    "many_parts": Shape(shapes.many_parts, races.OF_DATASETS, 0.9),
    "tiny_compose": Shape(shapes.tiny_compose, races.OF_DATASETS, 0.9),
    "out_of_order": Shape(shapes.out_of_order, _INSTALLED, 0.95, is_long=True),
    "slow_to_open": Shape(shapes.slow_to_open, races.OF_DATASETS, is_long=True),
    "joined_clouds": Shape(shapes.joined_clouds, _INSTALLED, 0.97, 0.8, step_s=0.01),
    "large_before_sharding": Shape(shapes.large_before_sharding, _SERVICE),
    "segmentation": Shape(shapes.segmentation, _SERVICE, peak=0.5, step_s=0.01, epochs=4, is_long=True),
    "image_and_mask_files": Shape(shapes.image_and_mask_files, _SERVICE, peak=0.5, epochs=3, is_long=True),
    "albumentations": Shape(shapes.albumentations, races.OF_GRAPHS, epochs=2),
}


def _measure(name: str, options: Namespace, folder: Path) -> Figures:
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1")
    shape = SHAPES[name]
    opened = shape.make(options.scale, Path(tempfile.mkdtemp(dir=folder)))
    names = shape.names[1:] if options.ours else shape.names
    return races.race(opened, names, 1 if shape.is_long else options.turns, shape.step_s, shape.epochs)


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    for name in options.shapes:
        names = SHAPES[name].names
        imports = ("torchdata_ext.dataloader2",) if "stock" in names else ("torchdata_ext.dataloader",)
        case = Case(name, partial(_measure, name, options, scratch.folder()), imports=imports)
        columns = [Column(f"Batches/s, {names[0]}", f"{names[0]}.speed", ",.1f")]
        columns += [Column(f"Speed, {one}", f"{one}.ratio", ".2f") for one in names[1:]]
        columns += [Column(f"MiB, {one}", f"{one}.peak_mib") for one in names]
        if SHAPES[name].epochs > 1:
            columns += [Column(f"MiB in the first epoch, {one}", f"{one}.first_peak_mib") for one in names]
        yield Table(f"`{name}`", [case], columns, heading="Shape", watches_memory=True)


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    for name, figures in medians.items():
        shape, theirs = SHAPES[name], SHAPES[name].names[0]
        for ours in shape.names[1:] if f"{theirs}.speed" in figures else ():
            yield bounded(
                f"{title}: speed, {ours} / {theirs}", figures[f"{ours}.ratio"], at_least=shape.speed
            )
            for what, most, figure, reference in (
                (f"peak, {ours} / {theirs}", shape.peak, "peak_mib", figures[f"{theirs}.first_peak_mib"]),
                (
                    f"p95 wait, {ours} / {theirs}",
                    shape.wait_p95,
                    "wait_p95_ms",
                    figures[f"{theirs}.wait_p95_ms"],
                ),
                (f"share of time the step waits, {ours}", shape.wait_share, "wait_share", 1),
            ):
                if most is not None:
                    yield bounded(
                        f"{title}: {what}", ratio(figures[f"{ours}.{figure}"], reference), at_most=most
                    )


BENCHMARK = Benchmark(
    _tables,
    [selection("--shapes", "any of", SHAPES), SCALE, TURNS],
    defaults={"turns": 3},
    verdicts=_verdicts,
)
