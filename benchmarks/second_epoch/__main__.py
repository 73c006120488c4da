"""Epochs over more data than the page cache has room for: `python -m benchmarks.second_epoch FOLDER`.

Run it where memory is small, such as a container or a virtual machine with 1.5 GiB, and give a folder on a
disk. The data is just written and fits in the page cache. After the first epoch the training process takes
most of the free memory, as a validation pass or an optimizer can. It then gives that back, as advised,
and runs two more.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import av
import numpy as np

from torchdata_ext import DataLoader, MemmapArray, VideoFrames
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size

_DATA_SHARE = 0.5  # of the free memory
_ROOM_SHARE = 0.4  # of the data, which is what the page cache has left in the second epoch


def _rows(folder: Path, size: int, row_bytes: int, advice: str) -> MemmapArray:
    with (folder / "rows").open("wb") as file:
        for _ in range(size >> 20):
            file.write(bytes([1]) * (1 << 20))
    return MemmapArray(folder / "rows", "uint8", (-1, row_bytes), advice=advice)


def _videos(folder: Path, size: int) -> VideoFrames:
    first, noise = folder / "0.mp4", np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    with av.open(first, "w") as video:
        stream = video.add_stream("mpeg4", rate=25, width=320, height=240, gop_size=12, bit_rate=40_000_000)
        for shift in range(96):
            video.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.roll(noise, shift * 77, 1), format="rgb24"))
            )
        video.mux(stream.encode())
    copies = [shutil.copy(first, folder / f"{n}.mp4") for n in range(1, size // first.stat().st_size)]
    return VideoFrames([first, *copies], clip_length=12, size=(32, 32))


_CASES = {
    "rows": lambda folder, size, advice: (_rows(folder, size, 16 << 10, advice), 64),
    "large-rows": lambda folder, size, advice: (_rows(folder, size, 512 << 10, advice), 4),
    "videos": lambda folder, size, advice: (_videos(folder, size), 4),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.second_epoch", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", choices=_CASES, default="rows")
    parser.add_argument("--advice", choices=["normal", "random", "sequential"], default="normal")
    parser.add_argument("--cold", action="store_true", help="start with little room, and nothing cached")
    parser.add_argument("--epochs", type=int, choices=range(1, 5), default=4)
    options = parser.parse_args()
    size = int(resources.memory().available * _DATA_SHARE)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        dataset, batch_size = _CASES[options.data](Path(folder), size, options.advice)
        os.sync()
        for path in Path(folder).iterdir() if options.cold else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=2, persistent_workers=True)
        print(f"{options.data}: {format_size(size)} in {len(dataset):,} items")
        taken = None
        for epoch, is_tight in enumerate([options.cold, True, False, False][: options.epochs]):
            if not is_tight:
                taken = None
            elif taken is None:
                taken = np.ones(resources.memory().available - int(size * _ROOM_SHARE), np.uint8)
            for _ in loader:
                pass
            row, free = loader.stats().epochs[-1], format_size(resources.memory().available)
            print(f"\nEpoch {epoch}: {row.seconds:.1f} s, {row.major_faults:,} major faults, {free} free")
            print(loader.diagnose(), flush=True)
        loader.shutdown()


if __name__ == "__main__":
    main()
