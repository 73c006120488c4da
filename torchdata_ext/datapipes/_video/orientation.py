"""How a video's stored frames must be turned and mirrored to be upright, as its display matrix says."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from av import VideoFrame


class Orientation(NamedTuple):
    """First turn the frame clockwise by ``degrees``, then mirror it from left to right if ``mirrored``."""

    degrees: int  # from 0 to 359
    mirrored: bool


AS_STORED = Orientation(0, False)


def orientation_of(frame: VideoFrame) -> Orientation:
    """What the ffmpeg program does to this frame. The decoder gives it the container's matrix."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # PyAV 17 refuses a frame with side data that it has no name for, such as EXIF
        return Orientation(-frame.rotation % 360, False)
    if matrix is None:
        return AS_STORED
    # A stored point (x, y) is shown at (a * x + c * y, b * x + d * y), where y points down.
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    x_scale, y_scale = math.hypot(a, c), math.hypot(b, d)
    if not x_scale or not y_scale:
        return AS_STORED
    degrees = round(math.degrees(math.atan2(b / y_scale, a / x_scale))) % 360
    if a * d >= b * c or degrees % 90:  # ffmpeg mirrors only at right angles
        return Orientation(degrees, False)
    return Orientation((180 - degrees) % 360, True)
