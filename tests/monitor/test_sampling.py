"""The monitor's samples between page walks: when they come, what they see, and whom they name."""

import json
import math
import os
import sys
import threading
import types

import pytest
import torch
from monitored import running
from support import MIB, keep_all, numbers, same, wait_until

from torchdata_ext import DataLoader, MemoryMonitor
from torchdata_ext._system import pacing, process_tree, smaps
from torchdata_ext.cli import main
from torchdata_ext.monitor import _history, _sampler
from torchdata_ext.monitor._records import Mark, MemorySnapshot, footprint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# It runs each line of its input. `fork(code)` makes a child that runs the code and stays.
OBEDIENT = """
import threading
def fork(code=""):
    done, tell = os.pipe()
    if not (pid := os.fork()):
        os.dup2(stay, leave)
        exec(code, globals())
        os.write(tell, b".")
        os.read(stay, 1)
        os._exit(0)
    os.read(done, 1)
    return pid

def end(pids):
    for pid in pids:
        os.kill(pid, 9), os.waitpid(pid, 0)

stay, leave = os.pipe()
ready()
for line in sys.stdin:
    exec(line)
    ready()
"""
NEVER = 3600  # an interval


def run(process, code):
    os.write(process.stdin.fileno(), f"{code}\n".encode())
    assert process.stdout.readline().startswith(b"ready")


def sample(monitor):
    monitor.mark("now")
    assert monitor.history[-1].estimated
    return monitor.history[-1]


def test_samples_go_on_and_see_a_peak_while_a_page_walk_is_stuck(monkeypatch):
    pages, is_stuck, go_on = smaps.pages, threading.Event(), threading.Event()

    def stuck_in_the_background(*arguments):
        if threading.current_thread() is not threading.main_thread():
            is_stuck.set()
            go_on.wait()
        return pages(*arguments)

    monkeypatch.setattr(smaps, "pages", stuck_in_the_background)
    monkeypatch.setattr(_sampler, "_WALKS_SHARE", 1)
    with running(OBEDIENT) as process:
        run(process, "heap = b'x' * (64 * MIB); workers = [fork() for _ in range(4)]")
        with MemoryMonitor(process.pid, interval=0.01) as monitor:
            try:
                is_stuck.wait()
                before = footprint(monitor.history[0])
                run(process, "peak = anonymous(100)")
                wait_until(lambda: footprint(monitor.history[-1]) > before + 95 * MIB)
                run(process, "del peak")
                wait_until(lambda: footprint(monitor.history[-1]) < before + 5 * MIB)
            finally:
                go_on.set()
    peak = max(monitor.history, key=footprint)
    assert peak.estimated and footprint(peak) < before + 110 * MIB and len(peak.processes) == 5
    assert [each.time for each in monitor.history] == sorted(each.time for each in monitor.history)


