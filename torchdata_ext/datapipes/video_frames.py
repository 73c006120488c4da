"""The frames or clips of many videos, as one map-style dataset."""

import functools
import math
import numbers
import operator
import os
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from torchdata_ext.datapipes._video.container import import_av
from torchdata_ext.datapipes._video.index import FORMAT as INDEX_FORMAT
from torchdata_ext.datapipes._video.index import VideoIndex
from torchdata_ext.datapipes._video.reader import VideoReader
from torchdata_ext.datapipes._video.rgb import RgbConverter
from torchdata_ext.datapipes._video.scan import scan
from torchdata_ext.datapipes.handle_cache import HandleCache

_STATE_VERSION = 1
_OWN_ATTRIBUTES = ("_options", "_videos", "_ends", "_readers", "_converter", "_overlap", "_times")
_TIME_TOLERANCE_S = 0.001  # Matroska rounds times to milliseconds


class Location(NamedTuple):
    """Where an item of :class:`VideoFrames` comes from. For a clip, this is its first frame."""

    video: int  # the position of its file in ``paths``
    path: str
    frame: int  # counted from 0 among all frames of the video
    time: float  # seconds after the video's first frame


class _Options(NamedTuple):
    """The checked arguments of a ``VideoFrames``."""

    clip_length: int | None
    clip_step: int
    stride: int
    fps: float | None
    size: tuple[int, int] | None
    max_open: int


class _PackedBytes:
    """A list of byte strings in two objects, so that reading it in a forked worker copies no page."""

    def __init__(self, items: list[bytes]) -> None:
        self._data = b"".join(items)
        self._offsets = np.cumsum([0, *map(len, items)])

    def __getitem__(self, position: int) -> bytes:
        return self._data[self._offsets[position] : self._offsets[position + 1]]


class _Videos:
    """The path and packed index of each video of a ``VideoFrames``."""

    def __init__(self, paths: list[str], packed_indexes: list[bytes]) -> None:
        self.count = len(paths)
        self._paths = _PackedBytes([os.fsencode(path) for path in paths])
        self.packed_indexes = _PackedBytes(packed_indexes)

    def path(self, video: int) -> str:
        return os.fsdecode(self._paths[video])

    def seconds(self, video: int) -> NDArray[np.float64]:
        return VideoIndex.unpack(self.packed_indexes[video]).seconds()

    def open(self, video: int) -> VideoReader:
        return VideoReader(self.path(video), VideoIndex.unpack(self.packed_indexes[video]))


