"""MemoryMonitor counts each page once, in any process tree, and keeps a bounded history cheaply."""

import csv
import dataclasses
import gc
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import psutil
import pytest
import torch
from monitored import running
from support import MIB, Filled, is_gone, numbers, wait_until

from torchdata_ext._system import resources, smaps
from torchdata_ext.monitor import _history, _table
from torchdata_ext.monitor._records import MemorySnapshot, ProcessMemory, footprint
from torchdata_ext.monitor.memory_monitor import MemoryMonitor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

FORK = multiprocessing.get_context("fork")
THREE_KINDS = """
heap = b"x" * (48 * MIB)
shared = touch(fill(memfd(), 32))
file = touch(os.open({path!r}, os.O_RDWR))
ready()
"""


def about(mib, slack=8):
    """The interpreter's own pages come on top."""
    return pytest.approx((mib + slack / 2) * MIB, abs=slack / 2 * MIB)


def pids(snapshot):
    return [process.pid for process in snapshot.processes]


def made_up(time, sizes):
    processes = tuple(ProcessMemory(n + 1, 1, "p", size, size) for n, size in enumerate(sizes))
    return MemorySnapshot(time, processes, sum(sizes), 0, None, None, None, None)


@pytest.fixture
def proc(tmp_path, monkeypatch):
    """`proc({path: text})` stands in for the kernel's files, for states that a test cannot bring about."""
    monkeypatch.setattr(resources, "PROC", tmp_path / "proc")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


# ---- one snapshot


def test_forked_pages_count_in_every_rss_once_in_pss_and_in_no_uss():
    with running("heap = b'x' * (96 * MIB); ready(idle_child(), idle_child())") as process:
        snapshot = MemoryMonitor(process.pid).snapshot()
    assert pids(snapshot)[0] == process.pid
    assert set(pids(snapshot)[1:]) == set(map(int, process.words))
    for each in snapshot.processes:
        assert each.rss > 96 * MIB
        assert each.anonymous == about(32)
        assert each.uss < 16 * MIB
    assert snapshot.total_pss == sum(each.pss for each in snapshot.processes)


@pytest.mark.parametrize("kernel", ["this", "before 5.3"])
def test_pss_is_split_into_heap_files_and_shared_memory(kernel, tmp_path, monkeypatch):
    path = tmp_path / "data"
    path.write_bytes(bytes(16 * MIB))
    if path.stat().st_dev in smaps.tmpfs_devices(os.getpid()):
        pytest.skip("the temporary folder is itself shared memory")
    if kernel != "this":
        read = smaps.read
        monkeypatch.setattr(smaps, "read", lambda pid, name: "" if "rollup" in name else read(pid, name))
    with running(THREE_KINDS.format(path=str(path))) as process:
        (row,) = MemoryMonitor(process.pid).snapshot().processes
        assert row.rss == pytest.approx(psutil.Process(process.pid).memory_info().rss, abs=8 * MIB)
    assert (row.anonymous, row.shared, row.file) == (about(48), 32 * MIB, about(16, slack=14))
    assert row.pss == pytest.approx(row.anonymous + row.shared + row.file, abs=4096)
    assert 96 * MIB < row.uss <= row.pss


@pytest.mark.parametrize(
    ("more", "shared_mib", "unmapped_mib"),
    [
        ("", 0, 32),
        ("idle_child()", 0, 32),
        ("mapping = touch(held)", 32, 0),
        ("mapping = mmap.mmap(held, 0)", 0, 32),
        ("other = mmap.mmap(-1, 8 * MIB); other.write(bytes(8 * MIB)); idle = mmap.mmap(held, 0)", 8, 32),
    ],
)
def test_shared_buffers_that_nobody_maps_are_shown_apart(more, shared_mib, unmapped_mib):
    with running(f"held = fill(memfd(), 32)\n{more}\nready()") as process:
        snapshot = MemoryMonitor(process.pid).snapshot()
    assert sum(each.shared for each in snapshot.processes) == shared_mib * MIB
    assert snapshot.unmapped == unmapped_mib * MIB


