"""Sources that version 1 pickled. The fixtures name their files by relative paths."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from torchdata_ext import VideoFrames


def test_version_1_pickles_of_the_file_sources_open(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "fixtures")
    rows, clips, handles = pickle.loads(Path("file_sources_v1.pickle").read_bytes())
    expected = np.arange(12).reshape(4, 3).tolist()
    assert [rows[index].tolist() for index in range(len(rows))] == expected
    assert handles["rows.npy"].tolist() == expected
    fresh = VideoFrames(["clip.mp4"], clip_length=3, stride=2)
    assert len(clips) == len(fresh) > 0
    assert torch.equal(torch.stack(list(clips)), torch.stack(list(fresh)))


@pytest.fixture
def stored(monkeypatch):
    """Sources that were made with other arguments than the defaults, each with an attribute of the user's."""
    monkeypatch.chdir(Path(__file__).parents[1] / "fixtures")
    return pickle.loads(Path("file_source_options_v1.pickle").read_bytes())


def test_version_1_pickles_keep_the_users_attributes(stored):
    assert [source.labels for source in stored.values()] == [["cat", "dog"]] * 6


def test_version_1_pickles_of_raw_fortran_and_structured_arrays_open(stored):
    for name in ("raw", "fortran"):
        assert stored[name][:].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert list(stored["structured"]) == [{"label": 1, "weight": 0.5}, {"label": 2, "weight": 1.5}]


def test_version_1_pickles_of_single_frames_and_resampled_clips_open(stored):
    frames, clips = stored["frames"], stored["resampled"]
    assert (len(frames), frames[0].shape, clips[0].shape) == (12, (3, 16, 16), (2, 3, 8, 12))
    places = [clips.locate(index) for index in range(len(clips))]
    assert [(place.video, place.frame) for place in places] == [(v, f) for v in (0, 1) for f in (0, 2, 5, 7)]
    brightness = [item.float().mean().item() for item in (*frames, *clips)]
    expected = [85, 101, 101, 117, 102, 117, 117, 133, 101, 117, 117, 132, *[92, 109, 125, 124] * 2]
    assert brightness == pytest.approx(expected, abs=3)  # releases of FFmpeg round differently


def test_a_version_1_pickle_of_a_handle_cache_keeps_its_limit(stored):
    handles = stored["handles"]
    first = handles["rows.npy"]
    assert handles["rows.npy"] is first
    assert handles["columns.npy"].shape == (3, 2)
    assert handles["rows.npy"] is not first
