"""Deaths at awkward moments, and of the head process. One that is not survived says what and where."""

import ctypes
import functools
import mmap
import os
import re
import resource
import signal
import sys

import numpy as np
import psutil
import pytest
from mishaps import (
    BATCH,
    BOTH_MODES,
    COUNT,
    EVERY_PLAN,
    WITH_A_HEAD,
    At,
    Hooked,
    assert_whole,
    die,
    epochs,
    first_time,
    graph_for,
    kill,
    notices,
    restarts,
    sample,
    slowly,
    until_error,
    worker_pids,
)
from support import (
    DieOnce,
    assert_filled,
    assert_same,
    indices,
    numbers,
    same,
)
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata_ext import WorkerError
from torchdata_ext._transport.channel import Channel

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")


# ---- deaths that are survived


@pytest.mark.each_value_once
@EVERY_PLAN
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.parametrize("mode", [None, "auto"])
def test_a_worker_that_was_not_forked_is_replaced_too(make_loader, tmp_path, plan, method, mode):
    make_loader = functools.partial(make_loader, mode=mode)
    expected = epochs(make_loader(graph_for(plan, shuffle=True)))
    victim = int(expected[0][5]["index"][1])
    loader = make_loader(
        graph_for(plan, DieOnce(tmp_path, {victim}), shuffle=True), multiprocessing_context=method
    )
    with notices() as said:
        assert_same(epochs(loader), expected)
    assert loader.reading_service.stats().mode == plan.split()[0].replace(
        "pooled", "pooled" if mode else "lanes"
    )
    assert len(said) == restarts(loader) == 1
    assert re.match(r"Worker \d \(pid \d+\) was killed by SIGKILL", said[0])


@pytest.mark.each_value_once
@EVERY_PLAN
@pytest.mark.parametrize("victims", [{0}, {COUNT - 1}, {20, 21, 22}], ids=["first", "last", "together"])
def test_the_item_that_a_worker_dies_on_does_not_matter(make_loader, tmp_path, plan, victims):
    expected = list(make_loader(graph_for(plan), num_workers=3))
    workers = 3 if plan.startswith("replicas") else 1  # a pooled plan's output does not depend on it
    loader = make_loader(graph_for(plan, DieOnce(tmp_path, victims)), num_workers=workers)
    assert_same(list(loader), expected)
    assert restarts(loader) == len(victims)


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
def test_a_death_halfway_through_a_row(make_loader, tmp_path, mode):
    def graph(stage):
        return numbers(COUNT).sharding_filter().map(sample).map(stage).batch(BATCH).collate()

    with notices() as said:
        batches = list(make_loader(graph(TornRow(tmp_path, 30)), mode=mode))
    assert_same(batches, list(make_loader(graph(same), mode=mode)))
    assert len(said) == 1 and "SIGBUS" in said[0]


def die_within_the_next_message(sent):
    def flush(channel):
        data, _ = channel._unsent[0]
        channel.socket.sendall(data[:sent])
        die()

    Channel.flush = flush


@pytest.mark.each_value_once
@EVERY_PLAN
@pytest.mark.parametrize("sent", [5, -1], ids=["in its header", "in its body"])
def test_a_death_halfway_through_a_message(make_loader, tmp_path, plan, sent):
    tear = At(30, functools.partial(die_within_the_next_message, sent), tmp_path / "torn")
    loader = make_loader(graph_for(plan, tear))
    assert_same(list(loader), list(make_loader(graph_for(plan))))
    assert restarts(loader) == 1


class AddOne:
    def __init__(self, marker=None):
        self.marker = marker

    def __call__(self, batch):
        batch["data"] += 1
        if self.marker and batch["index"][0] == 40 and first_time(self.marker):
            die()
        return batch


def test_a_batch_map_that_dies_after_changing_its_rows_does_not_change_them_twice(make_loader, tmp_path):
    loader = make_loader(graph_for("pooled", slowly).map(AddOne(tmp_path / "died")))
    assert_same(list(loader), list(make_loader(graph_for("pooled").map(AddOne()))))
    assert restarts(loader) == 1


def ragged(index):
    return np.full(20_000 + 3000 * (index % 7), index, np.int32)


def test_a_death_loses_none_of_the_samples_that_wait_for_a_collate_function(make_loader, tmp_path):
    def graph(stage):
        return numbers(COUNT).map(stage).map(slowly).map(ragged).batch(8).collate(collate_fn=np.concatenate)

    loader = make_loader(graph(DieOnce(tmp_path, {3, 21, 47})))
    assert_same(list(loader), list(make_loader(graph(same), num_workers=0)))
    assert restarts(loader) == 3


def leave_a_child_and_die(marker):
    if ctypes.PyDLL(None).fork() == 0:  # as a native library would: Python's fork hooks do not run
        first_time(marker)
        signal.pause()
        os._exit(0)
    die()


