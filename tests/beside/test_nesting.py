"""Graphs, datasets and items that are nested far more deeply than is usual."""

import functools
import operator
import sys
import types

import pytest
import torch
from torch.utils import data
from torchdata.datapipes.iter import IterableWrapper

from torchdata_ext import DataLoader, WorkerError, from_dataset
from torchdata_ext._pipes import graph

STAGES = {
    "map": lambda pipe: pipe.map(abs),
    "filter": lambda pipe: pipe.filter(bool),
    "concat": lambda pipe: pipe.concat(IterableWrapper([]).sharding_filter()),
}


def chain(depth, stage):
    pipe = IterableWrapper(range(1, 5)).sharding_filter()
    for _ in range(depth - 2):
        pipe = STAGES[stage](pipe)
    return pipe


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stage", STAGES)
def test_the_deepest_graph_runs_and_resumes(make_loader, stage, workers):
    first, second = (make_loader(chain(250, stage), num_workers=workers) for _ in range(2))
    taken = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert sorted([taken, *second]) == [1, 2, 3, 4]


def test_the_deepest_concatenation_can_be_listed_although_torch_cannot_tell_its_length(make_loader):
    assert list(make_loader(chain(250, "concat"), num_workers=0)) == [1, 2, 3, 4]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter([0])


SOURCES = {
    "list": lambda: IterableWrapper([0]).sharding_filter(),
    "dataset": lambda: from_dataset(range(1)).shuffle().sharding_filter(),
    "mapped": lambda: IterableWrapper([0]).map(abs).sharding_filter(),
    "stream": lambda: from_dataset(Stream()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_work_of_planning_grows_as_the_number_of_sources(make_loader, monkeypatch, source):
    looks, inputs = [], graph.inputs
    monkeypatch.setattr(graph, "inputs", lambda pipe: looks.append(None) or inputs(pipe))

    def work(count):
        looks.clear()
        pipe = functools.reduce(
            lambda pipe, other: pipe.concat(other), [SOURCES[source]() for _ in range(count)]
        )
        assert list(make_loader(pipe)) == [0] * count
        return len(looks)

    assert work(80) < 2.2 * work(40)


LEVELS = {
    "list": lambda inner: [inner],
    "dict": lambda inner: {"inner": inner},
    "object": lambda inner: types.SimpleNamespace(inner=inner),
}


class Deep(data.Dataset):
    def __init__(self, level, depth):
        self.level, self.depth = level, depth

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return functools.reduce(lambda inner, _: LEVELS[self.level](inner), range(self.depth), torch.zeros(1))


def ways_to_load(make_loader, dataset, workers):
    """Between them they collate, convert, copy, pickle and move each sample."""
    joined = {"collate_fn": list} if dataset.level == "object" else {}
    yield DataLoader(dataset, 2, num_workers=workers, device="meta", **joined)
    yield DataLoader(dataset, 2, num_workers=workers, mode="pooled", device="meta", **joined)
    yield DataLoader(dataset, None, num_workers=workers, device="meta")
    yield make_loader(IterableWrapper([dataset[0]]).sharding_filter(), num_workers=workers)
    yield make_loader(
        from_dataset(dataset).sharding_filter().filter(bool), num_workers=workers, device="meta"
    )


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("level", LEVELS)
def test_a_sample_at_the_limit_loads_and_a_far_deeper_one_is_told_the_limit(make_loader, level, workers):
    assert all(len(list(loader)) for loader in ways_to_load(make_loader, Deep(level, 150), workers))
    too_deep = 12_000 if sys.version_info < (3, 14) else 100_000  # there pickle goes as deep as the C stack
    for loader in ways_to_load(make_loader, Deep(level, too_deep), workers):
        with pytest.raises(
            (RecursionError, WorkerError), match=r"may be nested 150 levels deep.* Flatten it"
        ):
            list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_inside_too_many_subsets_is_told_the_limit(make_loader, workers):
    dataset = functools.reduce(lambda inner, _: data.Subset(inner, [0]), range(3000), range(1))
    graph_loader = make_loader(from_dataset(dataset).sharding_filter(), num_workers=workers)
    for loader in (DataLoader(dataset, num_workers=workers), graph_loader):
        with pytest.raises(RecursionError, match=r"datasets may be nested 150 levels deep.* Flatten it"):
            list(loader)


def test_a_deeper_graph_is_refused(make_loader):
    with pytest.raises(ValueError, match="over 250 pipes deep"):
        make_loader(chain(251, "map"))


@pytest.mark.parametrize("workers", [0, 1])
def test_datasets_that_were_added_one_by_one_load_as_under_torch(make_loader, workers):
    dataset = functools.reduce(operator.add, [data.Subset(range(700), [index]) for index in range(700)])
    assert next(iter(DataLoader(dataset, 700, num_workers=workers))).tolist() == list(range(700))
    assert list(make_loader(from_dataset(dataset).sharding_filter(), num_workers=workers)) == list(range(700))


def test_an_item_that_holds_itself_is_copied(make_loader):
    item = [1]
    item.append(item)
    (copy,) = make_loader(IterableWrapper([item]).sharding_filter(), num_workers=0)
    assert copy is not item and copy[0] == 1 and copy[1] is copy
