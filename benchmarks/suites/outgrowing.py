"""Data that outgrows memory: the block shuffle and what it costs a model, the disk cache, and saved records.

The files go into --folder, which must be on a disk. `second_epoch` has the same shuffle in a small memory.
"""

import itertools
import multiprocessing
import os
import tempfile
import time
import tracemalloc
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils import data

from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded
from benchmarks.consumer import closing
from benchmarks.options import SCALE, TURNS, Option, folder, selection
from benchmarks.pipelines import PIPELINES
from benchmarks.runner.results import Results
from benchmarks.turns import median_ratio, take_turns
from torchdata_ext import (
    BlockShuffleSampler,
    CachedDataset,
    DataLoader,
    MemmapArray,
    SharedList,
    from_dataset,
)

_WORKERS, _ROW_BYTES, _FULL = 2, 16 << 10, "full shuffle"
Cut = tuple[int, int, bool] | None  # block_size, window and ordered; None is a full shuffle


def _label(cut: Cut) -> str:
    return _FULL if cut is None else f"blocks of {cut[0]}, window {cut[1]}{', ordered' if cut[2] else ''}"


def _sampler(dataset: Any, cut: Cut) -> Any:
    return data.RandomSampler(dataset) if cut is None else BlockShuffleSampler(dataset, *cut)


def _first_items(front: str, dataset: Any, cut: Cut, count: int, batch_size: int) -> Any:
    """A loader of the first `count` items of an epoch."""
    if front != "service":
        indices = list(itertools.islice(_sampler(dataset, cut), count))
        cls = data.DataLoader if front == "torch" else DataLoader
        return cls(dataset, batch_size, sampler=indices, num_workers=_WORKERS)
    from torchdata_ext import DataLoader2, MemoryAwareReadingService

    pipe = from_dataset(dataset).shuffle() if cut is None else from_dataset(dataset).block_shuffle(*cut)
    pipe = pipe.header(count).sharding_filter().batch(batch_size).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(_WORKERS))


def _speed(loader: Any, count: int) -> float:
    with closing(loader):
        start = time.perf_counter()
        if (given := sum(map(len, loader))) != count:
            raise RuntimeError(f"the loader gave {given} items of {count}")
        return count / (time.perf_counter() - start)


# ---- rows of a file that is not in the page cache


def _read_rows(path: Path, front: str, cut: Cut, count: int) -> Figures:
    loader = _first_items(front, MemmapArray(path, "uint8", (-1, _ROW_BYTES)), cut, count, 64)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.disk_io_counters().read_bytes
    speed = _speed(loader, count)
    read = psutil.disk_io_counters().read_bytes - before
    return {"speed": speed, "read_mib": read / MIB, "read_share": read / (count * _ROW_BYTES)}


def _rows(options: Namespace, directory: Path) -> Table:
    mib, count = max(1, round(1800 * options.scale)), max(1, round(16384 * options.scale))
    with (path := directory / "rows").open("wb") as file:
        file.writelines(itertools.repeat(np.random.default_rng(0).bytes(MIB), mib))
        file.flush()
        os.fsync(file.fileno())
    runs = itertools.product(("DataLoader", "service", "torch"), (None, (256, 32, False)))
    cases = [Case(f"{by}, {_label(cut)}", partial(_read_rows, path, by, cut, count)) for by, cut in runs]
    columns = [Column("Rows/s", "speed"), Column("MiB read", "read_mib")]
    note = f"{count:,} rows of 16 KiB from a file of {mib:,} MiB that is not in the page cache."
    return Table("Rows", cases, columns, note, reference=cases[0].label)


# ---- frames of videos


def _read_frames(paths: list[str], cut: Cut) -> Figures:
    from torchdata_ext import VideoFrames

    frames = VideoFrames(paths)
    count = min(len(frames), 1920)
    return {"speed": _speed(_first_items("DataLoader", frames, cut, count, 32), count)}


