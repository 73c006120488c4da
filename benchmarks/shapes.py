"""Shapes of work on which a loader easily loses. Each function gives what `races.race` opens a loader by."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from benchmarks import races
from benchmarks.pipelines import PIPELINES
from benchmarks.workloads import WORKLOADS

Opened = Callable[[str], Any]


class _Made(Dataset):
    def __init__(self, make: Callable[[int], Any], items: float) -> None:
        self.make, self.items = make, max(1, round(items))

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


def _loader(dataset: Any, batch_size: int, workers: int = 2, **arguments: Any) -> Opened:
    return partial(races.of_dataset, dataset=dataset, batch_size=batch_size, num_workers=workers, **arguments)


def _numbers(items: float) -> Any:
    from torchdata.datapipes.iter import IterableWrapper

    return IterableWrapper(range(16 * max(1, round(items / 16))))


def workload(name: str, batches: int, scale: float, folder: Path) -> Opened:
    work = WORKLOADS[name]
    work = replace(work, items=work.batch_size * max(1, round(batches * scale)))
    return _loader(work, work.batch_size, work.workers, shuffle=True, persistent_workers=True)


def many_parts(scale: float, folder: Path) -> Opened:
    parts = [TensorDataset(torch.full((1, 8), float(number))) for number in range(round(50_000 * scale))]
    return _loader(ConcatDataset(parts), 64, shuffle=True)


def tiny_compose(scale: float, folder: Path) -> Opened:
    from torchvision.transforms import v2

    steps = v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True)])
    return _loader(_Made(lambda index: steps(torch.full((3, 16, 16), index, dtype=torch.uint8)), 64), 8)


def _slow_first(seconds: float, index: int) -> int:
    time.sleep(seconds if index == 0 else seconds / 40)
    return index


def out_of_order(scale: float, folder: Path) -> Opened:
    return _loader(_Made(partial(_slow_first, 2 * scale), 40), 1, in_order=False)


class _SlowToOpen(_Made):
    is_open = False

    def __getitem__(self, index: int) -> Any:
        if not self.is_open:
            time.sleep(self.items / 256)
            self.is_open = True
        return self.make(index)


def slow_to_open(scale: float, folder: Path) -> Opened:
    return _loader(_SlowToOpen(partial(np.full, 1024), 512 * scale), 16, 4)


def _cloud(index: int) -> torch.Tensor:
    time.sleep(0.005)
    return torch.full((15_000 + index * 7919 % 10_000, 4), float(index))


def joined_clouds(scale: float, folder: Path) -> Opened:
    return _loader(_Made(_cloud, 2400 * scale), 16, 10, shuffle=True, collate_fn=torch.cat)


def _large_item(index: int) -> torch.Tensor:
    return torch.full((3, 512, 512), float(index))


def large_before_sharding(scale: float, folder: Path) -> Opened:
    def pipe() -> Any:
        return _numbers(400 * scale).map(_large_item).sharding_filter().batch(8).collate()

    return partial(races.of_graph, pipe=pipe, workers=2)


def _mapped(load: Callable[[int], Any], items: float, batch_size: int, workers: int) -> Opened:
    def pipe() -> Any:
        whole = batch_size * workers * max(1, round(items / batch_size / workers))
        return _numbers(whole).shuffle().sharding_filter().map(load).batch(batch_size).collate()

    return partial(races.of_graph, pipe=pipe, workers=workers)


def segmentation(scale: float, folder: Path) -> Opened:
    work = WORKLOADS["segmentation"]
    return _mapped(work.load, work.items * scale, work.batch_size, work.workers)


def albumentations(scale: float, folder: Path) -> Opened:
    return _mapped(PIPELINES["albumentations"].make(6144, folder).__getitem__, 6144 * min(1, scale), 128, 2)


def _is_held_out(pair: Any) -> int:
    return int(Path(pair[0][0]).stem) % 5 == 0


def _decode(pair: Any) -> tuple[torch.Tensor, torch.Tensor]:
    from PIL import Image

    pixels, classes = (np.array(Image.open(stream)) for _, stream in pair)
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255, torch.from_numpy(classes).long()


class _Both:
    def __init__(self, *loaders: Any) -> None:
        self._loaders = loaders

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._loaders)


def image_and_mask_files(scale: float, folder: Path) -> Opened:
    from PIL import Image

    for kind, mode in {"images": "RGB", "masks": "L"}.items():
        (folder / kind).mkdir()
        for number in range(160 * max(1, round(4 * scale))):
            Image.new(mode, (256, 256), number % 200).save(folder / kind / f"{number:05}.png")

    def pipe(part: int) -> Any:
        from torchdata.datapipes.iter import FileLister

        images, masks = (FileLister(str(folder / kind)).open_files("b") for kind in ("images", "masks"))
        chosen = images.zip(masks).demux(2, _is_held_out)[part]
        return chosen.sharding_filter().map(_decode).shuffle(buffer_size=100).batch(8).collate()

    @contextmanager
    def opened(name: str) -> Iterator[_Both]:
        with (
            races.of_graph(name, partial(pipe, 0), 4) as one,
            races.of_graph(name, partial(pipe, 1), 4) as two,
        ):
            yield _Both(one, two)

    return opened
