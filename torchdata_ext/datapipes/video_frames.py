"""The frames, clips or whole videos of many files, as one map-style dataset."""

import functools
import operator
import os
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from torchdata_ext.datapipes import _sources
from torchdata_ext.datapipes._video import sampling
from torchdata_ext.datapipes._video.catalogue import Catalogue
from torchdata_ext.datapipes._video.clips import read_clip
from torchdata_ext.datapipes._video.container import import_av
from torchdata_ext.datapipes._video.decoders import Decoders
from torchdata_ext.datapipes._video.index import FORMAT as INDEX_FORMAT
from torchdata_ext.datapipes._video.options import Options, check_labels, check_options
from torchdata_ext.datapipes._video.orientation import AS_STORED, Orientation
from torchdata_ext.datapipes._video.scan import Scan
from torchdata_ext.datapipes._video.scan_all import scan_all

_STATE_VERSION = 2
# A subclass may use any other name, such as `labels` or `_labels`.
_OWN_ATTRIBUTES = ("_options", "_videos", "_ends", "_readers", "_times", "_label_of_video")

_SEVERAL = 4  # samples of one video


class Location(NamedTuple):
    """Where an item of :class:`VideoFrames` comes from. For a clip, this is its first frame."""

    video: int  # the position of its file in ``paths``
    path: str
    frame: int  # counted from 0 among all frames of the video
    time: float  # seconds after the video's first frame


