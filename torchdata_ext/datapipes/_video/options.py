"""The arguments of ``VideoFrames``, checked."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext.datapipes._sources import positive
from torchdata_ext.datapipes._video.rgb import Size


class Options(NamedTuple):
    """The checked arguments that shape a ``VideoFrames``'s items. Pickles store them by name."""

    clip_length: int | None
    clip_step: int
    stride: int
    fps: float | None
    size: Size
    max_open: int
    # A pickle of version 1 lacks the rest. With these values it gives the items that it gave then.
    num_frames: int | None = None
    random_frames: bool = False
    pad: bool = False
    rotate: bool = False


def check_options(
    *, clip_length: Any, clip_step: Any, stride: Any, fps: Any, size: Any, max_open: Any, num_frames: Any,
    random_frames: Any, pad: Any, rotate: Any,
) -> Options:  # fmt: skip
    flags = {"random_frames": random_frames, "pad": pad, "rotate": rotate}
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    stride = positive("stride", stride)
    if num_frames is not None:
        num_frames = positive("num_frames", num_frames)
        if clip_length is not None or clip_step is not None or stride != 1:
            raise ValueError(
                "num_frames gives one item for each video, so it does not go with clip_length, clip_step or "
                "stride. To space its frames in time, use fps."
            )
    elif random_frames or pad:
        raise ValueError(f"{'pad' if pad else 'random_frames'}=True needs num_frames, such as num_frames=12.")
    if clip_length is not None:
        clip_length = positive("clip_length", clip_length)
    elif clip_step is not None:
        raise ValueError("clip_step needs clip_length. To thin out single frames, use stride or fps.")
    return Options(
        clip_length=clip_length,
        clip_step=(clip_length or 1) if clip_step is None else positive("clip_step", clip_step),
        stride=stride,
        fps=None if fps is None else _check_fps(fps, stride),
        size=None if size is None else _check_size(size),
        max_open=positive("max_open", max_open),
        num_frames=num_frames,
        **{name: bool(value) for name, value in flags.items()},
    )


def check_labels(labels: Any, videos: int) -> Any:
    """Return the labels as something that gives one for each position in ``paths``."""
    is_scalar = getattr(labels, "ndim", None) == 0
    if is_scalar or isinstance(labels, str | bytes | Mapping | Set) or not isinstance(labels, Iterable):
        raise TypeError(
            f"labels must have one label for each path, in their order, but got a {type(labels).__name__}. "
            "Give a list, such as [label_of[path] for path in paths]."
        )
    # A pandas Series, for one, is not indexed by position. A list is copied, as the paths are.
    if isinstance(labels, list) or not isinstance(labels, Sequence | np.ndarray | torch.Tensor):
        labels = list(labels)
    if len(labels) != videos:
        raise ValueError(
            f"There are {len(labels)} labels for {videos} paths. Give one for each path, even for a file "
            "that may be skipped."
        )
    return labels


def _check_fps(fps: Any, stride: int) -> float:
    if isinstance(fps, bool) or not isinstance(fps, numbers.Real):
        raise TypeError(f"fps must be a number, got {fps!r}")
    rate = float(fps)
    if not 0 < rate < math.inf:
        raise ValueError(f"fps must be positive and finite, got {rate}")
    if stride != 1:
        raise ValueError(f"Give stride or fps, not both; got stride={stride}, fps={rate}")
    return rate


def _check_size(size: Any) -> Size:
    if isinstance(size, numbers.Integral):
        return positive("size", size)
    try:
        height, width = size
    except (TypeError, ValueError):
        raise TypeError(
            f"size must be an integer, such as 224, or (height, width), such as (180, 320); got {size!r}"
        ) from None
    return positive("The height in size", height), positive("The width in size", width)
