"""Shuffled frames of 8 long videos and of 300 short ones: epoch times and memory.

Targets: epochs 2 to 10 take at most 5% longer than epoch 1, memory is level, and the 8 videos load faster
than with a dataset that opens the file for each frame under torch's DataLoader.

A shared machine's speed drifts by more than 5%. So after each batch the calling process decodes one fixed
frame with PyAV alone, and epochs are compared both by the clock and in units of that frame's CPU time.
"""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import av
import numpy as np
import torch

from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded
from benchmarks.consumer import closing
from benchmarks.footprint import processes
from benchmarks.options import EPOCHS, SCALE, selection
from benchmarks.runner.results import Results
from benchmarks.videos import FPS, HEIGHT, KEYFRAME_INTERVAL, LEVEL_TOLERANCE_MIB, WIDTH, write_videos
from torchdata_ext import DataLoader2, MemoryAwareReadingService, VideoFrames, from_dataset

FRAMES_PER_VIDEO = {8: 300, 300: 8}  # by the number of videos
BATCH, WORKERS = 32, 2
EPOCH_TOLERANCE = 1.05
LOADERS = {
    "ours": "VideoFrames, MemoryAwareReadingService",
    "torch": "VideoFrames, torch's DataLoader",
    "reopen": "open per frame, torch's DataLoader",
}
COLUMNS = [
    Column("Set-up, s", "setup_s", ".2f"),
    Column("Frames/s after epoch 1", "speed"),
    Column("Epochs, s", "epoch_s", ".1f"),
    Column("Paced, s", "paced_s", ".1f"),
    Column("MiB after each", "mib"),
]


class OpenPerFrame(torch.utils.data.Dataset):
    """The usual fork-safe dataset: open, seek, decode up to the frame, close. Right for these files only."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        with av.open(paths[0]) as container:
            self.frames = container.streams.video[0].frames

    def __len__(self) -> int:
        return len(self.paths) * self.frames

    def __getitem__(self, index: int) -> torch.Tensor:
        video, number = divmod(index, self.frames)
        with av.open(self.paths[video]) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1  # faster here than PyAV's default
            pts = stream.start_time + round(number / FPS / stream.time_base)
            container.seek(pts, stream=stream)
            frame = next(frame for frame in container.decode(stream) if frame.pts >= pts)
            return torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)


def make_loader(name: str, dataset: Any) -> Any:
    if name != "ours":
        return torch.utils.data.DataLoader(
            dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True
        )
    pipe = from_dataset(dataset).shuffle().sharding_filter().batch(BATCH).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(WORKERS, mode="pooled"))


def memory_mib() -> float:
    """Of this process and its workers: PSS, or USS where the system has none."""
    readings = [process.memory_full_info() for process in processes()]
    return sum(getattr(reading, "pss", reading.uss) for reading in readings) / MIB


def pace_s(control: OpenPerFrame) -> float:
    start = time.thread_time()
    control[min(len(control), KEYFRAME_INTERVAL) // 2]
    return time.thread_time() - start


def run(name: str, paths: list[str], epochs: int) -> Figures:
    torch.manual_seed(0)
    control = OpenPerFrame(paths[:1])
    baseline, start = memory_mib(), time.perf_counter()
    dataset = OpenPerFrame(paths) if name == "reopen" else VideoFrames(paths)
    setup_s, epoch_s, pace, mib = time.perf_counter() - start, [], [], []
    with closing(make_loader(name, dataset)) as loader:
        for _ in range(epochs):
            start = time.perf_counter()
            sizes, paces = zip(*((len(batch), pace_s(control)) for batch in loader), strict=True)
            pace.append(statistics.mean(paces))
            epoch_s.append(time.perf_counter() - start)
            mib.append(memory_mib() - baseline)
            if sum(sizes) != len(dataset):
                raise RuntimeError(f"{name} gave {sum(sizes)} frames of {len(dataset)}")
    return {
        "setup_s": setup_s,
        "speed": len(dataset) / statistics.median(epoch_s[1:]),
        "epoch_s": epoch_s,
        "paced_s": (np.divide(epoch_s, pace) * pace[0]).tolist(),
        "mib": mib,
        "peak_mib": max(mib),
    }


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    for videos in options.videos:
        frames = max(1, round(FRAMES_PER_VIDEO[videos] * options.scale))
        paths = write_videos(scratch.folder(), videos, frames)
        cases = [
            Case(name, partial(run, name, paths, options.epochs), name != "reopen", about=LOADERS[name])
            for name in options.loaders
        ]
        # One process at a time, since a waiting one would take a part of the libraries' PSS.
        yield Table(f"{videos} videos", cases, COLUMNS, f"{videos * frames:,} frames.", side_by_side=1)


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    if not (ours := medians.get("ours")):
        return
    growth = max(ours["mib"][1:]) - ours["mib"][0]
    yield bounded(f"{title}: MiB of growth after epoch 1", growth, at_most=LEVEL_TOLERANCE_MIB)
    for figure, basis in {"epoch_s": "by the clock", "paced_s": "paced"}.items():
        first, *later = ours[figure]
        yield bounded(
            f"{title}: slowest later epoch / the first, {basis}", max(later) / first, at_most=EPOCH_TOLERANCE
        )
    if title == "8 videos" and "reopen" in medians:
        yield bounded(
            f"{title}: speed, ours / reopen", ours["speed"] / medians["reopen"]["speed"], at_least=1
        )


BENCHMARK = Benchmark(
    _tables,
    [
        selection("--videos", "any of", FRAMES_PER_VIDEO, type=int),
        selection("--loaders", "any of", LOADERS, default=["ours", "reopen"]),
        *(EPOCHS, SCALE),
    ],
    defaults={"rounds": 3},
    verdicts=_verdicts,
    introduction=f"H.264, {WIDTH}x{HEIGHT}; batches of {BATCH}, {WORKERS} workers; PyAV {av.__version__}.",
)
