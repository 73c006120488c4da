"""The drop-in DataLoader, beside torch's."""

import itertools
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from epochs.test_resume import states_and_futures, stored
from support import DieOnce, IterableWrapper, Log, assert_same, draws, wait_until
from torch.utils import data

from torchdata_ext import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Samples(data.Dataset):
    def __init__(self, load=None, length=22):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index) if self.load else {"data": np.full(20_000, np.sum(index)), "index": index}


class WholeBatches(Samples):
    def __getitems__(self, indices):
        return {"index": torch.tensor(indices), "largest": max(indices)}


class Stream(data.IterableDataset):
    def __init__(self, load=np.array):
        self.load, self.start = load, 0

    def __iter__(self):
        info = data.get_worker_info()
        assert info is None or info.dataset is self
        return map(self.load, range(self.start + info.id, 23, info.num_workers) if info else range(23))


class Uneven:
    def __iter__(self):
        order = iter(torch.randperm(22).tolist())
        return (list(itertools.islice(order, size)) for size in (3, 0, 1, 0, 0, 12, 6, 0))


class PythonShuffle:
    def __iter__(self):
        return iter(random.sample(range(22), 22))


class Counting:
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(np.roll(range(22), self.epochs).tolist())


def seeded():
    return torch.Generator().manual_seed(3)


def kinds(samples):
    return type(samples).__name__, [sample["index"] for sample in samples]


def start_later(worker):
    data.get_worker_info().dataset.start = 2 * worker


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
    "iterable, set up": lambda: {"dataset": Stream(), "batch_size": 4, "worker_init_fn": start_later},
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


def test_out_of_order_batches_pass_a_slow_one_and_resume(tmp_path):
    gate = tmp_path / "gate"

    def load(index):
        wait_until(lambda: index != 1 or gate.exists())
        return index

    def make():
        return DataLoader(Samples(load, 12), None, num_workers=3, in_order=False, prefetch_batches=8)

    loader = make()
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    state = loader.state_dict()
    gate.touch()
    assert 1 not in first and sorted([*first, *batches]) == list(range(12))
    resumed = make()
    resumed.load_state_dict(state)
    assert sorted([*first, *resumed]) == list(range(12))


def test_prefetch_factor_limits_what_is_loaded_ahead(tmp_path):
    log = Log(tmp_path / "loads")
    loader = DataLoader(Samples(log, 60), 2, num_workers=2, prefetch_factor=1)
    for taken, _ in enumerate(loader, 1):
        assert len(log.lines()) <= 2 * (taken + 2)
    assert loader.stats().prefetch_batches in (0, 2) and len(log.lines()) == 60


def test_errors_come_in_order_and_deaths_are_survived(tmp_path):
    def indices_then_error():
        yield from range(7)
        raise KeyError("sampler")

    batches = iter(
        DataLoader(
            Samples(DieOnce(tmp_path, [3])), 2, sampler=indices_then_error(), num_workers=2, mode="auto"
        )
    )
    with pytest.warns(UserWarning, match="item 3"):
        assert [next(batches).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(KeyError, match="sampler"):
        next(batches)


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


RESUMABLE = {
    "generator": lambda: {"dataset": Samples(draws), "shuffle": True, "generator": seeded()},
    "python": lambda: {"dataset": Samples(draws), "sampler": PythonShuffle(), "generator": seeded()},
    "iterable": lambda: {"dataset": Stream(draws), "generator": seeded()},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", RESUMABLE)
def test_resuming_at_every_step(name, workers):
    def make(workers):
        return DataLoader(
            **RESUMABLE[name](),
            batch_size=8,
            num_workers=workers,
            persistent_workers=workers > 0,
            mode="auto",
        )

    for number, (state, future) in enumerate(states_and_futures(make(workers))):
        random.seed(number)
        loader = make(workers + number % 2 if workers and name != "iterable" else workers)
        loader.load_state_dict(stored(state))
        assert_same([list(loader) for _ in range(3)], future)


@pytest.mark.parametrize("step", [1, 3, None])
@pytest.mark.parametrize("training_draws", [False, True])
def test_resuming_a_shuffle_on_the_global_generator(step, training_draws):
    """Later epochs need the global generator restored only if training moves it too."""

    def train(batches):
        return [batch for batch in batches if not training_draws or torch.rand(()) >= 0]

    loader = DataLoader(Samples(draws), 8, shuffle=True, num_workers=2, mode="auto")
    batches = iter(loader)
    train(itertools.islice(batches, step))
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = [train(batches)] * bool(step) + [train(loader), train(loader)]
    torch.set_rng_state(generator) if training_draws else torch.manual_seed(99)
    before = torch.get_rng_state()
    loader = DataLoader(Samples(draws), 8, shuffle=True, num_workers=1)
    loader.load_state_dict(stored(state))
    assert_same([train(loader) for _ in expected], expected)
    assert training_draws or torch.equal(torch.get_rng_state(), before)


def test_resuming_restores_the_samplers_epoch_and_loads_nothing_twice(tmp_path):
    log = Log(tmp_path / "loads")

    def make():
        return DataLoader(Samples(log), 4, sampler=data.DistributedSampler(range(22), 1, 0), num_workers=2)

    first, second = make(), make()
    first.sampler.set_epoch(7)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    rest = list(batches)
    assert_same(list(second), rest)
    assert len(log.lines()) == 22 + 18


def test_states_that_cannot_be_resumed_are_refused():
    loader = DataLoader(Samples(), 4, sampler=Counting())
    list(loader), next(iter(loader))
    other = DataLoader(Samples(), 4, sampler=Counting())
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="sampler gave other items"):
        list(other)
    with pytest.raises(ValueError, match="length=22 where this one has length=5"):
        DataLoader(Samples(length=5), 4).load_state_dict(loader.state_dict())
    loader = DataLoader(Stream(), 4, num_workers=2)
    next(iter(loader))
    with pytest.raises(ValueError, match=r"num_workers=2.*num_workers=3"):
        DataLoader(Stream(), 4, num_workers=3).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_version_1_state_resumes_as_it_did(name):
    case = json.loads((Path(__file__).parents[1] / "fixtures/dataloader_states_v1.json").read_text())[name]
    loader = DataLoader(**RESUMABLE[name](), batch_size=8, num_workers=2)
    loader.load_state_dict(case["state"])
    assert [[[b["index"].tolist(), b["python"].tolist()] for b in loader] for _ in range(2)] == case["future"]
