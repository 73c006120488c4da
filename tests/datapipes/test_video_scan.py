"""The scan that makes a ``VideoFrames``: its results, unreadable files, processes, progress and cache."""

import errno
import os
import pickle
import sys
import threading
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from videos import copies, decode, encode, set_display_matrix

from torchdata_ext import VideoFrames
from torchdata_ext._system import resources
from torchdata_ext.datapipes._video import scan_all, scan_processes


@pytest.fixture
def paths(tmp_path):
    rates = {"a.mp4": 25, "b.mp4": Fraction(30000, 1001), "c.ts": 10}
    return [encode(tmp_path / name, frames=4 + n, rate=rates[name]) for n, name in enumerate(rates)]


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that this process scans."""
    names, real = [], scan_processes.scan
    monkeypatch.setattr(
        scan_processes, "scan", lambda path: names.append(os.path.basename(path)) or real(path)
    )
    return names


@pytest.fixture
def in_processes(monkeypatch):
    """Any scan is long enough for two processes, after its first file."""
    monkeypatch.setattr(scan_processes, "_TRIAL_S", 0)
    monkeypatch.setattr(scan_processes, "_WORK_PER_PROCESS_S", 1e-9)
    monkeypatch.setattr(scan_processes, "_MAX_PROCESSES", 2)
    monkeypatch.setattr(resources, "cpu_share", lambda: 2)


def before_serving(monkeypatch, code):
    monkeypatch.setattr(
        scan_processes, "_PROGRAM", scan_processes._PROGRAM.replace("serve(", f"{code}\nserve(")
    )


def test_frame_counts_and_rates(paths):
    dataset = VideoFrames(paths, num_frames=2)
    assert dataset.frame_counts.tolist() == [4, 5, 6]
    assert dataset.frame_rates == pytest.approx([25, 30000 / 1001, 10])
    assert dataset.skipped == {}


# Unreadable files


def test_an_unreadable_file_is_named_with_the_way_to_skip_it(paths):
    paths[1].write_bytes(b"<html>Not found</html>")
    with pytest.raises(ValueError, match=r'b\.mp4 cannot be opened.*on_error="skip"'):
        VideoFrames(paths)
    paths[1].unlink()
    with pytest.raises(FileNotFoundError, match=r'on_error="skip".*b\.mp4'):
        VideoFrames(paths)


@pytest.mark.parametrize("options", [{"num_frames": 2}, {"clip_length": 4}])
def test_skipped_files_are_listed_and_the_others_keep_their_labels(paths, tmp_path, options):
    paths[1].write_bytes(b"")
    given = [tmp_path / "gone.mp4", *paths]
    with pytest.warns(UserWarning, match=r"2 of 4 videos cannot be read.*gone\.mp4") as caught:
        dataset = VideoFrames(given, labels=list("wxyz"), on_error="skip", **options)
    assert [warning.filename for warning in caught] == [__file__]
    dataset = pickle.loads(pickle.dumps(dataset))
    assert list(dataset.skipped) == [str(given[0]), str(given[2])]
    assert "is empty" in dataset.skipped[str(given[2])]
    assert [label for _, label in dataset] == ["x", "z"]
    assert dataset.locate(1).video == 3
    assert dataset.frame_counts.tolist() == [0, 4, 0, 6]
    assert np.isnan(dataset.frame_rates).tolist() == [True, False, True, False]


def test_a_folder_is_refused_with_the_way_to_list_it(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"is a folder.*glob"):
        VideoFrames(tmp_path, num_frames=12)


def test_skipping_every_file_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"None of the 2 videos can be read.*a\.mp4"):
        VideoFrames([tmp_path / "a.mp4", tmp_path / "b.mp4"], on_error="skip")


def test_a_lack_of_descriptors_is_not_blamed_on_the_files(paths, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, "Too many open files", path)

    monkeypatch.setattr(scan_processes, "scan", refuse)
    with pytest.raises(OSError, match="Too many open files"):
        VideoFrames(paths, on_error="skip")


# Processes


@pytest.mark.filterwarnings("ignore:.*cannot be read")
def test_processes_without_torch_find_what_this_one_does(paths, scanned, request, monkeypatch):
    set_display_matrix(paths[1], 0, 1, 1, 0)
    given = [*paths, *copies(paths[1], 4), paths[0].with_name("gone.mp4"), paths[0]]
    given[4].write_bytes(b"no video")
    expected = VideoFrames(given, on_error="skip").__getstate__()
    scanned.clear()
    request.getfixturevalue("in_processes")
    before_serving(monkeypatch, "assert 'torch' not in sys.modules")
    assert VideoFrames(given, on_error="skip").__getstate__() == expected
    assert scanned == ["a.mp4"]


@pytest.mark.parametrize(("waits_for", "started"), [("storage", [8]), ("a CPU", [])])
def test_processes_start_for_slow_storage_but_not_for_a_busy_machine(monkeypatch, waits_for, started):
    scanned, counts = [], []  # each file takes 100 ms, of which 10 on a CPU
    clocks = SimpleNamespace(perf_counter=lambda: 0.1 * len(scanned), thread_time=lambda: 0.01 * len(scanned))
    queued_ns = 90_000_000 if waits_for == "a CPU" else 0
    monkeypatch.setattr(Path, "read_bytes", lambda _: b"0 %d 0" % (queued_ns * len(scanned)))
    monkeypatch.setattr(scan_processes, "time", clocks)
    monkeypatch.setattr(scan_processes, "scan", scanned.append)
    monkeypatch.setattr(scan_processes, "_in_processes", lambda _, count: counts.append(count) or ())
    assert len(list(scan_processes.scan_each(["v.mp4"] * 100, cpus=2))) == 100
    assert counts == started


def test_an_error_ends_the_processes(paths, in_processes):
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4"):
        VideoFrames([*paths, paths[0].with_name("gone.mp4"), *copies(paths[0], 20)])


@pytest.mark.parametrize("fault", ["no interpreter", "failed import", "killed"])
def test_what_the_processes_cannot_do_is_done_here(paths, scanned, in_processes, monkeypatch, fault):
    if fault == "no interpreter":
        monkeypatch.setattr(sys, "executable", str(paths[0].with_name("python")))
    elif fault == "failed import":
        before_serving(monkeypatch, "raise ImportError")
    else:
        before_serving(
            monkeypatch, "import os; serve.__globals__['scan'] = lambda _: os.kill(os.getpid(), 9)"
        )
    assert VideoFrames(paths).frame_counts.tolist() == [4, 5, 6]
    assert sorted(scanned) == ["a.mp4", "b.mp4", "c.ts"]


@pytest.mark.timeout(60)
def test_a_process_that_is_killed_after_the_others_have_run_out_of_files(paths, in_processes, monkeypatch):
    gate = paths[0].with_name("gate")
    os.mkfifo(gate)
    before_serving(
        monkeypatch,
        "import os; names = serve.__globals__\n"
        f"die = lambda: (open({str(gate)!r}).read(), os.kill(os.getpid(), 9))\n"
        "names['scan'] = lambda p, real=names['scan']: die() if p.endswith('b.mp4') else real(p)",
    )
    outcomes = scan_processes.scan_each(map(str, paths), cpus=2)
    assert [next(outcomes)[0] for _ in range(2)] == [str(paths[0]), str(paths[2])]
    gate.write_text("")
    assert list(outcomes) == [(str(paths[1]), scan_processes.scan(str(paths[1])))]


def test_a_file_that_crashes_a_process_is_named(paths, in_processes, monkeypatch):
    before_serving(
        monkeypatch,
        "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); names = serve.__globals__\n"
        "names['scan'] = lambda p, real=names['scan']: os.abort() if p.endswith('b.mp4') else real(p)",
    )
    with pytest.warns(UserWarning, match=r"b\.mp4 cannot be read as a video \(FFmpeg crashed.*SIGABRT"):
        assert VideoFrames(paths, on_error="skip").frame_counts.tolist() == [4, 0, 6]


# Progress


def test_only_a_long_scan_shows_progress_and_it_leaves_no_thread(paths, capsys, monkeypatch):
    threads = set(threading.enumerate())
    monkeypatch.setattr(scan_all, "_PROGRESS_AFTER_S", 1e6)
    VideoFrames(paths)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(scan_all, "_PROGRESS_AFTER_S", 0)
    VideoFrames(paths)
    shown = capsys.readouterr().err
    assert "Scanning videos" in shown and "3/3" in shown
    assert set(threading.enumerate()) <= threads


def test_the_scan_works_without_tqdm(paths, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert len(VideoFrames(paths)) == 15


# The saved scan


def test_a_saved_scan_serves_other_options_and_other_lists(paths, tmp_path, scanned):
    cache = tmp_path / "new folder" / "videos.scan"
    set_display_matrix(paths[0], 0, 1, -1, 0)
    VideoFrames(paths[:2], scan_cache=cache)
    VideoFrames(paths[1:], scan_cache=cache)
    written = cache.stat()
    dataset = VideoFrames(paths[::-1], num_frames=3, scan_cache=str(cache))
    assert scanned == ["a.mp4", "b.mp4", "c.ts"]
    assert dataset.__getstate__() == VideoFrames(paths[::-1], num_frames=3).__getstate__()
    assert (cache.stat().st_ino, os.listdir(cache.parent)) == (written.st_ino, ["videos.scan"])


@pytest.mark.parametrize("change", ["size", "time"])
def test_a_video_that_changed_is_scanned_again(paths, tmp_path, scanned, change):
    VideoFrames(paths, scan_cache=tmp_path / "scan")
    before = paths[0].stat()
    if change == "size":
        expected = decode(encode(paths[0], frames=9))[0]
    else:
        expected = decode(set_display_matrix(paths[0], -1, 0, 0, 1))[0][..., ::-1]
    os.utime(paths[0], ns=(0, before.st_mtime_ns + (change == "time") * 10**9))
    for _ in range(2):
        assert np.array_equal(VideoFrames(paths, scan_cache=tmp_path / "scan")[0], expected)
    assert scanned[3:] == ["a.mp4"]


def test_a_video_that_has_gone_is_not_taken_from_the_saved_scan(paths, tmp_path):
    VideoFrames(paths, scan_cache=tmp_path / "scan")
    paths[2].unlink()
    with pytest.raises(FileNotFoundError, match=r"c\.ts"):
        VideoFrames(paths, scan_cache=tmp_path / "scan")


def test_a_scan_that_another_pyav_saved_is_not_used(paths, tmp_path, scanned, monkeypatch):
    VideoFrames(paths, scan_cache=tmp_path / "scan")
    monkeypatch.setattr(av, "__version__", av.__version__ + ".1")
    VideoFrames(paths, scan_cache=tmp_path / "scan")
    assert len(scanned) == 6


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:10],
        lambda data: data[:-1],
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
        lambda data: data + b"more",
        lambda data: data.replace(b"\n", b"\r\n"),
    ],
    ids=["cut early", "cut late", "one bit", "longer", "line ends"],
)
def test_a_damaged_saved_scan_is_reported_and_replaced(paths, tmp_path, scanned, damage):
    cache = tmp_path / "scan"
    VideoFrames(paths, scan_cache=cache)
    cache.write_bytes(damage(cache.read_bytes()))
    with pytest.warns(UserWarning, match="saved scan .* is damaged"):
        assert VideoFrames(paths, scan_cache=cache).frame_counts.tolist() == [4, 5, 6]
    VideoFrames(paths, scan_cache=cache)
    assert len(scanned) == 6


def test_a_file_that_is_no_saved_scan_is_not_overwritten(paths, tmp_path):
    before = paths[0].read_bytes()
    with pytest.raises(ValueError, match=r"a\.mp4' is not a saved scan"):
        VideoFrames(paths, scan_cache=paths[0])
    assert paths[0].read_bytes() == before
    with pytest.raises(IsADirectoryError, match="is a folder"):
        VideoFrames(paths, scan_cache=tmp_path)


def test_a_scan_that_fails_saves_what_it_has_done(paths, tmp_path, scanned):
    late = tmp_path / "late.mp4"
    with pytest.raises(FileNotFoundError):
        VideoFrames([*paths, late], scan_cache=tmp_path / "scan")
    assert len(VideoFrames([*paths, encode(late, frames=1)], scan_cache=tmp_path / "scan")) == 16
    assert scanned[3:] == ["late.mp4"] * 2


def test_a_scan_that_cannot_be_saved_still_gives_the_dataset(paths, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(UserWarning, match="could not be saved.*No space"):
        assert len(VideoFrames(paths, scan_cache=tmp_path / "scan")) == 15
    assert set(tmp_path.iterdir()) == set(paths)
