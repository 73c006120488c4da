"""Building a video's index from its packets, decoding only the first few.

Headers are not trusted: their frame counts are often absent or wrong. As a rule each packet shows one
frame. The exceptions are marked by the container (edit lists), marked in the packet's first byte (VP8, VP9),
or come at the start of a recording that was cut, where a short decode finds them. A file that breaks the
rule in any other way that can be seen from here is decoded in full, since its frame numbers would be wrong.
"""

from __future__ import annotations

import contextlib
import re
from array import array
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdata_ext.datapipes._video.container import Container, import_av
from torchdata_ext.datapipes._video.index import (
    KEYFRAME,
    MISSING,
    NO_FRAME,
    UNKNOWN,
    VideoIndex,
    checksum,
    or_missing,
)
from torchdata_ext.datapipes._video.orientation import AS_STORED, Orientation, orientation_of

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame

# These store when each frame is shown. For the others, FFmpeg's presentation times are guesses.
_TIMED_FORMATS = {"mov", "matroska", "mpegts", "flv", "nut"}
_PROBE_FRAMES = 3
_KEYFRAMES_AFTER_SPLICE = 2
_MAX_REORDER_FRAMES = 32
_MAX_JITTER_FRAMES = 2  # a guessed timestamp may be this far behind without the clock having been reset
_MAX_UNCODED_VOP_BYTES = 10
_VOP_START = b"\x00\x00\x01\xb6"
_DEFAULT_FPS = 25
_HELD_FRAMES = 1.5  # a last frame that the file shows for longer than so many is held on purpose
_COMMON_COLORSPACES = {0, 1, 2, 4, 5, 6, 7, 9}  # FFmpeg's numbers, for those that every version converts


class Scan(NamedTuple):
    """What ``scan`` finds out about one video, in the form in which it is kept, saved and pickled."""

    packed_index: bytes
    orientation: Orientation


def scan(path: str) -> Scan:
    with contextlib.closing(Container(path)) as container:
        container.check_complete()
        packets = _PacketScan(container)
    if not packets.regular:
        with contextlib.closing(Container(path)) as container:
            packets.decode_all(container)
    if not packets.decoded:
        raise ValueError(f"{path} has a video stream, but no frame of it can be decoded. Leave it out.")
    return Scan(packets.index().pack(), packets.orientation)


