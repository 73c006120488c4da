"""A death changes no batch, and a fault that cannot be survived says what and where."""

import ctypes
import errno
import functools
import itertools
import mmap
import os
import re
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from mishaps import (
    BATCH,
    COUNT,
    PLANS,
    At,
    assert_whole,
    die,
    first_time,
    fork_server_pid,
    graph_for,
    hold_the_gil_for_ever,
    kill,
    notices,
    refuse,
    sample,
    sleep_for_ever,
    until_error,
    worker_pids,
)
from support import (
    MIB,
    DieOnce,
    IterableWrapper,
    StockLoader,
    anonymous_bytes,
    assert_filled,
    assert_same,
    indices,
    is_gone,
    numbers,
    same,
    start_script,
)
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata_ext import WorkerError
from torchdata_ext._engine.worker import loop
from torchdata_ext._transport.channel import Channel

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")
EVERY_PLAN = pytest.mark.parametrize("plan", PLANS)
WITH_A_HEAD = pytest.mark.parametrize("plan", ["pooled with a head", "replicas with dispatch"])
BOTH_MODES = pytest.mark.parametrize("mode", ["pooled", "replicas"])


@pytest.fixture
def load(make_loader):
    """`make_loader`, with forked workers unless told otherwise."""
    return functools.partial(make_loader, multiprocessing_context="fork")


def epochs(loader, count=2):
    return [list(loader) for _ in range(count)]


def restarts(loader):
    return loader.reading_service.stats().restarts


# ---- deaths that are survived


@pytest.mark.parametrize(
    ("plan", "method"),
    [*itertools.product(PLANS, ["fork", "forkserver"]), ("pooled", "spawn")],
)
@pytest.mark.parametrize("mode", [None, "auto"])
@pytest.mark.always_spawned
def test_a_worker_killed_mid_epoch_is_replaced_with_one_warning(load, tmp_path, plan, method, mode):
    load = functools.partial(load, mode=mode)
    expected = epochs(load(graph_for(plan, shuffle=True)))
    victim = int(expected[0][5]["index"][1])
    loader = load(graph_for(plan, DieOnce(tmp_path, {victim}), shuffle=True), multiprocessing_context=method)
    with notices() as said:
        assert_same(epochs(loader), expected)
    assert loader.reading_service.stats().mode == plan.split()[0].replace(
        "pooled", "pooled" if mode else "lanes"
    )
    assert len(said) == restarts(loader) == 1
    assert re.match(r"Worker \d \(pid \d+\) was killed by SIGKILL", said[0])


@EVERY_PLAN
@pytest.mark.parametrize("victims", [{0}, {COUNT - 1}, {20, 21, 22}], ids=["first", "last", "together"])
def test_the_item_that_a_worker_dies_on_does_not_matter(load, tmp_path, plan, victims):
    expected = list(load(graph_for(plan), num_workers=3))
    workers = 3 if plan.startswith("replicas") else 1  # a pooled plan's output does not depend on it
    loader = load(graph_for(plan, DieOnce(tmp_path, victims)), num_workers=workers)
    assert_same(list(loader), expected)
    assert restarts(loader) == len(victims)


@EVERY_PLAN
def test_all_workers_killed_at_once_under_torchdatas_own_loader(load, plan):
    expected = list(load(graph_for(plan)))
    loader = load(graph_for(plan), cls=StockLoader, prefetch_batches=2)
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    kill(*worker_pids(loader))
    assert_same(first + list(batches), expected)
    assert restarts(loader) == 2


