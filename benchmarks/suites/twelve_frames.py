"""Twelve evenly spread frames of each of 48 videos, in one process, beside torchcodec.

Both decode on one thread and read the same frames, which is checked. They take turns, and a figure is the
median of the turns' ratios. Targets: 1.2 times torchcodec's speed, and 1.0 with our scan counted. torchcodec
needs FFmpeg's shared libraries, such as those of Debian's package `ffmpeg`.
"""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import av
import torch

from benchmarks.benchmark import Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded
from benchmarks.loaders import PEERS_FOLDER
from benchmarks.options import TURNS, Option, at_least
from benchmarks.runner.results import Results
from benchmarks.videos import write_videos
from torchdata_ext import VideoFrames

FRAMES, KEYFRAME_INTERVAL, WANTED = 300, 60, 12
TARGETS = {"reading": 1.2, "scan and reading": 1.0}
MOST_DIFFERENCE = 2  # mean, of 255: two FFmpegs round colours differently. Neighbouring frames differ by 30
SEEK_MODES = ("exact", "approximate")  # torchcodec's default, which scans the file, and its faster mode
Readers = dict[str, Callable[[str], torch.Tensor]]  # by seek mode


def torchcodec_readers() -> tuple[Readers, str]:
    """With a sentence that gives its version, or says why there are none."""
    sys.path.append(str(PEERS_FOLDER))
    try:
        import torchcodec.decoders
    except ImportError:
        return {}, "torchcodec is not installed; `make bench` installs it."
    except (RuntimeError, OSError):
        return {}, "torchcodec cannot load FFmpeg's shared libraries; `apt install ffmpeg` installs them."
    readers = {mode: partial(read_with_torchcodec, torchcodec, mode) for mode in SEEK_MODES}
    return (
        readers,
        f"The peer is torchcodec {torchcodec.__version__} on FFmpeg {torchcodec.ffmpeg_major_version}.",
    )


def read_with_torchcodec(torchcodec: Any, seek_mode: str, path: str) -> torch.Tensor:
    decoder = torchcodec.decoders.VideoDecoder(path, num_ffmpeg_threads=1, seek_mode=seek_mode)
    middles = [(2 * part + 1) * len(decoder) // (2 * WANTED) for part in range(WANTED)]
    return decoder.get_frames_at(middles).data


def cpu_s() -> float:
    """Of this process and of those that have ended, such as the scan's."""
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def one_turn(paths: list[str], peers: Readers) -> dict[str, float]:
    """CPU seconds by name. The readers take turns video by video, so a drift in speed hits all alike."""
    start = cpu_s()
    dataset = VideoFrames(paths, num_frames=WANTED)
    spent = {"scan": cpu_s() - start, "ours": 0.0} | dict.fromkeys(peers, 0.0)
    for video, path in enumerate(paths):
        readers = [("ours", dataset.__getitem__, video), *((name, peers[name], path) for name in peers)]
        clips = {}
        for name, read, argument in readers[:: 1 if video % 2 else -1]:
            start = cpu_s()
            clips[name] = read(argument)
            spent[name] += cpu_s() - start
        for name in peers:
            if (clips[name].float() - clips["ours"]).abs().mean() > MOST_DIFFERENCE:
                raise RuntimeError(f"torchcodec ({name}) and VideoFrames read different frames of {path}")
    return spent


def _measure(paths: list[str], turns: int, with_peers: bool) -> Figures:
    torch.set_num_threads(1)
    peers, text = torchcodec_readers() if with_peers else ({}, "")
    one_turn(paths[:2], peers)  # to warm up
    spent = [one_turn(paths, peers) for _ in range(turns)]
    figures: Figures = {
        f"{name}.ms": 1000 * median(turn[name] for turn in spent) / len(paths) for name in spent[0]
    }
    figures["speed"] = 1000 / figures["ours.ms"]
    for mode in peers:
        reading = [turn[mode] / turn["ours"] for turn in spent]
        with_scan = [turn[mode] / (turn["ours"] + turn["scan"]) for turn in spent]
        for what, ratios in zip(TARGETS, (reading, with_scan), strict=True):
            figures[f"{mode}.{what}"] = [min(ratios), median(ratios), max(ratios)]
    return figures | {"text": f"PyAV {av.__version__} on FFmpeg {av.ffmpeg_version_info}. {text}"}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    paths = write_videos(scratch.folder(), options.videos, FRAMES, KEYFRAME_INTERVAL)
    case = Case("VideoFrames", partial(_measure, paths, options.turns, not options.ours))
    columns = [Column("Reading, ms", "ours.ms", ".1f"), Column("Scan, ms", "scan.ms", ".1f")]
    for mode in SEEK_MODES:
        columns.append(Column(f"torchcodec {mode}, ms", f"{mode}.ms", ".1f"))
        columns += [Column(f"Ours over it: {what}", f"{mode}.{what}", ".2f") for what in TARGETS]
    note = "CPU time for a video. Our speed over torchcodec's is given as lowest / median / highest."
    yield Table(f"Twelve frames of {options.videos} videos", [case], columns, note, heading="Reader")


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    for what, target in TARGETS.items():
        _, ratio, _ = medians.get("VideoFrames", {}).get(f"{SEEK_MODES[0]}.{what}", [None] * 3)
        yield bounded(f"{what}: speed, ours / torchcodec", ratio, at_least=target)


BENCHMARK = Benchmark(
    _tables, [Option("--videos", "how many", 48, type=at_least(1)), TURNS], verdicts=_verdicts
)
