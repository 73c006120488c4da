"""Feeding a CUDA device: samples a second, with and without a training step. Markdown goes to stdout.

The loaders take turns, an epoch at a time, with persistent workers. The first epoch of each only warms up.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import torchdata_ext
from benchmarks.report import table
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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--workers", type=int, default=8, help="default: 8")
    parser.add_argument("--rounds", type=int, default=3, help="timed epochs of each loader (default: 3)")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    dataset = replace(WORKLOADS["images"], items=12_800)
    shared = {"shuffle": True, "num_workers": options.workers, "persistent_workers": True}
    loaders = {name: cls(dataset, 128, **shared, **more) for name, (cls, more) in _LOADERS.items()}
    rows = {name: [name] for name in loaders}
    for step in (torch.sum, _training_step()):
        rounds = [[_rate(one, step) for one in loaders.values()] for _ in range(1 + options.rounds)]
        for row, rates in zip(rows.values(), zip(*rounds[1:], strict=True), strict=True):
            row.append(f"{statistics.median(rates):,.0f}")
    print(table(["Loader", "No step", "ResNet-18"], list(rows.values())))


if __name__ == "__main__":
    main()
