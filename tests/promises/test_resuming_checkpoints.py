"""Checkpoints of graphs and of samplers at every step, those that are refused, and those of version 1."""

import itertools
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    Log,
    StockLoader,
    assert_same,
    draws,
    indices,
    keep_all,
    numbers,
    run_script,
    same,
    seeded,
    slow,
    stored,
    wait_until,
)
from torch.utils import data
from torchdata.dataloader2 import SequentialReadingService
from toys import Samples, Stream

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

FIXTURES = Path(__file__).parents[1] / "fixtures"
GRAPHS = {
    "indices": lambda: from_dataset(range(11)).shuffle().sharding_filter().map(draws).batch(3).collate(),
    "head": lambda: numbers(11).map(draws).shuffle().sharding_filter().batch(3).collate(),
    "replicas": lambda: numbers(11).shuffle().sharding_filter().map(draws).shuffle().batch(3).collate(),
}


def states_and_futures(loader, epochs=2):
    """At every place in the first epochs: the state, and the rest of that epoch with two more."""
    seen, places = [], [(loader.state_dict(), 0, 0)]
    for epoch in range(epochs + 2):
        seen.append([])
        batches = iter(loader)
        places.append((loader.state_dict(), epoch, 0))
        for batch in batches:
            torch.rand(())  # as training does
            seen[-1].append(batch)
            places.append((loader.state_dict(), epoch, len(seen[-1])))
        places.append((loader.state_dict(), epoch + 1, 0))
    return [(s, [seen[e][step:], *seen[e + 1 : e + 3]]) for s, e, step in places if e < epochs]


@pytest.mark.each_value_once
@pytest.mark.parametrize("cls", [DataLoader2, StockLoader], ids=["ours", "torchdata"])
@pytest.mark.parametrize("seed", [None, slow(5)])
@pytest.mark.parametrize("name", GRAPHS)
def test_resuming_at_every_step(make_loader, name, seed, cls):
    cases = states_and_futures(make_loader(GRAPHS[name](), seed=seed, cls=cls), epochs=2 if seed else 1)
    assert len(cases) >= 6
    if cls is StockLoader and seed and "randomness_state" not in cases[0][0]:
        del cases[0]  # torchdata 0.6.1 saves no seed, and the service has not seen it before the first epoch
    for number, (state, future) in enumerate(cases):
        torch.manual_seed(number)
        workers = 2 if name == "replicas" else number % 3
        loader = make_loader(GRAPHS[name](), seed=None, cls=cls, num_workers=workers)
        loader.load_state_dict(stored(state) if cls is DataLoader2 else pickle.loads(pickle.dumps(state)))
        assert_same([list(loader) for _ in range(3)], future)
        loader.shutdown()


def test_resuming_twice_and_in_a_new_process(make_loader, tmp_path):
    loader = make_loader(GRAPHS["indices"](), seed=None)
    batches = iter(loader)
    next(batches)
    torch.save(loader.state_dict(), tmp_path / "first.pt")
    expected = [list(batches), list(loader)]
    script = """
        import torch
        from promises.test_resuming_checkpoints import GRAPHS, DataLoader2, MemoryAwareReadingService

        loader = DataLoader2(GRAPHS["indices"](), reading_service=MemoryAwareReadingService(3))
        loader.load_state_dict(torch.load("first.pt", weights_only=True))
        for batch in loader:
            break
        torch.save((batch, loader.state_dict()), "second.pt")
    """
    run_script(tmp_path, script)
    batch, state = torch.load(tmp_path / "second.pt", weights_only=True)
    loader.load_state_dict(state)  # also into a loader that has run
    loader.load_state_dict(loader.state_dict())
    assert_same([[batch, *loader], list(loader)], expected)


def test_the_state_holds_no_data_and_restores_the_epochs_number(make_loader):
    loader = make_loader(from_dataset([bytes(1000)] * 1000).shuffle().map(len).batch(500))
    list(loader), list(loader)
    state = loader.state_dict()
    assert len(pickle.dumps(state)) < 2000
    loader.load_state_dict(state)
    list(loader)
    assert [epoch.epoch for epoch in loader.reading_service.stats().epochs] == [2]