class TornRow:
    """Once, gives an array whose second half cannot be read: its worker gets SIGBUS while copying it."""

    def __init__(self, folder, victim):
        self.folder, self.victim = folder, victim

    def __call__(self, item):
        if item["index"] != self.victim or not first_time(self.folder / "torn"):
            return item
        size = item["data"].nbytes
        with (self.folder / "row").open("w+b") as file:
            file.write(b"\xff" * size)
            file.flush()
            data = np.frombuffer(mmap.mmap(file.fileno(), size), np.int32)
            file.truncate(size // 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return {**item, "data": data}


@BOTH_MODES
def test_a_death_halfway_through_a_row(load, tmp_path, mode):
    def graph(stage):
        return numbers(COUNT).sharding_filter().map(sample).map(stage).batch(BATCH).collate()

    with notices() as said:
        batches = list(load(graph(TornRow(tmp_path, 30)), mode=mode))
    assert_same(batches, list(load(graph(same), mode=mode)))
    assert len(said) == 1 and "SIGBUS" in said[0]


def die_within_the_next_message(sent):
    def flush(channel):
        data, _ = channel._unsent[0]
        channel.socket.sendall(data[:sent])
        die()

    Channel.flush = flush


@EVERY_PLAN
@pytest.mark.parametrize("sent", [5, -1], ids=["in its header", "in its body"])
def test_a_death_halfway_through_a_message(load, tmp_path, plan, sent):
    tear = At(30, functools.partial(die_within_the_next_message, sent), tmp_path / "torn")
    loader = load(graph_for(plan, tear))
    assert_same(list(loader), list(load(graph_for(plan))))
    assert restarts(loader) == 1


def slowly(item):
    time.sleep(0.004)  # so that workers share each batch, and another task finishes it
    return item


class AddOne:
    def __init__(self, marker=None):
        self.marker = marker

    def __call__(self, batch):
        batch["data"] += 1
        if self.marker and batch["index"][0] == 40 and first_time(self.marker):
            die()
        return batch


def test_a_batch_map_that_dies_after_changing_its_rows_does_not_change_them_twice(load, tmp_path):
    loader = load(graph_for("pooled", slowly).map(AddOne(tmp_path / "died")))
    assert_same(list(loader), list(load(graph_for("pooled").map(AddOne()))))
    assert restarts(loader) == 1


def ragged(index):
    return np.full(20_000 + 3000 * (index % 7), index, np.int32)


def test_a_death_loses_none_of_the_samples_that_wait_for_a_collate_function(load, tmp_path):
    def graph(stage):
        return numbers(COUNT).map(stage).map(slowly).map(ragged).batch(8).collate(collate_fn=np.concatenate)

    loader = load(graph(DieOnce(tmp_path, {3, 21, 47})))
    assert_same(list(loader), list(load(graph(same), num_workers=0)))
    assert restarts(loader) == 3


def leave_a_child_and_die(marker):
    if ctypes.PyDLL(None).fork() == 0:  # as a native library would: Python's fork hooks do not run
        first_time(marker)
        signal.pause()
        os._exit(0)
    die()


@pytest.mark.skipif(sys.platform != "linux", reason="needs pidfd_open")
def test_a_death_is_seen_although_the_workers_child_keeps_its_socket_open(load, tmp_path):
    child = At(None, None, tmp_path / "child")
    stage = At(9, functools.partial(leave_a_child_and_die, child.marker), tmp_path / "died")
    try:
        assert_whole(list(load(graph_for("pooled", stage))))
    finally:
        kill(child.pid())


class Hooked:
    """A map function that passes the name of each of its hooks to ``cue``."""

    def __init__(self, cue):
        self.cue = cue

    def __call__(self, item):
        return item

    def set_epoch(self, epoch):
        self.cue("set_epoch")

    def release(self):
        self.cue("release")

    def init(self, pipe, info):
        self.cue("init")
        return pipe


def test_a_death_during_start_up(load, tmp_path):
    hooks = Hooked(At("init", die, tmp_path / "died"))
    with notices() as said:
        batches = list(load(graph_for("replicas"), worker_init_fn=hooks.init, hooks=True))
    assert_same(batches, list(load(graph_for("replicas"))))
    assert len(said) == 1 and "while starting" in said[0]


@EVERY_PLAN
def test_workers_killed_as_soon_as_they_exist(load, plan):
    loader = load(graph_for(plan), prefetch_batches=1)
    batches = iter(loader)
    kill(*worker_pids(loader))
    assert_same(list(batches), list(load(graph_for(plan))))


@EVERY_PLAN
@pytest.mark.parametrize("hook", ["set_epoch", "release"])
def test_a_death_while_an_epoch_begins_or_is_released(load, tmp_path, plan, hook):
    loader = load(graph_for(plan, Hooked(At(hook, die, tmp_path / "died"))), hooks=True)
    with notices() as said:
        batches = epochs(loader)
    assert_same(batches, epochs(load(graph_for(plan))))
    assert len(said) == 1 and "SIGKILL" in said[0]


@EVERY_PLAN
def test_a_death_between_epochs(load, plan):
    loader = load(graph_for(plan))
    with notices() as said:
        batches = epochs(loader, 1)
        kill(worker_pids(loader)[0])
        batches += epochs(loader, 1)
    assert_same(batches, epochs(load(graph_for(plan))))
    assert len(said) == 1


@EVERY_PLAN
def test_a_death_during_shutdown(load, plan):
    loader = load(graph_for(plan, Hooked(At("release", die))))
    batches = iter(loader)
    kept = [next(batches), next(batches)]
    pids = worker_pids(loader)
    loader.shutdown()
    assert not any(map(psutil.pid_exists, pids))
    for batch in kept:
        assert_filled(batch)


@WITH_A_HEAD
@pytest.mark.parametrize("victim", [0, 22, COUNT - 1])
def test_the_head_process_is_replaced(load, tmp_path, plan, victim):
    with notices() as said:
        batches = epochs(load(graph_for(plan, head=DieOnce(tmp_path, {victim}), shuffle=True)))
    assert_same(batches, epochs(load(graph_for(plan, shuffle=True))))
    assert len(said) == 1 and said[0].startswith("The head process")


@EVERY_PLAN
def test_workers_are_still_replaced_after_the_fork_server_has_died(load, plan):
    expected = epochs(load(graph_for(plan)))
    loader = load(graph_for(plan), prefetch_batches=2)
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
def test_a_dead_fork_server_leaves_no_descriptor_behind(load):
    loader = load(graph_for("pooled"))
    list(loader)
    before = psutil.Process().num_fds()
    kill(fork_server_pid(loader), worker_pids(loader)[0])
    assert_whole(list(loader))
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("deaths", [2, 1000], ids=["twice", "always"])
def test_a_fork_server_that_dies_while_it_starts(load, tmp_path, monkeypatch, deaths):
    prepare = loop.prepare_process

    def die_or_prepare():
        if any(first_time(tmp_path / f"died-{count}") for count in range(deaths)):
            die()
        prepare()

    monkeypatch.setattr(loop, "prepare_process", die_or_prepare)
    loader = load(graph_for("pooled"))
    if deaths == 2:
        assert_whole(list(loader))
    else:
        assert "forks the workers" in until_error(loader, WorkerError)[1]


LOCK = threading.Lock()


def with_the_lock(item):
    with LOCK:
        return item


def test_a_replacement_inherits_no_lock_that_the_caller_has_taken_since(load):
    loader = load(graph_for("pooled", with_the_lock), num_workers=1)
    list(loader)
    with LOCK:
        kill(*worker_pids(loader))
        assert_whole(list(loader))


# ---- deaths that are not


def test_an_item_that_kills_every_worker(load, start_method):
    loader = load(graph_for("pooled", At(9, die)), multiprocessing_context=start_method)
    before, text = until_error(loader, WorkerError)
    assert indices(before) == list(range(8))
    assert "SIGKILL while loading item 9 " in text and "killed two workers" in text
    assert re.search(r"last memory reading was [\d.]+ [KMG]iB", text)
    assert all(name in text for name in ("num_workers", "memory_budget", "worker_memory_limit"))


@pytest.mark.parametrize("plan", ["replicas", "replicas with dispatch"])
def test_an_item_that_kills_every_replica(load, plan):
    before, text = until_error(load(graph_for(plan, At(9, die))), WorkerError)
    assert_same(before, list(load(graph_for(plan)))[:3])
    assert re.match(r"Worker 1 .* SIGKILL while .*batch 1 of its shard.* killed two workers", text)


@WITH_A_HEAD
def test_an_item_that_kills_every_head_process(load, plan):
    before, text = until_error(load(graph_for(plan, head=At(17, die))), WorkerError)
    assert_same(before, list(load(graph_for(plan)))[:4])
    assert text.startswith("The head process") and "SIGKILL" in text


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("action", "words"),
    [(crash, ["SIGSEGV", "in crash"]), (functools.partial(os._exit, 7), ["exited with code 7"])],
    ids=["crash", "exit"],
)
def test_other_deaths_are_named_and_not_blamed_on_memory(load, action, words):
    _, text = until_error(load(graph_for("pooled", At(9, action))), WorkerError)
    assert all(word in text for word in words) and "out of memory" not in text