def test_the_batches_that_wait_in_torchs_queue_are_seen():
    dataset = torch.zeros(()).expand(64, MIB // 4)
    monitor = MemoryMonitor()
    gc.collect()
    before = monitor.snapshot()
    batches = iter(torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=1, prefetch_factor=3))
    # Three batches of 4 MiB. Small shared tensors that earlier tests have left can hide up to 1 MiB.
    wait_until(lambda: monitor.snapshot().unmapped - before.unmapped >= 11 * MIB)
    snapshot = monitor.snapshot()
    assert len(set(pids(snapshot)) - set(pids(before))) == 1
    assert 12 * MIB <= snapshot.shm_used <= snapshot.shm_size
    assert len(list(batches)) == 16


def test_our_workers_are_seen_also_as_a_fork_servers_children(make_loader):
    loader = make_loader(numbers(4).map(Filled(64)), num_workers=1, multiprocessing_context="forkserver")
    list(loader)
    (worker,) = loader.reading_service.stats().worker_pids
    assert worker in pids(MemoryMonitor().snapshot())


def test_an_orphan_stays_and_a_zombie_goes():
    with running("ready(idle_child(), idle_child())") as process:
        orphan, zombie = map(int, process.words)
        monitor = MemoryMonitor(process.pid)
        os.kill(zombie, signal.SIGKILL)
        wait_until(lambda: is_gone(zombie))
        assert pids(monitor.snapshot()) == [process.pid, orphan]
        process.kill()
        process.wait()
        assert pids(monitor.snapshot()) == [orphan]
    wait_until(lambda: is_gone(orphan))
    assert monitor.snapshot().total_pss == 0
    assert "has ended" in monitor.table()


def test_processes_that_come_and_go_never_break_a_reading():
    source = """
    import select
    ready()
    while not select.select([0], [], [], 0)[0]:
        os.waitpid(os.fork() or os._exit(0), 0)
    """
    with running(source) as process:
        monitor = MemoryMonitor(process.pid)
        for _ in range(50):
            snapshot = monitor.snapshot()
            assert pids(snapshot)[0] == process.pid
            assert "total" in _table.render(snapshot, {})


def test_a_process_that_may_not_be_read_keeps_its_row_and_its_rss():
    def look(pid, connection):
        if os.getuid() == 0:
            os.setuid(65534)
        monitor = MemoryMonitor(pid)
        connection.send((monitor.snapshot(), str(monitor.table())))

    ours, theirs = FORK.Pipe(duplex=False)
    with running("ctypes.CDLL(None).prctl(4, 0); ready()") as process, ours:  # PR_SET_DUMPABLE
        reader = FORK.Process(target=look, args=(process.pid, theirs))
        reader.start()
        theirs.close()
        snapshot, table = ours.recv()
        reader.join()
    (row,) = snapshot.processes
    assert row.rss > MIB
    assert (row.pss, row.uss, snapshot.total_pss) == (None, None, None)
    assert "PSS cannot be read" in table


def test_swap_is_each_processs_share(proc):
    rollup = "0-1 ---p 0 00:00 0 [rollup]\nRss: 8 kB\nPss: 8 kB\nPss_Anon: 8 kB\nSwap: 4096 kB\n"
    proc({f"proc/{os.getpid()}/smaps_rollup": f"{rollup}SwapPss: 1024 kB\n"})
    assert MemoryMonitor().snapshot().processes[0].swap == MIB


