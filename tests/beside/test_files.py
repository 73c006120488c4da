"""Videos and scan caches as other programs write them."""

import gzip
import json
from fractions import Fraction

import av
import pytest
import videos

from torchdata_ext import VideoFrames


def write(path, frames=25, last_frame_s=None, colorspace=None):
    with av.open(str(path), "w") as output:
        stream = output.add_stream("mpeg4" if colorspace is None else "libx264", rate=25)
        stream.width, stream.height = 64, 48
        if colorspace is not None:
            stream.codec_context.colorspace = colorspace
        pictures = (av.VideoFrame.from_ndarray(videos.picture(n), format="rgb24") for n in range(frames))
        packets = [packet for frame in (*pictures, None) for packet in stream.encode(frame)]
        if last_frame_s is not None:
            packets[-1].duration = int(Fraction(last_frame_s) / packets[-1].time_base)
        output.mux(packets)
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("frames", [1, 25])
def test_a_last_frame_that_is_held_counts_for_as_long_as_it_is_shown(tmp_path, suffix, frames):
    path = write(tmp_path / f"held.{suffix}", frames, last_frame_s=9)
    assert len(VideoFrames([path], fps=1)) == (10 if frames > 1 else 9)


@pytest.mark.parametrize("colorspace", [8, 10, 14], ids=["YCgCo", "BT.2020-CL", "ICtCp"])
def test_a_rare_colour_matrix_gives_frames_or_an_error_at_the_scan(tmp_path, colorspace):
    path = write(tmp_path / "rare.mp4", 3, colorspace=colorspace)
    try:
        frames = VideoFrames([path])
    except ValueError as error:
        assert "rare.mp4 has colours that this FFmpeg cannot turn into RGB" in str(error)
    else:
        assert frames[0].shape == (3, 48, 64)


@pytest.mark.parametrize("damage", ["a list of videos", "another index"])
def test_a_scan_cache_that_holds_something_else_is_named_and_made_anew(tmp_path, damage):
    path, cache = write(tmp_path / "video.mp4", 3), tmp_path / "videos.scan"
    VideoFrames([path], scan_cache=cache)
    first_line, _, rest = cache.read_bytes().partition(b"\n")
    saved = json.loads(gzip.decompress(rest))
    for entry in saved["videos"].values():
        entry[2] = "AAAA"
    if damage == "a list of videos":
        saved["videos"] = list(saved["videos"])
    cache.write_bytes(first_line + b"\n" + gzip.compress(json.dumps(saved).encode()))
    with pytest.warns(UserWarning, match=r"videos\.scan"):
        assert len(VideoFrames([path], scan_cache=cache)) == 3
