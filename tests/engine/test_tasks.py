"""How work reaches real workers: several tiny batches at once, and nothing left behind a slow sample."""

import functools
import itertools
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from support import DieOnce, Log, assert_same, draws, indices, numbers, same, wait_until

import torchdata_ext
from torchdata_ext import WorkerError
from torchdata_ext._plan.pool import pooled_handler, task_sizer

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")


@pytest.fixture
def make_loader(make_loader):
    """Only a pool divides batches into tasks, or joins them."""
    return functools.partial(make_loader, mode="pooled")


@pytest.fixture
def bundling(monkeypatch):
    """However slow this machine is, batches count as tiny."""
    monkeypatch.setattr(task_sizer, "_TASK_S", 100.0)
    monkeypatch.setattr(task_sizer, "_QUEUE_S", 200.0)
    monkeypatch.setattr(task_sizer, "_SHORTEST_TASK_S", 100.0)


def tiny(index):
    return {"data": np.full(8, index), "name": f"item {index}", **draws(index)}


def graph(count=1603, before=same, load=tiny):
    return numbers(count).sharding_filter().map(before).map(load).batch(4).collate()


def test_tiny_batches_share_tasks_and_stay_the_same(make_loader, bundling, tmp_path, start_method):
    log = Log(tmp_path / "loads")
    loader = make_loader(graph(before=log), multiprocessing_context=start_method)
    assert_same(list(loader), list(make_loader(graph(), num_workers=0)))
    assert len(log.lines()) == 1603
    assert loader.reading_service.stats().epochs[0].messages < 401 / 2


def test_the_dataloader_shares_tasks_too(bundling):
    samples = [(torch.full((3,), n), n) for n in range(1603)]
    loader = torchdata_ext.DataLoader(samples, 4, num_workers=2, mode="pooled")
    assert_same(list(loader), list(torch.utils.data.DataLoader(samples, 4)))
    assert loader.stats().epochs[0].messages < 401 / 2


@pytest.mark.parametrize("odd", range(800, 832, 4))
def test_a_batch_of_another_shape_among_them_is_loaded_once(make_loader, bundling, tmp_path, odd):
    def load(index):
        return {**tiny(index), "data": np.full(9 if index // 4 == odd // 4 else 8, index)}

    log = Log(tmp_path / "loads")
    expected = list(make_loader(graph(1000, load=load), num_workers=0))
    assert_same(list(make_loader(graph(1000, log, load))), expected)
    assert len(log.lines()) == 1000


@pytest.mark.parametrize("bad", [801, 806, 811, 812])
def test_an_error_among_them_comes_after_every_batch_before_it(make_loader, bundling, bad):
    seen = []
    with pytest.raises(ZeroDivisionError, match=f"item {bad}"):
        for batch in make_loader(graph(before=lambda n: n // (n != bad))):
            seen += batch["index"].tolist()
    assert seen == list(range(bad - bad % 4))


def test_a_death_among_them_changes_no_batch(make_loader, bundling, tmp_path):
    loader = make_loader(graph(before=DieOnce(tmp_path, {801, 1210})))
    assert_same(list(loader), list(make_loader(graph(), num_workers=0)))


def test_an_item_among_them_that_always_kills_is_named_in_its_place(make_loader, bundling):
    seen = []
    with pytest.raises(WorkerError, match=r"item 810 .*killed two workers"):
        for batch in make_loader(graph(before=lambda n: os._exit(3) if n == 810 else n)):
            seen += batch["index"].tolist()
    assert seen == list(range(808))


@pytest.mark.parametrize("slow", [797, 801])  # one of them is not in its task's last batch
def test_a_slow_batch_does_not_wait_for_later_ones(make_loader, bundling, monkeypatch, tmp_path, slow):
    # By the real clock, a stall could cut an earlier task short, and put the slow item behind later ones.
    clock = [0.0]
    monkeypatch.setattr(pooled_handler, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def wait(index):
        clock[0] += index == slow
        wait_until(lambda: index not in (slow + 4, slow + 8) or (tmp_path / "seen").exists())
        return index

    seen = []
    for batch in make_loader(graph(before=wait), num_workers=1, multiprocessing_context="fork"):
        seen += batch["index"].tolist()
        if slow in batch["index"]:
            (tmp_path / "seen").touch()
    assert seen == list(range(1603))


@pytest.mark.parametrize("mode", ["replicas", "torch"])
@pytest.mark.parametrize("workers", [1, 2])
def test_where_batches_go_in_turn_a_sample_may_wait_for_the_loop(bundling, tmp_path, mode, workers):
    class Waits:
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            time.sleep(0.06 * (index == 793))
            wait_until(lambda: index < 780 or (tmp_path / str(index // 4 - 1)).exists())
            return index

    seen = []
    loader = torchdata_ext.DataLoader(Waits(), 4, num_workers=workers, mode=mode)
    for number, batch in enumerate(loader):
        seen += batch.tolist()
        (tmp_path / str(number)).touch()
    assert seen == list(range(1000))


def test_a_timeout_comes_after_every_batch_before_it(make_loader, bundling):
    seen = []
    with pytest.raises(WorkerError, match="item 815"):
        for batch in make_loader(graph(before=lambda n: time.sleep(600) if n == 815 else n), timeout=3):
            seen += batch["index"].tolist()
    assert seen == list(range(812))


def test_stuck_workers_are_not_polled(make_loader, bundling, monkeypatch, tmp_path):
    monkeypatch.setattr(pooled_handler, "_LONGEST_BUNDLE_S", 1000.0)  # so that batches are loaded in order

    def wait(index):
        if index >= 800 and not (tmp_path / "go").exists():
            (tmp_path / "stuck").touch()
            wait_until((tmp_path / "go").exists)
        return index

    batches = iter(make_loader(graph(before=wait), num_workers=1, multiprocessing_context="fork"))
    assert indices(itertools.islice(batches, 190)) == list(range(760))
    wait_until((tmp_path / "stuck").exists)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "torchdata_ext scheduler")

    def sleeps():
        return psutil.Process(thread.native_id).num_ctx_switches().voluntary

    def is_still():
        before = sleeps()
        time.sleep(0.2)
        return sleeps() == before

    assert any(is_still() for _ in range(50))
    (tmp_path / "go").touch()
    assert indices(batches) == list(range(760, 1603))


def test_an_integer_too_large_for_a_tensor_fails_as_in_torch(make_loader):
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)overflow"):
        list(make_loader(graph(40, load=lambda n: (np.zeros(2), 1 << 70 if n == 30 else n))))


@pytest.mark.parametrize(
    "collate",
    [torch.utils.data.default_collate, lambda s: {"index": torch.tensor([x["index"] for x in s])}],
    ids=["rows", "custom"],
)
def test_no_task_stays_behind_a_slow_sample(make_loader, monkeypatch, tmp_path, collate):
    """Item 20 takes until all others have been loaded, so those queued behind it must move."""
    monkeypatch.setattr(task_sizer.TaskSizer, "chunk", lambda *_, **__: 1)
    log = Log(tmp_path / "loads")

    def load(index):
        wait_until(lambda: index != 20 or len(log.lines()) >= 39)
        return tiny(log(index))

    pipe = numbers(40).sharding_filter().map(load).batch(4).collate(collate)
    loader = make_loader(pipe, prefetch_batches=10, timeout=30)
    for _ in range(2):
        assert indices(loader) == list(range(40))
        assert sorted(map(int, log.lines())) == list(range(40))
        log.path.write_text("")
