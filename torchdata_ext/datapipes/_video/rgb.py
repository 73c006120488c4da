"""Turning decoded frames into upright RGB arrays of the wanted size."""

from __future__ import annotations

import functools
import math
import os
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchdata_ext.datapipes._video.container import import_av
from torchdata_ext.datapipes._video.orientation import Orientation

if TYPE_CHECKING:
    from av import VideoFrame

Size = int | tuple[int, int] | None  # the side of a centred square, or (height, width), or as it is

_SCALERS_PER_THREAD = 4
_thread = threading.local()


def to_rgb(frame: VideoFrame, orientation: Orientation, size: Size) -> NDArray[np.uint8]:
    """Return a view of shape (3, height, width), which may share memory with the frame."""
    quarters, rest = divmod(orientation.degrees, 90)
    if rest:
        frame, quarters = _tilt(frame, orientation.degrees), 0
    # Scaling comes before turning, since it usually leaves fewer pixels to move.
    height, width = frame.height, frame.width
    if isinstance(size, int):
        short = min(height, width)
        height, width = size * height // short, size * width // short
    elif size is not None:
        height, width = (size[1], size[0]) if quarters % 2 else size
    image = _scale(frame, height, width)
    if quarters:
        image = np.rot90(image, -quarters)
    if orientation.mirrored:
        image = image[:, ::-1]
    if isinstance(size, int):
        top, left = (round((side - size) / 2) for side in image.shape[:2])
        image = image[top : top + size, left : left + size]
    return image.transpose(2, 0, 1)


def _scale(frame: VideoFrame, height: int, width: int) -> NDArray[np.uint8]:
    """Return RGB of shape (height, width, 3).

    Each thread keeps its last few scalers, because setting one up costs more than converting a small frame.
    """
    if not hasattr(_thread, "scaler_for"):
        _thread.scaler_for = functools.lru_cache(_SCALERS_PER_THREAD)(_new_scaler)
    # A scaler is not shared with a forked child, nor between kinds of frame, whose settings could stick.
    kind = (frame.format.name, frame.colorspace, frame.color_range, frame.height, frame.width)
    scaler = _thread.scaler_for(os.getpid(), kind, height, width)
    # Unless told otherwise, PyAV gives each scaler a pool of threads.
    return scaler.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()


def _new_scaler(*_key: object) -> Any:
    return import_av().video.reformatter.VideoReformatter()


def _tilt(frame: VideoFrame, degrees: int) -> VideoFrame:
    """Turn a frame clockwise as ffmpeg does at an odd angle: it keeps its size, and gets black corners.

    FFmpeg's own filter would start threads, which PyAV 17 cannot prevent and a forked child cannot stop.
    """
    height, width = frame.height, frame.width
    image = torch.from_numpy(_scale(frame, height, width).astype(np.float32)).permute(2, 0, 1)[None]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    sources = image.new_tensor([[[cos, sin * height / width, 0], [-sin * width / height, cos, 0]]])
    grid = torch.nn.functional.affine_grid(sources, list(image.shape), align_corners=False)
    turned = torch.nn.functional.grid_sample(image, grid, align_corners=False)[0].permute(1, 2, 0)
    return import_av().VideoFrame.from_ndarray(turned.round().byte().contiguous().numpy(), format="rgb24")
