"""`num_shards` in one training process. `test_ranks.py` has several."""

import random
import threading

import numpy as np
import pytest
import torch
from support import DieOnce, Log, numbers
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

import torchdata_ext
from streams.sources import Packer, Restarting, Rows, loader_of, own_share, plain, resumed, rows_of, stopped
from streams.test_pipes import few, jitter, mostly
from torchdata_ext import WorkerError, from_dataset


class Messy(IterableDataset):
    """It has no state, uses every kind of generator, and changes its own data. Its shards end apart."""

    def __init__(self, before=int):
        self.rng, self.table, self.before = random.Random(3), np.arange(20_000), before

    def __iter__(self):
        info, buffer = get_worker_info(), []
        assert info.dataset is self
        np.random.shuffle(self.table)
        for row in own_share(60 + 20 * info.id):
            if torch.rand(()) < 0.8 and torchdata_ext.rng().random() < 0.9:
                buffer.append(1000 * int(self.table[row]) + self.before(row) + random.randrange(2))
            if len(buffer) == 4:
                yield buffer.pop(self.rng.randrange(4))
        yield from buffer


def packed(before):
    rows = from_dataset(range(150)).shuffle().sharding_filter().filter(mostly).map(jitter).map(before)
    return Packer(rows.bounded_shuffle(3000).map(few), 2).map(sum)


@pytest.fixture(params=["loader, no state", "loader, pipe", "service, no state", "service, pipe"])
def load(request, make_loader):
    def load(workers, before=int, **options):
        source = packed(before) if "pipe" in request.param else Messy(before)
        if "service" in request.param:
            return make_loader(from_dataset(source).batch(3), num_workers=workers, num_shards=5, **options)
        return loader_of(source, workers, num_shards=5, **options)

    return load


def test_the_batches_are_the_same_on_any_number_of_workers(load):
    runs = [[plain(loader), plain(loader)] for loader in map(load, (0, 2, 7))]
    assert all(run == runs[0] for run in runs) and runs[0][0] != runs[0][1] and len(runs[0][0]) > 15


def test_a_checkpoint_resumes_on_another_count(load):
    expected = plain(load(0))
    for steps, saved_on, resumed_on in [(3, 2, 0), (8, 0, 4), (len(expected) - 1, 4, 1)]:
        before, state = stopped(load(saved_on), steps)
        assert before + resumed(load(resumed_on), state) == expected


@pytest.mark.filterwarnings("ignore:Worker", "ignore:One batch")
def test_a_death_and_a_tight_budget_change_nothing(load, tmp_path):
    loader = load(2, DieOnce(tmp_path, {41, 42, 43}), memory_budget=100, max_restarts=5)
    assert plain(loader) == plain(load(0)) and loader.stats().restarts


@pytest.mark.parametrize("workers", [0, 2])
def test_each_shard_is_a_worker_to_the_dataset_and_they_take_turns(tmp_path, workers):
    log, state = Log(tmp_path / "log"), random.getstate()
    loader = loader_of(Restarting(12), workers, 1, num_shards=4, worker_init_fn=log)
    assert rows_of(loader) == list(range(12)) and sorted(log.lines()) == ["0", "1", "2", "3"]
    assert get_worker_info() is None and random.getstate() == state and loader.dataset.place == 0
    assert "num_shards=4" in loader.explain()


def test_what_the_shards_keep_between_epochs_moves_to_other_workers():
    first, second = (loader_of(Rows(), n, num_shards=4, persistent_workers=True) for n in (2, 3))
    earlier = plain(first)
    assert resumed(second, first.state_dict()) == plain(first) != earlier


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_cannot_be_copied(tmp_path, workers):
    dataset = Restarting()
    dataset.lock = threading.Lock()
    assert len(rows_of(loader_of(dataset, workers, num_shards=2))) == 40
    with (
        open(tmp_path / "file", "w") as dataset.file,
        pytest.raises((TypeError, WorkerError), match="cannot be copied"),
    ):
        list(loader_of(dataset, workers, num_shards=2))


def test_a_state_of_another_shard_count_is_refused(make_loader):
    for load in (
        lambda n: loader_of(Rows(), num_shards=n),
        lambda n: make_loader(from_dataset(Rows()).batch(3), num_shards=n),
    ):
        _, state = stopped(load(4), 2)
        for other in (2, None):
            loader = load(other)
            with pytest.raises(ValueError, match=f"num_shards=4, and this loader has num_shards={other}"):
                loader.load_state_dict(state)
            assert len(rows_of(loader)) == 40


def test_what_conflicts_with_it_is_refused_by_name(make_loader):
    dispatched = numbers(9).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    for make, words in [
        (lambda: loader_of(range(9), num_shards=2), "map-style"),
        (lambda: loader_of(Rows(), num_shards=0), "num_shards=0 is not valid"),
        (lambda: loader_of(Rows(), num_shards=10**9), "too many"),
        (lambda: loader_of(Rows(), num_shards=2, mode="torch"), "mode='torch'"),
        (lambda: loader_of(Rows(), distributed=True), "needs num_shards"),
        (lambda: make_loader(numbers(9).sharding_filter(), num_shards=2, mode="pooled"), "mode='pooled'"),
        (lambda: make_loader(numbers(9), num_shards=2), "sharding_filter"),
        (lambda: make_loader(dispatched, num_shards=2), "dispatch"),
    ]:
        with pytest.raises(ValueError, match=words):
            make()
