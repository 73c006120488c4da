"""Turning decoded frames into RGB arrays."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchdata_ext.datapipes._video.container import import_av

if TYPE_CHECKING:
    from av import VideoFrame


class RgbConverter:
    """A ``VideoFrames``'s scaler, kept because setting one up costs more than converting a small frame."""

    def __init__(self) -> None:
        self._scaler: Any = None
        self._owner: tuple[object, ...] = ()

    def convert(self, frame: VideoFrame, size: tuple[int, int] | None) -> NDArray[np.uint8]:
        """Return a view of shape (3, height, width), which may share memory with the frame."""
        # A scaler is not shared with a forked child, nor between kinds of frame, whose settings could stick.
        owner = (os.getpid(), frame.format.name, frame.colorspace, frame.color_range)
        if owner != self._owner:
            self._scaler = import_av().video.reformatter.VideoReformatter()
            self._owner = owner
        height, width = size or (frame.height, frame.width)
        # Unless told otherwise, PyAV gives each scaler a pool of threads.
        rgb = self._scaler.reformat(frame, width, height, "rgb24", threads=1)
        return rgb.to_ndarray().transpose(2, 0, 1)
