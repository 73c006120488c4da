"""Feeding a CUDA device: samples a second, with and without a training step.

The loaders take turns, an epoch at a time, with persistent workers. The first epoch of each only warms up.
"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

import torchdata_ext
from benchmarks.benchmark import Benchmark, CannotRun, Case, Column, Figures, Scratch, Table
from benchmarks.options import TURNS, WORKERS
from benchmarks.turns import take_turns
from benchmarks.workloads import WORKLOADS

_LOADERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "torch, `pin_memory=True`": (torch.utils.data.DataLoader, {"pin_memory": True}),
    "`DataLoader`": (torchdata_ext.DataLoader, {}),
    "`DataLoader`, `pin_memory=True`": (torchdata_ext.DataLoader, {"pin_memory": True}),
    '`DataLoader`, `device="cuda"`': (torchdata_ext.DataLoader, {"device": "cuda"}),
}


def _training_step() -> Callable[[torch.Tensor], Any]:
    from torchvision.models import resnet18

    model = resnet18().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step(images: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            model(images).mean().backward()
        optimizer.step()

    return step


def _rate(loader: Any, step: Callable[[torch.Tensor], Any]) -> float:
    start, total = time.perf_counter(), torch.zeros((), dtype=torch.int64, device="cuda")
    for batch in loader:
        images = batch["image"].cuda(non_blocking=True)
        total += images[:, -1, -1, -1].long().sum()  # each image is filled with its index
        step(images)
    items = len(loader.dataset)
    if total.item() != items * (items - 1) // 2:
        raise RuntimeError("the device got wrong images")
    return items / (time.perf_counter() - start)


def _measure(names: list[str], trains: bool, workers: int, turns: int) -> Figures:
    dataset = replace(WORKLOADS["images"], items=12_800)
    shared = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    step, players = _training_step() if trains else torch.sum, {}
    for name in names:
        cls, arguments = _LOADERS[name]
        players[name] = partial(_rate, cls(dataset, 128, **shared, **arguments), step)
    return {f"{name}.speed": median(rates) for name, rates in take_turns(players, turns).items()}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    if not torch.cuda.is_available():
        raise CannotRun("This benchmark needs a CUDA device.")
    names = [
        name for name, (cls, _) in _LOADERS.items() if cls is torchdata_ext.DataLoader or not options.ours
    ]
    cases = [
        Case(label, partial(_measure, names, trains, options.workers, options.turns))
        for label, trains in {"None": False, "ResNet-18": True}.items()
    ]
    yield Table("Samples a second", cases, [Column(name, f"{name}.speed") for name in names], heading="Step")


BENCHMARK = Benchmark(_tables, [WORKERS, TURNS], defaults={"workers": 8, "turns": 3})
