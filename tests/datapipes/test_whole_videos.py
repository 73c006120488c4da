"""``VideoFrames(num_frames=...)``: one item for each video."""

import pickle

import numpy as np
import pytest
import torch
from videos import X264_OPEN, decode, encode, open_videos

from torchdata_ext import DataLoader, SharedList, VideoFrames, from_dataset


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Videos of 48, 30, 5 and 1 frames at 10 a second, and the frames of each."""
    folder = tmp_path_factory.mktemp("clips")
    paths = [encode(folder / f"{count}.mp4", frames=count, rate=10, seed=count) for count in (48, 30, 5, 1)]
    return paths, [decode(path) for path in paths]


def numbers_of(clip, frames):
    return [[np.array_equal(image, frame) for frame in frames].index(True) for image in clip]


def test_an_item_has_the_middle_frame_of_each_part(clips):
    paths, frames = clips
    dataset = VideoFrames(paths, num_frames=12)
    assert [numbers_of(*pair) for pair in zip(dataset, frames, strict=True)] == [
        list(range(2, 48, 4)),
        [1, 3, 6, 8, 11, 13, 16, 18, 21, 23, 26, 28],
        [0, 0, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4],
        [0] * 12,
    ]
    assert (dataset[0].shape, dataset[0].dtype) == ((12, 3, 48, 64), torch.uint8)
    assert dataset.locate(1) == (1, str(paths[1]), 1, 0.1)
    assert VideoFrames(paths, num_frames=1)[0].shape == (1, 3, 48, 64)
    assert open_videos(paths[0].parent) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_frames": 4, "fps": 1}, [[0, 10, 20, 30], [0, 10, 20], [0], [0]]),
        ({"num_frames": 6}, [[4, 12, 20, 28, 36, 44], [2, 7, 12, 17, 22, 27], [0, 1, 2, 3, 4], [0]]),
    ],
)
def test_padding_gives_zeros_after_the_end_and_a_mask(clips, options, expected):
    dataset = VideoFrames(clips[0], pad=True, **options)
    for (clip, mask), frames, real in zip(dataset, clips[1], expected, strict=True):
        assert mask.dtype == torch.bool
        assert mask.tolist() == [time < len(real) for time in range(options["num_frames"])]
        assert numbers_of(clip[mask], frames) == real
        assert not clip[~mask].any()


def test_ten_seconds_at_one_frame_a_second_fill_ten_of_twelve(tmp_path):
    path = encode(tmp_path / "v.mkv", frames=50, rate=5)
    ((clip, mask),) = VideoFrames(path, num_frames=12, fps=1, pad=True)
    assert mask.tolist() == [True] * 10 + [False] * 2
    assert np.array_equal(clip[:10], decode(path)[::5])


def test_without_padding_a_rate_repeats_the_last_frame(clips):
    assert numbers_of(VideoFrames(clips[0], num_frames=5, fps=1)[1], clips[1][1]) == [0, 10, 20, 20, 20]


@pytest.mark.parametrize(
    ("video", "options", "parts"),
    [
        (1, {"num_frames": 7}, [(0, 4), (4, 8), (8, 12), (12, 17), (17, 21), (21, 25), (25, 30)]),
        (2, {"num_frames": 7}, [(n, n + 1) for n in (0, 0, 1, 2, 2, 3, 4)]),
        (0, {"num_frames": 2, "fps": 2.5}, [(0, 4), (4, 8)]),
        (2, {"num_frames": 2, "fps": 2.5}, [(0, 4), (4, 5)]),
    ],
)
def test_random_frames_reach_all_of_their_part_and_nothing_else(clips, video, options, parts):
    dataset = VideoFrames(clips[0], random_frames=True, **options)
    torch.manual_seed(0)
    drawn = np.array([numbers_of(dataset[video], clips[1][video]) for _ in range(40)])
    assert [set(column) for column in drawn.T] == [set(range(*part)) for part in parts]


def test_random_frames_are_exact_in_open_groups_of_pictures(tmp_path):
    path = encode(tmp_path / "v.mp4", options=X264_OPEN, frames=60)
    dataset, frames = VideoFrames(path, num_frames=6, random_frames=True), decode(path)
    torch.manual_seed(0)
    for _ in range(30):
        assert [number // 10 for number in numbers_of(dataset[0], frames)] == list(range(6))


def test_random_frames_follow_from_the_samples_seed(clips):
    dataset = VideoFrames(clips[0][:1] * 4, num_frames=6, random_frames=True)

    def two_epochs(workers):
        loader = DataLoader(
            dataset, 2, num_workers=workers, mode="pooled", generator=torch.Generator().manual_seed(1)
        )
        return torch.cat([*loader, *loader])

    alone = two_epochs(0)
    assert torch.equal(alone, two_epochs(2))
    assert len(alone.unique(dim=0)) == 8


def test_as_a_pipe_it_gives_each_video_once_with_its_mask_and_index(clips, make_loader):
    dataset = VideoFrames(clips[0], num_frames=4, fps=1, pad=True, size=32, labels=range(4))
    batches = list(make_loader(from_dataset(dataset).shuffle().sharding_filter().batch(2).collate()))
    videos, masks, indices = map(torch.cat, zip(*batches, strict=True))
    order = indices.argsort()
    assert indices[order].tolist() == [0, 1, 2, 3]
    assert masks[order].sum(1).tolist() == [4, 3, 1, 1]
    assert torch.equal(videos[order], torch.stack([clip for clip, _, _ in dataset]))


@pytest.mark.parametrize("kind", [list, iter, np.array, torch.tensor, SharedList])
def test_labels_come_with_every_item_of_their_video(clips, kind):
    dataset = pickle.loads(pickle.dumps(VideoFrames(clips[0][2:], labels=kind([7, 9]))))
    assert [label for _, label in dataset] == [7] * 5 + [9]


@pytest.mark.parametrize("labels", ["abcd", {"a": 1}, {1, 2, 3, 4}, 4, np.array(4), len])
def test_labels_that_are_not_in_the_order_of_the_paths_are_refused(clips, labels):
    with pytest.raises(TypeError, match="one label for each path"):
        VideoFrames(clips[0], labels=labels)


def test_too_few_labels_are_refused(clips):
    with pytest.raises(ValueError, match="3 labels for 4 paths"):
        VideoFrames(clips[0], labels=[0, 1, 2])


def test_an_integer_size_resizes_the_short_side_and_crops_the_centre(tmp_path):
    shapes = [(48, 64), (80, 40), (16, 16)]
    paths = [encode(tmp_path / f"{n}.mp4", frames=2, size=shape) for n, shape in enumerate(shapes)]
    (batch,) = DataLoader(VideoFrames(paths, num_frames=2, size=24), 3)
    assert np.array_equal(batch[0], np.array(decode(paths[0], (24, 32)))[..., 4:28])
    assert np.array_equal(batch[1], np.array(decode(paths[1], (48, 24)))[..., 12:36, :])
    assert np.array_equal(batch[2], decode(paths[2], (24, 24)))


def test_a_subclass_may_have_attributes_with_the_new_names(clips):
    class Mine(VideoFrames):
        def __init__(self, paths):
            self.labels = self._labels = self.skipped = "mine"
            super().__init__(paths)
            self.frame_counts = self.frame_rates = "mine"

    dataset = Mine(clips[0])
    assert {dataset.labels, dataset.skipped, dataset.frame_counts, dataset.frame_rates} == {"mine"}
    assert np.array_equal(dataset[0], clips[1][0][0])
