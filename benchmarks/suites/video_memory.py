"""Twelve frames of each of 3,000 videos, for ten epochs: does memory stay flat?

The workers live through all epochs, and are never replaced for their growth, so a leak would add up.
Target: no later epoch ends more than 16 MiB above the first.
"""

import statistics
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded
from benchmarks.footprint import own_bytes, processes
from benchmarks.options import EPOCHS, Option, at_least
from benchmarks.runner.results import Results
from benchmarks.videos import HEIGHT, LEVEL_TOLERANCE_MIB, WIDTH, write_videos
from torchdata_ext import DataLoader, VideoFrames

FRAMES, WANTED, SIZE = 24, 12, 112
SMALL_SHAPE, SMALL_SIZE = (48, 64), 32
BATCH, WORKERS = 8, 2
READINGS_PER_EPOCH = 10
COLUMNS = [
    Column("Scan, s", "scan_s", ".1f"),
    Column("Scan, MiB", "scan_mib"),
    Column("Seconds, by epoch", "seconds", ".1f"),
    Column("MiB: median", "median_mib"),
    Column("Largest", "largest_mib"),
    Column("After it", "after_mib", ".1f"),
    Column("Descriptors after it", "descriptors"),
]


def memory_mib() -> float:
    return sum(map(own_bytes, processes())) / MIB


def run(paths: list[str], epochs: int, size: int) -> Figures:
    baseline, start = memory_mib(), time.perf_counter()
    dataset = VideoFrames(paths, num_frames=WANTED, random_frames=True, size=size, labels=range(len(paths)))
    figures = {"scan_s": time.perf_counter() - start, "scan_mib": memory_mib() - baseline}
    loader = DataLoader(
        dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True, worker_memory_limit=None
    )
    by_epoch, every = defaultdict(list), max(1, len(loader) // READINGS_PER_EPOCH)
    for epoch in range(1, epochs + 1):
        start, seen, during = time.perf_counter(), [], []
        for step, (_, videos) in enumerate(loader):
            seen += videos.tolist()
            if step % every == every // 2:
                during.append(memory_mib() - baseline)
        if sorted(seen) != list(range(len(paths))):
            raise RuntimeError(f"epoch {epoch} did not give each video once")
        by_epoch["seconds"].append(time.perf_counter() - start)
        by_epoch["median_mib"].append(statistics.median(during))
        by_epoch["largest_mib"].append(max(during))
        by_epoch["after_mib"].append(memory_mib() - baseline)
        by_epoch["descriptors"].append(sum(process.num_fds() for process in processes()))
    loader.shutdown()
    speed = len(paths) / statistics.median(by_epoch["seconds"])
    return {**figures, **by_epoch, "speed": speed, "peak_mib": max(by_epoch["largest_mib"])}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    shape, size = (SMALL_SHAPE, SMALL_SIZE) if options.small else ((HEIGHT, WIDTH), SIZE)
    paths = write_videos(scratch.folder(), options.videos, FRAMES, shape=shape)
    title = f"{options.videos:,} videos of {FRAMES} frames at {shape[1]}x{shape[0]}"
    case = Case("DataLoader", partial(run, paths, options.epochs, size))
    yield Table(title, [case], COLUMNS, f"Batches of {BATCH}, {WORKERS} workers.")


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    for label, figures in medians.items():
        first, *later = figures["after_mib"]
        yield bounded(
            f"{label}: MiB of growth after epoch 1", max(later) - first, at_most=LEVEL_TOLERANCE_MIB
        )


BENCHMARK = Benchmark(
    _tables,
    [
        Option("--videos", "how many", 3000, type=at_least(1)),
        Option("--small", "frames of 64x48, for a quicker run", False, action="store_true"),
        EPOCHS,
    ],
    verdicts=_verdicts,
)
