"""Epochs over more data than the page cache has room for.

Run it where memory is small, such as a container or a virtual machine with 1.5 GiB, and give a folder on a
disk. The data is just written and fits in the page cache. After the first epoch the training process takes
most of the free memory, as a validation pass or an optimizer can. It then gives that back, as advised,
and runs two more. With --blocks it shuffles blocks, which cures the second epoch.
"""

# Only the measured process imports the package, since a second torch would take much of a small memory.

import ctypes
import os
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Scratch, Table
from benchmarks.options import SCALE, Option, folder

_DATA_SHARE = 0.5  # of the free memory
_ROOM_SHARE = 0.4  # of the data, which is what the page cache has left in the second epoch
_BLOCK_BYTES, _WINDOW = MIB, 8  # the window must fit in that room
_PRESENT_PAGES = 1 | 4  # MCL_CURRENT | MCL_ONFAULT
_COLUMNS = [
    Column("MiB", "mib"),
    Column("Items", "items"),
    Column("Seconds, by epoch", "seconds", ".1f"),
    Column("Major faults", "faults"),
    Column("MiB read", "read_mib"),
    Column("MiB free", "free_mib"),
]


def _rows(directory: Path, size: int, row_bytes: int, advice: str) -> Any:
    from torchdata_ext import MemmapArray

    with (directory / "rows").open("wb") as file:
        for _ in range(size // MIB):
            file.write(bytes([1]) * MIB)
    return MemmapArray(directory / "rows", "uint8", (-1, row_bytes), advice=advice)


def _videos(directory: Path, size: int) -> Any:
    import av

    from torchdata_ext import VideoFrames

    first, noise = directory / "0.mp4", np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    with av.open(first, "w") as video:
        stream = video.add_stream("mpeg4", rate=25, width=320, height=240, gop_size=12, bit_rate=40_000_000)
        for shift in range(96):
            video.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.roll(noise, shift * 77, 1), format="rgb24"))
            )
        video.mux(stream.encode())
    copies = [shutil.copy(first, directory / f"{n}.mp4") for n in range(1, size // first.stat().st_size)]
    return VideoFrames([first, *copies], clip_length=12, size=(32, 32))


_DATA = {  # a dataset, and its batch size
    "rows": lambda directory, size, advice: (_rows(directory, size, 16 << 10, advice), 64),
    "large-rows": lambda directory, size, advice: (_rows(directory, size, 512 << 10, advice), 4),
    "videos": lambda directory, size, advice: (_videos(directory, size), 4),
}


def _measure(options: Namespace, directory: Path) -> Figures:
    from torchdata_ext import BlockShuffleSampler, DataLoader
    from torchdata_ext._system.resources import memory  # unlike psutil, it knows a container's limit

    size, epochs, diagnoses = int(memory().available * _DATA_SHARE * options.scale), [], []
    with tempfile.TemporaryDirectory(dir=directory) as own:
        dataset, batch_size = _DATA[options.data](Path(own), size, options.advice)
        os.sync()
        for path in Path(own).iterdir() if options.cold else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        block_size = max(1, len(dataset) * _BLOCK_BYTES // size)
        sampler = BlockShuffleSampler(dataset, block_size, _WINDOW) if options.blocks else None
        loader = DataLoader(
            dataset, batch_size, not options.blocks, sampler, num_workers=2, persistent_workers=True
        )
        taken = None
        for epoch, is_tight in enumerate([options.cold, True, False, False][: options.epochs]):
            if not is_tight:
                taken = None
            elif taken is None:
                ctypes.CDLL(None).mlockall(_PRESENT_PAGES)  # if allowed, so that the room is the data's alone
                taken = np.ones(memory().available - int(size * _ROOM_SHARE), np.uint8)
            before = psutil.disk_io_counters().read_bytes
            for _ in loader:
                pass
            row = loader.stats().epochs[-1]
            read = psutil.disk_io_counters().read_bytes - before
            epochs.append((row.seconds, row.major_faults, read / MIB, memory().available / MIB))
            diagnoses.append(f"\n\nAfter epoch {epoch}: {loader.diagnose()}")
        loader.shutdown()
    seconds, faults, read_mib, free_mib = map(list, zip(*epochs, strict=True))
    figures = {"mib": size / MIB, "items": len(dataset), "text": "".join(diagnoses)}
    return figures | {"seconds": seconds, "faults": faults, "read_mib": read_mib, "free_mib": free_mib}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    case = Case(options.data, partial(_measure, options, scratch.folder(options.folder)))
    yield Table("A second epoch", [case], _COLUMNS, heading="Data", side_by_side=1)


BENCHMARK = Benchmark(
    _tables,
    [
        Option("folder", "on a disk", type=folder),
        Option("--data", "what to load", "rows", choices=list(_DATA)),
        Option("--advice", "for the rows", "normal", choices=["normal", "random", "sequential"]),
        Option("--blocks", "shuffle 8 blocks of 1 MiB at a time", False, action="store_true"),
        Option("--cold", "start with little room, and nothing cached", False, action="store_true"),
        Option("--epochs", "epochs to run", 4, type=int, choices=range(1, 5)),
        SCALE,
    ],
)