@EVERY_PLAN
@pytest.mark.parametrize("most", [0, 2])
def test_max_restarts_counts_the_deaths_of_one_epoch(load, tmp_path, plan, most):
    victims = {0, 16, 32, 40}  # in replicas, of four batches of one worker
    spared = sorted(victims)[most:]
    loader = load(graph_for(plan, DieOnce(tmp_path, victims)), max_restarts=most, prefetch_batches=1)

    def arm(count):
        for index, victim in enumerate(sorted(victims)):
            marker = tmp_path / f"died-{victim}"
            marker.unlink(missing_ok=True) if index < count else marker.touch()

    for _ in range(2):
        arm(most)
        assert_whole(list(loader))
    arm(most + 1)
    before, text = until_error(loader, WorkerError)
    assert f"death {most + 1} of this epoch, and max_restarts={most}" in text
    assert spared[0] not in indices(before)
    assert_whole(list(loader))


def test_a_worker_that_dies_at_every_start_is_not_started_for_ever(load):
    loader = load(graph_for("replicas"), worker_init_fn=Hooked(At("init", die)).init)
    before, text = until_error(loader, WorkerError)
    assert not before and "while starting" in text and "max_restarts=3" in text


class ReadOnce(IterDataPipe):
    """A stream that another process cannot read again."""

    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        yield from (index for index in range(2 * COUNT) if first_time(self.folder / f"read-{index}"))