class VideoFrames(Dataset[torch.Tensor]):
    """The frames of many videos, or clips of them, as uint8 RGB tensors. Needs the extra ``video``.

    A frame has shape (3, height, width) and a clip (time, 3, height, width). Items are numbered video by
    video, and each equals what decoding its video from the start gives. Making the dataset reads every file
    once to count its frames.

    Args:
        paths: The video files, or one file.
        clip_length: The frames in a clip. By default an item is a single frame.
        clip_step: From the start of one clip to the next, in frames that ``stride`` or ``fps`` kept. The
            default is ``clip_length``: clips neither overlap nor leave gaps.
        stride: Keep every ``stride``-th frame.
        fps: Instead of ``stride``: keep the frame on screen at every ``1 / fps`` seconds.
        size: Resize to (height, width).
        max_open: The most decoders open at once in each process.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        clip_length: int | None = None,
        clip_step: int | None = None,
        stride: int = 1,
        fps: float | None = None,
        size: tuple[int, int] | None = None,
        max_open: int = 8,
    ) -> None:
        options = _check_options(clip_length, clip_step, stride, fps, size, max_open)
        import_av()
        given = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
        # Absolute paths survive a chdir, and FFmpeg does not read "name:" as a protocol.
        files = [os.path.join(os.getcwd(), os.fsdecode(path)) for path in given]
        if not files:
            raise ValueError("paths is empty. If it comes from a pattern, check that the pattern matches.")
        indexes, counts = _scan_all(files, options)
        self._set_up(options, files, indexes, counts)
        short = [path for path, count in zip(files, counts, strict=True) if count == 0]
        if short:
            warnings.warn(
                f"{len(short)} of {len(files)} videos are too short for one clip and give no items, such as "
                f"{short[0]}. To use them, lower clip_length or stride, or raise fps.",
                stacklevel=2,
            )

    def _set_up(self, options: _Options, paths: list[str], indexes: list[bytes], counts: list[int]) -> None:
        self._options = options
        self._videos = _Videos(paths, indexes)
        self._ends = np.cumsum(counts, dtype=np.int64)
        self._readers = HandleCache(self._videos.open, options.max_open)
        self._converter = RgbConverter()
        # The images that the next clip shares with the last one, by (video, frame), to save a seek back.
        self._overlap: dict[tuple[int, int], NDArray[np.uint8]] = {}
        self._times = functools.lru_cache(options.max_open)(self._videos.seconds)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> torch.Tensor:
        video, frames = self._find(index)
        options = self._options
        with self._readers._lock:  # threads take turns, since a decoder has one position
            reader = self._readers[video]
            if options.clip_length is None:
                return torch.from_numpy(self._converter.convert(reader.read(frames[0]), options.size).copy())
            return torch.from_numpy(self._read_clip(reader, video, frames))

    def _read_clip(self, reader: VideoReader, video: int, frames: list[int]) -> NDArray[np.uint8]:
        known, self._overlap = self._overlap, {}
        clip: np.ndarray = np.empty(0, np.uint8)
        for time, frame in enumerate(frames):
            image = known.get((video, frame))
            if image is None:
                image = self._converter.convert(reader.read(frame), self._options.size)
            if time >= self._options.clip_step:
                self._overlap[video, frame] = image
            if time == 0:
                clip = np.empty((len(frames), *image.shape), np.uint8)
            elif image.shape != clip.shape[1:]:  # a stream may change its size
                image = self._converter.convert(reader.read(frame), (clip.shape[2], clip.shape[3]))
            clip[time] = image
        return clip

    def locate(self, index: int) -> Location:
        """The ``video``, ``path``, ``frame`` and ``time`` of an item, for its label. Opens no file."""
        video, frames = self._find(index)
        return Location(video, self._videos.path(video), frames[0], float(self._times(video)[frames[0]]))

    def close(self) -> None:
        """Close the decoders of this process. A later read opens them again."""
        with self._readers._lock:
            self._readers.close()
            self._overlap = {}

    def _find(self, index: int) -> tuple[int, list[int]]:
        """Return an item's video and the numbers of its frames."""
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(
                f"VideoFrames takes one integer index, got {index!r}. For clips, set clip_length."
            ) from None
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is out of range for {len(self)} items")
        position %= len(self)
        video = int(self._ends.searchsorted(position, side="right"))
        options = self._options
        first = (position - (int(self._ends[video - 1]) if video else 0)) * options.clip_step
        kept = range(first, first + (options.clip_length or 1))
        if options.fps is None:
            return video, [n * options.stride for n in kept]
        moments = np.array(kept) / options.fps + _tolerance(options.fps)
        return video, (self._times(video)[:-1].searchsorted(moments, side="right") - 1).tolist()

    def __repr__(self) -> str:
        kind = "frames" if self._options.clip_length is None else "clips"
        return f"<{type(self).__name__}: {len(self)} {kind} of {self._videos.count} videos>"

    def __getstate__(self) -> dict[str, Any]:
        videos = range(self._videos.count)
        return {
            "version": _STATE_VERSION,
            "paths": [self._videos.path(video) for video in videos],
            "options": self._options._asdict(),
            "attributes": {k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES},
            # The rest only saves a scan. A release with another index format ignores it.
            "index_format": INDEX_FORMAT,
            "indexes": [self._videos.packed_indexes[video] for video in videos],
            "counts": np.diff(self._ends, prepend=0).tolist(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise ValueError("This VideoFrames was pickled by a newer torchdata-ext; upgrade to open it")
        options = _Options(**state["options"])
        if state["index_format"] == INDEX_FORMAT:
            indexes, counts = state["indexes"], state["counts"]
        else:
            indexes, counts = _scan_all(state["paths"], options)
        self._set_up(options, state["paths"], indexes, counts)
        vars(self).update(state["attributes"])


def _scan_all(paths: list[str], options: _Options) -> tuple[list[bytes], list[int]]:
    """The packed index and the number of items of each video."""
    indexes, counts = [], []
    for path in paths:
        index = scan(path)
        if options.fps is None:
            kept = math.ceil(index.frame_count / options.stride)
        else:
            kept = max(1, math.ceil((index.seconds()[-1] - 2 * _tolerance(options.fps)) * options.fps))
        indexes.append(index.pack())
        counts.append(max(0, (kept - (options.clip_length or 1)) // options.clip_step + 1))
    return indexes, counts


def _tolerance(fps: float) -> float:
    return min(_TIME_TOLERANCE_S, 0.25 / fps)


def _check_options(
    clip_length: Any, clip_step: Any, stride: Any, fps: Any, size: Any, max_open: Any
) -> _Options:
    if clip_length is not None:
        clip_length = _positive("clip_length", clip_length)
    elif clip_step is not None:
        raise ValueError("clip_step needs clip_length. To thin out single frames, use stride or fps.")
    clip_step = (clip_length or 1) if clip_step is None else _positive("clip_step", clip_step)
    stride = _positive("stride", stride)
    if fps is not None:
        if isinstance(fps, bool) or not isinstance(fps, numbers.Real):
            raise TypeError(f"fps must be a number, got {fps!r}")
        fps = float(fps)
        if not 0 < fps < math.inf:
            raise ValueError(f"fps must be positive and finite, got {fps}")
        if stride != 1:
            raise ValueError(f"Give stride or fps, not both; got stride={stride}, fps={fps}")
    if size is not None:
        try:
            height, width = size
        except (TypeError, ValueError):
            raise TypeError(f"size must be (height, width), such as (224, 224); got {size!r}") from None
        size = (_positive("The height in size", height), _positive("The width in size", width))
    return _Options(clip_length, clip_step, stride, fps, size, _positive("max_open", max_open))


def _positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)
