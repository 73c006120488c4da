"""The report while a job runs. Each job is a fork that does what ``torchdata-ext run`` does at its start."""

import contextlib
import ctypes
import faulthandler
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import stat
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import MIB, in_forked_child, is_gone, numbers, wait_until
from torch.utils.data import DataLoader
from toys import Samples

import torchdata_ext
from torchdata_ext import cli, install
from torchdata_ext._report import trace
from torchdata_ext._run import files
from torchdata_ext._run.reporter import Reporter
from torchdata_ext.monitor import _publishing

FORK = multiprocessing.get_context("fork")


class Job:
    """Runs `program(ready)` in a process group of its own, with standard error in a file."""

    def __init__(self, folder, program, **request):
        self.folder, self._ready = folder, folder / "ready"
        paths = {"json": str(folder / "report.json"), "trace": None, "every": None}

        def main():
            os.setsid()
            os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            reporter = Reporter({"options": {}, "pid": os.getpid(), **paths, **request})
            try:
                program(self._ready.touch)
            finally:
                reporter.end()

        self.process = FORK.Process(target=main)
        self.process.start()
        self.pid = self.process.pid

    def __enter__(self):
        wait_until(lambda: self._ready.exists() or not self.process.is_alive())
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.join()

    def status(self):
        self.process.join()
        return self.process.exitcode

    def errors(self):
        return (self.folder / "errors").read_text()

    def saved(self, name="report.json"):
        path = self.folder / name
        return json.loads(path.read_text()) if path.exists() else {"loaders": []}

    def batches(self):
        return [loader["batches"] for loader in self.saved()["loaders"]]


def pauses_in_step_three(ready, pause=lambda: time.sleep(600)):
    for step, _ in enumerate(DataLoader(range(40), 2, num_workers=2), 1):
        if step == 3:
            ready()
            pause()


def hangs_in_c():
    """As a collective does: no handler in Python would run."""
    while True:
        ctypes.CDLL(None).system(b"sleep 600")


# ---- SIGTERM


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("pause", [lambda: time.sleep(600), hangs_in_c], ids=["sleeps", "hangs in C"])
def test_sigterm_gets_the_report_and_the_json_and_ends_the_job(tmp_path, kill, pause):
    def program(ready):
        pauses_in_step_three(lambda: signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and ready(), pause)

    with Job(tmp_path, program) as job:
        workers = [child.pid for child in psutil.Process(job.pid).children() if "tdx" in child.name()]
        kill(job.pid, signal.SIGTERM)
        wait_until(lambda: not job.process.is_alive())
        assert job.status() == -signal.SIGTERM and job.batches() == [3]
        assert job.errors().count("torchdata-ext:") == 1 and "1 epoch, 3 batches." in job.errors()
        assert "SIGTERM" not in job.errors()  # no worker has died of it first
        wait_until(lambda: all(map(is_gone, workers)))


@pytest.mark.parametrize("when", ["before", "in mid-epoch"])
def test_the_programs_own_handler_decides_what_sigterm_does(tmp_path, when):
    def handler(*_):
        sys.exit(7 if signal.getsignal(signal.SIGTERM) is handler else 1)

    def set_handler():
        assert signal.signal(signal.SIGTERM, handler) in (signal.SIG_DFL, handler)

    def program(ready):
        if when == "before":
            set_handler()
        blocks = threading.Semaphore(0).acquire
        late = ready if when == "before" else lambda: (set_handler(), ready())
        pauses_in_step_three(late, blocks)

    with Job(tmp_path, program) as job:
        wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING)
        os.kill(job.pid, signal.SIGTERM)
        assert job.status() == 7 and job.batches() == [3] and job.errors().count("3 batches.") == 1


@pytest.mark.parametrize("has_handler", [False, True])
def test_a_program_that_asks_faulthandler_for_sigterm_gets_it(tmp_path, has_handler):
    def ask_and_terminate():
        if has_handler:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        faulthandler.register(signal.SIGTERM, 2, chain=True)
        signal.raise_signal(signal.SIGTERM)
        os._exit(1)

    with Job(tmp_path, lambda ready: pauses_in_step_three(ready, ask_and_terminate)) as job:
        assert job.status() == (7 if has_handler else -signal.SIGTERM)
        assert "in ask_and_terminate" in job.errors()


