"""``between_epochs="prefetch"`` gives the batches of ``"release"``, whatever the caller does meanwhile."""

import itertools
import multiprocessing
import random
import time

import numpy as np
import pytest
import torch
from mishaps import kill, notices
from support import (
    MIB,
    Filled,
    IterableWrapper,
    Log,
    assert_filled,
    assert_same,
    draws,
    seeds,
    shared_bytes,
    wait_until,
)
from torch.utils import data

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")


class Draws(data.Dataset):
    def __init__(self, length=24, load=draws):
        self.length, self.load = length, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


class Numbered(Draws):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return {**draws(index), "epoch": self.epoch}


class Rotates(Draws):
    """Each call of ``set_epoch`` builds on the last."""

    def __init__(self):
        super().__init__()
        self.order = list(range(24))

    def set_epoch(self, epoch):
        self.order.append(self.order.pop(0))

    def __getitem__(self, index):
        return draws(self.order[index])


class Scaled(Draws):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = torch.ones(1).share_memory_(), multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        return index * self.scale + self.shift.value


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return map(draws, range(info.id, 24, info.num_workers))


class Advances(data.Sampler):
    """A sampler of the user's own, which moves on with each pass and draws from a global generator."""

    def __init__(self):
        self.first = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.first += 1
        return iter([self.first, *random.sample(range(24), 23)])


class ReadsOn(data.IterableDataset):
    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return itertools.islice(self.numbers, 12)


class MakesItsGeneratorLate(Advances):
    def __init__(self):
        self.rng = None

    def __iter__(self):
        self.rng = self.rng or np.random.default_rng(1)
        return iter(self.rng.permutation(24).tolist())


class ShufflesItsDataset(Advances):
    def __init__(self, dataset):
        self.dataset, dataset.keys = dataset, list(range(24))

    def __iter__(self):
        random.shuffle(self.dataset.keys)
        return iter(self.dataset.keys)


def counts_in_its_class():
    class Counts(Advances):
        passes = 0

        def __iter__(self):
            type(self).passes += 1
            return iter([self.passes, *range(23)])

    return Counts()


UNGUESSED_SAMPLERS = {
    "in place": lambda dataset: {"sampler": ShufflesItsDataset(dataset)},
    "class counter": lambda dataset: {"sampler": counts_in_its_class()},
}
SAMPLERS = {
    "late generator": lambda dataset: {"sampler": MakesItsGeneratorLate()},
    "sequential": lambda dataset: {},
    "shuffle": lambda dataset: {"shuffle": True},
    "generator": lambda dataset: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "distributed": lambda dataset: {"sampler": data.DistributedSampler(dataset, 2, 1)},
    "own": lambda dataset: {"sampler": Advances()},
}
FRONTS = ["DataLoader", "pooled", "replicas"]


def build(front, dataset, between, sampler="shuffle", size=2, **arguments):
    arguments = {"num_workers": 2, "between_epochs": between, **arguments}
    is_stream = isinstance(dataset, data.IterableDataset)
    if front == "DataLoader":
        return DataLoader(
            dataset,
            size,
            **({} if is_stream else (SAMPLERS | UNGUESSED_SAMPLERS)[sampler](dataset)),
            mode="auto",
            **arguments,
        )
    pipe = from_dataset(dataset) if is_stream else from_dataset(dataset).shuffle().sharding_filter()
    service = MemoryAwareReadingService(mode="auto" if front == "pooled" else front, **arguments)
    return DataLoader2(pipe.batch(size).collate(), reading_service=service)


def stats(loader):
    return (loader if isinstance(loader, DataLoader) else loader.reading_service).stats()