class _PacketScan:
    """The timestamps, keyframes and flags that ``scan`` collects in one pass over a video's packets."""

    def __init__(self, container: Container) -> None:
        stream, decoder = container.stream, container.decoder
        self._file_bytes = container.file_bytes
        self._timed = container.format in _TIMED_FORMATS
        self._can_reorder = bool(decoder.codec.reorder)
        rate = stream.guessed_rate or stream.average_rate or Fraction(_DEFAULT_FPS)
        self._time_base = Fraction(stream.time_base.numerator, stream.time_base.denominator)
        self._nominal_ticks = max(1, round(Fraction(rate.denominator, rate.numerator) / self._time_base))
        self._fully_decoded, self._path = False, container.path
        self._last_shown = MISSING, 0  # the latest time of a frame, and for how long the file shows that one

        self.decoded: list[int | None] = []  # the packet of each frame that was decoded, in the order shown
        self.orientation = AS_STORED  # of the first frame
        self.regular = True
        pts, dts, keyframes, shown = array("q"), array("q"), array("q"), bytearray()
        idr: list[bool] = []
        codec, probed, held_back, cut_short = decoder.name, 0, False, False
        may_hide = codec in ("vp8", "vp9")
        for number, packet in enumerate(container.packets()):
            pts.append(or_missing(packet.pts))
            dts.append(or_missing(packet.dts))
            shown.append(not packet.is_discard and not (may_hide and _is_hidden(codec, packet)))
            if shown[-1] and self._timed:
                self._last_shown = max(self._last_shown, (pts[-1], packet.duration or 0))
            cut_short = packet.is_corrupt
            if packet.is_keyframe:
                keyframes.extend((number, checksum(packet), or_missing(packet.pos), pts[-1], dts[-1], 1))
                idr.append(codec == "h264" and _is_idr(bytes(packet), container.format))
            if codec == "mpeg4":
                # An uncoded picture shows nothing, unless it stands in for a B-frame that DivX or Xvid
                # packed into the packet before.
                if packet.size <= _MAX_UNCODED_VOP_BYTES and not held_back:
                    self.regular = False
                held_back = bytes(packet).count(_VOP_START) > 1
            if len(self.decoded) < _PROBE_FRAMES:
                self._decode(decoder, packet, number)
                probed = number + 1
        if cut_short and container.format != "mpegts":  # there the flag means any lost packet
            raise container.truncated()
        self._decode(decoder, None, 0)

        self._reorders = bool(decoder.has_b_frames)
        self._pts, self._dts = np.array(pts, np.int64), np.array(dts, np.int64)
        self._keyframes = np.array(keyframes, "<i8").view(KEYFRAME)
        self._shown = np.array(shown, np.uint8).astype(bool)
        splices = _clock_resets(self._dts)
        if len(splices) and container.format in ("mov", "mpegts") and self._can_reorder:
            self._mark_dependent_keyframes(splices, idr if codec == "h264" else None)
            self.regular = False
        self.regular = self.regular and self._apply_probe(probed)

    def _mark_dependent_keyframes(self, splices: NDArray[np.intp], idr: list[bool] | None) -> None:
        """Mark the keyframes after a join or an edit-list jump, where the decoder keeps older references.

        That ends after a whole group of pictures, but in H.264 only an IDR picture is sure to end it.
        """
        if idr is not None:
            self._keyframes["independent"] = idr
            return
        for first in self._keyframes["packet"].searchsorted(splices):
            self._keyframes["independent"][first : first + _KEYFRAMES_AFTER_SPLICE] = False

    def decode_all(self, container: Container) -> None:
        self.decoded = []
        for number, packet in enumerate(container.packets()):
            self._decode(container.decoder, packet, number)
        self._decode(container.decoder, None, 0)
        self._shown[:] = False
        self._shown[[number for number in self.decoded if number is not None]] = True
        self._fully_decoded = True

    def _decode(self, decoder: VideoCodecContext, packet: Packet | None, number: int) -> None:
        if packet is not None:
            packet.pts = number  # the decoder hands it on to the packet's frame
        with contextlib.suppress(import_av().FFmpegError):  # then the packet shows nothing
            frames = decoder.decode(packet)
            if frames and not self.decoded:
                self.orientation = orientation_of(frames[0])
                self._require_rgb(frames[0])
            self.decoded += [frame.pts for frame in frames]

    def _require_rgb(self, frame: VideoFrame) -> None:
        try:
            if frame.colorspace not in _COMMON_COLORSPACES:
                frame.reformat(format="rgb24", threads=1)
        except import_av().FFmpegError as error:
            raise ValueError(
                f"{self._path} has colours that this FFmpeg cannot turn into RGB (matrix {frame.colorspace}, "
                f"such as YCgCo or ICtCp: {error}). Convert the video to BT.709, or leave it out."
            ) from None

    def _apply_probe(self, probed: int) -> bool:
        """Hide the packets that a cut left without references. Return whether the rest gave a frame each."""
        seen = sorted({number for number in self.decoded if number is not None})
        if not seen or len(seen) < len(self.decoded):
            return not self.decoded
        # Those come before the first frame's packet, or straight after it in an open group of pictures.
        settled = seen[1] if len(seen) > 1 else probed
        self._shown[:settled] = False
        self._shown[seen[0]] = True
        return np.flatnonzero(self._shown[:probed]).tolist() == seen

    def index(self) -> VideoIndex:
        shown = np.flatnonzero(self._shown)
        frame_of_packet = np.full(len(self._shown), NO_FRAME, np.int64)
        keyframes, count = self._keyframes, len(shown)
        order = self._order(shown)
        if order is not None:
            frame_of_packet[order] = np.arange(count)
        else:
            frame_of_packet[shown] = UNKNOWN
            if self._fully_decoded:  # frames and packets do not pair up, so count from the start
                keyframes, count = keyframes[:0], len(self.decoded)
        ticks, held_for = self._ticks(shown, count), self._last_shown[1]
        if count and held_for > _HELD_FRAMES * (ticks[-1] - ticks[-2]):
            ticks[-1] = ticks[-2] + held_for
        time_base = (self._time_base.numerator, self._time_base.denominator)
        return VideoIndex(self._file_bytes, frame_of_packet, keyframes, ticks, time_base)

    def _order(self, shown: NDArray[np.intp]) -> NDArray[np.intp] | None:
        """The packet of each frame, or None if the timestamps cannot be relied on for it."""
        if self._fully_decoded:
            return np.array(self.decoded) if len(self.decoded) == len(shown) else None
        if not self._can_reorder:
            return shown
        pts = self._pts[shown]
        if not self._timed or (pts == MISSING).any() or len(np.unique(pts)) < len(pts):
            return None
        by_time = np.argsort(pts)
        moved = np.abs(by_time - np.arange(len(pts))).max()
        # A clock that was set back moves frames far. Times made up for a raw stream move none.
        if moved > _MAX_REORDER_FRAMES or (moved == 0 and self._reorders):
            return None
        order = shown[by_time]
        probed = order[order <= max(number or 0 for number in self.decoded)]
        return order if probed.tolist() == self.decoded else None

    def _ticks(self, shown: NDArray[np.intp], count: int) -> NDArray[np.int64]:
        """When each frame starts, from 0, and when the last one ends."""
        stamps = (self._pts if self._timed or not self._can_reorder else self._dts)[shown]
        known = np.flatnonzero(stamps != MISSING)
        if len(known) < 2 or len(stamps) != count:
            return np.arange(count + 1, dtype=np.int64) * self._nominal_ticks
        # Sort each stretch between resets of the clock, as where two recordings were joined.
        stretches = np.split(stamps[known], _clock_resets(self._dts[shown][known]))
        steps, gaps = np.diff(np.concatenate([np.sort(part) for part in stretches])), np.diff(known)
        usual = np.median((steps / gaps)[steps > 0]) if (steps > 0).any() else self._nominal_ticks
        if not steps.any():
            steps = gaps * usual
        steps = np.where(steps < -_MAX_JITTER_FRAMES * usual, gaps * usual, steps)
        at_known = np.maximum.accumulate(np.concatenate([[0], steps.cumsum()])) + known[0] * usual
        end = at_known[-1] + (count - known[-1]) * usual
        # Frames without a timestamp are spread evenly between those with one.
        ticks = np.interp(np.arange(count + 1), np.r_[0, known, count], np.r_[0, at_known, end])
        return ticks.round().astype(np.int64)


def _clock_resets(dts: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.flatnonzero((dts[1:] < dts[:-1]) & (dts[1:] != MISSING)) + 1


def _is_hidden(codec: str, packet: Packet) -> bool:
    """Whether the packet is a VP8 or VP9 frame that only serves as a reference."""
    if codec == "vp8":
        return not memoryview(packet)[0] & 0x10
    if codec == "vp9":
        data = memoryview(packet)
        if data[-1] & 0xE0 == 0xC0:  # a superframe: hidden frames together with a shown one
            return False
        flags = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # profile 3 has one more bit
        return not flags & 0x0A  # neither show_existing_frame nor show_frame
    return False


def _is_idr(data: bytes, container_format: str) -> bool:
    """Whether an H.264 packet holds a picture that resets the decoder."""
    if container_format == "mpegts":
        return re.search(rb"\x00\x00\x01[\x25\x45\x65]", data) is not None
    start = 0
    while start + 4 < len(data):  # each unit follows its length
        if data[start + 4] & 0x1F == 5:
            return True
        start += 4 + int.from_bytes(data[start : start + 4], "big")
    return False
