"""What programs and libraries expect of a torch DataLoader and its iterator."""

import gc
import itertools
import pickle
import tracemalloc

import pytest
import torch
from programs import outcomes
from support import assert_same, is_gone, seeded
from torch.utils import data
from toys import Samples, Stream, unreadable_eighths

from torchdata_ext import DataLoader
from torchdata_ext._loader import torch_samplers

MODES = pytest.mark.parametrize("mode", ["auto", "torch"])
WORKERS = pytest.mark.parametrize("workers", [0, 2])


def all_outcomes(batches, steps=None):
    return outcomes(batches, steps, list)


class HoldsALock(OSError):
    def __reduce__(self):
        raise TypeError("cannot be pickled")


def test_an_error_that_does_not_pickle_keeps_its_class():
    def load(index):
        raise HoldsALock("the message")

    with pytest.raises(HoldsALock, match="the message"):
        next(iter(DataLoader(Samples(load), num_workers=1)))


class Mine(DataLoader[int]):
    def __init__(self, *arguments, early, **more):
        if early:
            self.mode, self.hooks = "train", ["mine"]
        super().__init__(*arguments, **more)
        if not early:
            self.mode, self.hooks = "train", ["mine"]
        self._epochs = self._settings = self.made = 0

    def _get_iterator(self):
        self.made += 1
        return super()._get_iterator()


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_subclass_keeps_its_attributes_and_its_get_iterator(early, persistent):
    loader = Mine(range(4), None, num_workers=1, persistent_workers=persistent, early=early)
    assert [list(loader), list(loader)] == [[0, 1, 2, 3]] * 2
    assert (loader.mode, loader.hooks, loader.made) == ("train", ["mine"], 1 if persistent else 2)


@MODES
def test_a_subclass_that_repeats_its_sampler_for_ever(mode):
    class Repeats:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            return itertools.chain.from_iterable(itertools.repeat(self.sampler))

    class Endless(DataLoader):
        def __init__(self, *arguments, **more):
            super().__init__(*arguments, **more)
            object.__setattr__(self, "batch_sampler", Repeats(self.batch_sampler))
            self.iterator = super().__iter__()

    loader = Endless(range(4), 2, num_workers=2, mode=mode)
    assert [next(loader.iterator).tolist() for _ in range(5)] == [[0, 1], [2, 3]] * 2 + [[0, 1]]
    loader.iterator._shutdown_workers()


@MODES
def test_the_iterators_workers_can_be_seen_and_stopped(mode):
    loader = DataLoader(range(8), num_workers=2, persistent_workers=True, mode=mode)
    batches = iter(loader)
    next(batches)
    workers = batches._workers
    assert tuple(worker.pid for worker in workers) == loader.stats().worker_pids
    assert all(worker.is_alive() for worker in workers) and batches._num_yielded == 1
    loader._iterator._shutdown_workers()
    workers[0].join()
    assert not any(worker.is_alive() for worker in workers) and workers[0].exitcode == 0
    assert len(list(loader)) == 8
    with pytest.raises(NotImplementedError, match="state_dict"):
        pickle.dumps(batches)


@pytest.mark.each_value_once
@MODES
@pytest.mark.parametrize("how", ["del", "after an error", "_iterator"])
def test_workers_end_without_the_cycle_collector(mode, how):
    gc.disable()
    try:
        dataset = Samples(unreadable_eighths, 8 if how == "after an error" else 6)
        loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True, mode=mode)
        all_outcomes(iter(loader))
        pids = loader.stats().worker_pids
        if how == "_iterator":
            loader._iterator = None
        else:
            del loader
        assert len(pids) == 2 and all(map(is_gone, pids))
    finally:
        gc.enable()


def test_a_changed_number_of_workers_is_used():
    loader = DataLoader(Stream(), 4, num_workers=1, persistent_workers=True, mode="auto")
    list(loader)
    old, loader.num_workers = loader.stats().worker_pids, 2
    assert_same(list(loader), list(data.DataLoader(Stream(), 4, num_workers=2)))
    assert len(loader.stats().worker_pids) == loader.state_dict()["workers"] == 2 and is_gone(old[0])


