"""One limit on open decoders for the process, and threads that share them."""

import os
import random
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import in_forked_child
from torch.utils.data import ConcatDataset
from videos import copies, decode, encode, open_videos

from torchdata_ext import BlockShuffleSampler, VideoFrames
from torchdata_ext.datapipes._video import clips

WAIT_S = 60


@pytest.fixture
def source(tmp_path):
    return encode(tmp_path / "v.mp4", frames=30)


@pytest.fixture
def while_decoding(monkeypatch):
    """``while_decoding(fn)``: other threads call ``fn`` for each frame, while they hold its decoder."""
    real = clips.to_rgb

    def install(fn):
        def to_rgb(*arguments):
            if threading.current_thread().name.startswith("ThreadPoolExecutor"):
                fn()
            return real(*arguments)

        monkeypatch.setattr(clips, "to_rgb", to_rgb)

    return install


def test_300_datasets_fit_into_few_descriptors(tmp_path):
    source = encode(tmp_path / "v.mp4", frames=1)
    dataset = ConcatDataset([VideoFrames(path) for path in copies(source, 300)])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 64, limits[1]))
    try:
        frames = [dataset[index] for index in range(300)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(frames, decode(source) * 300)
    assert set(open_videos(tmp_path)) == {str(tmp_path / f"copy {n}.mp4") for n in range(292, 300)}
    del dataset
    assert open_videos(tmp_path) == []


def test_the_process_has_the_largest_limit_and_each_dataset_its_own(source, tmp_path):
    paths = copies(source, 16)
    large, small = VideoFrames(paths[:12], max_open=11), VideoFrames(paths[12:], max_open=2)
    for dataset in (large, small):
        for index in range(0, len(dataset), 30):
            dataset[index]
    assert set(open_videos(tmp_path)) == set(map(str, paths[3:12] + paths[14:]))
    large.close()
    assert set(open_videos(tmp_path)) == set(map(str, paths[14:]))


def test_each_place_at_which_a_video_is_read_forwards_gets_a_decoder(source):
    dataset, frames = VideoFrames(source), decode(source)
    for index in (0, 1, 2, 12, 13, 14, 24, 25, 7):  # jumps alone need no other
        dataset[index]
    assert len(dataset._readers._idle) == 1
    dataset = VideoFrames(source)
    order = list(BlockShuffleSampler(dataset, 10, 3, ordered=True, seed=0))
    assert np.array_equal([dataset[index] for index in order], [frames[index] for index in order])
    assert sorted(idle.reader.position for idle in dataset._readers._idle) == [9, 19, 29]


def test_threads_decode_one_video_at_the_same_time(source, while_decoding):
    dataset, together = VideoFrames(source), threading.Barrier(4, timeout=WAIT_S)
    while_decoding(together.wait)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(dataset.__getitem__, range(28))), decode(source)[:28])


@pytest.mark.parametrize("options", [{}, {"clip_length": 3, "clip_step": 1}, {"num_frames": 4}], ids=str)
def test_more_threads_than_decoders_read_right_within_the_limit(source, tmp_path, while_decoding, options):
    paths = [source, encode(tmp_path / "w.mp4", frames=20, seed=1, size=(32, 32))]
    dataset = ConcatDataset([VideoFrames(paths, max_open=9, **options) for _ in range(2)])
    expected, users, most = list(dataset), [], []

    def count_users():
        users.append(None)
        os.sched_yield()
        most.append(len(users))
        users.pop()

    while_decoding(count_users)
    order = random.Random(0).choices(range(len(dataset)), k=100)
    with ThreadPoolExecutor(16) as pool:
        for index, item in zip(order, pool.map(dataset.__getitem__, order), strict=True):
            assert np.array_equal(item, expected[index])
    assert max(most) <= 9 and len(open_videos(tmp_path)) <= 9


def test_a_decoder_in_use_survives_eviction_closing_and_a_fork(source, tmp_path, while_decoding):
    holding, go_on = threading.Event(), threading.Event()
    while_decoding(lambda: (holding.set(), go_on.wait(WAIT_S)))
    dataset, expected = VideoFrames([source, *copies(source, 3)], clip_length=30, max_open=2), decode(source)

    def read_all():
        assert np.array_equal(list(dataset), [expected] * 4)

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(dataset.__getitem__, 0)
        try:
            assert holding.wait(WAIT_S)
            read_all()
            in_forked_child(read_all)
            dataset.close()
            assert open_videos(tmp_path) == [str(source)]
        finally:
            go_on.set()
        assert np.array_equal(slow.result(), expected)
    assert open_videos(tmp_path) == []


def test_a_read_that_fails_gives_its_place_back(source):
    other, gone = copies(source, 2)
    dataset = VideoFrames([gone, other], num_frames=2, max_open=1)
    gone.unlink()
    with ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(dataset.__getitem__, 0).exception(), FileNotFoundError)
        assert np.array_equal(dataset[1], decode(source)[7::15])


@pytest.mark.slow
def test_a_program_that_ends_with_open_decoders_ends_quietly(source):
    program = """if True:
        import multiprocessing, sys, torchdata_ext
        frames = torchdata_ext.VideoFrames(sys.argv[1])
        frames[7]
        multiprocessing.set_start_method("spawn")  # refused if the scan's progress bar has chosen one
    """
    result = subprocess.run([sys.executable, "-c", program, source], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
