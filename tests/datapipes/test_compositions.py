"""Random graphs of this package's own pipes give the right items, each the right number of times.

A seed decides a case. `PROPERTY_SEEDS=500 pytest tests/datapipes/test_compositions.py` tries more of them.
"""

import os
import random

import pytest
import torch
from support import MIB, IterableWrapper, StockLoader, keep_all, same, seeds, twice
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info

import torchdata_ext
from torchdata_ext import SharedList, from_dataset

QUICK = int(os.environ.get("PROPERTY_SEEDS", 6))
SEEDS = seeds(QUICK, max(QUICK, 25))

pytestmark = pytest.mark.filterwarnings("ignore:bounded_shuffle passes on", "ignore:Some child DataPipes")


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        info = get_worker_info()
        return iter(self.items if info is None else self.items[info.id :: info.num_workers])


class Batched(list):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def source(rng):
    """A pipe, and its items."""
    start = 1000 * rng.randrange(1000)
    items = list(range(start, start + rng.choice([0, 1, 2, *[rng.randrange(3, 70)] * 9])))
    dataset = rng.choice(
        [
            lambda: items,
            lambda: Batched(items),
            lambda: SharedList([-1, *items])[1:],
            lambda: Subset(ConcatDataset([[-1], items[:2], Batched(items[2:])]), range(1, len(items) + 1)),
            lambda: Stream(items),
        ]
    )()
    return rng.choice([from_dataset] * 3 + [IterableWrapper] * (type(dataset) is SharedList))(dataset), items


def successor(number):
    return number + 1


def forked(pipe):
    left, right = pipe.fork(2)
    return left.bounded_prefetch(500).zip(right).map(max)


def extended(rng, pipe, items, sharded):
    def joined():
        other, more = source(rng)
        other = other.shuffle() if rng.random() < 0.5 else other
        return pipe.concat(other.sharding_filter() if sharded else other), items + more

    return rng.choice(
        [
            lambda: (pipe.shuffle(), items),
            lambda: (pipe.bounded_shuffle(rng.choice([300, MIB])), items),
            lambda: (pipe.bounded_prefetch(rng.choice([1, 500, MIB])), items),
            lambda: (pipe.cached_map(successor, rng.choice([1000, MIB])), [n + 1 for n in items]),
            lambda: (pipe.map(same), items),
            lambda: (pipe.filter(keep_all), items),
            lambda: (pipe.flatmap(twice), items * 2),
            lambda: (pipe.batch(4).unbatch(), items),
            lambda: (pipe.cycle(2), items * 2),
            lambda: (pipe.concat(pipe), items * 2),
            lambda: (forked(pipe), items),
            joined,
        ]
    )()


def random_graph(rng):
    pipe, items = source(rng)
    for _ in range(rng.randrange(4)):
        pipe, items = extended(rng, pipe, items, sharded=False)
    pipe = (pipe.shuffle() if rng.random() < 0.6 else pipe).sharding_filter()
    for _ in range(rng.randrange(4)):
        pipe, items = extended(rng, pipe, items, sharded=True)
    return pipe, sorted(items)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_epoch_is_whole_and_a_seed_repeats_it(make_loader, seed):
    rng = random.Random(seed)
    pipe, expected = random_graph(rng)
    settings = {"num_workers": rng.choice([0, 1, 2, 3]), "mode": rng.choice(["auto", "replicas"])}
    loader, twin = (make_loader(pipe.batch(5), cls=cls, **settings) for cls in (None, StockLoader))
    print(settings, loader.reading_service.explain(), sep="\n")
    for stop in (False, True, False):
        one, other = (next(iter(each), None) if stop else list(each) for each in (loader, twin))
        assert one == other
        assert stop or sorted(item for batch in one for item in batch) == expected
    workers = settings["num_workers"]
    assert sorted(torchdata_ext.DataLoader(pipe, None, num_workers=workers, mode="auto")) == expected
    ours, torchs = (
        list(cls(pipe, None, num_workers=workers, generator=torch.Generator()))
        for cls in (torchdata_ext.DataLoader, torch.utils.data.DataLoader)
    )
    assert ours == torchs
    assert sorted(pipe) == expected
