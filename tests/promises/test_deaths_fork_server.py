"""Workers are replaced although the process that forks them has died, or was never started."""

import itertools
import os
import signal
import threading
import time

import psutil
import pytest
from mishaps import (
    EVERY_PLAN,
    assert_whole,
    die,
    epochs,
    first_time,
    fork_server_pid,
    graph_for,
    kill,
    notices,
    until_error,
    worker_pids,
)
from setups import make
from support import (
    assert_same,
    is_gone,
    wait_until,
)
from toys import Samples

from torchdata_ext import DataLoader, WorkerError
from torchdata_ext._engine.consumer import engine
from torchdata_ext._engine.worker import loop

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")


@EVERY_PLAN
def test_workers_are_still_replaced_after_the_fork_server_has_died(make_loader, plan):
    expected = epochs(make_loader(graph_for(plan)))
    loader = make_loader(graph_for(plan), prefetch_batches=2)
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    old = worker_pids(loader)
    kill(fork_server_pid(loader), old[0])
    assert_same([first + list(batches), list(loader)], expected)
    loader.shutdown()
    assert all(map(is_gone, old))
    for kept, batch in zip(first, expected[0], strict=False):
        assert_same(kept, batch)


@pytest.mark.filterwarnings("error::ResourceWarning")
def test_a_dead_fork_server_leaves_no_descriptor_behind(make_loader):
    loader = make_loader(graph_for("pooled"))
    list(loader)
    before = psutil.Process().num_fds()
    kill(fork_server_pid(loader), worker_pids(loader)[0])
    assert_whole(list(loader))
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("deaths", [2, 1000], ids=["twice", "always"])
def test_a_fork_server_that_dies_while_it_starts(make_loader, tmp_path, monkeypatch, deaths):
    prepare = loop.prepare_process

    def die_or_prepare():
        if any(first_time(tmp_path / f"died-{count}") for count in range(deaths)):
            die()
        prepare()

    monkeypatch.setattr(loop, "prepare_process", die_or_prepare)
    loader = make_loader(graph_for("pooled"))
    if deaths == 2:
        assert_whole(list(loader))
    else:
        assert "forks the workers" in until_error(loader, WorkerError)[1]


LOCK = threading.Lock()


def with_the_lock(item):
    with LOCK:
        return item


def test_a_replacement_inherits_no_lock_that_the_caller_has_taken_since(make_loader):
    loader = make_loader(graph_for("pooled", with_the_lock), num_workers=1)
    list(loader)
    with LOCK:
        kill(*worker_pids(loader))
        assert_whole(list(loader))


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


def test_a_worker_is_not_rebuilt_from_a_dataset_that_has_changed():
    loader = make("new workers", Samples(), mode="torch")
    batches = iter(loader)
    loader.dataset.length += 1
    kill(loader.stats().worker_pids[0])
    assert "The dataset has changed" in until_error(batches, WorkerError)[1]