class Unreplicable(torch.utils.data.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def is_replicable(self):
        return False

    def __iter__(self):
        yield from self.source


def test_batches_are_counted_after_the_pipes_that_stay_with_the_caller():
    def make():
        pipe = Unreplicable(numbers(20).shuffle().sharding_filter().map(same)).shuffle(buffer_size=4).batch(3)
        return DataLoader2(pipe, reading_service=SequentialReadingService(MemoryAwareReadingService(2)))

    with make() as first, make() as second:
        batches = iter(first)
        next(batches), next(batches)
        second.load_state_dict(stored(first.state_dict()))
        assert [list(second), list(second)] == [list(batches), list(first)]


def test_manual_seed_still_repeats_an_unseeded_loaders_epoch(make_loader):
    loader, orders = make_loader(GRAPHS["indices"](), seed=None), []
    for seed in (1, 2, 1, 1):
        torch.manual_seed(seed)
        orders.append(indices(loader))
    assert orders[0] == orders[2] == orders[3] != orders[1]


def mid_epoch_state(loader):
    next(iter(loader))
    return loader.state_dict()


@pytest.mark.parametrize(
    "other",
    [
        lambda: from_dataset(range(12)).shuffle().sharding_filter().map(draws).batch(3).collate(),
        lambda: from_dataset(range(11)).shuffle().sharding_filter().map(draws).batch(4).collate(),
        lambda: from_dataset(range(11)).shuffle().sharding_filter().map(keep_all).batch(3).collate(),
        lambda: from_dataset(range(11)).sharding_filter().map(draws).batch(3).collate(),
    ],
)
def test_a_state_from_another_graph_is_refused(make_loader, other):
    state = mid_epoch_state(make_loader(GRAPHS["indices"](), num_workers=0))
    with pytest.raises(ValueError, match=r"different graph: it had .* where this one has"):
        make_loader(other()).load_state_dict(state)


def test_damaged_and_newer_states_are_refused(make_loader):
    loader = make_loader(GRAPHS["indices"](), num_workers=0)
    state, saved = mid_epoch_state(loader), loader.reading_service.checkpoint()
    for damaged in (None, {}, {**state, "seed": 1}, {k: v for k, v in state.items() if k != "generator"}):
        with pytest.raises(ValueError, match="damaged"):
            loader.load_state_dict(damaged)
    for damaged in (b"", b"\xff", saved[:-9], saved.replace(b'"batches": 1', b'"batches": 2')):
        with pytest.raises(ValueError, match="damaged"):
            loader.reading_service.restore(GRAPHS["indices"](), damaged)
    with pytest.raises(ValueError, match=r"version 4.*newer.*Upgrade"):
        loader.load_state_dict({**state, "version": 4})
    with pytest.raises(ValueError, match="holds no graph"):
        DataLoader2.from_state(state, MemoryAwareReadingService(0))


def test_a_state_of_torchdatas_loader_opens_in_ours(make_loader):
    first = make_loader(GRAPHS["indices"](), cls=StockLoader)
    batches = iter(first)
    next(batches)
    with DataLoader2.from_state(first.state_dict(), MemoryAwareReadingService(1)) as second:
        assert_same([list(second), list(second)], [list(batches), list(first)])


@pytest.mark.parametrize("name", GRAPHS)
def test_a_version_1_state_resumes_as_it_did(make_loader, name):
    case = json.loads((FIXTURES / "dataloader2_states_v1.json").read_text())[name]
    loader = make_loader(GRAPHS[name](), seed=None)
    loader.load_state_dict(case["state"])
    assert [[[b["index"].tolist(), b["python"].tolist()] for b in loader] for _ in range(2)] == case["future"]


@pytest.mark.parametrize("place", [0, 1], ids=["between epochs", "in an epoch"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_version_1_checkpoint_of_the_service_resumes_as_it_did(make_loader, name, place):
    case = json.loads((FIXTURES / "service_states_v1.json").read_text())[name][place]
    loader = make_loader(GRAPHS[name](), seed=None, cls=StockLoader)
    loader.reading_service_state = case["checkpoint"].encode()  # which torchdata hands to `restore`
    assert [[[b["index"].tolist(), b["python"].tolist()] for b in loader] for _ in range(2)] == case["future"]


# ---- DataLoader


class PythonShuffle:
    def __iter__(self):
        return iter(random.sample(range(22), 22))


class RollsAtEachPass:
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(np.roll(range(22), self.epochs).tolist())


RESUMABLE = {
    "generator": lambda: {"dataset": Samples(draws), "shuffle": True, "generator": seeded()},
    "python": lambda: {"dataset": Samples(draws), "sampler": PythonShuffle(), "generator": seeded()},
    "iterable": lambda: {"dataset": Stream(draws), "generator": seeded()},
}


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_data_loader_resumes_at_every_step(name, workers):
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


@pytest.mark.each_value_once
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
    loader = DataLoader(Samples(), 4, sampler=RollsAtEachPass())
    list(loader), next(iter(loader))
    other = DataLoader(Samples(), 4, sampler=RollsAtEachPass())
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
def test_a_data_loaders_version_1_state_resumes_as_it_did(name):
    case = json.loads((Path(__file__).parents[1] / "fixtures/dataloader_states_v1.json").read_text())[name]
    loader = DataLoader(**RESUMABLE[name](), batch_size=8, num_workers=2)
    loader.load_state_dict(case["state"])
    assert [[[b["index"].tolist(), b["python"].tolist()] for b in loader] for _ in range(2)] == case["future"]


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


def test_so_do_those_of_mode_torch(tmp_path):
    def load(index):
        wait_until(lambda: index != 0 or (tmp_path / "gate").exists())
        return index

    loader, resumed = (
        DataLoader(Samples(load, 12), None, num_workers=2, mode="torch", in_order=False) for _ in range(2)
    )
    batches = iter(loader)
    first = [next(batches), next(batches)]
    resumed.load_state_dict(loader.state_dict())
    (tmp_path / "gate").touch()
    assert 0 not in first and sorted([*first, *batches]) == sorted([*first, *resumed]) == list(range(12))
