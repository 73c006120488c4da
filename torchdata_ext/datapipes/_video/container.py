"""Opening a video file with PyAV, and the errors for files that are not whole videos."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from av import Packet

_OLDEST_AV = 17  # earlier releases give wrong colours when they convert some videos to RGB
_ATTACHED_PICTURE = 0x400  # AV_DISPOSITION_ATTACHED_PIC, which marks cover art
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg would render these as a scrolling terminal
_TS_PACKET_BYTES = (188, 192, 204)


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError(
            "VideoFrames needs PyAV. In a clone of torchdata-ext, run: pip install '.[video]'"
        ) from error
    if av_major_version(av) < _OLDEST_AV:
        raise ImportError(
            f"VideoFrames needs PyAV {_OLDEST_AV} or later, but {av.__version__} is installed, which gives "
            "wrong colours. Run: pip install --upgrade av"
        )
    return av


def av_major_version(av: Any) -> int:
    return int(av.__version__.partition(".")[0])


class Container:
    """An open file and its first video stream, with a decoder that starts no threads.

    The loader's workers are the parallelism, and a decoder with threads cannot be closed after a fork.
    """

    def __init__(self, path: str) -> None:
        av = import_av()
        with open(path, "rb") as file:  # this raises the usual errors for a missing file or a directory
            self.file_bytes = os.fstat(file.fileno()).st_size
        if self.file_bytes == 0:
            raise ValueError(f"{path} is empty (0 bytes). Copy it again or leave it out.")
        # Before PyAV 19, which dropped the argument, a tag that is not UTF-8 made the opening fail.
        leniency = {"metadata_errors": "ignore"} if av_major_version(av) < 19 else {}
        try:
            self._input = av.open(path, **leniency)
        except av.FFmpegError as error:
            raise ValueError(
                f"{path} cannot be opened as a video ({error.strerror}): it is truncated, damaged or not a "
                "video. Copy it again or leave it out."
            ) from error
        self.path = path
        self.format: str = self._input.format.name.split(",")[0]
        try:
            self.stream = self._find_stream()
        except BaseException:
            self._input.close()
            raise
        self.decoder = self.stream.codec_context
        self.decoder.thread_count = 1

    def _find_stream(self) -> Any:
        for stream in self._input.streams.video:
            if stream.disposition.value & _ATTACHED_PICTURE or self.format in _TEXT_FORMATS:
                continue
            if stream.codec_context is None:
                raise ValueError(f"{self.path} uses a codec that this PyAV cannot decode. Re-encode it.")
            return stream
        raise ValueError(f"{self.path} has no video stream (its format is {self.format}). Leave it out.")

    def packets(self) -> Iterator[Packet]:
        """Yield the packets from the current position, skipping empty ones, which would end the decoding."""
        ffmpeg_error = import_av().FFmpegError  # at exit, this may be closed after the module is emptied
        try:
            # PyAV 18 frees a generator's own packet when it is closed, but not when it is dropped.
            with contextlib.closing(self._input.demux(self.stream)) as packets:
                for packet in packets:
                    if packet.size:
                        yield packet
        except ffmpeg_error as error:
            raise ValueError(
                f"{self.path} cannot be read to its end ({error.strerror}): it is truncated or damaged. "
                "Copy it again or leave it out."
            ) from error

    def seek(self, target: int, *, by_byte: bool) -> bool:
        """Move to somewhere near a timestamp or byte. Returns false if the format refuses."""
        try:
            self._input.seek(target, stream=self.stream, unsupported_byte_offset=by_byte)
        except import_av().FFmpegError:
            return False
        return True

    def check_complete(self) -> None:
        """Raise if the file ends before its own headers say. FFmpeg would just report fewer frames."""
        with open(self.path, "rb") as file:
            if self.format == "mov":
                missing = _mp4_end(file, self.file_bytes) > self.file_bytes
            elif self.format == "matroska":
                missing = _matroska_end(file) > self.file_bytes
            elif self.format == "avi":
                missing = _riff_end(file) > self.file_bytes
            else:
                missing = self.format == "mpegts" and not _ends_with_whole_ts_packets(file, self.file_bytes)
        if missing:
            raise self.truncated()

    def truncated(self) -> ValueError:
        return ValueError(
            f"{self.path} is truncated: it ends in the middle of its data, after {self.file_bytes} bytes. "
            "Copy it again, or keep what is there with: ffmpeg -i <file> -c copy <new file>"
        )

    def close(self) -> None:
        self.stream = self.decoder = None  # the decoder's buffers live as long as these do
        self._input.close()


def _mp4_end(file: BinaryIO, file_bytes: int) -> int:
    """Where the last top-level box of media ends. Cameras append trailers that are not boxes."""
    start = end = 0
    while start + 8 <= file_bytes:
        file.seek(start)
        header = file.read(16)
        size = int.from_bytes(header[:4], "big")
        if size == 1:
            size = int.from_bytes(header[8:], "big")
        if size < 8:  # 0 means "to the end of the file"
            break
        start += size
        if header[4:8] in (b"mdat", b"moov", b"moof"):
            end = start
    return end


def _matroska_end(file: BinaryIO) -> int:
    """Where the segment, the second top-level element, ends; 0 for a live recording, which does not say."""
    end = 0
    for element_id in (b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"):
        file.seek(end)
        header = file.read(12)
        if len(header) < 12 or header[:4] != element_id or header[4] == 0:
            return 0
        width = 9 - header[4].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(header[4 : 4 + width], "big") & unknown
        if size == unknown:
            return 0
        end += 4 + width + size
    return end


def _riff_end(file: BinaryIO) -> int:
    """Where the last RIFF chunk ends; a file over 1 GiB has several, and a piped one has no sizes."""
    end = 0
    while (header := file.read(8))[:4] == b"RIFF" and header[4:] != b"\xff" * 4:
        end = file.tell() + int.from_bytes(header[4:], "little")
        file.seek(end + end % 2)
    return end


def _ends_with_whole_ts_packets(file: BinaryIO, file_bytes: int) -> bool:
    file.seek(max(0, file_bytes - 2 * max(_TS_PACKET_BYTES)))
    tail = file.read()
    for size in _TS_PACKET_BYTES:
        sync = 4 if size == 192 else 0  # Blu-ray puts a timestamp before each packet
        if tail[-2 * size :][sync::size] == b"\x47\x47":
            return True
    return False
