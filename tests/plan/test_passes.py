"""Graphs that pass over a source more than once in an epoch."""

import itertools

import pytest
from support import MIB, numbers, same
from torchdata.datapipes.map import SequenceWrapper

import torchdata_ext
from torchdata_ext import from_dataset

COUNT = 40
SHUFFLES = {
    "torch": lambda: numbers(COUNT).shuffle(),
    "indices": lambda: SequenceWrapper(range(COUNT)).shuffle(),
    "from_dataset": lambda: from_dataset(range(COUNT)).shuffle(),
    "twice": lambda: from_dataset(range(COUNT)).shuffle().shuffle(),
    "bounded": lambda: numbers(COUNT).bounded_shuffle(MIB),
    "after user code": lambda: numbers(COUNT).map(same).shuffle(),
    "in batches": lambda: numbers(COUNT).batch(COUNT).in_batch_shuffle().unbatch(),
}
THREE_PASSES = {
    "cycle, filter": lambda p: p.cycle(3).sharding_filter(),
    "filter, cycle": lambda p: p.sharding_filter().cycle(3),
    "concat, filter": lambda p: p.concat(p, p).sharding_filter(),
    "filter, concat": lambda p: (q := p.sharding_filter()).concat(q, q),
    "a filter for each": lambda p: p.sharding_filter().concat(p.sharding_filter().cycle(2)),
}


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("passes", THREE_PASSES)
@pytest.mark.each_value_once
def test_each_pass_has_every_item_in_a_seeded_order_of_its_own(make_loader, shuffle, passes):
    pipe = THREE_PASSES[passes](SHUFFLES[shuffle]())
    for mode in ("auto", "replicas"):
        items = list(make_loader(pipe, mode=mode))
        orders = {tuple(items[start : start + COUNT]) for start in range(0, len(items), COUNT)}
        assert [sorted(order) for order in orders] == [list(range(COUNT))] * 3
    assert list(make_loader(pipe, mode=mode)) == items


@pytest.mark.parametrize("shuffle", ["torch", "from_dataset"])
def test_so_it_has_under_the_dataloader(shuffle):
    loader = torchdata_ext.DataLoader(
        SHUFFLES[shuffle]().sharding_filter().cycle(2), None, num_workers=2, mode="auto"
    )
    assert sorted(loader) == sorted(2 * list(range(COUNT)))


def test_a_cheap_head_is_seeded_on_its_second_pass(make_loader):
    pipe = numbers(COUNT).shuffle()
    assert list(make_loader(pipe.concat(pipe))) == list(make_loader(pipe.concat(pipe)))


def test_a_worker_with_an_empty_share_does_not_spin_in_an_endless_cycle(make_loader):
    loader = make_loader(numbers(2).shuffle().sharding_filter().map(same).cycle(), num_workers=3, timeout=30)
    assert sorted(itertools.islice(loader, 20)) == [0] * 10 + [1] * 10
