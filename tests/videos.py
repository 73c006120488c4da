"""Encodes small real videos, and decodes them the plain way for comparison."""

import struct
from fractions import Fraction

import av
import numpy as np
import psutil

X264 = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
X264_OPEN = {"x264-params": "keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
X264_REFRESH = {"x264-params": "keyint=10:scenecut=0:bframes=0:intra-refresh=1"}
_X265 = "log-level=none:pools=none:frame-threads=1:keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0"
X265 = {"x265-params": _X265 + ":open-gop=0"}
X265_OPEN = {"x265-params": _X265 + ":open-gop=1"}
B_FRAMES = {"g": "10", "bf": "2"}
VPX = {"g": "12", "cpu-used": "5"}

_PIXEL_FORMATS = {"mjpeg": "yuvj420p", "png": "rgb24", "gif": "rgb8", "prores": "yuv422p10le"}


def picture(number, seed=0, size=(48, 64)):
    """A texture that slides, so that frames depend on each other, under a bar that makes each one unique."""
    height, width = size
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    image = np.roll(blocks.repeat(8, 0).repeat(8, 1)[:height, :width], number, axis=1)
    image[:8] = ((number >> (np.arange(width) * 8 // width)) & 1)[:, None] * 255
    return image


def encode(
    path,
    codec="libx264",
    options=X264,
    *,
    frames=40,
    rate=25,
    times_ms=None,
    seed=0,
    size=(48, 64),
    still=False,
    audio=False,
    pix_fmt=None,
    format=None,
    muxer_options=None,
):
    with av.open(str(path), "w", format=format, options=muxer_options or {}) as output:
        stream = output.add_stream(codec, rate=rate, options=dict(options))
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = pix_fmt or _PIXEL_FORMATS.get(codec, "yuv420p")
        stream.codec_context.thread_count = 1
        time_base = 1 / Fraction(rate) if times_ms is None else Fraction(1, 1000)
        stream.codec_context.time_base = time_base
        if audio:
            _add_silence(output, seconds=frames / rate)
        for number, pts in enumerate(range(frames) if times_ms is None else times_ms):
            frame = av.VideoFrame.from_ndarray(picture(0 if still else number, seed, size), format="rgb24")
            frame.pts, frame.time_base = pts, time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def encode_audio(path):
    with av.open(str(path), "w") as output:
        _add_silence(output, seconds=0.5)
    return path


def _add_silence(output, seconds):
    stream = output.add_stream("aac", rate=16000)
    samples = np.zeros((1, int(16000 * seconds)), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
    frame.sample_rate, frame.pts = 16000, 0
    output.mux(stream.encode(frame))
    output.mux(stream.encode())


def remux(source, path, edit):
    """Copy a video's packets to a new file through ``edit``, a function from their list to a list."""
    with av.open(str(source)) as original, av.open(str(path), "w") as output:
        video = original.streams.video[0]
        stream = output.add_stream_from_template(video)
        for packet in edit([packet for packet in original.demux(video) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return path


def with_bytes(packet, data):
    """A packet like the given one, with other contents."""
    new = av.Packet(len(data))
    new.update(data)
    new.pts, new.dts, new.time_base = packet.pts, packet.dts, packet.time_base
    new.is_keyframe = packet.is_keyframe
    return new


def set_edit_list(path, spans, rate=25):
    """Make an MP4 file from ``encode`` show only the given (first frame, number of frames) spans."""
    data = bytearray(path.read_bytes())
    moov = data.rindex(b"moov")
    movie_scale, media_scale = (
        struct.unpack_from(">I", data, data.index(box, moov) + 16)[0] for box in (b"mvhd", b"mdhd")
    )
    start = data.index(b"elst", moov) - 4
    old_size, _, _, _, _, delay = struct.unpack_from(">I4sIIIi", data, start)
    entries = b"".join(
        struct.pack(">IiI", count * movie_scale // rate, delay + first * media_scale // rate, 0x10000)
        for first, count in spans
    )
    box = struct.pack(">I4sII", 16 + len(entries), b"elst", 0, len(spans)) + entries
    for parent in (b"moov", b"trak", b"edts"):
        at = data.index(parent, moov) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(box) - old_size)
    data[start : start + old_size] = box
    path.write_bytes(data)
    return path


def set_display_matrix(path, a, b, c, d):
    """Make an MP4 file from ``encode`` show the stored point (x, y) at (a * x + c * y, b * x + d * y)."""
    data = bytearray(path.read_bytes())
    fixed = [round(value * 0x10000) for value in (a, b, 0, c, d)]
    struct.pack_into(">5i", data, data.index(b"tkhd", data.rindex(b"moov")) + 44, *fixed)
    path.write_bytes(data)
    return path


def copies(source, count):
    paths = [source.with_name(f"copy {number}{source.suffix}") for number in range(count)]
    for path in paths:
        path.write_bytes(source.read_bytes())
    return paths


def open_videos(directory):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(directory))]


def decode(path, size=None):
    """Every frame from the start, as (3, height, width) arrays. Packets that do not decode give none."""
    height, width = size or (None, None)
    frames = []
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        for packet in [*(packet for packet in container.demux(stream) if packet.size), None]:
            try:
                decoded = stream.codec_context.decode(packet)
            except av.FFmpegError:
                continue
            # PyAV keeps the scaler. If it had threads, a child forked on any other thread would hang.
            size = {"width": width, "height": height}
            frames += [frame.to_ndarray(format="rgb24", threads=1, **size).copy() for frame in decoded]
    return [frame.transpose(2, 0, 1) for frame in frames]