def _frames(options: Namespace, directory: Path) -> Table:
    from benchmarks.videos import write_videos

    paths = write_videos(directory, 16, max(2, round(300 * options.scale)))
    cuts = None, (60, 8, True), (60, 32, True), (60, 8, False)
    cases = [Case(_label(cut), partial(_read_frames, paths, cut)) for cut in cuts]
    note = "Up to 1,920 frames of 16 H.264 videos, of which 8 stay open."
    return Table("Frames", cases, [Column("Frames/s", "speed")], note, "Order", _FULL)


# ---- what the weaker shuffle costs a model


def _accuracy(items: int, classes: int, cut: Cut, is_sorted: bool, seed: int) -> float:
    """Each class is four overlapping clusters in 32 dimensions. The rate of learning falls to nothing."""
    torch.manual_seed(seed)
    centres = torch.randn(classes, 4, 32) * 0.7

    def examples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        labels = torch.arange(count) * classes // count
        return centres[labels, torch.randint(4, (count,))] + torch.randn(count, 32), labels

    (inputs, labels), (held_out, answers) = examples(items), examples(10_000)
    stored = torch.arange(items) if is_sorted else torch.randperm(items)
    model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, classes))
    optimizer, sampler = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), _sampler(range(items), cut)
    batches = stored[[index for _ in range(3) for index in sampler]].split(128)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / len(batches))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return 100 * (model(held_out).argmax(1) == answers).float().mean().item()


def _train(items: int, cut: Cut, is_sorted: bool) -> Figures:
    torch.set_num_threads(1)
    found = {n: [_accuracy(items, n, cut, is_sorted, seed) for seed in range(3)] for n in (10, 100)}
    return {str(n): f"{mean(each):.1f} ({min(each):.1f} to {max(each):.1f})" for n, each in found.items()}


def _model(options: Namespace, directory: Path) -> Table:
    items = max(100, round(102_400 * options.scale))
    cuts = None, (32, 256, False), (256, 32, False), (256, 8, False)
    cases = [Case(_label(cut), partial(_train, items, cut, True)) for cut in cuts]
    cases.append(Case(f"{_label(cuts[2])}, stored shuffled", partial(_train, items, cuts[2], False)))
    columns = [Column(f"Accuracy with {classes} classes, %", str(classes)) for classes in (10, 100)]
    note = f"A perceptron after three epochs over {items:,} items that are sorted by class; three seeds."
    return Table("A small model", cases, columns, note, "Order")


# ---- a billion indices


def _start(length: int) -> Figures:
    def first_index() -> float:
        start = time.perf_counter()
        next(iter(BlockShuffleSampler(range(length))))
        return time.perf_counter() - start

    seconds, start = first_index(), time.perf_counter()
    count = sum(1 for _ in itertools.islice(BlockShuffleSampler(range(length)), 10**6))
    speed = count / (time.perf_counter() - start)
    tracemalloc.start()
    first_index()
    return {"first_ms": 1000 * seconds, "speed": speed, "mib": tracemalloc.get_traced_memory()[1] / MIB}


def _indices(options: Namespace, directory: Path) -> Table:
    cases = [Case(f"{length:,}", partial(_start, length)) for length in (10**6, 250 * 10**6, 10**9)]
    columns = [Column("First index, ms", "first_ms", ".1f"), Column("MiB", "mib", ".1f")]
    return Table("The sampler alone", cases, [*columns, Column("Indices/s", "speed")], heading="Items")


# ---- the cache


class _Augmented(data.Dataset):
    def __init__(self, images: Any, transform: Any) -> None:
        self.images, self.transform = images, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        image, label = self.images[index]
        return self.transform(image), label


def _epoch_s(loader: Any) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def _cached_epochs(directory: Path, items: int, turns: int) -> Figures:
    from torchvision.datasets import ImageFolder

    multiprocessing.set_start_method("fork", force=True)
    whole = PIPELINES["imagefolder"].make(items, Path(tempfile.mkdtemp(dir=directory)))
    loaders = {"torch": data.DataLoader(whole, 32, True, num_workers=_WORKERS)}
    loaders["uncached"] = DataLoader(whole, 32, True, num_workers=_WORKERS)
    for name, place in {"memory": None, "disk": tempfile.mkdtemp(dir=directory)}.items():
        cached = CachedDataset(ImageFolder(whole.root), "8GiB", place)
        loaders[name] = DataLoader(_Augmented(cached, whole.transform), 32, True, num_workers=_WORKERS)
    _epoch_s(loaders["torch"])  # it brings the files and the libraries into memory
    seconds = take_turns({name: partial(_epoch_s, one) for name, one in loaders.items()}, turns + 1, False)
    figures = {name: median_ratio(seconds["torch"][1:], each[1:]) for name, each in seconds.items()}
    return figures | {
        "ms": 1000 * median(seconds["torch"]),
        "filling": seconds["torch"][0] / seconds["disk"][0],
    }