def test_a_job_that_outlives_sigterm_reports_then_and_at_its_end(tmp_path):
    def program(ready):
        signal.signal(signal.SIGTERM, lambda *_: None)
        pauses_in_step_three(
            ready, lambda: wait_until(lambda: "3 batches." in (tmp_path / "errors").read_text())
        )

    with Job(tmp_path, program) as job:
        os.kill(job.pid, signal.SIGTERM)
        assert job.status() == 0 and job.batches() == [20] and "20 batches." in job.errors()


def test_sigterm_stays_ignored_and_a_childs_is_not_its_parents(tmp_path):
    def program(ready):
        for _ in range(10):
            (child := FORK.Process(target=time.sleep, args=(600,))).start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pauses_in_step_three(ready, lambda: os.kill(os.getpid(), signal.SIGTERM))

    with Job(tmp_path, program) as job:
        assert job.status() == 0 and job.errors().count("torchdata-ext:") == 1


@pytest.mark.slow
def test_sigterm_still_ends_a_job_that_never_lets_go_of_the_gil(tmp_path):
    def holds_the_gil():
        while True:
            ctypes.PyDLL(None).system(b"touch %s; sleep 600" % bytes(tmp_path / "holds"))

    def program(ready):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the test's time limit has set a handler
        pauses_in_step_three(ready, holds_the_gil)

    with Job(tmp_path, program) as job:
        wait_until((tmp_path / "holds").exists)
        os.kill(job.pid, signal.SIGTERM)
        wait_until(lambda: not job.process.is_alive())
        assert job.status() in (-signal.SIGALRM, -signal.SIGTERM)


# ---- --json and --every


def test_the_json_outlives_a_kill_and_every_prints_while_the_step_waits(tmp_path):
    def program(ready):
        ready()
        list(DataLoader(Samples(lambda index: time.sleep(600 * (index == 5)) or index), num_workers=1))

    (tmp_path / "report.json").write_text(json.dumps({"loaders": [{"batches": "of an earlier run"}]}))
    with Job(tmp_path, program, every=0.1) as job:
        wait_until(lambda: job.errors().count("1 epoch, 5 batches.") >= 3 and job.batches() == [5])
        wait_until(lambda: job.saved()["loaders"][0]["wait_seconds"] > 0.5)
        os.kill(job.pid, signal.SIGKILL)
        assert job.status() == -signal.SIGKILL and job.batches() == [5]


def test_a_file_that_cannot_be_written_is_named_and_the_job_goes_on(tmp_path):
    def program(ready):
        wait_until(lambda: "could not write" in (tmp_path / "errors").read_text())
        pauses_in_step_three(ready, lambda: None)

    with Job(tmp_path, program, json=str(tmp_path / "gone/report.json")) as job:
        assert job.status() == 0 and "No such file" in job.errors() and "20 batches." in job.errors()