@pytest.mark.parametrize("victim", [10, 80], ids=["early", "late"])
@pytest.mark.parametrize("dies", ["the head process", "a worker after dispatch"])
def test_a_source_that_cannot_be_replayed_is_an_error_and_not_a_short_epoch(load, tmp_path, dies, victim):
    source, stage = ReadOnce(tmp_path), DieOnce(tmp_path, {victim})
    if dies == "the head process":
        loader = load(source.map(stage).sharding_filter().batch(BATCH))
    else:
        pipe = source.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
        loader = load(pipe.map(stage).batch(BATCH), mode="replicas")
    assert "exact_resume=False" in until_error(loader, WorkerError)[1]


# ---- exceptions


@pytest.mark.always_spawned
def test_an_exception_comes_in_order_with_its_traceback_stage_and_item(load, tmp_path, start_method):
    loader = load(graph_for("pooled", At(9, refuse, tmp_path / "met")), multiprocessing_context=start_method)
    before, text = until_error(loader, ValueError)
    assert indices(before) == list(range(8))
    assert text.startswith("a bad item") and "in refuse" in text and "in map(At), on item 9" in text
    assert_whole(list(loader))
    assert restarts(loader) == 0


@pytest.mark.parametrize("plan", PLANS[1:])
def test_an_exception_in_the_other_plans(load, tmp_path, plan):
    loader = load(graph_for(plan, At(9, refuse, tmp_path / "met")))
    before, text = until_error(loader, ValueError)
    assert_same(before, list(load(graph_for(plan)))[: 3 if plan.startswith("replicas") else 2])
    assert text.startswith("a bad item") and "in refuse" in text
    assert_whole(list(loader))