class VideoFrames(Dataset[Any]):
    """Frames of many videos, as upright uint8 RGB tensors. Needs the extra ``video``.

    An item is a frame of shape (3, height, width), or with ``num_frames`` or ``clip_length`` a clip of shape
    (time, 3, height, width). With ``pad`` or ``labels`` it is a tuple: the clip, then the mask, then the
    label. Items are numbered video by video, and each frame equals what decoding its video from the start
    gives. Making the dataset scans every file, in parallel if that would take long.

    Args:
        paths: The video files, or one file.
        num_frames: Give one item for each video: the middle frame of each of this many equal parts. With
            ``fps``, a frame every ``1 / fps`` seconds from the start, up to this many. A video that is too
            short repeats frames.
        random_frames: With ``num_frames``: take a random frame of each part, from torch's global generator,
            which a loader seeds for each sample. Under ``concurrency`` the draws come from ``rng()``.
        pad: With ``num_frames``: fill a short video's clip with zeros instead of repeats, and give a boolean
            mask of shape (time,) that is true for its real frames.
        labels: One value for each path, given with that video's items. ``range(len(paths))`` gives its index.
        clip_length: Cut each video into clips of this many frames.
        clip_step: From the start of one clip to the next, in frames that ``stride`` or ``fps`` kept. The
            default is ``clip_length``: clips neither overlap nor leave gaps.
        stride: Keep every ``stride``-th frame.
        fps: Instead of ``stride``: keep the frame on screen at every ``1 / fps`` seconds.
        size: An integer resizes the short side to it and crops a square from the centre. A pair resizes to
            (height, width).
        rotate: Turn and mirror the frames as the file says, as ffmpeg does. False gives them as stored.
        max_open: The most decoders open at once in each process. All datasets share one limit, the largest
            that any of them has.
        on_error: ``"skip"`` leaves out the files that the scan cannot read, and lists them in ``skipped``.
        scan_cache: A file in which to save the scan. Later runs scan only new and changed videos.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        num_frames: int | None = None,
        random_frames: bool = False,
        pad: bool = False,
        labels: Iterable[Any] | None = None,
        clip_length: int | None = None,
        clip_step: int | None = None,
        stride: int = 1,
        fps: float | None = None,
        size: int | tuple[int, int] | None = None,
        rotate: bool = True,
        max_open: int = 8,
        on_error: Literal["raise", "skip"] = "raise",
        scan_cache: str | os.PathLike[str] | None = None,
    ) -> None:
        options = check_options(
            num_frames=num_frames,
            random_frames=random_frames,
            pad=pad,
            clip_length=clip_length,
            clip_step=clip_step,
            stride=stride,
            fps=fps,
            size=size,
            rotate=rotate,
            max_open=max_open,
        )
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}")
        if not isinstance(scan_cache, str | bytes | os.PathLike | None):
            raise TypeError(f"scan_cache must be a file's path, such as 'videos.scan'; got {scan_cache!r}")
        import_av()
        given = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
        files = [_sources.absolute(path) for path in given]
        if not files:
            raise ValueError("paths is empty. If it comes from a pattern, check that the pattern matches.")
        if len(files) == 1 and os.path.isdir(files[0]):
            raise IsADirectoryError(
                f"{files[0]} is a folder. Give its videos, such as sorted(Path(folder).glob('*.mp4'))."
            )
        labels = None if labels is None else check_labels(labels, len(files))
        cache = None if scan_cache is None else _sources.absolute(scan_cache)
        videos = Catalogue(files, *scan_all(files, skip=on_error == "skip", cache=cache))
        counts = _item_counts(videos, options)
        self._set_up(options, videos, counts, labels)
        short = [path for path, n in zip(files, counts, strict=True) if not n and path not in videos.skipped]
        if short:
            warnings.warn(
                f"{len(short)} of {len(files)} videos are too short for one clip and give no items, such as "
                f"{short[0]}. To use them, lower clip_length or stride, raise fps, or use num_frames.",
                stacklevel=2,
            )

    def _set_up(self, options: Options, videos: Catalogue, counts: list[int], labels: Any) -> None:
        self._options = options
        self._videos = videos
        self._label_of_video = labels
        self._ends = np.cumsum(counts, dtype=np.int64)
        self._readers = Decoders(videos.open, options.max_open, sum(counts) >= _SEVERAL * len(counts))
        self._times = functools.lru_cache(options.max_open)(videos.seconds)

    # These three are not plain properties, so that a subclass can still have attributes of the same names.

    @functools.cached_property
    def frame_counts(self) -> NDArray[np.int64]:
        """The number of frames of each file in ``paths``; 0 for one that was skipped."""
        return self._videos.counts_and_rates[0].copy()

    @functools.cached_property
    def frame_rates(self) -> NDArray[np.float64]:
        """The average frames per second of each file in ``paths``; NaN for one that was skipped."""
        return self._videos.counts_and_rates[1].copy()

    @functools.cached_property
    def skipped(self) -> dict[str, str]:
        """The absolute path of each file that ``on_error="skip"`` left out, with the reason."""
        return dict(self._videos.skipped)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Any:
        options = self._options
        video, frames = self._find(index, random=options.random_frames)
        orientation = self._videos.orientation(video) if options.rotate else AS_STORED
        clip = read_clip(self._readers, video, operator.index(index), frames, orientation, options)
        item = [torch.from_numpy(clip if options.num_frames or options.clip_length else clip[0])]
        if options.pad:
            item.append(torch.from_numpy(np.arange(len(clip)) < len(frames)))
        if self._label_of_video is not None:
            item.append(self._label_of_video[video])
        return tuple(item) if len(item) > 1 else item[0]

    def locate(self, index: int) -> Location:
        """The ``video``, ``path``, ``frame`` and ``time`` of an item. Opens no file.

        With ``random_frames``, the frame is the one that the item would start with otherwise.
        """
        video, frames = self._find(index)
        return Location(video, self._videos.path(video), frames[0], float(self._times(video)[frames[0]]))

    def close(self) -> None:
        """Close this dataset's decoders in this process. A later read opens them again."""
        self._readers.close()

    def _find(self, index: int, random: bool = False) -> tuple[int, list[int]]:
        """Return an item's video and the numbers of its frames."""
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(
                f"VideoFrames takes one integer index, got {index!r}. For clips, set num_frames or "
                "clip_length."
            ) from None
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is out of range for {len(self)} items")
        position %= len(self)
        video = int(self._ends.searchsorted(position, side="right"))
        options = self._options
        if options.num_frames is not None:
            return video, sampling.whole_video(self._videos.seconds(video), options, random=random)
        first = (position - (int(self._ends[video - 1]) if video else 0)) * options.clip_step
        kept = range(first, first + (options.clip_length or 1))
        if options.fps is None:
            return video, [n * options.stride for n in kept]
        return video, sampling.on_screen(self._times(video), kept, options.fps).tolist()

    def __repr__(self) -> str:
        kind = "clips" if self._options.clip_length or self._options.num_frames else "frames"
        skipped = f", {len(self._videos.skipped)} skipped" if self._videos.skipped else ""
        return f"<{type(self).__name__}: {len(self)} {kind} of {self._videos.count} videos{skipped}>"

    def __getstate__(self) -> dict[str, Any]:
        videos = range(self._videos.count)
        return _sources.state_of(
            self,
            _OWN_ATTRIBUTES,
            version=_STATE_VERSION,
            paths=[self._videos.path(video) for video in videos],
            options=self._options._asdict(),
            labels=self._label_of_video,
            skipped=self._videos.skipped,
            # The rest only saves a scan. A release with another index format ignores it.
            index_format=INDEX_FORMAT,
            indexes=[self._videos.packed_indexes[video] for video in videos],
            orientations=self._videos.orientations.tolist(),
            counts=np.diff(self._ends, prepend=0).tolist(),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _sources.restore(self, state, "VideoFrames", _STATE_VERSION)
        options, paths, skipped = Options(**state["options"]), state["paths"], state.get("skipped", {})
        if state["index_format"] == INDEX_FORMAT:
            turns = state.get("orientations", [AS_STORED] * len(paths))
            scans = [Scan(i, Orientation(*turn)) for i, turn in zip(state["indexes"], turns, strict=True)]
            videos, counts = Catalogue(paths, scans, skipped), state["counts"]
        else:
            videos = Catalogue(paths, *scan_all(paths, skip=bool(skipped), cache=None))
            counts = _item_counts(videos, options)
        self._set_up(options, videos, counts, state.get("labels"))


def _item_counts(videos: Catalogue, options: Options) -> list[int]:
    readable = [bool(videos.packed_indexes[video]) for video in range(videos.count)]
    if options.num_frames is not None:
        return list(map(int, readable))
    return [sampling.clip_count(videos.seconds(v), options) if ok else 0 for v, ok in enumerate(readable)]