def test_a_file_keeps_its_link_and_its_mode_and_a_reader_sees_one_whole_text(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("earlier")
    target.chmod(0o600)
    link.symlink_to(target)
    with link.open() as reader:
        files.rewrite(link, "later")
        assert (reader.read(), target.read_text()) == ("earlier", "later")
    assert (
        link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600 and len(os.listdir(tmp_path)) == 2
    )


def test_a_stream_gets_the_json_once(tmp_path):
    with Job(tmp_path, lambda ready: pauses_in_step_three(ready, lambda: None), json="/dev/stderr") as job:
        assert job.status() == 0 and job.errors().count('"torchdata_ext.report"') == 1


# ---- report PID


def report(pid, capsys):
    status, output = cli.main(["report", str(pid)]), capsys.readouterr()
    return status, output.out + output.err


def test_report_shows_a_job_and_each_of_its_ranks(tmp_path, capsys):
    def program(ready):
        list(DataLoader(range(7)))
        (rank := FORK.Process(target=pauses_in_step_three, args=(ready,))).start()
        rank.join()

    with Job(tmp_path, program) as job:
        (rank,) = psutil.Process(job.pid).children()
        status, text = report(job.pid, capsys)
        first, second = text.removeprefix(f"Process {job.pid}\n").split(f"Process {rank.pid}\n")
        assert status == 0 and "7 batches." in first and "3 batches." in second
        assert report(rank.pid, capsys)[1].startswith("torchdata-ext: 1 loader ran.")
        rank.terminate()
        assert job.status() == 0 and job.saved(f"report.pid{rank.pid}.json")["loaders"][0]["batches"] == 3
    assert report(job.pid, capsys) == (
        1,
        f"torchdata-ext: no running process has pid {job.pid}; look the number up with `ps`\n",
    )


def test_report_works_under_install_and_only_until_its_end(capsys):
    def run():
        loader = DataLoader(range(3))
        together.wait()
        list(loader)

    together = threading.Barrier(4)
    with install() as installed, ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(run) for _ in range(4)]:
            future.result()
        assert report(os.getpid(), capsys) == (0, f"{installed.report()}\n")
    status, text = report(os.getpid(), capsys)
    assert status == 1 and "has no report" in text


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing():
    def as_another_user():
        os.setuid(65534)
        with pytest.raises(_publishing.CommandError, match="another user's"):
            _publishing.reports_of(os.getppid())
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"\0{name}")
            assert connection.recv(100) == b""

    with install():
        list(DataLoader(range(3)))
        (name,) = _publishing._sockets_of(os.getpid())
        in_forked_child(as_another_user)
        assert "3 batches" in _publishing._ask(os.getpid(), name)


# ---- --trace


def rows_of(document):
    """By the names of their loader and their row, the spans, which may not overlap."""
    events, rows = document["traceEvents"], defaultdict(list)
    loaders = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], e["dur"])):
        rows[loaders[event["pid"]], names[event["tid"]]].append(event)
    for spans in rows.values():
        assert all(one["ts"] + one["dur"] <= later["ts"] for one, later in itertools.pairwise(spans))
    return rows


def slowly(index):
    time.sleep(0.005)
    return index


def test_a_trace_has_the_steps_the_waits_and_each_workers_loads(tmp_path):
    def program(ready):
        service = torchdata_ext.MemoryAwareReadingService(2, mode="torch")
        graph = torchdata_ext.DataLoader2(numbers(12).sharding_filter().map(slowly).batch(2), None, service)
        for loader in (DataLoader(Samples(slowly), 2, num_workers=2), graph, DataLoader(range(3))):
            for _ in itertools.chain(loader, loader):
                time.sleep(0.002)

    with Job(tmp_path, program, trace=str(tmp_path / "trace.json")) as job:
        assert job.status() == 0
    rows = rows_of(job.saved("trace.json"))
    indexed, graph, plain = sorted(
        {loader for loader, _ in rows}, key=lambda label: ("range of" in label, "Samples" not in label)
    )

    def lengths(loader, kind):
        return [e["dur"] for (of, _), row in rows.items() if of == loader for e in row if e["name"] == kind]

    assert [len(lengths(loader, "step")) for loader in (indexed, graph, plain)] == [22, 12, 6]
    assert all(min(lengths(loader, "step")) >= 2000 for loader in (indexed, graph, plain))
    assert len(lengths(indexed, "load")) == 22 and min(lengths(indexed, "load")) >= 10_000
    assert sum(sum(lengths(graph, kind)) for kind in ("start", "load", "load ahead")) >= 24 * 5000
    assert {row for loader, row in rows if loader == indexed} == {"training loop", "worker 0", "worker 1"}
    assert __file__ in indexed and len(rows) == 7


def test_a_trace_keeps_its_first_and_its_latest_spans_within_a_fixed_size():
    rng, recorded, now = random.Random(0), trace.Trace(), time.perf_counter()
    for number in range(60_000):
        idle_s, busy_s = rng.random(), rng.random()
        now += idle_s + busy_s
        recorded.note_task(
            1, number, trace.FIRST_WORKER + number % 3, now - idle_s - busy_s, idle_s, busy_s, now
        )
    text = recorded.as_json({1: 'a "name"\n'})
    document = json.loads(text)
    epochs = sorted(e["args"]["epoch"] for row in rows_of(document).values() for e in row)
    assert epochs == [*range(5_000), *range(25_000, 60_000)] and len(text) < 5 * MIB
    assert document["otherData"]["dropped_spans"] == 20_000
