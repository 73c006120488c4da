"""Random access to the frames of one video, equal to a decode from its start.

Decoding starts at the last keyframe that is shown no later than the wanted frame. Whatever the decoder gives
before that keyframe's own picture refers to packets that it has not seen, and is dropped. Every frame carries
its packet's number, which the index turns into a frame number; where it cannot, frames are counted from the
keyframe. A keyframe that turns out not to be a whole picture is dropped, and an earlier one is used.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from torchdata_ext.datapipes._video.container import import_av
from torchdata_ext.datapipes._video.index import NO_FRAME, UNKNOWN, VideoIndex
from torchdata_ext.datapipes._video.packets import PacketCursor

if TYPE_CHECKING:
    from av import Packet, VideoFrame

_MAX_DELAY_PACKETS = 48  # no decoder holds a picture back for longer
_MAX_LEADING_FRAMES = 16
_MAX_FALSE_KEYFRAMES = 4  # in one read, before it gives up on keyframes
_INTRA = 1  # AV_PICTURE_TYPE_I
_SELF_CONTAINED_CODECS = {"h264", "hevc", "vp8", "vp9", "libdav1d", "mjpeg"}


class VideoReader:
    """The decoder of one open video, which one thread at a time borrows from its ``Decoders``."""

    def __init__(self, path: str, index: VideoIndex) -> None:
        self._path = path
        self._index = index
        self._frame_of_packet = index.frame_of_packet
        self._must_count = bool((index.frame_of_packet == UNKNOWN).any())
        self._shown = index.frame_of_packet != NO_FRAME
        self._shown_before = np.r_[0, self._shown.cumsum()] if self._must_count else np.empty(0, int)
        self._key_packets = np.ascontiguousarray(index.keyframes["packet"])
        independent = index.keyframes["independent"] != 0
        self._can_skip = not self._must_count and bool(independent.all())
        self._usable = np.flatnonzero(independent & self._shown[self._key_packets] & (self._key_packets > 0))
        usable_packets = self._key_packets[self._usable]
        # The frame of each usable keyframe. When counting it is a lower bound: some later packets may be
        # shown first.
        if self._must_count:
            self._key_frames = self._shown_before[usable_packets]
        else:
            self._key_frames = index.frame_of_packet[usable_packets]

        self._cursor: PacketCursor | None = None
        self._ready: deque[VideoFrame] = deque()  # decoded and not yet looked at
        self._recent: deque[int] = deque(maxlen=_MAX_DELAY_PACKETS)  # packets of the last frames counted
        self._frame: Any = None
        self._number = -1  # the number of self._frame
        self._drained = False
        self._only: frozenset[int] | None = None
        self._sent: set[int] = set()  # those of self._only whose packets the decoder has had since its reset

    def expect_only(self, numbers: Iterable[int]) -> None:
        """Promise to read just these frames, in rising order, so that less of the rest need be decoded."""
        self._only = frozenset(numbers)

    @property
    def position(self) -> int:
        """The number of the frame that was read last, or -1."""
        return self._number

    def read(self, number: int) -> VideoFrame:
        """Return the frame with this number."""
        if self._frame is not None and number == self._number:
            return self._frame
        try:
            if self._cursor is None:
                self._cursor = PacketCursor(self._path, self._index)
                self._reset()
                self._decode_first_packet(self._cursor, number)
            self._seek_before(self._cursor, number)
            if not self._decode_until(self._cursor, number):
                self._cursor.reopen()
                self._reset()
                if not self._decode_until(self._cursor, number, skip=False):
                    raise self._damaged_error(number, "the decoder leaves out frames")
        except BaseException as error:
            self.close()  # the position is unknown, so the next read starts afresh
            if isinstance(error, import_av().FFmpegError):
                raise self._damaged_error(number, error.strerror) from error
            raise
        return self._frame

    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        self._reset()
        if cursor is not None:
            cursor.close()

    def _reset(self) -> None:
        self._ready.clear()
        self._recent.clear()
        self._sent.clear()
        self._frame, self._number, self._drained = None, -1, False
        if self._cursor is not None:
            self._cursor.container.decoder.flush_buffers()
            self._cursor.container.decoder.skip_frame = "DEFAULT"

    def _decode_first_packet(self, cursor: PacketCursor, number: int) -> None:
        """Show the decoder the first packet, where a palette or the name of a faulty encoder may be."""
        decoder = cursor.container.decoder
        old_x264_bug = decoder.name == "h264" and "444" in (decoder.pix_fmt or "")
        if (decoder.name not in _SELF_CONTAINED_CODECS or old_x264_bug) and self._slot_before(number) >= 0:
            self._ready.extend(self._decode_next(cursor))

    def _slot_before(self, number: int) -> int:
        return int(self._key_frames.searchsorted(number, side="right")) - 1

    def _seek_before(self, cursor: PacketCursor, number: int) -> None:
        """Leave the decoder at a point from which going forward reaches the frame, with little waste."""
        slot, failures = self._slot_before(number), 0
        can_continue = number > self._number and not (self._drained and self._only is not None)
        while slot >= 0 and failures < _MAX_FALSE_KEYFRAMES:
            key = int(self._usable[slot])
            slack = _MAX_LEADING_FRAMES if self._must_count else 0
            if can_continue and self._key_packets[key] <= cursor.position + slack:
                return
            can_continue = False
            if not self._start_at(cursor, key, slot):
                self._usable = np.delete(self._usable, slot)
                self._key_frames = np.delete(self._key_frames, slot)
                failures += 1
            elif self._number <= number:
                return
            slot -= 1
        if not can_continue:
            if len(self._key_packets) and self._key_packets[0] == 0:
                cursor.move_to(0)
            else:
                cursor.reopen()
            self._reset()

    def _start_at(self, cursor: PacketCursor, key: int, slot: int) -> bool:
        """Decode a keyframe's picture and find its number. Return False if decoding cannot start there."""
        cursor.move_to(key)
        self._reset()
        decoder, start = cursor.container.decoder, cursor.position
        number = int(self._key_frames[slot])
        if self._must_count:
            leading = self._count_leading_frames(cursor)
            if leading is None:
                return False
            number = int(self._shown_before[start]) + leading
            self._key_frames[slot] = number
        while not self._drained and cursor.position < start + _MAX_DELAY_PACKETS:
            if self._only is not None and cursor.position > start and self._skips(cursor):
                self._skip_if_unwanted(cursor, number)
            with contextlib.suppress(import_av().FFmpegError):  # from frames that lack their references
                self._ready.extend(self._decode_next(cursor))
            while self._ready:
                frame = self._ready.popleft()
                if frame.pts == start:
                    self._frame, self._number = frame, number
                    # H.264 also flags the first picture of a gradual refresh, which is not whole.
                    return frame.pict_type == _INTRA or (frame.key_frame and decoder.name != "h264")
        return False

    def _count_leading_frames(self, cursor: PacketCursor) -> int | None:
        """How many packets after the keyframe at the cursor are shown before it. Leaves the cursor there.

        All such packets have been read by the time the decoder gives a frame after the keyframe's. So count
        the packets read by then, and subtract the keyframe and the frames that came after it.
        """
        decoder, start = cursor.container.decoder, cursor.position
        packets: list[Packet] = []
        decoded: list[int] = []
        while True:
            enough = start in decoded[:-1] or len(packets) == _MAX_DELAY_PACKETS
            packet = None if enough else cursor.read()
            with contextlib.suppress(import_av().FFmpegError):
                decoded += [frame.pts for frame in decoder.decode(packet)]
            if packet is None:
                break
            packets.append(packet)
        shown = int(np.count_nonzero(self._shown[start : cursor.position]))
        cursor.unread(packets)
        decoder.flush_buffers()
        return shown - len(decoded[decoded.index(start) :]) if start in decoded else None

    def _decode_next(self, cursor: PacketCursor) -> list[VideoFrame]:
        packet = cursor.read()
        self._drained = packet is None
        try:
            return cursor.container.decoder.decode(packet)
        except import_av().FFmpegError:
            if packet is None or self._shown[packet.pts]:
                raise
            return []

    def _decode_until(self, cursor: PacketCursor, number: int, skip: bool = True) -> bool:
        skip = skip and self._skips(cursor)
        may_drain = skip and self._is_last_before_a_seek(number)
        while self._frame is None or self._number != number:
            if self._ready:
                self._frame = self._ready.popleft()
                self._number = self._frame_number(self._frame)
            elif self._drained or self._number > number + _MAX_DELAY_PACKETS:
                return False
            elif may_drain and number in self._sent and self._starts_a_frame(cursor.position):
                # The decoder holds the picture back until it has seen later ones, which nobody wants.
                self._ready.extend(cursor.container.decoder.decode(None))
                self._drained = True
            else:
                if skip:
                    self._skip_if_unwanted(cursor, number)
                self._ready.extend(self._decode_next(cursor))
        return True

    def _skips(self, cursor: PacketCursor) -> bool:
        # In H.264 the mark for a non-reference picture is reliable, so an unwanted one can be skipped.
        return self._can_skip and cursor.container.decoder.name == "h264"

    def _skip_if_unwanted(self, cursor: PacketCursor, number: int) -> None:
        if cursor.position < len(self._frame_of_packet):
            frame = self._frame_of_packet.item(cursor.position)
            unwanted = frame < number if self._only is None else frame not in self._only
            cursor.container.decoder.skip_frame = "NONREF" if unwanted and frame >= 0 else "DEFAULT"
            if self._only is not None and not unwanted:
                self._sent.add(frame)

    def _is_last_before_a_seek(self, number: int) -> bool:
        """Whether the next frame to be read, if there is one, will be decoded from a later keyframe."""
        if self._only is None:
            return False
        following = min((other for other in self._only if other > number), default=None)
        return following is None or self._slot_before(following) > self._slot_before(number)

    def _starts_a_frame(self, packet: int) -> bool:
        """False for a packet that may be the second field of the picture before it."""
        return packet < len(self._shown) and bool(self._shown[packet])

    def _frame_number(self, frame: VideoFrame) -> int:
        packet = frame.pts
        if not self._must_count:
            return NO_FRAME if packet is None else int(self._frame_of_packet[packet])
        number = self._number + 1
        if frame.key_frame and len(self._key_packets) and packet is not None:
            # All earlier packets are shown before a keyframe, which is a check on the count.
            leading = sum(earlier > packet for earlier in self._recent)
            if number != self._shown_before[packet] + leading:
                raise self._damaged_error(number, "the decoder leaves out frames")
        if packet is not None:
            self._recent.append(packet)
        return number

    def _damaged_error(self, number: int, cause: str) -> ValueError:
        return ValueError(
            f"{self._path} is damaged at or before frame {number} ({cause}). Re-encode it or leave it out."
        )
