"""Sources that version 1 pickled. The fixture names its files by relative paths."""

import pickle
from pathlib import Path

import numpy as np
import torch

from torchdata_ext import VideoFrames


def test_version_1_pickles_of_the_file_sources_open(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "fixtures")
    rows, clips, handles = pickle.loads(Path("file_sources_v1.pickle").read_bytes())
    expected = np.arange(12).reshape(4, 3).tolist()
    assert [rows[index].tolist() for index in range(len(rows))] == expected
    assert handles["rows.npy"].tolist() == expected
    fresh = VideoFrames(["clip.mp4"], clip_length=3, stride=2)
    assert len(clips) == len(fresh) > 0
    assert torch.equal(torch.stack(list(clips)), torch.stack(list(fresh)))
