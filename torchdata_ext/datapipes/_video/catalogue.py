"""The paths and scans of a dataset's videos, in a few objects, so that a forked worker copies no page."""

import functools
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext.datapipes._video.index import VideoIndex
from torchdata_ext.datapipes._video.orientation import AS_STORED, Orientation
from torchdata_ext.datapipes._video.reader import VideoReader
from torchdata_ext.datapipes._video.scan import Scan

NOT_SCANNED = Scan(b"", AS_STORED)  # stands for a file that was skipped


class _PackedBytes:
    """A list of byte strings in two objects."""

    def __init__(self, items: list[bytes]) -> None:
        self._data = b"".join(items)
        self._offsets = np.cumsum([0, *map(len, items)])

    def __getitem__(self, position: int) -> bytes:
        return self._data[self._offsets[position] : self._offsets[position + 1]]


class Catalogue(NotUserData):
    """What a ``VideoFrames`` knows of each video, by its position in ``paths``. It never changes."""

    def __init__(self, paths: list[str], scans: Sequence[Scan], skipped: dict[str, str]) -> None:
        self.count = len(paths)
        self.skipped = skipped
        self.packed_indexes = _PackedBytes([scan.packed_index for scan in scans])
        self._paths = _PackedBytes([os.fsencode(path) for path in paths])
        self.orientations = np.array([scan.orientation for scan in scans], np.int16)

    def path(self, video: int) -> str:
        return os.fsdecode(self._paths[video])

    def orientation(self, video: int) -> Orientation:
        degrees, mirrored = self.orientations[video].tolist()
        return Orientation(degrees, bool(mirrored))

    def seconds(self, video: int) -> NDArray[np.float64]:
        return VideoIndex.unpack(self.packed_indexes[video]).seconds()

    def open(self, video: int) -> VideoReader:
        return VideoReader(self.path(video), VideoIndex.unpack(self.packed_indexes[video]))

    @functools.cached_property
    def counts_and_rates(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        counts, rates = np.zeros(self.count, np.int64), np.full(self.count, np.nan)
        for video in range(self.count):
            if self.packed_indexes[video]:
                seconds = self.seconds(video)
                counts[video] = len(seconds) - 1
                if seconds[-1] > 0:
                    rates[video] = counts[video] / seconds[-1]
        return counts, rates