@WITH_A_HEAD
def test_an_exception_in_the_head_process(load, tmp_path, plan):
    loader = load(graph_for(plan, head=At(17, refuse, tmp_path / "met")))
    before, text = until_error(loader, ValueError)
    assert_same(before, list(load(graph_for(plan)))[:4])
    assert "the head process" in text and "in refuse" in text
    assert_whole(list(loader))


def test_the_first_of_several_exceptions_is_the_one_raised(load, tmp_path):
    later = At(11, refuse, tmp_path / "later")

    def earlier():
        later.pid()
        raise KeyError("the earlier one")

    pipe = numbers(COUNT).map(At(0, earlier)).map(later).map(slowly).batch(16)
    assert "the earlier one" in until_error(load(pipe, mode="pooled"), KeyError)[1]


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("the message")
        self.lock = threading.Lock()


class NeedsArguments(Exception):
    def __init__(self, first="the", *, second):
        super().__init__(f"{first} {second}")


class Unprintable(Exception):
    def __str__(self):
        return self.never_set


ODD_ERRORS = {
    "HoldsALock": HoldsALock,
    "NeedsArguments": functools.partial(NeedsArguments, second="message"),
    "StopIteration": StopIteration,
    "SystemExit": SystemExit,
}


def throw(make):
    raise make()


@pytest.mark.parametrize("name", ODD_ERRORS)
def test_an_exception_that_cannot_be_raised_as_it_is_names_its_type_and_stage(load, name):
    loader = load(graph_for("pooled", At(9, functools.partial(throw, ODD_ERRORS[name]))))
    before, text = until_error(loader, WorkerError)
    assert indices(before) == list(range(8))
    assert f"failed with {name}" in text and "in throw" in text and "in map(At), on item 9" in text


@pytest.mark.parametrize("name", ["HoldsALock", "NeedsArguments", "SystemExit"])
def test_such_an_exception_in_a_replica(load, name):
    loader = load(graph_for("replicas", At(9, functools.partial(throw, ODD_ERRORS[name]))))
    before, text = until_error(loader, WorkerError)
    assert len(before) == 3 and f"failed with {name}" in text and "in throw" in text


@BOTH_MODES
def test_an_exception_that_cannot_be_printed_still_comes_in_order(load, mode):
    loader = load(graph_for("pooled", At(41, functools.partial(throw, Unprintable))), mode=mode)
    before = []
    with pytest.raises((Unprintable, WorkerError)):
        before.extend(loader)
    assert len(before) == (10 if mode == "pooled" else 11)


def test_an_os_error_keeps_its_number_and_file(load, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        list(load(graph_for("pooled", At(9, (tmp_path / "absent").read_bytes))))
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(tmp_path / "absent"))
    assert "on item 9" in str(caught.value.__cause__)


def opened(_):
    return open(__file__, "rb")


@BOTH_MODES
def test_an_open_file_as_the_output_names_its_type_and_stage(load, mode):
    _, text = until_error(load(numbers(8).sharding_filter().map(opened), mode=mode), WorkerError)
    assert "BufferedReader from map(opened)" in text


@pytest.mark.parametrize("hook", ["init", "set_epoch", "release"])
def test_an_exception_in_a_hook_is_raised_and_the_next_epoch_works(load, tmp_path, hook):
    hooks = Hooked(At(hook, refuse, tmp_path / "met"))
    loader = load(graph_for("replicas", hooks), worker_init_fn=hooks.init, hooks=True)
    before, text = until_error(loader, ValueError)
    assert "in refuse" in text
    assert len(before) == COUNT // BATCH if hook == "release" else len(before) < COUNT // BATCH
    assert_whole(list(loader))


