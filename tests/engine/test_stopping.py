"""How workers are stopped, and which of the program's signals and settings they live with."""

import logging
import logging.handlers
import multiprocessing
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from mishaps import At, first_time
from support import Log, wait_until
from toys import Samples, Stream

from torchdata_ext import DataLoader, from_dataset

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


@pytest.mark.each_value_once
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


@pytest.mark.each_value_once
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