HEAP = "heap = anonymous(48)"
BUFFER = "held = fill(memfd(), 48)"
CHANGES = {
    "the heap grows": ("workers = [fork(), fork()]", HEAP),
    "the heap shrinks": (HEAP, "del heap"),
    "workers are forked": (HEAP, "workers = [fork(), fork(), fork()]"),
    "a new worker has grown": (HEAP, "fork('own = bytes([1]) * (48 * MIB)')"),
    "workers end": (f"{HEAP}; workers = [fork(), fork(), fork()]", "end(workers)"),
    "a worker that has grown ends": (
        f"{HEAP}; workers = [fork('own = anonymous(96)'), fork()]",
        "end(workers[:1])",
    ),
    "a thread starts": (HEAP, "threading.Thread(target=signal.pause, daemon=True).start()"),
    "workers map one file": (
        "",
        "workers = [fork('pages = touch(os.open(path, os.O_RDWR))') for _ in 'abc']",
    ),
    "workers map one buffer": (BUFFER, "workers = [fork('pages = touch(held)') for _ in 'abc']"),
    "a buffer is filled": ("", f"{BUFFER}; pages = touch(held)"),
    "a buffer is unmapped": (f"{BUFFER}; pages = touch(held)", "pages.close()"),
    "a buffer is freed": (f"{BUFFER}; pages = touch(held)", "pages.close(); os.close(held)"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_estimate_agrees_with_a_page_walk(change, tmp_path, monkeypatch):
    (path := tmp_path / "data").write_bytes(bytes(48 * MIB if "file" in change else 0))
    if "file" in change and path.stat().st_dev in smaps.tmpfs_devices(os.getpid()):
        pytest.skip("the temporary folder is itself shared memory")
    before, after = CHANGES[change]
    # The machine's own figure would follow other tests' shared memory too.
    machine = types.SimpleNamespace(shared=(1000 + 48 * (BUFFER in before)) * MIB)
    monkeypatch.setattr(_sampler._reading, "machine_shared_bytes", lambda: machine.shared)
    with running(OBEDIENT) as process:
        run(process, f"path = {str(path)!r}; {before}")
        with MemoryMonitor(process.pid, interval=NEVER) as monitor:
            run(process, after)
            machine.shared += 48 * MIB * ((BUFFER in after) - ("os.close" in after))
            estimate, exact = sample(monitor), monitor.snapshot()
    assert [each.pid for each in estimate.processes] == [each.pid for each in exact.processes]
    assert footprint(estimate) == pytest.approx(footprint(exact), abs=10 * MIB)
    assert estimate.unmapped == pytest.approx(exact.unmapped, abs=MIB)
    assert all(each.pss == each.anonymous + each.file + each.shared for each in estimate.processes)


def test_a_buffer_that_nobody_maps_is_seen_without_a_page_walk(monkeypatch):
    monkeypatch.setattr(_sampler, "_WALKS_SHARE", 1e-9)
    monkeypatch.setattr(_sampler, "_SURROUNDINGS_SHARE", 0.5)
    with running(OBEDIENT) as process, MemoryMonitor(process.pid, interval=0.01) as monitor:
        run(process, BUFFER)
        wait_until(lambda: monitor.history[-1].unmapped >= 47 * MIB)
        assert all(each.estimated for each in monitor.history[1:])


def test_a_system_without_linuxs_files_still_gets_samples(monkeypatch):
    monkeypatch.setattr(process_tree, "read_at_once", lambda name: b"")
    monkeypatch.setattr(smaps, "read", lambda pid, name: "")
    with running(OBEDIENT) as process, MemoryMonitor(process.pid, interval=NEVER) as monitor:
        run(process, f"fork(); {HEAP}")
        estimate = sample(monitor)
    assert len(estimate.processes) == 2 and estimate.total_pss is None
    assert footprint(estimate) > footprint(monitor.history[0]) + 47 * MIB


def test_each_mark_takes_a_sample_and_walks_no_pages(monkeypatch):
    with running(OBEDIENT) as process:
        monitor = MemoryMonitor(process.pid, interval=NEVER)
        monitor.mark("outside")
        with monitor, monkeypatch.context() as patch:
            patch.setattr(smaps, "pages", None)
            for label, code in (("held", HEAP), ("freed", "del heap")):
                run(process, code)
                monitor.mark(label)
    first, held, freed, last = monitor.history
    assert [mark.time for mark in monitor.marks[1:]] == [held.time, freed.time]
    assert footprint(held) - footprint(freed) == pytest.approx(48 * MIB, abs=4 * MIB)
    assert not first.estimated and not last.estimated


@pytest.mark.parametrize("every", [1, 500])
def test_thinning_keeps_the_samples_of_marks_unless_they_are_too_many(every):
    history = _history.History(1)
    for second in range(5000):
        history.add(MemorySnapshot(second, (), second % 7, 0, None, None, None, None))
        history.marks.extend([Mark(second, "")] * (second % every == 0))
    kept = {snapshot.time for snapshot in history.snapshots}
    assert len(kept) == len(history.snapshots) <= _history.MAX_SNAPSHOTS
    assert every == 1 or kept >= {mark.time for mark in history.marks}


@pytest.fixture
def clock(monkeypatch):
    now = types.SimpleNamespace(wall=0.0, cpu=0.0)
    fake = types.SimpleNamespace(monotonic=lambda: now.wall, thread_time=lambda: now.cpu)
    monkeypatch.setattr(pacing, "time", fake)
    return now


def test_a_late_sample_moves_no_later_one(clock):
    metronome, seen = pacing.Metronome(0.25, 0.25), []
    for clock.wall in (0.125, 0.375, 0.5, 1.625):
        seen.append((metronome.tick(), clock.wall + metronome.pause_s()))
    assert seen == [(False, 0.25), (True, 0.5), (True, 0.75), (True, 1.75)]


@pytest.mark.parametrize(("cpu_s", "pause_s"), [(0.1, 20), (0.0001, 0.25)])
def test_slow_readings_pause_for_their_cpu_time(clock, cpu_s, pause_s):
    allowance = pacing.CpuAllowance(0.005, 0.25)
    with allowance.spending():
        clock.cpu += cpu_s
    assert allowance.pause_s() == pytest.approx(pause_s)


@pytest.mark.parametrize("interval", [0, -1, math.nan, math.inf, "fast", None, True])
def test_a_bad_interval_is_named(interval, capsys):
    with pytest.raises((TypeError, ValueError), match=f"interval={interval!r}.*seconds between"):
        MemoryMonitor(interval=interval)
    with pytest.raises(SystemExit):
        main(["monitor", f"--interval={interval}", "true"])
    assert "seconds between two samples" in capsys.readouterr().err


# ---- names


def jobs(monitor):
    return {process.pid: process.job for process in monitor.snapshot().processes}


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_processes_are_named_by_their_jobs(make_loader, method, tmp_path):
    pipe = numbers(4).filter(keep_all).sharding_filter().map(same)
    loader = make_loader(pipe, mode="pooled", multiprocessing_context=method)
    with MemoryMonitor(interval=NEVER) as monitor:
        list(loader)
        found, table = jobs(monitor), monitor.table()
        assert {process.pid: process.job for process in sample(monitor).processes} == found
    assert [found[pid] for pid in (os.getpid(), *loader.stats().worker_pids)] == [
        "training",
        "worker 0",
        "worker 1",
    ]
    assert {"head", "fork server"} <= set(found.values())
    assert all(job in table and job in table._repr_html_() for job in ("training", "worker 1", "fork server"))
    monitor.save(tmp_path / "m.json")
    saved = json.loads((tmp_path / "m.json").read_text())["snapshots"][-1]["processes"]
    assert {process["pid"]: process["job"] for process in saved} == found


def test_from_outside_the_training_process_is_the_one_that_has_workers():
    with running(OBEDIENT) as launcher:
        monitor = MemoryMonitor(launcher.pid)
        worker = "rename(b'tdx worker 3'); fork()"  # its child inherits the name
        run(launcher, f"fork({f'fork({worker!r})'!r})")
        assert list(jobs(monitor).values()) == [None, "training", "worker 3", None]


@pytest.mark.parametrize("cls", [DataLoader, torch.utils.data.DataLoader])
def test_a_data_loaders_workers_are_named(cls):
    batches = iter(cls(range(4), num_workers=1))
    next(batches)
    (process,) = MemoryMonitor(batches._workers[0].pid).snapshot().processes
    torchs = "torch worker" if process.name == "pt_data_worker" else None  # older releases set no name
    assert process.job == ("worker 0" if cls is DataLoader else torchs)
    assert len(list(batches)) == 3
