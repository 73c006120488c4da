"""Twelve evenly spread frames of each of 48 videos, in one process, beside torchcodec. Markdown to stdout.

Both decode on one thread and read the same frames, which is checked. They take turns, and a figure is the
median of the rounds' ratios. Targets: 1.2 times torchcodec's speed, and 1.0 with our scan counted. A miss is
only reported. torchcodec needs FFmpeg's shared libraries, such as those of Debian's package `ffmpeg`.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import av
import torch

from benchmarks.loaders import PEERS_FOLDER
from benchmarks.video.files import write_videos
from torchdata_ext import VideoFrames

FRAMES, KEYFRAME_INTERVAL, WANTED = 300, 60, 12
TARGETS = {"reading": 1.2, "scan and reading": 1.0}
MOST_DIFFERENCE = 2  # mean, of 255: two FFmpegs round colours differently. Neighbouring frames differ by 30
SEEK_MODES = ("exact", "approximate")  # torchcodec's default, which scans the file, and its faster mode


def import_torchcodec():
    """Its decoders, or why there are none."""
    sys.path.append(str(PEERS_FOLDER))
    try:
        import torchcodec.decoders
    except ImportError:
        return None, "it is not installed; `make bench` installs it"
    except (RuntimeError, OSError):
        return None, "it cannot load FFmpeg's shared libraries; install FFmpeg, as with `apt install ffmpeg`"
    return torchcodec, None


def read_with_torchcodec(torchcodec, seek_mode, path):
    decoder = torchcodec.decoders.VideoDecoder(path, num_ffmpeg_threads=1, seek_mode=seek_mode)
    middles = [(2 * part + 1) * len(decoder) // (2 * WANTED) for part in range(WANTED)]
    return decoder.get_frames_at(middles).data


def cpu_s():
    """Of this process and of those that have ended, such as the scan's."""
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def one_round(paths, peers):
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
                raise SystemExit(f"torchcodec ({name}) and VideoFrames read different frames of {path}")
    return spent


def report(rounds, videos, peers):
    def ms(name):
        return f"{1000 * statistics.median(spent[name] for spent in rounds) / videos:.1f}"

    print(f"\nVideoFrames takes {ms('ours')} ms of CPU time to read a video, and {ms('scan')} ms to scan it.")
    if not peers:
        return
    print("\n| torchcodec's seek_mode | Its ms a video | Our speed over its: reading | Scan and reading |")
    print("|---|---|---|---|")
    checks = []
    for mode in peers:
        cells = []
        for (what, target), counts_scan in zip(TARGETS.items(), (False, True), strict=True):
            ratios = [spent[mode] / (spent["ours"] + counts_scan * spent["scan"]) for spent in rounds]
            ratio = statistics.median(ratios)
            cells.append(f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            if mode == SEEK_MODES[0]:
                checks.append(f"- {'Met' if ratio >= target else 'MISSED'}: {what}, {ratio:.2f} for {target}")
        print(f"| {mode} | {ms(mode)} | {' | '.join(cells)} |")
    print("", *checks, sep="\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.video.twelve_frames", description=__doc__)
    parser.add_argument("--videos", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.videos < 1 or options.rounds < 1:
        parser.error("--videos and --rounds must be at least 1")
    torch.set_num_threads(1)
    torchcodec, obstacle = import_torchcodec()
    print(f"## twelve_frames: {options.videos} videos\n")
    print(f"PyAV {av.__version__} on FFmpeg {av.ffmpeg_version_info}")
    if torchcodec is None:
        print(f"torchcodec is left out: {obstacle}.")
        peers = {}
    else:
        print(f"torchcodec {torchcodec.__version__} on FFmpeg {torchcodec.ffmpeg_major_version}")
        peers = {mode: functools.partial(read_with_torchcodec, torchcodec, mode) for mode in SEEK_MODES}
    with tempfile.TemporaryDirectory() as folder:
        write_videos(Path(folder), options.videos, FRAMES, KEYFRAME_INTERVAL)
        paths = sorted(map(str, Path(folder).iterdir()))
        one_round(paths[:2], peers)  # to warm up
        report([one_round(paths, peers) for _ in range(options.rounds)], options.videos, peers)


if __name__ == "__main__":
    main()