def test_under_mode_torch_a_second_iter_restarts_the_first():
    def run(cls, **more):
        loader = cls(range(6), None, num_workers=1, persistent_workers=True, **more)
        return list(zip(loader, loader, strict=True))

    assert run(DataLoader, mode="torch") == run(data.DataLoader)


@MODES
@WORKERS
def test_an_iterable_that_exceeds_its_length_gets_torchs_warning(workers, mode):
    class Longer(Stream):
        def __len__(self):
            return 20

    loader = DataLoader(Longer(), None, num_workers=workers, mode=mode)
    assert len(loader) == 20
    with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 20") as caught:
        list(loader)
    assert sum(warning.category is UserWarning for warning in caught) == 3


@MODES
@WORKERS
def test_the_profiler_has_torchs_span_for_each_next(workers, mode):
    def spans(loader):
        batches = iter(loader)
        with torch.autograd.profiler.profile() as profile:
            list(batches)
        return [event.name for event in profile.function_events if "DataLoader" in event.name]

    found = spans(DataLoader(range(4), 2, num_workers=workers, mode=mode))
    assert len(found) == 3 and found == spans(data.DataLoader(range(4), 2, num_workers=workers))


SAMPLERS = {
    "random": lambda: data.RandomSampler(range(50)),
    "generator": lambda: data.RandomSampler(range(50), generator=seeded()),
    "several passes": lambda: data.RandomSampler(range(50), num_samples=130, generator=seeded()),
    "subset": lambda: data.SubsetRandomSampler(range(7, 57)),
    "weighted": lambda: data.WeightedRandomSampler(range(50), 70),
    "padded": lambda: data.DistributedSampler(range(50), 4, 3),
    "dropped": lambda: data.DistributedSampler(range(50), 4, 1, drop_last=True),
    "more ranks than items": lambda: data.DistributedSampler(range(2), 7, 5),
}


@MODES
@pytest.mark.parametrize("name", SAMPLERS)
def test_large_samplers_are_read_in_torchs_order(monkeypatch, name, mode):
    def run(cls, **more):
        torch.manual_seed(0)
        loader = cls(range(60), 8, sampler=SAMPLERS[name](), **more)
        return list(loader), list(loader), torch.rand(())

    monkeypatch.setattr(torch_samplers, "_LEAST_LEAN", 1)
    monkeypatch.setattr(torch_samplers, "_BLOCK", 7)
    assert torch_samplers.is_large(SAMPLERS[name]())
    assert_same(run(DataLoader, mode=mode), run(data.DataLoader))


@MODES
def test_a_large_shuffle_makes_no_list_of_its_indices(mode):
    loader = DataLoader(range(1_000_000), 8, shuffle=True, generator=seeded(), mode=mode)
    tracemalloc.start()
    try:
        first = next(iter(loader))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000  # the list would take 40 MB
    finally:
        tracemalloc.stop()
    assert_same(first, next(iter(data.DataLoader(range(1_000_000), 8, shuffle=True, generator=seeded()))))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"concurrency": 2}, "concurrency.*mode='torch'"),
        ({"hooks": "yes"}, "hooks='yes' is not valid"),
        ({"between_epochs": "release"}, "between_epochs='release' conflicts with persistent_workers=False"),
        ({"between_epochs": "restart", "persistent_workers": True}, "conflicts with persistent_workers=True"),
    ],
)
def test_what_mode_torch_cannot_do_is_refused_by_name(arguments, words):
    with pytest.raises(ValueError, match=words):
        DataLoader(range(4), num_workers=1, mode="torch", **arguments)


class MovesOnWhenClosed:
    start = 0

    def __iter__(self):
        try:
            yield from range(self.start, self.start + 100)
        finally:
            self.start += 100


@MODES
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_a_sampler_that_is_left_early_is_closed_before_the_next_epoch(mode, workers):
    loader = DataLoader(range(400), None, sampler=MovesOnWhenClosed(), mode=mode, **workers)
    assert [next(iter(loader)) for _ in range(3)] == [0, 100, 200]


@MODES
def test_a_batch_of_a_list_subclass_is_not_indexed(mode):
    class Named(list):
        def __getitem__(self, name):
            return super().__getitem__({"first": 0}[name])

    assert next(iter(DataLoader(Stream(int), 2, num_workers=1, collate_fn=Named, mode=mode)))["first"] == 0
