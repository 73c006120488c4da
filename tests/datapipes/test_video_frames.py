import copy
import ctypes
import os
import pickle
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
import torch
import videos
from torch.utils.data import DataLoader
from videos import B_FRAMES, VPX, X264, X264_OPEN, X264_REFRESH, X265, X265_OPEN, decode, encode, open_videos

from torchdata_ext.datapipes._video.container import Container, import_av
from torchdata_ext.datapipes.video_frames import VideoFrames

ENCODINGS = {
    "h264": ("libx264", X264, "mp4 mkv avi ts m2ts flv h264"),
    "h264-open": ("libx264", X264_OPEN, "mp4 mkv avi ts h264"),
    "h264-no-b": ("libx264", {"g": "9", "bf": "0"}, "mp4 avi h264"),
    "hevc": ("libx265", X265, "mp4 ts hevc"),
    "hevc-open": ("libx265", X265_OPEN, "mp4 mkv ts hevc"),
    "mpeg4": ("mpeg4", B_FRAMES, "mp4 mkv avi ts m4v"),
    "mpeg4-no-b": ("mpeg4", {"g": "10"}, "avi"),
    "mpeg2": ("mpeg2video", B_FRAMES, "mp4 mkv avi ts mpg vob m2v"),
    "vp8": ("libvpx", VPX, "webm"),
    "vp9": ("libvpx-vp9", VPX, "webm mp4 ivf"),
    "mjpeg": ("mjpeg", {}, "avi mov mkv mjpeg"),
    "wmv": ("wmv2", {"g": "10"}, "wmv"),
    "ffv1": ("ffv1", {"g": "10"}, "mkv nut"),
    "png": ("png", {}, "mov"),
    "gif": ("gif", {}, "gif"),
}
COMBINATIONS = [(name, suffix) for name, (_, _, suffixes) in ENCODINGS.items() for suffix in suffixes.split()]


def make(directory, name, suffix, **arguments):
    codec, options, _ = ENCODINGS[name]
    if codec not in av.codecs_available:
        pytest.skip(f"this PyAV has no {codec}")
    raw = {"m4v": "m4v"}.get(suffix)  # by its name alone this would be an MP4 file
    return encode(directory / f"{name}.{suffix}", codec, options, format=raw, **arguments)


