"""How workers are stopped, and which of the program's signals and settings they live with."""

import itertools
import logging
import logging.handlers
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from loaders.test_dataloader import Samples, Stream
from mishaps import At, die, first_time, kill, notices, until_error
from support import Log, assert_filled, indices, wait_until

from torchdata_ext import DataLoader, WorkerError, from_dataset
from torchdata_ext._engine.consumer import engine
from torchdata_ext._engine.coordinator import supervisor

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")
FRONTS = pytest.mark.parametrize("front", ["DataLoader", "torch", "service"])


@pytest.fixture
def load(make_loader, front):
    def make(dataset, **arguments):
        if front == "service":
            return make_loader(from_dataset(dataset), between_epochs="restart", **arguments)
        return DataLoader(
            dataset, None, num_workers=2, mode="torch" if front == "torch" else "auto", **arguments
        )

    return make


class Logs(Samples):
    def __getitem__(self, index):
        logging.handlers.QueueHandler(self.load).handle(logging.makeLogRecord({"msg": "x" * 500}))
        return index


@FRONTS
def test_every_record_that_workers_log_through_a_queue_arrives(load, start_method):
    queue, records = multiprocessing.get_context(start_method).Queue(), []
    handler = logging.Handler()
    handler.emit = records.append
    listener = logging.handlers.QueueListener(queue, handler)
    listener.start()
    loader = load(Logs(queue, 600), multiprocessing_context=start_method)
    for _ in range(3):
        list(loader)
    listener.stop()
    assert len(records) == 1800


def hold(lock, marker, action):
    with lock:
        if first_time(marker):
            action()


@FRONTS
def test_a_break_lets_a_worker_finish_with_its_lock(load, tmp_path):
    lock, marker = multiprocessing.Lock(), tmp_path / "held"
    loader = load(Samples(At(1, lambda: hold(lock, marker, lambda: time.sleep(3)))))
    for _ in loader:
        wait_until(marker.exists)
        break
    assert list(loader) == list(range(22))


