"""``mode="torch"`` under deaths, budgets and checkpoints. test_oracle.py compares its batches."""

import os
import time

import numpy as np
import pytest
import torch
from epochs.test_resume import stored
from mishaps import At, die, kill, notices, sleep_for_ever, until_error
from support import MIB, DieOnce, Filled, Log, assert_same, draws, shared_bytes, wait_until
from torch.utils import data

from loaders.test_dataloader import Samples, Stream, seeded
from torchdata_ext import DataLoader, WorkerError
from torchdata_ext._engine.coordinator import teardown
from torchdata_ext._transport import row_batch

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced", "ignore:This DataLoader will create")
KINDS = pytest.mark.parametrize("kind", [Samples, Stream])


def sample(index):
    return {**draws(index), "data": np.full(20_000, index)}


def ours(dataset, size=2, **arguments):
    return DataLoader(dataset, size, **{"num_workers": 2, "generator": seeded(), **arguments}, mode="torch")


def torchs(dataset, **arguments):
    return data.DataLoader(dataset, 2, **{"num_workers": 2, "generator": seeded(), **arguments})


@KINDS
@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_that_dies_in_its_first_epoch_is_rebuilt(tmp_path, kind, persistent):
    dying = DieOnce(tmp_path, {13})
    loader = ours(kind(lambda index: sample(dying(index))), persistent_workers=persistent)
    expected = torchs(kind(sample), persistent_workers=persistent)
    assert_same([list(loader), list(loader)], [list(expected), list(expected)])
    assert loader.stats().restarts == 1


@pytest.mark.parametrize("when", ["between epochs", "in mid-epoch"])
def test_so_is_one_in_a_later_epoch(when):
    loader, expected = (make(Samples(sample), persistent_workers=True) for make in (ours, torchs))
    list(loader), list(expected)
    batches = iter(loader) if when == "in mid-epoch" else loader
    with notices():
        kill(loader.stats().worker_pids[0])
        assert_same(list(batches), list(expected))


def test_a_replay_that_gives_other_batches_is_an_error(tmp_path):
    dying = DieOnce(tmp_path, {13})
    loader = ours(Samples(lambda index: (dying(index), os.urandom(8))))
    assert "The dataset gave other items" in until_error(loader, WorkerError)[1]


def test_an_item_that_kills_every_worker():
    before, text = until_error(ours(Samples(At(9, die))), WorkerError)
    assert len(before) == 4 and "killed two workers" in text


def test_a_timeout_shows_the_stack():
    assert "in sleep_for_ever" in until_error(ours(Samples(At(3, sleep_for_ever)), timeout=1), WorkerError)[1]


def test_the_budget_holds_and_the_epoch_is_released(tmp_path):
    log = Log(tmp_path / "loads")
    loader = ours(
        Samples(lambda i: sample(log(i)), 80), num_workers=4, persistent_workers=True, memory_budget="1MiB"
    )
    expected = list(torchs(Samples(sample, 80), num_workers=4))
    assert_same(list(loader), expected)
    stats = loader.stats()
    assert len(log.lines()) == 80 and stats.mode == "torch" and "mode='torch'" in loader.explain()
    assert stats.epochs[0].peak_bytes_in_flight <= (1 << 20) + 330_000  # the next batch may exceed it
    assert stats.bytes_in_flight == 0 and shared_bytes() < 200_000


def test_out_of_order_batches_pass_a_slow_one_and_resume(tmp_path):
    def load(index):
        wait_until(lambda: index != 0 or (tmp_path / "gate").exists())
        return index

    loader, resumed = (ours(Samples(load, 12), None, in_order=False) for _ in range(2))
    batches = iter(loader)
    first = [next(batches), next(batches)]
    resumed.load_state_dict(loader.state_dict())
    (tmp_path / "gate").touch()
    assert 0 not in first and sorted([*first, *batches]) == sorted([*first, *resumed]) == list(range(12))


@KINDS
@pytest.mark.parametrize("steps", [0, 4, None])
def test_new_workers_resume_bit_for_bit(kind, steps):
    loader, resumed = (ours(kind(sample), shuffle=kind is Samples) for _ in range(2))
    list(loader)
    batches = iter(loader)
    list(batches) if steps is None else [next(batches) for _ in range(steps)]
    resumed.load_state_dict(stored(loader.state_dict()))
    expected = [list(batches)] * (steps is not None) + [list(loader)]
    with notices() as said:
        assert_same([list(resumed) for _ in expected], expected)
    assert not said