def assert_exact(path):
    """Read every frame in a random order, then backwards, then with new decoders, then as one item."""
    expected = decode(path)
    dataset = VideoFrames(path)
    assert len(dataset) == len(expected) > 0
    order = random.Random(0).sample(range(len(expected)), len(expected))
    for index in [*order, *reversed(range(len(expected)))]:
        assert np.array_equal(dataset[index], expected[index]), index
    for index in order[:8]:
        dataset.close()
        assert np.array_equal(dataset[index], expected[index]), index
    dataset.close()
    middles = [expected[(2 * part + 1) * len(expected) // 14] for part in range(7)]
    for frame, middle in zip(VideoFrames(path, num_frames=7)[0], middles, strict=True):
        assert frame.shape != middle.shape or np.array_equal(frame, middle)  # a stream may change its size
    return dataset


def times(dataset):
    return [dataset.locate(index).time for index in range(len(dataset))]


@pytest.fixture
def work(monkeypatch):
    """Counts the opens, seeks and decoded packets of every video."""
    counts = Counter()
    real_init, real_seek = Container.__init__, Container.seek

    class Decoder:
        def __init__(self, real):
            vars(self)["real"] = real

        def __getattr__(self, name):
            return getattr(self.real, name)

        def __setattr__(self, name, value):
            setattr(self.real, name, value)

        def decode(self, packet):
            counts["decoded"] += packet is not None
            return self.real.decode(packet)

    def init(self, path):
        real_init(self, path)
        self.decoder = Decoder(self.decoder)
        counts["opens"] += 1

    def seek(self, *args, **kwargs):
        counts["seeks"] += 1
        return real_seek(self, *args, **kwargs)

    monkeypatch.setattr(Container, "__init__", init)
    monkeypatch.setattr(Container, "seek", seek)
    return counts


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Three videos of 40, 25 and 13 frames, and the frames of each."""
    directory = tmp_path_factory.mktemp("three")
    names = {"a.mp4": 40, "b.mkv": 25, "c.ts": 13}
    paths = [encode(directory / name, frames=count, seed=count) for name, count in names.items()]
    return paths, [decode(path) for path in paths]


# Exactness


@pytest.mark.parametrize(("name", "suffix"), COMBINATIONS)
def test_random_frames_equal_a_decode_from_the_start(tmp_path, name, suffix):
    dataset = assert_exact(make(tmp_path, name, suffix))
    assert times(dataset) == pytest.approx([n / 25 for n in range(40)])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_variable_frame_rate_and_a_late_start(tmp_path, suffix):
    offsets = np.cumsum([0, *random.Random(1).choices([10, 40, 70, 400], k=39)])
    path = encode(tmp_path / f"v.{suffix}", options=X264_OPEN, times_ms=(offsets + 7000).tolist())
    assert times(assert_exact(path)) == pytest.approx(offsets / 1000)


@pytest.mark.each_value_once
@pytest.mark.parametrize("name", ["h264", "h264-open", "hevc-open", "mpeg4"])
@pytest.mark.parametrize(
    "spans", [[(3, 4), (5, 4)], [(5, 35)], [(17, 12)], [(3, 10), (25, 10)], [(14, 15), (2, 20)]], ids=str
)
def test_edit_lists(tmp_path, name, spans):
    dataset = assert_exact(videos.set_edit_list(make(tmp_path, name, "mp4"), spans))
    assert len(dataset) < 40


def test_an_edit_list_that_jumps_into_an_open_group_of_pictures(tmp_path):
    options = {"x264-params": "keyint=2:bframes=7:open-gop=1:b-adapt=0"}
    path = encode(tmp_path / "v.mp4", options=options, frames=80)
    assert_exact(videos.set_edit_list(path, [(38, 14), (62, 10)]))


@pytest.mark.each_value_once
@pytest.mark.parametrize("name", ["h264", "h264-open", "hevc-open", "mpeg2", "mpeg4"])
@pytest.mark.parametrize("suffix", ["ts", "mkv"])
@pytest.mark.parametrize("at_keyframe", [True, False])
def test_a_recording_that_starts_in_the_middle(tmp_path, name, suffix, at_keyframe):
    def cut(packets):
        second = [n for n, packet in enumerate(packets) if packet.is_keyframe][1]
        return packets[second if at_keyframe else second - 3 :]

    assert_exact(videos.remux(make(tmp_path, name, suffix), tmp_path / f"cut.{suffix}", cut))


@pytest.mark.parametrize(("name", "suffix"), [("h264-open", "ts"), ("mpeg2", "ts"), ("hevc-open", "hevc")])
def test_joined_recordings_whose_clock_starts_again(tmp_path, name, suffix):
    joined = tmp_path / f"joined.{suffix}"
    joined.write_bytes(b"".join(make(tmp_path, name, suffix, seed=n).read_bytes() for n in range(2)))
    assert times(assert_exact(joined)) == pytest.approx([n / 25 for n in range(80)])


def test_timestamps_that_ignore_b_frames(tmp_path):
    def in_file_order(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.dts - packets[-1].dts + 10**5
        return packets

    assert_exact(videos.remux(make(tmp_path, "h264-open", "mp4"), tmp_path / "v.mp4", in_file_order))


def test_a_transport_stream_whose_clock_wraps(tmp_path):
    start_ms = 2**33 // 90 - 800
    path = encode(tmp_path / "v.ts", times_ms=[start_ms + 40 * n for n in range(40)])
    assert times(assert_exact(path)) == pytest.approx([n / 25 for n in range(40)])


@pytest.mark.parametrize("suffix", ["mp4", "ts", "h264"])
def test_keyframes_that_only_start_a_gradual_refresh(tmp_path, suffix):
    assert_exact(encode(tmp_path / f"v.{suffix}", options=X264_REFRESH))


def test_keyframe_flags_that_lie(tmp_path):
    def flag_all(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    assert_exact(videos.remux(make(tmp_path, "wmv", "avi"), tmp_path / "v.avi", flag_all))


@pytest.mark.parametrize(("name", "suffix"), [("mjpeg", "mjpeg"), ("mpeg2", "mpg"), ("h264", "ts")])
def test_a_still_scene_whose_keyframes_are_alike(tmp_path, name, suffix):
    assert_exact(make(tmp_path, name, suffix, still=True))


def test_frames_without_timestamps_between_frames_with_them(tmp_path):
    path = encode(tmp_path / "v.mpg", frames=100)  # a program stream stamps one frame in every 2 KB
    assert times(assert_exact(path)) == pytest.approx([n / 25 for n in range(100)], abs=0.05)


def test_dropped_frames_in_avi_leave_gaps_in_time(tmp_path):
    def drop_some(packets):
        return [packet for n, packet in enumerate(packets) if n % 5 != 3]

    path = videos.remux(make(tmp_path, "mjpeg", "avi"), tmp_path / "v.avi", drop_some)
    assert times(assert_exact(path)) == pytest.approx([n / 25 for n in range(40) if n % 5 != 3])


UNCODED_VOP = b"\x00\x00\x01\xb6\x50\xcf"  # a P-picture at 25 frames a second whose vop_coded is 0


@pytest.mark.parametrize("places", [(17, 18, 25), (39,)])
def test_uncoded_mpeg4_pictures(tmp_path, places):
    def blank(packets):
        return [videos.with_bytes(p, UNCODED_VOP) if n in places else p for n, p in enumerate(packets)]

    assert_exact(videos.remux(make(tmp_path, "mpeg4-no-b", "avi"), tmp_path / "v.avi", blank))


def test_b_frames_packed_as_divx_does(tmp_path, work):
    def pack(packets):
        data = [re.sub(rb"Lavc[\d.]+", b"DivX503b1393p", bytes(packet)) for packet in packets]
        for n in range(1, len(data) - 1, 2):
            data[n], data[n + 1] = data[n] + data[n + 1], UNCODED_VOP
        return [videos.with_bytes(*pair) for pair in zip(packets, data, strict=True)]

    plain = encode(tmp_path / "plain.avi", "mpeg4", {"g": "10", "bf": "1"}, frames=41)
    path = videos.remux(plain, tmp_path / "v.avi", pack)
    VideoFrames(path)
    assert work["decoded"] < 10
    assert_exact(path)


def test_hidden_vp8_frames(tmp_path, work):
    def hide(packets):
        for n in (15, 29):
            data = bytes(packets[n])
            packets[n] = videos.with_bytes(packets[n], bytes([data[0] & ~0x10]) + data[1:])
        return packets

    path = videos.remux(make(tmp_path, "vp8", "webm"), tmp_path / "v.webm", hide)
    assert len(VideoFrames(path)) == 38
    assert work["decoded"] < 10
    assert_exact(path)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("v.mp4", {"audio": True}),
        ("v.ts", {"audio": True}),
        ("v.mp4", {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("v.mkv", {"muxer_options": {"live": "1"}}),
        ("v.mp4", {"pix_fmt": "yuv444p", "size": (35, 51)}),
        ("v.mp4", {"frames": 1}),
        ("v.h264", {"frames": 2}),
    ],
    ids=str,
)
def test_other_layouts(tmp_path, name, arguments):
    assert_exact(encode(tmp_path / name, **arguments))


@pytest.mark.parametrize("fault", ["refuses", "late", "at the start"])
def test_a_container_that_seeks_badly(tmp_path, monkeypatch, fault):
    real = Container.seek

    def seek(self, target, *, by_byte):
        return fault != "refuses" and real(self, target + 1500 if fault == "late" else 0, by_byte=by_byte)

    monkeypatch.setattr(Container, "seek", seek)
    assert_exact(make(tmp_path, "h264-open", "mkv", frames=100))


def test_a_size_that_changes_midway(tmp_path):
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(encode(tmp_path / "v.ts", size=s).read_bytes() for s in [(48, 64), (32, 32)]))
    assert_exact(path)
    clips = VideoFrames(path, clip_length=4, clip_step=1)
    assert clips[38].shape == (4, 3, 48, 64)
    assert np.array_equal(clips[40], decode(path)[40:44])


def test_videos_with_different_colour_settings_do_not_affect_each_other(tmp_path):
    tags = [{"colorspace": "bt709"}, {"color_range": "pc"}, {}]
    paths = [encode(tmp_path / f"{n}.mp4", options=X264 | tag, frames=2) for n, tag in enumerate(tags)]
    expected = [frame for path in paths for frame in decode(path)]
    dataset = VideoFrames(paths)
    for index in (0, 2, 4, 1, 5, 3, 0):
        assert np.array_equal(dataset[index], expected[index])


# Work done


@pytest.mark.parametrize(("name", "suffix"), [pair for pair in COMBINATIONS if pair[0] != "gif"])
def test_counting_and_reading_decode_little(tmp_path, work, name, suffix):
    dataset = VideoFrames(make(tmp_path, name, suffix, frames=100))
    assert work["decoded"] <= 10
    work.clear()
    for _ in dataset:
        pass
    assert work == {"opens": 1, "decoded": 100}
    for index in (55, 3, 97, 30, 29):
        work.clear()
        dataset[index]
        assert work["decoded"] <= 40
        assert work["opens"] == 0


@pytest.mark.parametrize("suffix", ["mp4", "h264"])
@pytest.mark.parametrize(
    "options", [{"stride": 7}, {"fps": 60}, {"clip_length": 8, "clip_step": 1, "stride": 2}], ids=str
)
def test_reading_forward_does_not_seek(tmp_path, work, suffix, options):
    dataset = VideoFrames(make(tmp_path, "h264-open", suffix), **options)
    work.clear()
    list(dataset)
    assert (work["opens"], work["seeks"]) == (1, 0)


def test_open_decoders_stay_within_their_limit(tmp_path):
    sources = [encode(tmp_path / f"source{n}.mp4", frames=3, seed=n) for n in range(3)]
    expected = [decode(source) for source in sources]
    paths = [tmp_path / f"{n}.mp4" for n in range(300)]
    for n, path in enumerate(paths):
        path.write_bytes(sources[n % 3].read_bytes())
    threads = psutil.Process().num_threads()
    dataset = VideoFrames(paths, max_open=5)
    assert open_videos(tmp_path) == []
    for index in random.Random(0).sample(range(900), 900):
        assert np.array_equal(dataset[index], expected[index // 3 % 3][index % 3])
        assert len(open_videos(tmp_path)) <= 5
    assert psutil.Process().num_threads() <= threads
    del dataset
    assert open_videos(tmp_path) == []


# Items


def test_frames_of_several_videos_and_their_locations(three):
    paths, frames = three
    dataset = VideoFrames(iter(paths))
    assert len(dataset) == 78
    assert dataset[0].dtype == torch.uint8
    assert dataset[0].is_contiguous()
    assert np.array_equal(torch.stack(list(dataset)), np.concatenate(frames))
    assert dataset.locate(45)._asdict() == {"video": 1, "path": str(paths[1]), "frame": 5, "time": 0.2}
    assert dataset.locate(-1)[::2] == (2, 12)
    assert torch.equal(dataset[np.int64(3)], dataset[torch.tensor(3)])
    with pytest.raises(IndexError, match="78 items"):
        dataset[-79]
    with pytest.raises(TypeError, match="clip_length"):
        dataset[1:3]


@pytest.mark.parametrize(("length", "step", "stride"), [(4, None, 1), (4, 1, 3), (1, None, 2), (3, 5, 2)])
def test_clips_stay_within_one_video(three, length, step, stride):
    paths, frames = three
    expected = [
        kept[start : start + length]
        for kept in (video[::stride] for video in frames)
        for start in range(0, len(kept) - length + 1, step or length)
    ]
    dataset = VideoFrames(paths, clip_length=length, clip_step=step, stride=stride)
    assert len(dataset) == len(expected)
    for index in [*range(len(expected)), *random.Random(0).sample(range(len(expected)), len(expected))]:
        assert np.array_equal(dataset[index], expected[index])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "h264"])
@pytest.mark.parametrize(
    ("rate", "fps"),
    [(30, 30), (30, 10), (30, 12), (25, 50), (Fraction(30000, 1001),) * 2, (25, 0.1)],
    ids=str,
)
def test_fps_takes_the_frame_on_screen(tmp_path, suffix, rate, fps):
    dataset = VideoFrames(encode(tmp_path / f"v.{suffix}", rate=rate, frames=30), fps=fps)
    expected = [frame for n in range(100) if (frame := int(n * Fraction(rate) / Fraction(fps))) < 30]
    assert [dataset.locate(index).frame for index in range(len(dataset))] == expected


def test_fps_follows_a_variable_frame_rate(tmp_path):
    path = encode(tmp_path / "v.mkv", times_ms=[0, 50, 100, 400, 450, 500])
    frames = decode(path)
    assert np.array_equal(
        VideoFrames(path, fps=10, clip_length=6)[0], [frames[n] for n in (0, 2, 2, 2, 3, 5)]
    )


def test_resizing(three):
    path = three[0][0]
    expected = decode(path, size=(21, 30))
    assert np.array_equal(VideoFrames(path, size=(21, 30))[17], expected[17])
    assert np.array_equal(VideoFrames(path, size=[21, 30], clip_length=2)[3], expected[6:8])


@pytest.mark.parametrize("options", [{}, {"clip_length": 3, "clip_step": 1}])
def test_changing_an_item_changes_no_later_read(tmp_path, options):
    dataset = VideoFrames(make(tmp_path, "png", "mov"), **options)  # RGB already, so nothing is converted
    expected = dataset[5].clone()
    dataset[5].zero_()
    assert torch.equal(dataset[5], expected)


def test_videos_too_short_for_a_clip_are_reported(three):
    paths, _ = three
    with pytest.warns(UserWarning, match=r"1 of 3 videos are too short.*c\.ts"):
        dataset = VideoFrames(paths[::-1], clip_length=20)
    assert [dataset.locate(index).video for index in range(len(dataset))] == [1, 2, 2]


def test_odd_and_relative_paths(tmp_path, monkeypatch, three):
    name = "take:1 %d видео 動画.mp4"
    (tmp_path / name).write_bytes(three[0][0].read_bytes())
    monkeypatch.chdir(tmp_path)
    dataset = VideoFrames(name)
    monkeypatch.chdir(tmp_path.parent)
    assert np.array_equal(dataset[20], three[1][0][20])


# Processes, threads and pickles


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_right_after_the_parent_has_read(three, method):
    paths, frames = three
    expected = np.concatenate(frames)
    dataset = VideoFrames(paths)
    dataset[1], dataset[41]
    order = random.Random(0).sample(range(78), 78)
    loader = DataLoader(dataset, batch_size=6, sampler=order, num_workers=2, multiprocessing_context=method)
    assert np.array_equal(torch.cat(list(loader)), expected[order])
    assert np.array_equal([dataset[index].numpy() for index in range(2, 78)], expected[2:])


def test_threads_can_share_a_dataset(three):
    paths, frames = three
    dataset = VideoFrames(paths, max_open=1)
    order = random.Random(0).sample(range(78), 78)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(
            torch.stack(list(pool.map(dataset.__getitem__, order))), np.concatenate(frames)[order]
        )


class Labelled(VideoFrames):
    def __init__(self, paths, labels):
        super().__init__(paths, clip_length=2)
        self.labels = labels

    def __getitem__(self, index):
        return super().__getitem__(index), self.labels[self.locate(index).video]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_opens_no_file_and_keeps_what_a_subclass_added(three, work, clone):
    dataset = Labelled(three[0], "abc")
    clip, label = dataset[21]
    work.clear()
    twin = clone(dataset)
    assert not work
    assert torch.equal(twin[21][0], clip)
    assert twin[21][1] == label == "b"
    assert len(pickle.dumps(dataset)) < 2000


def test_the_first_pickled_form_still_opens(three):
    options = {"clip_length": 2, "clip_step": 2, "stride": 3, "fps": None, "size": None, "max_open": 8}
    state = {"version": 1, "paths": [str(three[0][0])], "options": options, "attributes": {}}
    state |= {"index_format": 0, "indexes": [b"unreadable"], "counts": [0]}
    dataset = VideoFrames.__new__(VideoFrames)
    dataset.__setstate__(state)
    assert np.array_equal(dataset[1], three[1][0][6:10:3])
    with pytest.raises(ValueError, match="newer"):
        dataset.__setstate__({"version": 99})


# Bad input


def test_a_missing_file_or_a_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4"):
        VideoFrames([tmp_path / "gone.mp4"])
    with pytest.raises(OSError, match=tmp_path.name):
        VideoFrames(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("v.mp4", b"", "is empty"),
        ("v.mp4", b"<html>Not found</html>", "not a video"),
        ("list.txt", b"a.mp4\nb.mp4\n" * 500, "no video stream|not a video"),
        ("v.h264", b"\x00\x00\x01" * 50, "no frame|not a video"),
    ],
    ids=["empty", "html", "text", "no frames"],
)
def test_a_file_that_is_no_video(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*({cause})"):
        VideoFrames(tmp_path / name)
    assert open_videos(tmp_path) == []


def test_a_file_with_sound_only(tmp_path):
    with pytest.raises(ValueError, match=r"song\.mp4 has no video stream"):
        VideoFrames(videos.encode_audio(tmp_path / "song.mp4"))
    assert open_videos(tmp_path) == []


@pytest.mark.parametrize("name", ["v.mp4", "faststart.mp4", "v.mkv", "v.avi", "v.ts", "v.m2ts", "v.flv"])
def test_a_truncated_file(tmp_path, name):
    path = encode(tmp_path / name, muxer_options={"movflags": "faststart"} if "fast" in name else {})
    os.truncate(path, path.stat().st_size * 2 // 3 + 1)
    with pytest.raises(ValueError, match=f"{name}.*truncated"):
        VideoFrames(path)
    assert open_videos(tmp_path) == []


def test_a_damaged_packet_fails_its_own_frames_only(tmp_path):
    def damage(packets):
        packets[15] = videos.with_bytes(packets[15], b"\xff" * 40)
        return packets

    source = make(tmp_path, "h264-no-b", "mp4")
    dataset = VideoFrames(videos.remux(source, tmp_path / "v.mp4", damage))
    with pytest.raises(ValueError, match=r"v\.mp4 is damaged at or before frame 15"):
        dataset[15]
    assert np.array_equal(dataset[35], decode(source)[35])


@pytest.mark.parametrize("same_size", [False, True])
def test_a_file_that_changed_after_it_was_counted(tmp_path, same_size):
    path = encode(tmp_path / "v.mp4")
    dataset = VideoFrames(path)
    size = path.stat().st_size
    encode(path, frames=5, seed=1)
    if same_size:
        os.truncate(path, size)
    with pytest.raises(ValueError, match=r"v\.mp4 has changed"):
        dataset[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"clip_length": 0}, ValueError, "clip_length"),
        ({"clip_length": 2.5}, TypeError, "clip_length"),
        ({"clip_step": 2}, ValueError, "needs clip_length"),
        ({"stride": -1}, ValueError, "stride"),
        ({"stride": 2, "fps": 5}, ValueError, "not both"),
        ({"fps": float("nan")}, ValueError, "fps"),
        ({"fps": "25"}, TypeError, "fps"),
        ({"size": 224.0}, TypeError, "height, width"),
        ({"size": (224, 0)}, ValueError, "width"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": True}, TypeError, "size must be an integer"),
        ({"num_frames": 0}, ValueError, "num_frames"),
        ({"num_frames": 12, "clip_length": 4}, ValueError, "does not go with clip_length"),
        ({"num_frames": 12, "stride": 2}, ValueError, "use fps"),
        ({"pad": True}, ValueError, "pad=True needs num_frames"),
        ({"random_frames": True}, ValueError, "random_frames=True needs num_frames"),
        ({"rotate": 90}, TypeError, "rotate must be True or False"),
        ({"on_error": "ignore"}, ValueError, "'raise' or 'skip'"),
        ({"scan_cache": True}, TypeError, "scan_cache must be a file's path"),
        ({"max_open": 0}, ValueError, "max_open"),
        ({}, ValueError, "paths is empty"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        VideoFrames([], **options)


def test_a_pyav_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(av, "__version__", "16.1.0")
    with pytest.raises(ImportError, match=r"17 or later, but 16\.1\.0.*pip install --upgrade"):
        VideoFrames("v.mp4")
    monkeypatch.setattr(av, "__version__", "17.0.0")
    assert import_av() is av


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"pip install .\.\[video\]"):
        VideoFrames("v.mp4")


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path):
    path = encode(tmp_path / "tagged.mp4", "libx264", X264)
    expected = list(VideoFrames([path]))
    assert b"Lavf" in path.read_bytes()  # the muxer's name, in the "encoder" tag
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xff\xfe\xe9\xe8"))
    assert torch.equal(torch.stack(list(VideoFrames([path]))), torch.stack(expected))


class HeapInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def test_seeking_leaks_no_memory(tmp_path):
    info = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if info is None:
        pytest.skip("needs glibc 2.33")
    info.restype = HeapInfo
    dataset = VideoFrames(make(tmp_path, "h264-no-b", "mp4"))

    def growth():
        before = info().in_use
        for _ in range(500):
            dataset[0], dataset[18]  # going back is a seek
        return info().in_use - before

    assert min(growth() for _ in range(4)) < 500 * 32  # a dropped packet takes 144 bytes