@pytest.mark.skipif(sys.platform != "linux", reason="needs pidfd_open")
def test_a_death_is_seen_although_the_workers_child_keeps_its_socket_open(make_loader, tmp_path):
    child = At(None, None, tmp_path / "child")
    stage = At(9, functools.partial(leave_a_child_and_die, child.marker), tmp_path / "died")
    try:
        assert_whole(list(make_loader(graph_for("pooled", stage))))
    finally:
        kill(child.pid())


def test_a_death_during_start_up(make_loader, tmp_path):
    hooks = Hooked(At("init", die, tmp_path / "died"))
    with notices() as said:
        batches = list(make_loader(graph_for("replicas"), worker_init_fn=hooks.init, hooks=True))
    assert_same(batches, list(make_loader(graph_for("replicas"))))
    assert len(said) == 1 and "while starting" in said[0]


@pytest.mark.each_value_once
@EVERY_PLAN
@pytest.mark.parametrize("hook", ["set_epoch", "release"])
def test_a_death_while_an_epoch_begins_or_is_released(make_loader, tmp_path, plan, hook):
    loader = make_loader(graph_for(plan, Hooked(At(hook, die, tmp_path / "died"))), hooks=True)
    with notices() as said:
        batches = epochs(loader)
    assert_same(batches, epochs(make_loader(graph_for(plan))))
    assert len(said) == 1 and "SIGKILL" in said[0]


@EVERY_PLAN
def test_a_death_during_shutdown(make_loader, plan):
    loader = make_loader(graph_for(plan, Hooked(At("release", die))))
    batches = iter(loader)
    kept = [next(batches), next(batches)]
    pids = worker_pids(loader)
    loader.shutdown()
    assert not any(map(psutil.pid_exists, pids))
    for batch in kept:
        assert_filled(batch)


@pytest.mark.each_value_once
@WITH_A_HEAD
@pytest.mark.parametrize("victim", [0, 22, COUNT - 1])
def test_the_head_process_is_replaced(make_loader, tmp_path, plan, victim):
    with notices() as said:
        batches = epochs(make_loader(graph_for(plan, head=DieOnce(tmp_path, {victim}), shuffle=True)))
    assert_same(batches, epochs(make_loader(graph_for(plan, shuffle=True))))
    assert len(said) == 1 and said[0].startswith("The process before the sharding point")


# ---- deaths that are not


def test_an_item_that_kills_every_worker(make_loader, start_method):
    loader = make_loader(graph_for("pooled", At(9, die)), multiprocessing_context=start_method)
    before, text = until_error(loader, WorkerError)
    assert indices(before) == list(range(8))
    assert "SIGKILL while loading item 9 " in text and "killed two workers" in text
    assert re.search(r"last memory reading was [\d.]+ [KMG]iB", text)
    assert all(name in text for name in ("num_workers", "memory_budget", "worker_memory_limit"))


@pytest.mark.parametrize("plan", ["replicas", "replicas with dispatch"])
def test_an_item_that_kills_every_replica(make_loader, plan):
    before, text = until_error(make_loader(graph_for(plan, At(9, die))), WorkerError)
    assert_same(before, list(make_loader(graph_for(plan)))[:3])
    assert re.match(r"Worker 1 .* SIGKILL while .*batch 1 of its shard.* killed two workers", text)


@WITH_A_HEAD
def test_an_item_that_kills_every_head_process(make_loader, plan):
    before, text = until_error(make_loader(graph_for(plan, head=At(17, die))), WorkerError)
    assert_same(before, list(make_loader(graph_for(plan)))[:4])
    assert text.startswith("The process before the sharding point") and "SIGKILL" in text


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("action", "words"),
    [(crash, ["SIGSEGV", "in crash"]), (functools.partial(os._exit, 7), ["exited with code 7"])],
    ids=["crash", "exit"],
)
def test_other_deaths_are_named_and_not_blamed_on_memory(make_loader, action, words):
    _, text = until_error(make_loader(graph_for("pooled", At(9, action))), WorkerError)
    assert all(word in text for word in words) and "out of memory" not in text


@pytest.mark.each_value_once
@EVERY_PLAN
@pytest.mark.parametrize("most", [0, 2])
def test_max_restarts_counts_the_deaths_of_one_epoch(make_loader, tmp_path, plan, most):
    victims = {0, 16, 32, 40}  # in replicas, of four batches of one worker
    spared = sorted(victims)[most:]
    loader = make_loader(graph_for(plan, DieOnce(tmp_path, victims)), max_restarts=most, prefetch_batches=1)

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


def test_a_worker_that_dies_at_every_start_is_not_started_for_ever(make_loader):
    loader = make_loader(graph_for("replicas"), worker_init_fn=Hooked(At("init", die)).init)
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
def test_a_source_that_cannot_be_replayed_is_an_error_and_not_a_short_epoch(
    make_loader, tmp_path, dies, victim
):
    source, stage = ReadOnce(tmp_path), DieOnce(tmp_path, {victim})
    if dies == "the head process":
        loader = make_loader(source.map(stage).sharding_filter().batch(BATCH))
    else:
        pipe = source.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
        loader = make_loader(pipe.map(stage).batch(BATCH), mode="replicas")
    assert "exact_resume=False" in until_error(loader, WorkerError)[1]
