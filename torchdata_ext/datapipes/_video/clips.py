"""Reading the frames of one item into one array."""

import numpy as np
from numpy.typing import NDArray

from torchdata_ext.datapipes._video.decoders import Decoders
from torchdata_ext.datapipes._video.options import Options
from torchdata_ext.datapipes._video.orientation import Orientation
from torchdata_ext.datapipes._video.rgb import to_rgb


def read_clip(
    decoders: Decoders, video: int, item: int, frames: list[int], orientation: Orientation, options: Options
) -> NDArray[np.uint8]:
    """Return shape (time, 3, height, width), with zeros after the frames if ``num_frames`` is more."""
    # A whole video is not read again in this epoch, so its decoder would only take memory.
    is_whole = options.num_frames is not None
    clip: np.ndarray = np.empty(0, np.uint8)
    with decoders.borrow(video, item, frames[0], keep=not is_whole) as reader:
        if is_whole:
            reader.expect_only(frames)
        known, overlap = decoders.overlap, {}
        for time, frame in enumerate(frames):
            image = known.get((video, frame))
            if image is None:
                image = to_rgb(reader.read(frame), orientation, options.size)
            if time >= options.clip_step and not is_whole:
                overlap[video, frame] = image
            if time == 0:
                clip = np.empty((options.num_frames or len(frames), *image.shape), np.uint8)
            elif image.shape != clip.shape[1:]:  # a stream may change its size
                image = to_rgb(reader.read(frame), orientation, (clip.shape[2], clip.shape[3]))
            clip[time] = image
        decoders.overlap = overlap
    clip[len(frames) :] = 0
    return clip