@pytest.mark.parametrize("workers", [0, 2])
def test_the_others_resume_with_the_same_items(workers):
    arguments = {"shuffle": True, "num_workers": workers, "persistent_workers": bool(workers)}
    loader, resumed = (ours(Samples(sample), **arguments) for _ in range(2))
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(stored(loader.state_dict()))
    with notices() as said:
        found, expected = (
            torch.cat([batch["index"] for part in parts for batch in part])
            for parts in ((resumed, resumed), (batches, loader))
        )
    assert_same(found, expected)
    assert not said


def test_a_state_from_another_mode_is_refused():
    loader = ours(Samples())
    next(iter(loader))
    with pytest.raises(ValueError, match=r"mode='torch'.*mode='auto'"):
        DataLoader(Samples(), 2, mode="auto").load_state_dict(loader.state_dict())


class Aliasing(Samples):
    """Later loading changes what an earlier sample shows, or does not."""

    def __init__(self, load):
        self.load, self.length, self.record = load, 8, {}
        self.array = np.zeros(40_000, np.float32)
        self.tensor = torch.zeros(40_000)

    def __getitem__(self, index):
        self.array += 1
        self.tensor += 1
        self.record["data"] = self.array.copy()
        return ALIASES[self.load](self, index)


ALIASES = {
    "array": lambda own, _: own.array,
    "view": lambda own, _: {"data": (own.array[1:].reshape(3, -1),)},
    "tensor": lambda own, _: [own.tensor],
    "detached": lambda own, _: own.tensor.detach(),
    "tensor's array": lambda own, _: own.tensor.numpy(),
    "array's tensor": lambda own, _: torch.from_numpy(own.array),
    "record": lambda own, _: own.record,
    "now and then": lambda own, index: own.array if index % 3 else own.array.copy(),
    "another type": lambda own, index: own.array.astype(np.float16 if index == 2 else np.float32),
    "fresh array": lambda own, index: {"data": own.array.copy().reshape(2, -1), "name": str(index)},
    "fresh tensor": lambda own, index: (own.tensor * 2, index),
}


@pytest.mark.parametrize("name", ALIASES)
def test_samples_that_share_memory_are_stacked_when_torch_stacks_them(name):
    assert_same(list(ours(Aliasing(name), 4)), list(data.DataLoader(Aliasing(name), 4, num_workers=2)))


@pytest.mark.parametrize("name", ALIASES)
def test_only_the_others_are_freed_as_soon_as_they_are_loaded(name):
    if name == "fresh tensor" and not hasattr(torch._C, "_storage_Use_Count"):
        pytest.skip("this torch cannot tell")
    dataset = Aliasing(name)
    unshared = row_batch._is_unshared([dataset[1]])
    assert unshared == name.startswith(("fresh", "another"))


def test_the_batches_that_are_left_after_a_break_each_get_the_whole_timeout():
    dataset = Samples(lambda index: time.sleep(0.3) or index, 8)
    loader = ours(dataset, None, num_workers=1, persistent_workers=True, prefetch_factor=8, timeout=1.5)
    first = iter(loader)
    assert next(first) == next(iter(loader)) == 0
    loader.shutdown()


def test_a_worker_without_a_batch_may_take_long_to_start(monkeypatch):
    monkeypatch.setattr(teardown, "STOP_GRACE_S", 0.1)
    loader = ours(range(2), persistent_workers=True, worker_init_fn=time.sleep)
    assert [len(list(loader)) for _ in range(2)] == [1, 1]


def test_a_worker_is_not_rebuilt_from_a_dataset_that_has_changed():
    loader = ours(Samples(sample))
    batches = iter(loader)
    loader.dataset.length += 1
    kill(loader.stats().worker_pids[0])
    assert "The dataset has changed" in until_error(batches, WorkerError)[1]


def test_a_batch_that_has_no_room_yet_waits_after_its_first_sample(tmp_path):
    log = Log(tmp_path / "loaded")

    def load(index):
        return {**Filled(MIB)(log(index)), "noise": torch.rand(())}

    def start(cls, **arguments):
        torch.manual_seed(0)
        return iter(cls(Samples(load), 4, num_workers=4, multiprocessing_context="fork", **arguments))

    batches = start(DataLoader, mode="torch", memory_budget=5 * MIB)
    wait_until(lambda: len(log.lines()) >= 4 + 3)
    time.sleep(0.1)
    assert len(log.lines()) <= 2 * 4 + 3  # the next batch, one that fits the budget, and three first samples
    assert_same(list(batches), list(start(data.DataLoader)))