def _cache(options: Namespace, directory: Path) -> Table:
    items = max(4, round(PIPELINES["imagefolder"].items * options.scale))
    names = {
        "uncached": "No cache",
        "filling": "Filling a folder",
        "disk": "From it",
        "memory": "From memory",
    }
    columns = [
        Column("Torch's epoch, ms", "ms"),
        *(Column(text, name, ".2f") for name, text in names.items()),
    ]
    case = Case("imagefolder", partial(_cached_epochs, directory, items, options.turns))
    return Table("Cached decoding", [case], columns, "`DataLoader`'s speed, as times torch's.", "Pipeline")


# ---- saved records


def _record(index: int) -> dict[str, Any]:
    return {
        "path": f"train/{index % 1000:04}/{index:08}.jpg",
        "label": index % 1000,
        "box": [index, 4, 64, 64],
    }


def _pss() -> int:
    return psutil.Process().memory_full_info().pss


def _two_ranks(path: Path, count: int, opens: bool) -> Figures:
    context = multiprocessing.get_context("fork")
    together, results = context.Barrier(2), context.SimpleQueue()

    def rank() -> None:
        together.wait()
        before, start = _pss(), time.perf_counter()
        records = SharedList.open(path) if opens else SharedList(map(_record, range(count)))
        seconds = time.perf_counter() - start
        sum(record["label"] for record in records)
        together.wait()
        results.put((seconds, _pss() - before))
        together.wait()

    ranks = [context.Process(target=rank) for _ in range(2)]
    for process in ranks:
        process.start()
    seconds, sizes = zip(*(results.get() for _ in ranks), strict=True)
    for process in ranks:
        process.join()
    return {"start_ms": 1000 * max(seconds), "mib": sum(sizes) / MIB}


def _records(options: Namespace, directory: Path) -> Table:
    count, path = max(1, round(500_000 * options.scale)), directory / "records"
    SharedList(map(_record, range(count))).save(path)
    ways = {"each builds a SharedList": False, "both open one file": True}
    cases = [Case(label, partial(_two_ranks, path, count, opens)) for label, opens in ways.items()]
    columns = [Column("Start, ms", "start_ms", ",.1f"), Column("MiB of both, after reading all", "mib")]
    note = f"{count:,} records, which take {path.stat().st_size / MIB:.0f} MiB."
    return Table("Two ranks", cases, columns, note, "Records", side_by_side=1)


_PARTS = {part.__name__[1:]: part for part in (_rows, _frames, _model, _indices, _cache, _records)}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    return (_PARTS[name](options, scratch.folder(options.folder)) for name in options.parts)


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    for label, row in medians.items():
        full = medians.get(label.partition("blocks")[0] + _FULL)
        if title == "Rows" and full:
            yield bounded(f"Rows, {label}: speed / full shuffle", row["speed"] / full["speed"], at_least=2)
            yield bounded(f"Rows, {label}: bytes read / the rows'", row["read_share"], at_most=1.3)
        elif title == "Frames" and full and label == _label((60, 8, True)):
            yield bounded(f"Frames, {label}: speed / full shuffle", row["speed"] / full["speed"], at_least=3)
        elif title == "Cached decoding":
            yield bounded("Cached decoding: speed from a folder / torch", row["disk"], at_least=1.5)


BENCHMARK = Benchmark(
    _tables,
    [
        selection("--parts", "any of", _PARTS),
        Option("--folder", "for the files, in place of the temporary folder", type=folder),
        *(TURNS, SCALE),
    ],
    verdicts=_verdicts,
)