def seed_everything(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def run_program(number, between):
    """What a random caller gets, and what its own generators give after each step."""
    choose, front = random.Random(number), FRONTS[number % 3]
    dataset = choose.choice([Draws, Draws, Numbered, Numbered, Rotates, Scaled, Stream, Stream])()
    seed_everything(number)
    loader = build(front, dataset, between, sampler := choose.choice(list(SAMPLERS)))
    seen, state = [], None
    for epoch in range(7):
        action = choose.choice(["nothing"] * 3 + ["draw", "reseed", "set", "set other", "resume", "kill"])
        if action == "draw":
            torch.rand(1), random.random()
        elif action == "reseed":
            seed_everything(epoch)
            getattr(loader, "seed", int)(epoch)
        elif action.startswith("set"):
            for obj in (dataset, getattr(loader, "sampler", None)):
                getattr(obj, "set_epoch", int)(epoch if action == "set" else 50 - epoch)
            if isinstance(dataset, Scaled):
                dataset.scale.add_(1) if action == "set" else setattr(dataset.shift, "value", epoch)
        elif action == "resume" and state is not None and sampler not in ("own", "late generator"):
            loader.load_state_dict(state)
        elif action == "kill" and type(dataset) in (Draws, Stream):
            kill(*stats(loader).worker_pids[:1])
        batches = iter(loader)
        seen.append(list(itertools.islice(batches, choose.choice([None] * 5 + [1, 5, 11]))))
        state = loader.state_dict() if choose.random() < 0.4 else state
        del batches
        seen.append([torch.get_rng_state(), hash(random.getstate())])
    prefetched = [row.prefetched for row in stats(loader).epochs]
    loader.shutdown()
    return seen, prefetched


@pytest.mark.filterwarnings("ignore:.*(replayed|held state|does not divide)")
@pytest.mark.parametrize("number", seeds(5, 45))
def test_a_random_program_gets_the_batches_of_release(number):
    expected, prefetched = run_program(number, "release")
    assert not any(prefetched)
    assert_same(run_program(number, "prefetch")[0], expected)


@pytest.mark.parametrize(
    ("front", "dataset", "sampler"),
    [
        *(("DataLoader", Draws, sampler) for sampler in SAMPLERS),
        *itertools.product(FRONTS, [Numbered, Stream], ["shuffle"]),
    ],
)
def test_every_later_epoch_of_a_plain_loop_is_guessed_right(front, dataset, sampler):
    loader = build(front, dataset(), "prefetch", sampler)
    for epoch in range(4):
        if sampler == "distributed":
            loader.sampler.set_epoch(epoch)
        assert len(list(loader)) == (6 if sampler == "distributed" else 12)
    assert [row.prefetched for row in stats(loader).epochs] == [False, True, True, True]
    loader.shutdown()


@pytest.mark.parametrize("front", FRONTS)
def test_between_epochs_the_first_batches_are_held_and_no_more(front):
    loader = build(front, Draws(40, Filled(MIB)), "prefetch", prefetch_batches=3)
    for _ in range(3):
        for batch in loader:
            assert_filled(batch)
            assert stats(loader).batches_in_flight <= 3
        del batch
        wait_until(lambda: stats(loader).batches_in_flight == 3 and 6 * MIB <= shared_bytes() < 7 * MIB)
    assert len(stats(loader).epochs) == 3
    loader.shutdown()
    assert shared_bytes() < MIB


def test_the_next_epoch_loads_during_the_last_steps_and_each_item_loads_once(tmp_path):
    log = Log(tmp_path / "loaded")
    loader = DataLoader(Draws(8, log), None, num_workers=2, between_epochs="prefetch", prefetch_batches=4)
    batches = iter(loader)
    assert list(itertools.islice(batches, 6)) == list(range(6))
    wait_until(lambda: len(log.lines()) == 8)
    wait_until(lambda: loader._iterator._latest.current.engine._runner.is_loaded)
    assert next(batches) == 6
    wait_until(lambda: len(log.lines()) == 11)  # one batch of this epoch is still in flight
    assert list(batches) == [7]
    assert list(loader) == list(range(8))
    wait_until(lambda: len(log.lines()) == 20)


def fail_on_first(index):
    if not index:
        raise ValueError("the first item")
    return index


def test_an_error_in_the_next_epoch_waits_for_that_epoch():
    loader = DataLoader(Draws(6, fail_on_first), None, num_workers=2, between_epochs="prefetch")
    for _ in range(3):
        batches = iter(loader)
        with pytest.raises(ValueError, match="the first item"):
            next(batches)
        assert list(batches) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("front", FRONTS)
def test_workers_that_die_between_epochs_cost_no_batch(front):
    found = []
    for between in ("release", "prefetch"):
        seed_everything(0)
        loader = build(front, Draws(), between)
        list(loader)
        kill(*stats(loader).worker_pids)
        with notices():
            found.append(list(loader))
        loader.shutdown()
    assert_same(*found)


@pytest.mark.parametrize(
    ("dataset", "sampler"),
    [(ReadsOn, None), (Scaled, "shuffle"), *((Draws, name) for name in UNGUESSED_SAMPLERS)],
)
def test_nothing_is_loaded_early_where_that_could_leave_a_trace(dataset, sampler):
    found = []
    for between in ("release", "prefetch"):
        loader = build("DataLoader", dataset(), between, sampler)
        found.append([(seed_everything(epoch), list(loader)) for epoch in range(3)])
        loader.shutdown()
    assert_same(*found)
    assert "nothing is loaded early" in loader.explain()


def test_a_guess_that_has_failed_is_dropped(tmp_path):
    path = tmp_path / "data"
    path.write_text("old")
    loader = DataLoader(Draws(4, lambda _: path.read_text()), None, num_workers=2, between_epochs="prefetch")
    batches = iter(loader)
    assert next(batches) == "old"
    runner = loader._iterator._latest.current.engine._runner
    wait_until(lambda: runner.is_loaded)
    path.unlink()
    assert list(batches) == ["old"] * 3
    wait_until(lambda: runner.guess_has_failed)
    path.write_text("new")
    assert list(loader) == ["new"] * 4


def test_a_change_to_the_list_that_a_graph_reads_is_seen():
    items = list(range(3000))
    service = MemoryAwareReadingService(2, between_epochs="prefetch")
    with DataLoader2(IterableWrapper(items).sharding_filter().map(abs).batch(500), None, service) as loader:
        list(loader)
        items[1] = 77
        assert next(iter(loader))[1] == 77


def test_explain_says_why_nothing_is_loaded_early():
    loader = build("DataLoader", Scaled(), "prefetch")
    list(loader)
    assert "in shared memory may change unnoticed" in loader.explain()


def test_torch_mode_refuses_it_by_name_and_no_workers_ignore_it():
    with pytest.raises(ValueError, match="between_epochs='prefetch' conflicts with mode='torch'"):
        DataLoader(range(4), num_workers=1, persistent_workers=True, mode="torch", between_epochs="prefetch")
    loader = DataLoader(range(4), None, between_epochs="prefetch")
    assert [list(loader), list(loader)] == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("mode", ["auto", "replicas"])
def test_a_slow_loop_gets_the_last_batches_after_the_next_epoch_has_begun(mode):
    loader = DataLoader(range(8), 1, num_workers=2, mode=mode, between_epochs="prefetch")
    for _ in range(2):
        assert [time.sleep(0.03) or int(batch) for batch in loader] == list(range(8))
    assert loader.stats().epochs[1].prefetched
