"""Unless ``mode="pooled"`` is passed, a collate function of the user's runs where its samples were loaded."""

import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from support import assert_same, explained, numbers
from torch.utils import data
from toys import Samples

from torchdata_ext import DataLoader, from_dataset

FRONTS = pytest.mark.parametrize("front", ["DataLoader", "service"])
BAD = object()


@pytest.fixture(params=[None, "auto"])
def load(request, make_loader, front):
    def make(dataset, collate, size=8, **arguments):
        arguments = {"mode": request.param, **arguments}
        if front == "DataLoader":
            return DataLoader(dataset, size, num_workers=2, collate_fn=collate, **arguments)
        return make_loader(
            from_dataset(dataset).sharding_filter().batch(size).collate(collate_fn=collate), **arguments
        )

    return make


def slowly(value):
    time.sleep(0.004)  # so that workers would share each batch
    return value


def bad_or_index(index):
    return slowly(BAD if index % 8 == 5 else index)


def drop_bad(samples):
    return [sample for sample in samples if sample is not BAD]


@FRONTS
def test_a_sentinel_keeps_its_identity(load):
    loader = load(Samples(bad_or_index, 48), drop_bad)
    assert list(itertools.chain(*loader)) == [index for index in range(48) if index % 8 != 5]
    assert "One worker loads and collates each batch" in explained(loader)


class Tagged:
    def __init__(self):
        self.pid = os.getpid()


def made_here(samples):
    return all(getattr(sample, "pid", os.getpid()) == os.getpid() for sample in samples)


@FRONTS
def test_a_batch_with_an_object_among_its_samples_stays_in_one_worker(load):
    loader = load(Samples(lambda index: slowly(Tagged() if index > 20 else index), 64), made_here)
    assert list(loader) == [True] * 8


@FRONTS
def test_under_mode_pooled_workers_share_any_batch(load):
    def sample(_):
        return slowly({"pid": os.getpid(), "more": [np.zeros(2), "a", None, Tagged()]})

    loader = load(Samples(sample, 64), lambda samples: {one["pid"] for one in samples}, 16, mode="pooled")
    assert max(map(len, loader)) == 2 and "One worker" not in explained(loader)


class MultiScale(Samples):
    size = 1

    def __getitem__(self, index):
        return slowly(torch.zeros(self.size))

    def collate(self, samples):
        self.size = random.randint(1, 1000)
        return {len(sample) for sample in samples}


def collate_through_the_worker_info(samples):
    return data.get_worker_info().dataset.collate(samples)


@FRONTS
def test_a_collate_function_that_sets_the_next_batchs_size(load):
    dataset = MultiScale(length=64)
    torch.manual_seed(0)
    sizes = list(load(dataset, dataset.collate))
    assert all(len(one) == 1 for one in sizes) and len(set.union(*sizes)) > 2
    torch.manual_seed(0)
    assert list(load(dataset, dataset.collate)) == sizes


def test_also_through_the_worker_info():
    loader = DataLoader(MultiScale(length=64), 8, num_workers=2, collate_fn=collate_through_the_worker_info)
    assert all(len(sizes) == 1 for sizes in loader)


class Keeps:
    """Says how many of the values that it has kept from earlier calls have changed."""

    def __init__(self):
        self.kept = []

    def __call__(self, arrays):
        changed = sum(bool((array != first).any()) for array, first in self.kept)
        self.kept = [*self.kept, *((array, int(array[0])) for array in arrays)][-24:]
        return changed


def large(index):
    return slowly(np.full(100_000, index, np.int32))


@FRONTS
def test_samples_that_a_collate_function_keeps_never_change(load):
    assert list(load(Samples(large, 160), Keeps(), mode="pooled")) == [0] * 20


def test_nor_do_the_rows_that_a_batch_map_keeps(make_loader):
    assert (
        list(make_loader(numbers(160).map(large).batch(8).collate().map(Keeps()), mode="pooled")) == [0] * 20
    )


class WithTable(Samples):
    def __init__(self, table):
        self.table, self.length = table, 64

    def __getitem__(self, index):
        return slowly({"index": index, "table": self.table})


@pytest.mark.each_value_once
@FRONTS
@pytest.mark.parametrize("make", [np.ones, lambda size: dict.fromkeys(range(size))], ids=["array", "dict"])
def test_a_table_that_each_sample_refers_to_is_not_copied(load, make):
    loader = load(WithTable(make(100_000)), lambda samples: {id(sample["table"]) for sample in samples})
    assert len(set.union(*loader)) == 1


class Refills(data.IterDataPipe):
    def __iter__(self):
        array = np.zeros(3)
        for index in range(10):
            array[:] = index
            yield array


@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_that_refills_one_array(make_loader, workers):
    pipe = Refills().map(np.copy).batch(4)
    assert_same(list(map(list, make_loader(pipe, num_workers=workers))), list(map(list, pipe)))


@pytest.mark.parametrize("mode", [None, "auto", "torch"])
def test_a_batch_of_permuted_pictures_has_torchs_strides(mode):
    def collate(samples):
        return data.default_collate(samples)

    pictures = [torch.rand(8, 8, 3).permute(2, 0, 1) for _ in range(4)]
    for arguments in ({}, {"collate_fn": collate}):
        ours = next(iter(DataLoader(pictures, 4, num_workers=1, mode=mode, **arguments)))
        assert ours.stride() == next(iter(data.DataLoader(pictures, 4, num_workers=1, **arguments))).stride()


def test_also_through_a_class_of_settings():
    class Settings:
        size = 1

    def collate(samples):
        Settings.size = random.randint(1, 1000)
        return set(samples)

    loader = DataLoader(Samples(lambda _: slowly(Settings.size), 64), 8, num_workers=2, collate_fn=collate)
    assert all(len(sizes) == 1 for sizes in loader)