def test_an_exception_in_the_release_of_a_wrapped_item_does_not_hang(load, tmp_path):
    loader = load(
        IterableWrapper([Hooked(At("release", refuse, tmp_path / "met"))]).map(callable), hooks=True
    )
    assert until_error(loader, ValueError)[0] == [True]
    assert list(loader) == [True]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.always_spawned
def test_a_module_that_fails_to_import_in_a_worker_shows_that_traceback(load, tmp_path, monkeypatch, method):
    (tmp_path / "fragile.py").write_text(
        f"import os\nif os.getpid() != {os.getpid()}:\n    import a_missing_library\n"
        "def stage(item):\n    return item\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "fragile", __import__("fragile"))
    loader = load(graph_for("pooled", sys.modules["fragile"].stage), multiprocessing_context=method)
    before, text = until_error(loader, ModuleNotFoundError)
    assert not before and 'fragile.py", line 3' in text and "a_missing_library" in text
    assert restarts(loader) == 0


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    source = """
        from support import numbers, same
        from torchdata_ext import DataLoader2, MemoryAwareReadingService

        list(DataLoader2(numbers(8).map(same), reading_service=MemoryAwareReadingService(1, "spawn")))
    """
    with start_script(tmp_path, source) as process:
        last = process.communicate()[1].splitlines()[-1]
    assert last.startswith("torchdata_ext.WorkerError") and "if __name__ == '__main__'" in last


def use_cuda_after_a_fork():
    import torch.cuda

    # What torch finds in a child that was forked after CUDA started. The error is then torch's own.
    torch.cuda._initialized, torch.cuda._is_in_bad_fork = False, lambda: True
    torch.cuda.init()


@BOTH_MODES
def test_cuda_in_a_forked_worker_names_multiprocessing_context(load, mode):
    _, text = until_error(load(graph_for("pooled", At(9, use_cuda_after_a_fork)), mode=mode), RuntimeError)
    assert "multiprocessing_context='spawn'" in text


def test_running_out_of_descriptors_is_an_error_that_the_next_epoch_gets_over(load):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    loader = load(graph_for("pooled"), between_epochs="restart")
    list(loader)
    outcomes = set()
    for spare in range(0, 16, 2):
        with open(os.devnull) as lowest_free:
            limit = lowest_free.fileno() + spare
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        try:
            batches = list(loader)
        except OSError as error:
            assert "open files" in str(error)
            batches = None
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        outcomes.add(batches is None)
        assert_whole(batches or list(loader))
    assert True in outcomes


# ---- timeout


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_timeout_shows_the_item_and_the_stack(load, tmp_path, method):
    stuck = At(9, sleep_for_ever, tmp_path / "met")
    loader = load(graph_for("pooled", stuck), multiprocessing_context=method, timeout=2)
    before, text = until_error(loader, WorkerError)
    assert indices(before) == list(range(8))
    assert "timeout=2 s" in text and "loading item 9 " in text and "in sleep_for_ever" in text
    assert "fork_server.py" not in text  # nor the caller's frames at the time of the fork, which lie below
    assert is_gone(stuck.pid())
    assert_whole(list(loader))


@pytest.mark.parametrize(
    ("plan", "where", "who"),
    [
        ("replicas", "stage", "Worker 1"),
        ("pooled with a head", "head", "The head process"),
        ("replicas with dispatch", "head", "The head process"),
    ],
)
def test_a_timeout_shows_native_code_that_holds_the_gil(load, tmp_path, plan, where, who):
    stuck = At(1, hold_the_gil_for_ever, tmp_path / "met")
    loader = load(graph_for(plan, **{where: stuck}), timeout=0.5, prefetch_batches=1)
    batches = iter(loader)
    pid = stuck.pid()
    _, text = until_error(batches, WorkerError)
    assert f"{who} (pid {pid})" in text and "in hold_the_gil_for_ever" in text


def test_a_timeout_does_not_count_the_time_that_the_consumer_takes(load):
    batches = iter(load(graph_for("pooled"), timeout=1, prefetch_batches=1))
    first = next(batches)
    time.sleep(1.2)
    assert_whole([first, *batches])


class SlowerOnReplay:
    def __init__(self, marker):
        self.marker = marker

    def __call__(self, item):
        if item == 40 and first_time(self.marker):
            die()
        if item < 40 and self.marker.exists():
            time.sleep(0.05)
        return item


@pytest.mark.parametrize("plan", ["replicas", "pooled with a head"])
def test_a_replay_that_makes_progress_may_take_longer_than_the_timeout(load, tmp_path, plan):
    where = "stage" if plan == "replicas" else "head"
    pipe = graph_for(plan, **{where: SlowerOnReplay(tmp_path / "died")})
    assert_whole(list(load(pipe, num_workers=1, timeout=1.5)))


# ---- worker_memory_limit


class Leak:
    """Keeps 2 MiB for each item, and logs which process holds how much."""

    def __init__(self, path):
        self.path, self.kept = path, []

    def __call__(self, item):
        self.kept.append(np.ones(2 * MIB, np.uint8))
        with self.path.open("a") as file:
            file.write(f"{os.getpid()} {anonymous_bytes(os.getpid())}\n")
        return slowly(item)

    def readings(self):
        found = {}
        for line in self.path.read_text().splitlines():
            pid, size = map(int, line.split())
            found.setdefault(pid, []).append(size)
        return found


NEEDS_PROC = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads /proc")


@NEEDS_PROC
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_leaking_pooled_worker_is_replaced_mid_epoch(load, tmp_path, method):
    leak = Leak(tmp_path / "log")
    loader = load(
        graph_for("pooled", leak, count=160),
        multiprocessing_context=method,
        worker_memory_limit="24MiB",
        max_restarts=0,
        mode="pooled",
    )
    with notices() as said:
        batches = list(loader)
    assert_same(batches, list(load(graph_for("pooled", count=160), mode="pooled")))
    readings = leak.readings().values()
    assert sum(map(len, readings)) == 160  # nothing was loaded twice
    assert max(sizes[-1] - sizes[0] for sizes in readings) < 64 * MIB  # of 160 MiB for each of two
    assert len([text for text in said if "worker_memory_limit of 24" in text]) == 1


@NEEDS_PROC
def test_a_leaking_replica_is_replaced_at_the_end_of_the_epoch(load, tmp_path):
    leak = Leak(tmp_path / "log")
    loader = load(graph_for("replicas", leak), worker_memory_limit="24MiB", between_epochs="keep")
    with notices() as said:
        batches = epochs(loader)
    assert_same(batches, epochs(load(graph_for("replicas"))))
    assert [len(sizes) for sizes in leak.readings().values()] == [COUNT // 2] * 4
    assert len(said) == 1 and "worker_memory_limit" in said[0]


@NEEDS_PROC
@pytest.mark.filterwarnings("ignore:.*worker_memory_limit")
def test_a_limit_that_every_task_exceeds_still_lets_the_epoch_end(load, tmp_path):
    loader = load(graph_for("pooled", Leak(tmp_path / "log"), count=12), worker_memory_limit=1)
    assert_whole(list(loader), 12)


@NEEDS_PROC
def test_without_a_limit_a_leaking_worker_stays(load, tmp_path):
    leak = Leak(tmp_path / "log")
    epochs(load(graph_for("pooled", leak, count=24), worker_memory_limit=None, between_epochs="keep"))
    assert len(leak.readings()) == 2