@pytest.mark.parametrize(
    ("line", "filesystem", "limit_file", "usage_file", "prefix", "unlimited"),
    [
        ("0::", "cgroup2 none rw", "memory.max", "memory.current", "", "max"),
        (
            "4:memory:",
            "cgroup none rw,memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
            2**63 - 4096,
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_is_that_of_the_watched_process(
    proc, tmp_path, line, filesystem, limit_file, usage_file, prefix, unlimited
):
    def seen_in(cgroup):
        proc({f"proc/{process.pid}/cgroup": f"{line}{cgroup}\n"})
        snapshot = MemoryMonitor(process.pid).snapshot()
        return snapshot.cgroup_used, snapshot.cgroup_limit

    proc(
        {
            "proc/self/cgroup": f"{line}/ours\n",
            "proc/self/mountinfo": f"1 1 0:9 / {tmp_path}/cgroup rw - {filesystem}\n",
            f"cgroup/ours/{limit_file}": "5",
            f"cgroup/free/{limit_file}": f"{unlimited}\n",
            f"cgroup/job/{limit_file}": "1000\n",
            f"cgroup/job/{usage_file}": "700\n",
            "cgroup/job/memory.stat": f"{prefix}active_file 100\n{prefix}inactive_file 200\n",
            f"cgroup/job/step/{limit_file}": "2000\n",
        }
    )
    with running() as process:
        assert seen_in("/job/step") == (400, 1000)
        assert seen_in("/free") == (None, None)
        assert seen_in("/../cgroup/job") == (None, None)  # outside our cgroup namespace


@pytest.mark.parametrize(
    ("pid", "error"),
    [
        ("12", TypeError),
        (True, TypeError),
        (0, ValueError),
        (2**22 + 1, ProcessLookupError),
        (2**70, ProcessLookupError),
    ],
)
def test_a_bad_pid_is_named(pid, error):
    with pytest.raises(error, match=str(pid)):
        MemoryMonitor(pid)


# ---- tables


def test_the_table_has_a_row_for_each_process_in_text_and_in_html():
    with running("rename(b'trainer'); heap = b'x' * (32 * MIB); ready(idle_child())") as process:
        monitor = MemoryMonitor(process.pid)
        table = monitor.table()
        assert "<table>" in monitor._repr_html_()
    header, parent, child, total = (line.split() for line in table.splitlines()[:4])
    assert header[2:5] == ["RSS", "PSS", "USS"]
    assert (parent[:2], child[:2]) == ([str(process.pid), "trainer"], [process.words[0], "trainer"])
    assert float(total[1]) == pytest.approx(float(parent[2]) + float(child[2]), abs=0.11)
    assert float(parent[2]) > 32
    assert "/dev/shm" in table
    assert repr(table) == table
    html = ElementTree.fromstring(table._repr_html_().partition("<p>")[0])
    assert [" ".join(row.itertext()).split() for row in html.iter("tr")] == [header, parent, child, total]


def test_a_table_that_must_fit_folds_the_smallest_processes():
    lines = _table.lines(made_up(0, [n * MIB for n in range(1, 21)]), max_lines=8)
    assert len(lines) == 8
    assert [line.split()[:3] for line in lines[3:6]] == [
        ["20", "p", "20.0"],
        ["17", "more", "153.0"],
        ["total", "210.0", "210.0"],
    ]


@pytest.mark.parametrize(
    ("name", "shown", "cell"),
    [
        (b"<b>&</b>", "<b>&</b>", "<b>&</b>"),
        (b'=SUM(1,"2")', '=SUM(1,"2")', '\'=SUM(1,"2")'),
        (b"\x1b[2J\n\xff) $^$", "?[2J??) $^$", "?[2J??) $^$"),
    ],
)
def test_a_name_stays_text(name, shown, cell, tmp_path):
    with running(f"rename({name!r}); ready()") as process, MemoryMonitor(process.pid) as monitor:
        table = monitor.table()
        monitor.mark(os.fsdecode(name))
    assert shown in table
    assert shown in ElementTree.fromstring(table._repr_html_().partition("<p>")[0]).itertext()
    monitor.save(tmp_path / "m.csv")
    with (tmp_path / "m.csv").open(newline="") as file:
        assert {row["name"] for row in csv.DictReader(file)} == {"", cell}
    monitor.save(tmp_path / "m.json")
    assert json.loads((tmp_path / "m.json").read_text())["marks"][0]["label"] == os.fsdecode(name)
    if "$" in shown:  # matplotlib would take it for a formula, and fail
        pytest.importorskip("matplotlib")
        monitor.plot(tmp_path / "m.svg")


# ---- over time


@pytest.fixture(scope="module")
def grown():
    """The record of a process that took 64 MiB between two marks."""
    source = "ready(); sys.stdin.readline(); heap = b'x' * (64 * MIB)"
    with running(source) as process, MemoryMonitor(process.pid) as monitor:
        monitor.mark("before")
        os.write(process.stdin.fileno(), b"\n")
        wait_until(lambda: monitor.history[-1].processes[0].anonymous > 64 * MIB)
        monitor.mark("after")
    return monitor


def test_the_background_thread_records_growth_between_marks(grown):
    before, after = grown.marks
    assert (before.label, after.label) == ("before", "after")
    assert grown.history[0].time < before.time < after.time < grown.history[-1].time
    assert grown.history[-1].total_pss - grown.history[0].total_pss > 60 * MIB


def test_both_files_hold_the_whole_history(grown, tmp_path):
    grown.save(tmp_path / "m.JSON")
    document = json.loads((tmp_path / "m.JSON").read_text())
    assert document["marks"] == [mark._asdict() for mark in grown.marks]
    for saved, snapshot in zip(document["snapshots"], grown.history, strict=True):
        processes = tuple(ProcessMemory(**fields) for fields in saved.pop("processes"))
        assert MemorySnapshot(processes=processes, **saved) == snapshot

    grown.save(str(tmp_path / "m.csv"))
    with (tmp_path / "m.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    totals = [str(snapshot.total_pss) for snapshot in grown.history]
    assert [row["total_pss"] for row in rows if row["kind"] == "tree"] == totals
    assert [row["pss"] for row in rows if row["kind"] == "process"] == totals
    assert [row["name"] for row in rows if row["kind"] == "mark"] == ["before", "after"]
    assert rows == sorted(rows, key=lambda row: float(row["time"]))


def test_the_plot_draws_the_history_and_the_marks(grown, tmp_path):
    pytest.importorskip("matplotlib")
    figure = grown.plot(tmp_path / "m.png")
    whole, each = figure.axes
    assert list(whole.lines[0].get_ydata()) == [footprint(snapshot) / MIB for snapshot in grown.history]
    assert list(each.lines[0].get_xdata()) == [snapshot.time for snapshot in grown.history]
    assert whole.texts[0].get_text() == "before"
    assert (tmp_path / "m.png").read_bytes()[:4] == figure._repr_png_()[:4] == b"\x89PNG"


def test_misuse_gets_the_fix(grown, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"\.csv or \.json"):
        grown.save(tmp_path / "m.txt")
    with pytest.raises(RuntimeError, match="with MemoryMonitor"):
        MemoryMonitor().save(tmp_path / "m.csv")
    with MemoryMonitor() as monitor, pytest.raises(RuntimeError, match="already"), monitor:
        pass
    monkeypatch.delitem(sys.modules, "torchdata_ext.monitor._figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match=r"torchdata-ext\[plot\]"):
        grown.plot()


def test_an_exception_passes_and_the_monitor_can_go_on():
    monitor = MemoryMonitor()
    with pytest.raises(KeyError), monitor:
        raise KeyError
    assert not [thread for thread in threading.enumerate() if "torchdata_ext monitor" in thread.name]
    first = monitor.history
    with monitor:
        pass
    assert monitor.history[: len(first)] == first != monitor.history


def test_a_child_forked_during_a_sample_can_use_the_monitor():
    def use():
        monitor.__exit__()
        assert os.getppid() in pids(monitor.snapshot())

    child = FORK.Process(target=use, daemon=True)
    with MemoryMonitor() as monitor, ThreadPoolExecutor(1) as sampling:
        lock = monitor._sampler().lock
        sampling.submit(lock.acquire).result()
        child.start()  # on this thread, since a child forked on another hangs in PyAV's thread-local scaler
        sampling.submit(lock.release)
        child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("processes", [1, 100])
def test_a_long_history_is_bounded_and_keeps_its_ends_and_its_peak(processes):
    history, count, usual = _history.History(1), 10_000, made_up(0, [1] * processes)
    for second in range(count):
        history.add(dataclasses.replace(usual, time=second, total_pss=MIB if second == 1234 else 1))
        assert len(history.snapshots) <= min(_history.MAX_SNAPSHOTS, _history.MAX_PROCESS_ROWS // processes)
    times = [snapshot.time for snapshot in history.snapshots]
    assert {0, 1234, count - 1} <= set(times)
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < count / 20
