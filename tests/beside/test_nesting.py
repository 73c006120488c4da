"""Graphs, datasets and items that are nested far more deeply than is usual."""

import functools
import operator

import pytest
from support import slow
from torch.utils import data
from torchdata.datapipes.iter import IterableWrapper

from torchdata_ext import DataLoader, from_dataset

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
@pytest.mark.parametrize("stage", ["map", "filter", slow("concat")])
def test_the_deepest_graph_runs_and_resumes(make_loader, stage, workers):
    first, second = (make_loader(chain(250, stage), workers) for _ in range(2))
    taken = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert sorted([taken, *second]) == [1, 2, 3, 4]


def test_a_deeper_graph_is_refused(make_loader):
    with pytest.raises(ValueError, match="over 250 pipes deep"):
        make_loader(chain(251, "map"), 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_datasets_that_were_added_one_by_one_load_as_under_torch(make_loader, workers):
    dataset = functools.reduce(operator.add, [data.Subset(range(700), [index]) for index in range(700)])
    assert next(iter(DataLoader(dataset, 700, num_workers=workers))).tolist() == list(range(700))
    assert list(make_loader(from_dataset(dataset).sharding_filter(), workers)) == list(range(700))


def test_an_item_that_holds_itself_is_copied(make_loader):
    item = [1]
    item.append(item)
    (copy,) = make_loader(IterableWrapper([item]).sharding_filter(), 0)
    assert copy is not item and copy[0] == 1 and copy[1] is copy
