"""What is known of one video without decoding it, and its compressed form.

Packets are numbered in the order of the file, frames in the order in which a decoder that starts at the
beginning gives them. B-frames make the two differ.
"""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from av import Packet

# Pickles carry packed indexes to save a scan. Raise this when their layout or meaning changes: those of
# another format are ignored, and the videos are scanned again.
FORMAT = 1

NO_FRAME = -1  # the packet shows nothing: cut by an edit list, hidden, or lacking its references
UNKNOWN = -2  # the packet shows a frame, but only decoding tells which
MISSING = -(2**62)  # stands for a timestamp or position that the file does not give

# A keyframe that is not "independent" can identify the position after a seek, but cannot start a decode.
KEYFRAME = np.dtype([(name, "<i8") for name in ("packet", "checksum", "pos", "pts", "dts", "independent")])

_HEADER = struct.Struct("<5q")


@dataclass(frozen=True)
class VideoIndex:
    file_bytes: int
    frame_of_packet: NDArray[np.int64]  # a frame number, NO_FRAME or UNKNOWN
    keyframes: NDArray[np.void]  # of KEYFRAME, in the order of the file
    ticks: NDArray[np.int64]  # when each frame starts, from 0, and when the last one ends
    time_base: tuple[int, int]  # seconds per tick, as a fraction

    def seconds(self) -> NDArray[np.float64]:
        return self.ticks.astype(np.float64) * self.time_base[0] / self.time_base[1]

    def pack(self) -> bytes:
        """Compress the index. It stores differences, which repeat, so a frame takes a byte or two at most."""
        header = _HEADER.pack(self.file_bytes, len(self.frame_of_packet), len(self.ticks), *self.time_base)
        steps = np.diff(np.concatenate([self.frame_of_packet, self.ticks]), prepend=0)
        return zlib.compress(header + steps.astype("<i8").tobytes() + self.keyframes.tobytes())

    @classmethod
    def unpack(cls, packed: bytes) -> VideoIndex:
        data = zlib.decompress(packed)
        file_bytes, packets, ticks, numerator, denominator = _HEADER.unpack_from(data)
        values = np.frombuffer(data, "<i8", packets + ticks, _HEADER.size).cumsum()
        keyframes = np.frombuffer(data[_HEADER.size + values.nbytes :], KEYFRAME)
        return cls(file_bytes, values[:packets], keyframes, values[packets:], (numerator, denominator))


def checksum(packet: Packet) -> int:
    return packet.size << 32 | zlib.crc32(packet)


def or_missing(value: int | None) -> int:
    return MISSING if value is None else value
