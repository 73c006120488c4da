"""How many items a video gives, and which of its frames make up each.

``seconds`` has the time at which each frame starts, and then the time at which the last one ends.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from torchdata_ext._calls.pool import running_pool
from torchdata_ext._rng.generators import rng
from torchdata_ext.datapipes._video.options import Options

_TIME_TOLERANCE_S = 0.001  # Matroska rounds times to milliseconds


def clip_count(seconds: NDArray[np.float64], options: Options) -> int:
    """The number of clips, or of single frames, in a video."""
    if options.fps is None:
        kept = math.ceil((len(seconds) - 1) / options.stride)
    else:
        kept = _moment_count(seconds, options.fps)
    return max(0, (kept - (options.clip_length or 1)) // options.clip_step + 1)


def on_screen(seconds: NDArray[np.float64], moments: range, fps: float) -> NDArray[np.int64]:
    """The frame that is shown at each of these multiples of ``1 / fps`` seconds."""
    return seconds[:-1].searchsorted(np.array(moments) / fps + _tolerance(fps), side="right") - 1


def whole_video(seconds: NDArray[np.float64], options: Options, *, random: bool) -> list[int]:
    """One frame from each part of a video: ``num_frames`` of them, or with ``pad`` at most that many."""
    assert options.num_frames is not None
    frames, wanted = len(seconds) - 1, options.num_frames
    if options.fps is None:
        parts = min(wanted, frames) if options.pad else wanted
        edges = np.arange(parts + 1) * frames // parts
        picked = (2 * np.arange(parts) + 1) * frames // (2 * parts)
    else:
        available = _moment_count(seconds, options.fps)
        parts = min(wanted, available)
        edges = on_screen(seconds, range(parts + 1), options.fps)
        if parts == available:
            edges[-1] = frames
        picked = edges[:-1]
    if random:
        # Always as many draws, so that the draws of a later transform do not depend on the video's length.
        draws = _draws(wanted)[:parts]
        picked = edges[:-1] + (draws * np.diff(edges)).astype(np.int64)
    numbers: list[int] = picked.tolist()
    return numbers if options.pad else numbers + numbers[-1:] * (wanted - parts)


def _draws(count: int) -> NDArray[np.float64]:
    if running_pool() is not None:  # other samples share torch's generator
        return rng().random(count)
    return torch.rand(count, dtype=torch.float64, device="cpu").numpy()


def _moment_count(seconds: NDArray[np.float64], fps: float) -> int:
    return max(1, math.ceil((seconds[-1] - 2 * _tolerance(fps)) * fps))


def _tolerance(fps: float) -> float:
    return min(_TIME_TOLERANCE_S, 0.25 / fps)
