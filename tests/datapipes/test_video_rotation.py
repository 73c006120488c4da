"""Frames are upright, as the ffmpeg program shows them."""

import math
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from videos import decode, encode, set_display_matrix

from torchdata_ext import VideoFrames

# Each matrix, with what it does to an array of shape (..., height, width).
RIGHT_ANGLES = {
    (1, 0, 0, 1): lambda x: x,
    (-1, 0, 0, 1): lambda x: x[..., ::-1],
    (1, 0, 0, -1): lambda x: x[..., ::-1, :],
    (-1, 0, 0, -1): lambda x: x[..., ::-1, ::-1],
    (0, 1, 1, 0): lambda x: x.swapaxes(-1, -2),
    (0, 1, -1, 0): lambda x: x.swapaxes(-1, -2)[..., ::-1],  # a phone that was held upright
    (0, -1, 1, 0): lambda x: x.swapaxes(-1, -2)[..., ::-1, :],
    (0, -1, -1, 0): lambda x: x.swapaxes(-1, -2)[..., ::-1, ::-1],
}
PHONE = (0, 1, -1, 0)


def turned_by(degrees, mirror=1):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return mirror * cos, sin, -mirror * sin, cos


def video(folder, matrix):
    return set_display_matrix(encode(folder / "v.mp4", frames=3), *matrix)


@pytest.mark.parametrize("matrix", RIGHT_ANGLES, ids=str)
def test_every_right_angle_and_mirror(tmp_path, matrix):
    path, upright = video(tmp_path, matrix), RIGHT_ANGLES[matrix]
    stored = np.array(decode(path))
    assert np.array_equal(VideoFrames(path)[2], upright(stored[2]))
    assert np.array_equal(pickle.loads(pickle.dumps(VideoFrames(path, num_frames=3)))[0], upright(stored))
    assert np.array_equal(VideoFrames(path, clip_length=3, rotate=False)[0], stored)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
@pytest.mark.parametrize(
    "matrix",
    [*RIGHT_ANGLES, (0, 2, -2, 0), turned_by(89.7), turned_by(30), turned_by(-100), turned_by(30, mirror=-1)],
    ids=str,
)
def test_frames_are_those_that_ffmpeg_shows(tmp_path, matrix):
    path = video(tmp_path, matrix)
    subprocess.run(["ffmpeg", "-v", "error", "-i", path, "-frames:v", "1", tmp_path / "f.bmp"], check=True)
    (expected,), actual = decode(tmp_path / "f.bmp"), VideoFrames(path)[0].numpy()
    assert actual.shape == expected.shape
    # At an odd angle ffmpeg turns the colour planes at half the resolution. A wrong turn differs by 60.
    assert np.abs(actual.astype(int) - expected).mean() < 12


def test_an_odd_angle_keeps_the_size_and_has_black_corners(tmp_path):
    path = video(tmp_path, turned_by(45))
    frame, stored = VideoFrames(path)[0].numpy().astype(int), decode(path)[0]
    assert frame.shape == stored.shape
    assert not frame[:, ::47, ::63].any()
    # The middle of a block, 12 pixels to the right of the centre and 4 below it, has moved clockwise.
    assert np.abs(frame[:, 35, 37] - stored[:, 28, 44]).max() < 10


def test_a_size_is_that_of_the_upright_frame(tmp_path):
    path, upright = video(tmp_path, PHONE), RIGHT_ANGLES[PHONE]
    assert np.array_equal(VideoFrames(path, size=(30, 20))[0], upright(decode(path, (20, 30))[0]))
    assert np.array_equal(VideoFrames(path, size=24)[0], upright(decode(path, (24, 32))[0])[:, 4:28])


def test_a_matrix_of_zeros_turns_nothing(tmp_path):
    path = video(tmp_path, (0, 0, 0, 0))
    assert np.array_equal(VideoFrames(path)[0], decode(path)[0])


def test_a_version_1_pickle_gives_the_frames_that_it_gave(tmp_path, monkeypatch):
    fixtures = Path(__file__).parents[1] / "fixtures"
    monkeypatch.chdir(tmp_path)
    # The pickle names its video by a relative path, and has no need of it until it reads.
    frames = pickle.loads((fixtures / "file_source_options_v1.pickle").read_bytes())["frames"]
    path = set_display_matrix(Path(shutil.copy(fixtures / "clip.mp4", tmp_path)), *PHONE)
    assert np.array_equal(frames[3], decode(path)[3])
    assert not np.array_equal(frames[3], VideoFrames(path)[3])
    assert (frames.frame_counts.tolist(), frames.skipped) == ([12], {})
