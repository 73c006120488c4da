"""Shuffled frames of 8 long videos and of 300 short ones: epoch times and memory. Markdown goes to stdout.

Targets: epochs 2 to 10 take at most 5% longer than epoch 1, memory is level, and the 8 videos load faster
than with a dataset that opens the file for each frame under torch's DataLoader. A miss is only reported.

A shared machine's speed drifts by more than 5%. So after each batch the calling process decodes one fixed
frame with PyAV alone, and epochs are compared both by the clock and in units of that frame's CPU time.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch

from benchmarks.video.files import FPS, HEIGHT, KEYFRAME_INTERVAL, WIDTH, write_videos
from benchmarks.video.memory import LEVEL_TOLERANCE_MIB, processes
from torchdata_ext.datapipes.video_frames import VideoFrames

FRAMES_PER_VIDEO = {8: 300, 300: 8}  # by the number of videos
BATCH, WORKERS = 32, 2
EPOCH_TOLERANCE = 1.05
LOADERS = {
    "ours": "VideoFrames, MemoryAwareReadingService",
    "torch": "VideoFrames, torch's DataLoader",
    "reopen": "open per frame, torch's DataLoader",
}


class OpenPerFrame(torch.utils.data.Dataset):
    """The usual fork-safe dataset: open, seek, decode up to the frame, close. Right for these files only."""

    def __init__(self, paths):
        self.paths = paths
        with av.open(paths[0]) as container:
            self.frames = container.streams.video[0].frames

    def __len__(self):
        return len(self.paths) * self.frames

    def __getitem__(self, index):
        video, number = divmod(index, self.frames)
        with av.open(self.paths[video]) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1  # faster here than PyAV's default
            pts = stream.start_time + round(number / FPS / stream.time_base)
            container.seek(pts, stream=stream)
            frame = next(frame for frame in container.decode(stream) if frame.pts >= pts)
            return torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)


def make_loader(name, dataset):
    if name != "ours":
        return torch.utils.data.DataLoader(
            dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True
        )
    from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset

    pipe = from_dataset(dataset).shuffle().sharding_filter().batch(BATCH).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(WORKERS, mode="pooled"))


def memory_mib():
    """Of this process and its workers: PSS, or USS where the system has none."""
    readings = [process.memory_full_info() for process in processes()]
    return sum(getattr(reading, "pss", reading.uss) for reading in readings) / 2**20


def pace_s(control):
    start = time.thread_time()
    control[min(len(control), KEYFRAME_INTERVAL) // 2]
    return time.thread_time() - start


def run(name, directory, epochs):
    """One loader, in this process."""
    torch.manual_seed(0)
    paths = sorted(map(str, directory.iterdir()))
    control = OpenPerFrame(paths[:1])
    baseline, start = memory_mib(), time.perf_counter()
    dataset = OpenPerFrame(paths) if name == "reopen" else VideoFrames(paths)
    result = {"frames": len(dataset), "setup_s": time.perf_counter() - start, "epoch_s": [], "mib": []}
    loader, pace = make_loader(name, dataset), []
    for _ in range(epochs):
        start = time.perf_counter()
        sizes, paces = zip(*((len(batch), pace_s(control)) for batch in loader), strict=True)
        seen = sum(sizes)
        pace.append(statistics.mean(paces))
        result["epoch_s"].append(time.perf_counter() - start)
        result["mib"].append(memory_mib() - baseline)
        if seen != len(dataset):
            raise SystemExit(f"{name} gave {seen} frames of {len(dataset)}")
    if name == "ours":
        loader.shutdown()
    return {**result, "paced_s": (np.divide(result["epoch_s"], pace) * pace[0]).tolist()}


def measure(names, directory, epochs, rounds):
    """Each loader in fresh processes, in alternating rounds; the median of each figure."""
    runs = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            print(f"{directory.name} videos: {LOADERS[name]}", file=sys.stderr)
            command = [sys.executable, "-m", "benchmarks.video", "--epochs", str(epochs)]
            output = subprocess.check_output([*command, "--run", name, str(directory)])
            runs[name].append(json.loads(output))
    return {
        name: {key: np.median([result[key] for result in results], axis=0) for key in results[0]}
        for name, results in runs.items()
    }


def report(videos, results):
    print(f"\n## {videos} videos, {next(iter(results.values()))['frames']:,.0f} frames\n")
    print(
        "| Loader | Set-up, s | Epoch 1, s | Later epochs: median, s | Slowest, s | Frames/s "
        "| MiB after epoch 1 | After the last |\n|---|---|---|---|---|---|---|---|"
    )
    rates = {}
    for name, result in results.items():
        first, *later = result["epoch_s"]
        rates[name] = result["frames"] / statistics.median(later)
        print(
            f"| {LOADERS[name]} | {result['setup_s']:.2f} | {first:.2f} | {statistics.median(later):.2f} "
            f"| {max(later):.2f} | {rates[name]:,.0f} | {result['mib'][0]:.0f} | {result['mib'][-1]:.0f} |"
        )
    if "ours" not in results:
        return
    mib = results["ours"]["mib"]
    growth = max(mib[1:]) - mib[0]
    checks = [(growth <= LEVEL_TOLERANCE_MIB, f"memory changes by at most {growth:+.0f} MiB after epoch 1")]
    for key, basis in {"epoch_s": "by the clock", "paced_s": "at the machine's pace in epoch 1"}.items():
        times = results["ours"][key]
        print(f"\nOurs {basis}, s: {' '.join(f'{seconds:.1f}' for seconds in times)}")
        slowest = max(times[1:]) / times[0]
        checks.append(
            (
                slowest <= EPOCH_TOLERANCE,
                f"{basis}, the slowest later epoch takes {slowest:.2f} times epoch 1",
            )
        )
    if videos == 8 and "reopen" in rates:
        speed = rates["ours"] / rates["reopen"]
        checks.append((speed > 1, f"{speed:.2f} times the speed of opening the file for each frame"))
    print()
    for met, text in checks:
        print(f"- {'Met' if met else 'MISSED'}: {text}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.video", description=__doc__)
    add = parser.add_argument
    add(
        "--scale",
        type=float,
        default=1.0,
        help="multiplies the length of the videos; 10 is ten times the size",
    )
    add("--videos", type=int, nargs="+", choices=list(FRAMES_PER_VIDEO), default=list(FRAMES_PER_VIDEO))
    add("--loaders", nargs="+", choices=list(LOADERS), default=["ours", "reopen"])
    add("--epochs", type=int, default=10)
    add("--rounds", type=int, default=3, help="runs of each loader (default: 3)")
    add("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.epochs < 2 or options.rounds < 1 or not options.scale > 0:
        parser.error("--epochs must be at least 2, --rounds at least 1, and --scale positive")
    if options.run:
        print(json.dumps(run(options.run[0], Path(options.run[1]), options.epochs)))
        return
    print(f"H.264, {WIDTH}x{HEIGHT}; batches of {BATCH}, {WORKERS} workers; PyAV {av.__version__}")
    for videos in options.videos:
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary, str(videos))
            directory.mkdir()
            write_videos(directory, videos, max(1, round(FRAMES_PER_VIDEO[videos] * options.scale)))
            report(videos, measure(options.loaders, directory, options.epochs, options.rounds))


if __name__ == "__main__":
    main()
