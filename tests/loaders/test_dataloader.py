"""The drop-in DataLoader, beside torch's."""

import itertools
import os
import pickle
import random

import numpy as np
import pytest
import torch
from support import (
    IterableWrapper,
    assert_same,
    draws,
    seeded,
)
from torch.utils import data
from toys import Samples, Stream

from torchdata_ext import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class WholeBatches(Samples):
    def __getitems__(self, indices):
        return {"index": torch.tensor(indices), "largest": max(indices)}


class Uneven:
    def __iter__(self):
        order = iter(torch.randperm(22).tolist())
        return (list(itertools.islice(order, size)) for size in (3, 0, 1, 0, 0, 12, 6, 0))


def kinds(samples):
    return type(samples).__name__, [sample["index"] for sample in samples]


def end_earlier(worker):
    data.get_worker_info().dataset.length -= 2 * worker


ARGUMENTS = {
    "plain": lambda: {},
    "global generator": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": seeded(), "drop_last": True},
    "weighted": lambda: {"batch_size": 5, "sampler": data.WeightedRandomSampler(range(22), 17)},
    "distributed": lambda: {"batch_size": 3, "sampler": data.DistributedSampler(range(22), 2, 1)},
    "batch sampler": lambda: {"batch_sampler": Uneven(), "collate_fn": kinds},
    "list of batches": lambda: {"batch_sampler": [[5, 1], [0], list(range(20))]},
    "collate": lambda: {"batch_size": 4, "shuffle": True, "collate_fn": kinds},
    "no batches": lambda: {"batch_size": None, "shuffle": True},
    "lists as indices": lambda: {"batch_size": None, "sampler": data.BatchSampler(range(9), 4, False)},
    "subset": lambda: {"dataset": data.Subset(Samples(), [4, 2, 9]), "batch_size": 2},
    "getitems": lambda: {"dataset": WholeBatches(length=50), "batch_size": 20, "collate_fn": dict},
    "empty": lambda: {"dataset": []},
    "iterable": lambda: {"dataset": Stream(), "batch_size": 4},
    "iterable, dropping": lambda: {"dataset": Stream(), "batch_size": 4, "drop_last": True},
    "iterable, no batches": lambda: {"dataset": Stream(), "batch_size": None},
    "iterable, set up": lambda: {"dataset": Stream(), "batch_size": 4, "worker_init_fn": end_earlier},
    "pipe": lambda: {
        "dataset": IterableWrapper(range(23)).sharding_filter(),
        "batch_size": 4,
        "generator": seeded(),
    },
}


def three_epochs(cls, arguments, most=None):
    torch.manual_seed(1)
    loader = cls(**{"dataset": Samples(), **arguments})
    return [list(itertools.islice(loader, most)) for _ in range(3)], torch.rand(())


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_under_mode_auto_the_batches_are_those_of_torchs_persistent_workers(name, workers):
    common = {"num_workers": workers, "persistent_workers": bool(workers)}
    expected = three_epochs(data.DataLoader, {**ARGUMENTS[name](), **common})
    for persistent in {False, bool(workers)}:
        ours = {**ARGUMENTS[name](), **common, "persistent_workers": persistent, "mode": "auto"}
        assert_same(three_epochs(DataLoader, ours), expected)


@pytest.mark.parametrize("most", [1, 6, 7, 8, 11])
def test_epochs_after_a_break_equal_torchs(most):
    common = {"batch_size": 2, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    ours, torchs = (
        three_epochs(c, {**common, "generator": seeded()}, most) for c in (DataLoader, data.DataLoader)
    )
    assert_same(ours, torchs)


def test_in_a_pool_draws_depend_on_the_sample_and_not_on_the_workers():
    def epochs(workers):
        loader = DataLoader(Samples(draws), 4, num_workers=workers, generator=seeded(), mode="pooled")
        return [list(loader), list(loader)]

    expected = epochs(3)
    assert_same(epochs(1), expected)
    assert_same(epochs(0)[0], expected[0])
    assert len({value for epoch in expected for batch in epoch for value in batch["numpy"].tolist()}) == 44


def give_a_generator(worker):
    info = data.get_worker_info()
    assert (info.id, info.seed) == (worker, torch.initial_seed())
    info.dataset.load = lambda _, generator=np.random.default_rng(info.seed): generator.random()  # noqa: B008


def test_worker_init_fn_does_not_prevent_pooling(start_method):
    def epoch(workers, method):
        arguments = {"worker_init_fn": give_a_generator, "multiprocessing_context": method}
        loader = DataLoader(Samples(), 22, num_workers=workers, generator=seeded(), **arguments)
        assert "pooled" in loader.explain()
        return next(iter(loader)).tolist()

    values = epoch(2, start_method)
    assert len(set(values)) == 22 and values == epoch(3, "fork")


class SharesAShuffle(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(random.sample(range(30), 30)[info.id :: info.num_workers])


def test_a_generator_that_worker_init_fn_seeds_alike_stays_alike():
    loader = DataLoader(
        SharesAShuffle(), None, num_workers=3, mode="auto", worker_init_fn=lambda _: random.seed(0)
    )
    first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(30)) and first != second


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_stay_only_if_asked_and_otherwise_see_changes(persistent):
    dataset = Samples(lambda _: 1, 2)
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
    assert next(iter(loader)).tolist() == [1, 1]
    dataset.load = lambda _: 2
    assert next(iter(loader)).tolist() == ([1, 1] if persistent else [2, 2])
    assert len(loader.stats().worker_pids) == 2 * persistent and len(loader.stats().epochs) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_two_iterators_run_side_by_side(workers):
    loader = DataLoader(range(6), 2, num_workers=workers)
    assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)] == [
        ([i, i + 1],) * 2 for i in (0, 2, 4)
    ]


def test_replicas_give_each_worker_its_turn():
    loader = DataLoader(Samples(lambda _: data.get_worker_info().id, 10), 2, num_workers=3, mode="replicas")
    assert [batch.tolist() for batch in loader] == [[worker] * 2 for worker in (0, 1, 2, 0, 1)]


def test_a_collate_function_uses_no_dev_shm():
    def collate(samples):
        return data.default_collate(samples)["data"].is_shared(), os.getpid()

    shared, pid = next(iter(DataLoader(Samples(), 2, num_workers=1, collate_fn=collate)))
    assert not shared and pid != os.getpid()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"memory_budget": "lots"}, "memory_budget='lots'"),
        ({"num_workers": 1, "prefetch_factor": 2, "prefetch_batches": 2}, "conflicts"),
        ({"dataset": Stream(), "mode": "pooled"}, "mode='auto'"),
        ({"shuffle": True, "sampler": [0]}, "mutually exclusive"),
    ],
)
def test_wrong_arguments_fail_at_once(arguments, words):
    with pytest.raises(ValueError, match=words):
        DataLoader(**{"dataset": Samples(), **arguments})


def test_a_loader_that_has_run_can_be_pickled():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True, memory_budget="1MiB")
    expected, copy = list(loader), pickle.loads(pickle.dumps(loader))
    assert isinstance(copy, data.DataLoader) and copy.memory_budget == "1MiB"
    assert_same(list(copy), expected)
