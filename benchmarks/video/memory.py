"""Twelve frames of each of 3,000 videos, for ten epochs: does memory stay flat? Markdown goes to stdout.

The workers live through all epochs, and are never replaced for their growth, so a leak would add up.
Target: no later epoch ends more than 16 MiB above the first. A miss is only reported.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.video.files import HEIGHT, WIDTH, write_videos
from torchdata_ext import DataLoader, VideoFrames
from torchdata_ext._system import smaps

FRAMES, WANTED, SIZE = 24, 12, 112
SMALL_SHAPE, SMALL_SIZE = (48, 64), 32
BATCH, WORKERS = 8, 2
READINGS_PER_EPOCH = 10
LEVEL_TOLERANCE_MIB = 16


def processes():
    this = psutil.Process()
    return [this, *this.children(recursive=True)]


def memory_mib():
    """The anonymous and shared PSS of this process and its workers, on Linux.

    The pages of libraries are left out: their share changes whenever another program imports torch.
    """
    readings = [smaps.pages(process.pid, smaps.tmpfs_devices(process.pid)) for process in processes()]
    return sum(pages.anonymous + pages.shared for pages in readings if pages) / 2**20


def run(paths, epochs, size):
    baseline, start = memory_mib(), time.perf_counter()
    dataset = VideoFrames(paths, num_frames=WANTED, random_frames=True, size=size, labels=range(len(paths)))
    print(f"The scan took {time.perf_counter() - start:.1f} s and {memory_mib() - baseline:.0f} MiB.\n")
    loader = DataLoader(
        dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True, worker_memory_limit=None
    )
    print("| Epoch | Seconds | MiB: median | Largest | After it | Descriptors after it |")
    print("|---|---|---|---|---|---|")
    after, every = [], max(1, len(loader) // READINGS_PER_EPOCH)
    for epoch in range(1, epochs + 1):
        start, seen, during = time.perf_counter(), [], []
        for step, (_, videos) in enumerate(loader):
            seen += videos.tolist()
            if step % every == every // 2:
                during.append(memory_mib() - baseline)
        if sorted(seen) != list(range(len(paths))):
            raise SystemExit(f"Epoch {epoch} did not give each video once")
        seconds = time.perf_counter() - start
        after.append(memory_mib() - baseline)
        print(
            f"| {epoch} | {seconds:.1f} | {statistics.median(during):.0f} | {max(during):.0f} "
            f"| {after[-1]:.1f} | {sum(process.num_fds() for process in processes())} |",
            flush=True,
        )
    loader.shutdown()
    growth = max(after[1:]) - after[0]
    verdict = "Met" if growth <= LEVEL_TOLERANCE_MIB else "MISSED"
    print(f"\n- {verdict}: memory changes by at most {growth:+.1f} MiB after epoch 1")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.video.memory", description=__doc__)
    parser.add_argument("--videos", type=int, default=3000)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--small", action="store_true", help="frames of 64x48, for a quicker run")
    options = parser.parse_args()
    if options.videos < 1 or options.epochs < 2:
        parser.error("--videos must be at least 1, and --epochs at least 2")
    shape, size = (SMALL_SHAPE, SMALL_SIZE) if options.small else ((HEIGHT, WIDTH), SIZE)
    videos = f"{options.videos:,} videos of {FRAMES} frames at {shape[1]}x{shape[0]}"
    print(f"## {videos}; batches of {BATCH}, {WORKERS} workers\n")
    with tempfile.TemporaryDirectory() as folder:
        write_videos(Path(folder), options.videos, FRAMES, shape=shape)
        run(sorted(Path(folder).iterdir()), options.epochs, size)


if __name__ == "__main__":
    main()