@FRONTS
def test_a_lock_that_a_dead_worker_held_is_an_error_that_shows_who_waits(load, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_STALL_S", 1.0)
    lock = multiprocessing.Lock()
    loader = load(Samples(At(3, lambda: hold(lock, tmp_path / "held", die))))
    before, text = until_error(loader, WorkerError)
    assert before == [0, 1, 2] and "probably held a lock" in text and "in hold" in text
    lock.release()
    assert list(loader) == list(range(22))


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGTERM", "SIGXCPU"])
def test_workers_outlive_a_signal_that_the_program_handles(name, start_method):
    before = signal.signal(number := getattr(signal, name), lambda *_: None)
    try:
        loader = DataLoader(
            range(40), None, num_workers=1, persistent_workers=True, multiprocessing_context=start_method
        )
        list(loader)
        (pid,) = loader.stats().worker_pids
        for victim in [pid] + [psutil.Process(pid).ppid()] * (start_method == "fork"):
            os.kill(victim, number)
        assert list(loader) == list(range(40)) and loader.stats().worker_pids == (pid,)
    finally:
        signal.signal(number, before)


def test_a_program_that_such_a_worker_starts_can_still_be_terminated():
    def start_and_terminate(_):
        with subprocess.Popen(["sleep", "600"]) as process:
            process.terminate()
        return process.returncode

    before = signal.signal(signal.SIGTERM, print)
    try:
        assert list(DataLoader(Samples(start_and_terminate, 1), None, num_workers=1)) == [-signal.SIGTERM]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_dataset_can_use_the_programs_alarm_handler():
    def too_slow(*_):
        raise TimeoutError

    def spin(_):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        while True:
            pass

    before = signal.signal(signal.SIGVTALRM, too_slow)
    try:
        with pytest.raises(TimeoutError):
            list(DataLoader(Samples(spin), num_workers=1))
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_a_program_that_ignores_sigchld_leaks_no_descriptors(start_method):
    loader = DataLoader(range(4), num_workers=1, multiprocessing_context=start_method)
    list(loader)
    count, before = psutil.Process().num_fds(), signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert len(list(loader)) == 4
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert psutil.Process().num_fds() <= count


def test_each_worker_has_a_name_of_its_own():
    loader = DataLoader(Stream(lambda _: multiprocessing.current_process().name), None, num_workers=2)
    assert len(set(loader)) == 2


class Valued(Samples):
    def __getitem__(self, index):
        return self.load


def fork_server_of(loader):
    """The workers' parent or, if they were forked directly, the child that is kept in reserve."""
    workers = loader.stats().worker_pids
    if (parent := psutil.Process(workers[0]).ppid()) != os.getpid():
        return parent
    own = psutil.Process().cmdline()
    (server,) = (c.pid for c in psutil.Process().children() if c.pid not in workers and c.cmdline() == own)
    return server


class NotesItsEndInAChild:
    def __init__(self, path):
        self.path, self.pid = path, os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            self.path.touch()


@pytest.mark.parametrize("mode", ["auto", "torch"])
def test_a_late_fork_server_keeps_the_callers_thread_local_values(tmp_path, mode):
    """PyAV keeps a scaler in one, and freeing that in a child never returns."""
    local = threading.local()
    local.value = NotesItsEndInAChild(tmp_path / "freed")
    loader = DataLoader(range(200), None, num_workers=2, prefetch_batches=2, mode=mode)
    batches = iter(loader)
    assert next(batches) == 0
    kill(*([fork_server_of(loader)] if mode == "auto" else []), *loader.stats().worker_pids)
    with notices():
        assert list(batches) == list(range(1, 200))
    assert not (tmp_path / "freed").exists()


class DiesAndThenHangs(Samples):
    def __getitem__(self, index):
        if index == 1:
            wait_until((self.load / "go").exists)
            if not (self.load / "died").exists():
                (self.load / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
        return index


def test_the_timeout_holds_after_the_consumer_has_forked_a_server(tmp_path):
    loader = DataLoader(DiesAndThenHangs(tmp_path, 50), None, num_workers=2, mode="torch", timeout=2)
    batches = iter(loader)
    assert next(batches) == 0
    (tmp_path / "go").touch()
    wait_until(lambda: len(loader.stats().worker_pids) == 1)
    with pytest.raises(WorkerError, match="timeout=2"):
        next(batches)


def test_workers_that_died_with_their_server_are_back_when_iter_returns():
    loader = DataLoader(range(20), None, num_workers=2, persistent_workers=True)
    list(loader)
    kill(fork_server_of(loader), loader.stats().worker_pids[0])
    wait_until(lambda: len(loader.stats().worker_pids) < 2)
    with notices():
        batches = iter(loader)
        assert len(loader.stats().worker_pids) == 2
        assert list(batches) == list(range(20))


@pytest.mark.parametrize("changed", [False, True])
def test_after_a_short_epoch_no_server_is_kept_and_a_death_still_costs_no_batch(monkeypatch, changed):
    monkeypatch.setattr(engine, "_BRIEF_EPOCH_S", 600)
    loader = DataLoader(Valued(1, 200), None, num_workers=2, mode="pooled", prefetch_batches=2)
    list(loader)
    batches = iter(loader)
    own = psutil.Process().cmdline()
    workers = loader.stats().worker_pids
    assert {child.pid for child in psutil.Process().children() if child.cmdline() == own} == set(workers)
    loader.dataset.load += changed
    kill(workers[0])
    assert list(itertools.islice(batches, 199)) == [1] * 199
    assert len(loader.stats().worker_pids) == 2 - changed


def test_a_death_while_the_workers_start_does_not_let_a_later_change_into_the_epoch(tmp_path):
    def start(_):
        wait_until((tmp_path / "go").exists)

    loader = DataLoader(Valued(1, 50), None, num_workers=2, mode="pooled", worker_init_fn=start)
    batches = iter(loader)
    loader.dataset.load = 2
    kill(fork_server_of(loader), dead := loader.stats().worker_pids[0])
    wait_until(lambda: dead not in loader.stats().worker_pids)
    (tmp_path / "go").touch()
    with notices():
        assert list(batches) == [1] * 50


def test_a_stopped_fork_server_is_continued():
    loader = DataLoader(range(200), None, num_workers=2, mode="pooled", prefetch_batches=2)
    batches = iter(loader)
    server = fork_server_of(loader)
    os.kill(server, signal.SIGSTOP)
    os.kill(loader.stats().worker_pids[0], signal.SIGKILL)
    assert list(itertools.islice(batches, 199)) == list(range(199))
    assert psutil.Process(server).status() != psutil.STATUS_STOPPED


@pytest.mark.parametrize("survivors", [0, 1])
def test_an_epoch_never_sees_a_changed_dataset_after_the_fork_server_has_died(survivors):
    loader = DataLoader(
        Valued(1, 200), None, num_workers=2, mode="pooled", persistent_workers=True, prefetch_batches=2
    )
    batches = iter(loader)
    next(batches)
    loader.dataset.load = 2
    kill(fork_server_of(loader), *loader.stats().worker_pids[survivors:])
    if survivors:
        assert list(batches) == [1] * 199
    else:
        before, text = until_error(batches, WorkerError)
        assert set(before) <= {1} and "The dataset has changed" in text
    with notices():
        assert list(loader) == [2] * 200
    assert len(loader.stats().worker_pids) == 2


def test_kept_batches_stay_whole_as_another_loaders_dataset():
    def sample(index):
        return {"data": np.full(20_000, index, np.int32), "index": index}

    kept = list(DataLoader(Samples(sample, 200), 1, num_workers=2))
    batches = iter(DataLoader(kept, None, num_workers=2, prefetch_batches=1, sampler=range(200)))
    found = [next(batches)]
    kept.clear()
    found += batches
    assert indices(found) == list(range(200))
    for batch in found:
        assert_filled(batch)


class HoldsASlot(Stream):
    def __iter__(self):
        with self.load:
            yield from itertools.count()


@pytest.mark.parametrize("mode", ["auto", "torch"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_is_left_early_is_closed(mode, workers):
    slots = multiprocessing.Semaphore(1)
    loader = DataLoader(HoldsASlot(slots), num_workers=workers, mode=mode)
    next(iter(loader))
    assert slots.acquire(block=False)


class WritesInTheBackground(Samples):
    pool = None

    def __getitem__(self, index):
        self.pool = self.pool or ThreadPoolExecutor(1)
        self.pool.submit(lambda: (time.sleep(0.02), self.load(index)))
        return index


@FRONTS
def test_a_datasets_thread_pool_finishes_its_work(load, tmp_path):
    log = Log(tmp_path / "written")
    assert len(list(load(WritesInTheBackground(log)))) == len(log.lines()) == 22
