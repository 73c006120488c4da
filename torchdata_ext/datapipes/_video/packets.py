"""A position among a video's packets that is always known exactly.

A container's seek lands early, late or in the middle of a packet, and the timestamps after it may be made
up. So a seek is only a hint: the cursor reads on until it recognises a keyframe by its bytes. If that is too
far it seeks further back, and in the end it opens the file again and counts.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from torchdata_ext.datapipes._video.container import Container
from torchdata_ext.datapipes._video.index import MISSING, VideoIndex, checksum, or_missing

if TYPE_CHECKING:
    from av import Packet

# These have no table of keyframes, but can be read from any byte.
_STREAM_FORMATS = {"mpegts", "mpeg", "h264", "hevc", "m4v", "mpegvideo", "mjpeg", "jpeg_pipe"}
_SEEK_BACK_KEYFRAMES = (0, 1, 2, 8, 64)
_MAX_SKIP_PACKETS = 64  # reading past this many is no more expensive than a seek


class PacketCursor:
    """A ``VideoReader``'s open file, and the exact number of the packet that comes next."""

    def __init__(self, path: str, index: VideoIndex) -> None:
        self._path = path
        self._index = index
        self._keyframes = index.keyframes
        self._key_packets = np.ascontiguousarray(index.keyframes["packet"])
        self._open()

    def _open(self) -> None:
        container = Container(self._path)
        if container.file_bytes != self._index.file_bytes:
            container.close()
            raise self._changed_error()
        self.container = container
        self.position = 0  # the number of the packet that read() gives next
        self._packets = container.packets()
        self._unread: deque[Packet] = deque()

    def reopen(self) -> None:
        """Go to the first packet, with a new decoder."""
        self.close()
        self._open()

    def read(self) -> Packet | None:
        """Return the next packet, or None at the end. Its ``pts`` is its number, which frames inherit."""
        packet = self._unread.popleft() if self._unread else next(self._packets, None)
        if (packet is None) != (self.position == len(self._index.frame_of_packet)):
            raise self._changed_error()
        if packet is None:
            return None
        if packet.is_keyframe:
            key = self._key_packets.searchsorted(self.position)
            is_listed = key < len(self._key_packets) and self._key_packets[key] == self.position
            if is_listed and self._keyframes["checksum"][key] != checksum(packet):
                raise self._changed_error()
        packet.pts = self.position
        self.position += 1
        return packet

    def unread(self, packets: list[Packet]) -> None:
        self._unread.extendleft(reversed(packets))
        self.position -= len(packets)

    def move_to(self, key: int) -> None:
        """Make a keyframe the next packet."""
        target = int(self._key_packets[key])
        if not 0 <= target - self.position <= _MAX_SKIP_PACKETS:
            hints = dict.fromkeys(max(0, key - back) for back in _SEEK_BACK_KEYFRAMES)
            if not any(self._seek(hint) and self.position <= target for hint in hints):
                self.reopen()
        while self.position < target:
            self.read()

    def _seek(self, key: int) -> bool:
        """Go to a keyframe near the given one. After a failure, ``position`` is invalid."""
        pos, pts, dts = (int(self._keyframes[field][key]) for field in ("pos", "pts", "dts"))
        by_byte = self.container.format in _STREAM_FORMATS
        if by_byte:
            target = pos if key else 0
        else:
            target = dts if pts == MISSING or self.container.format == "avi" else pts
        if target == MISSING or not self.container.seek(target, by_byte=by_byte):
            return False
        self._unread.clear()
        self._packets = self.container.packets()
        try:
            for packet in self._packets:
                found = self._recognise(packet) if packet.is_keyframe else None
                if found is not None:
                    self.position = found
                    self._unread.append(packet)
                    return True
        except ValueError:  # the demuxer could not resynchronise there
            pass
        return False

    def _recognise(self, packet: Packet) -> int | None:
        matches = self._keyframes[self._keyframes["checksum"] == checksum(packet)]
        # A still scene repeats the bytes, and an edit list that shows a part twice repeats the position.
        for field in ("pos", "pts"):
            if len(matches) > 1:
                value = or_missing(getattr(packet, field))
                matches = matches[(matches[field] == value) & (value != MISSING)]
        return int(matches["packet"][0]) if len(matches) == 1 else None

    def _changed_error(self) -> ValueError:
        return ValueError(
            f"{self._path} has changed since its frames were counted. Make a new VideoFrames; if that has a "
            "scan_cache and the error stays, delete the cache."
        )

    def close(self) -> None:
        self._packets = iter(())
        self._unread.clear()
        self.container.close()
