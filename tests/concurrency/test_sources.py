"""The package's own sources, read by the threads of a loader."""

import numpy as np
import pytest
import torch
from mishaps import notices
from support import numbers

from torchdata_ext import HandleCache, MemmapArray, SharedList, VideoFrames

from .stores import here_or_in_a_worker, loader_of


@here_or_in_a_worker
def test_they_give_what_they_give_to_one_thread(make_loader, workers, tmp_path):
    videos = pytest.importorskip("videos")
    paths = [videos.encode(tmp_path / f"{n}.mp4", frames=12, seed=n) for n in range(3)]
    for number in range(6):
        np.save(tmp_path / f"{number}.npy", np.arange(400).reshape(100, 4) + number)

    def two_epochs(concurrency):
        frames, records = VideoFrames(paths), SharedList({"row": n} for n in range(100))
        rows = MemmapArray(tmp_path / "0.npy")
        files = HandleCache(lambda number: np.load(tmp_path / f"{number}.npy", mmap_mode="r"), max_open=2)

        def load(index):
            row = records[index]["row"]
            return frames[row % 36], rows[row], files[row % 6][row].copy()

        keys = numbers(100).shuffle().sharding_filter()
        pipe = keys.cached_map(lambda key: 3 * key, "1MiB", key=int).map(lambda key: load(key // 3))
        loader = make_loader(pipe.batch(10).collate(), num_workers=workers, concurrency=concurrency)
        return [part for batch in [*loader, *loader] for part in batch]

    with notices() as texts:
        found, expected = two_epochs(8), two_epochs(None)
    assert len(found) == len(expected) == 60 and all(map(torch.equal, found, expected)) and not texts


def test_the_random_frames_of_a_video_do_not_depend_on_timing(tmp_path):
    paths = [pytest.importorskip("videos").encode(tmp_path / "one.mp4", frames=24)] * 8
    dataset = VideoFrames(paths, num_frames=4, random_frames=True)
    with notices() as texts:
        one, eight = (torch.cat(list(loader_of(dataset, concurrency=n))) for n in (1, 8))
    assert torch.equal(one, eight) and len(one.unique(dim=0)) > 1 and not texts
