"""`on_error` and `max_errors`, in indexed data and in the maps of a stream."""

import functools
import random

import numpy as np
import pytest
import torch
from mishaps import notices, until_error
from streams.sources import (
    Restarting,
    loader_of,
    plain,
    resumed,
    rows_of,
    stopped,
)
from support import DieOnce, assert_filled, assert_same, draws, indices, keep_all, numbers
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from torchdata_ext import DataLoader, WorkerError, from_dataset

pytestmark = pytest.mark.filterwarnings("ignore:In epoch")

BAD = frozenset({1, 8, 9, 10, 11, 22})  # the third batch of 4 has no good sample
GOOD = [index for index in range(40) if index not in BAD]


class Damaged:
    def __init__(self, bad=BAD, length=40, size=4, before=None):
        self.bad, self.length, self.size, self.before = bad, length, size, before

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.before is not None:
            self.before(index)
        if index in self.bad:
            raise OSError(f"file {index} is damaged")
        return {**draws(index), "data": np.full(self.size, index, np.int32)}


class DamagedInBulk(Damaged):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def own_collate(samples):
    return torch.utils.data.default_collate(samples)


@pytest.fixture(params=["loader", "collate_fn", "__getitems__", "graph", "graph, __getitems__", "head"])
def load(request, make_loader):
    def load(workers, batch=4, **options):
        data = {name: options.pop(name) for name in ("bad", "length", "size", "before") if name in options}
        dataset = (DamagedInBulk if "__getitems__" in request.param else Damaged)(**data)
        if request.param == "head":
            pipe = numbers(len(dataset)).map(int).sharding_filter().map(dataset.__getitem__)
        elif request.param.startswith("graph"):
            pipe = from_dataset(dataset).sharding_filter()
        else:
            options["collate_fn"] = own_collate if request.param == "collate_fn" else None
            seed = torch.Generator().manual_seed(0)
            return DataLoader(dataset, batch, num_workers=workers, generator=seed, **options)
        return make_loader(pipe.batch(batch).collate(), num_workers=workers, **options)

    return load


def test_skip_gives_shorter_batches_and_leaves_out_an_empty_one(load):
    loader = load(2, on_error="skip")
    with notices() as texts:
        epochs = list(loader), list(loader)
    for batches, row in zip(epochs, loader.stats().epochs, strict=True):
        assert indices(batches) == GOOD
        assert [len(batch["index"]) for batch in batches] == [3, 4, 4, 4, 3, 4, 4, 4, 4]
        assert (row.failed_samples, row.batches) == (6, 9)
        assert [failure.item for failure in row.failures] == list(map(str, sorted(BAD)))
        assert row.failures[0].error == "OSError: file 1 is damaged"
    assert len(texts) == 2 and "file 1 is damaged" in texts[0] and "epoch 1" in texts[1]


@pytest.mark.each_value_once
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_the_result_is_the_same_on_any_workers_and_across_a_resume(load, on_error):
    load = functools.partial(load, mode="auto")
    whole = load(0, on_error=on_error)
    expected = list(whole)
    assert_same(list(load(3, on_error=on_error)), expected)
    first, second = load(2, on_error=on_error), load(0, on_error=on_error)
    batches = iter(first)
    before = [next(batches) for _ in range(4)]
    second.load_state_dict(first.state_dict())
    assert_same(before + list(second), expected)
    assert second.stats().epochs[-1].failures == whole.stats().epochs[-1].failures
    assert second.stats().epochs[-1].failed_samples == len(BAD)


def test_replace_keeps_shapes_and_steps(load):
    loader = load(2, on_error="replace", bad={1, 9, 10, 22})
    found = indices(batches := list(loader))
    assert [len(batch["index"]) for batch in batches] == [4] * 10
    assert [place for place, index in enumerate(found) if place != index] == [1, 9, 10, 22]
    assert not {1, 9, 10, 22} & set(found) and loader.stats().epochs[-1].failed_samples == 4


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [0, 2])
def test_past_the_limit_the_error_names_it_and_has_the_last_traceback(load, workers):
    before, text = until_error(load(workers, on_error="skip", max_errors=5), WorkerError)
    assert indices(before) == [index for index in GOOD if index < 20]
    assert "max_errors=5" in text and "file 22 is damaged" in text and "in __getitem__" in text


@pytest.mark.each_value_once
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_an_epoch_in_which_all_fails_ends(load, on_error):
    loader = load(2, on_error=on_error, max_errors=None, bad=range(40))
    assert list(loader) == []
    assert (loader.stats().epochs[-1].failed_samples, len(loader.stats().epochs[-1].failures)) == (40, 10)


@pytest.mark.each_value_once
@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mode", [None, "auto"])
def test_large_samples_under_a_tight_budget_and_a_death(load, tmp_path, seed, mode):
    rng = random.Random(seed)
    bad, on_error = set(rng.sample(range(200), 30)), ["skip", "replace"][seed]
    options = {"batch": 20, "bad": bad, "length": 200, "size": 20_000, "on_error": on_error, "mode": mode}
    loader = load(3, memory_budget="4MiB", before=DieOnce(tmp_path, {rng.randrange(200)}), **options)
    assert_same(batches := list(loader), list(load(0 if mode else 3, **options)))
    assert (loader.stats().epochs[-1].failed_samples, loader.stats().restarts) == (30, 1)
    for batch in batches:
        assert_filled(batch)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_replacement_is_never_an_index_that_the_sampler_withholds(workers, weighted):
    sampler = SubsetRandomSampler(range(0, 40, 2))
    if weighted:
        sampler = WeightedRandomSampler([1, 0] * 20, 20, False, torch.Generator().manual_seed(1))
    found = indices(DataLoader(Damaged(), 4, sampler=sampler, num_workers=workers, on_error="replace"))
    assert len(found) == 20 and not any(index % 2 or index in BAD for index in found)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 1, "in_order": False}])
def test_single_samples(options):
    loader = DataLoader(Damaged(), num_workers=2, on_error="skip", **options)
    assert sorted(int(sample["index"]) for sample in loader) == GOOD


def test_an_error_in_collation_is_no_samples_failure():
    loader = DataLoader([[1], [1, 2]], 2, on_error="skip")
    with pytest.raises(RuntimeError, match="equal size"):
        list(loader)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_error": "ignore"}, "on_error='ignore' is not valid"),
        ({"max_errors": -1}, "max_errors=-1 is not valid"),
        ({"on_error": "skip", "mode": "torch"}, "on_error='skip' conflicts with mode='torch'"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        DataLoader(Damaged(), **options)


# ---- streams


GOOD_ROWS = [row for row in range(60) if row % 7 != 3]


def decode(row):
    if row % 7 == 3:
        raise OSError(f"row {row} is damaged")
    return row


def decode_lazily(row):
    yield decode(row)


SOURCES = {
    "state": lambda: from_dataset(Restarting(60)).map(decode),
    "replay": lambda: numbers(60).sharding_filter().map(decode).filter(keep_all),
    "flatmap": lambda: from_dataset(Restarting(60)).flatmap(decode_lazily),
    "prefetch": lambda: from_dataset(Restarting(60)).map(decode).bounded_prefetch("1MiB").filter(keep_all),
    "prefetch, replay": lambda: (
        numbers(60).sharding_filter().map(decode).bounded_prefetch("1MiB").filter(keep_all)
    ),
}


@pytest.mark.each_value_once
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("front", ["loader", "service"])
def test_the_same_rows_and_counts_on_any_workers_and_across_a_resume(make_loader, front, source):
    def load(workers):
        options = {"num_shards": 2, "on_error": "skip"}
        if front == "loader":
            return loader_of(SOURCES[source](), workers, **options)
        return make_loader(SOURCES[source]().batch(3), num_workers=workers, **options)

    whole = load(0)
    with notices() as texts:
        expected = plain(whole)
    assert sorted(rows_of(expected)) == GOOD_ROWS and len(texts) == 1
    before, state = stopped(load(2), 7)
    loader = load(1)
    assert before + resumed(loader, state) == expected
    rows = loader.stats().epochs[-1], whole.stats().epochs[-1]
    assert rows[0].failed_samples == rows[1].failed_samples == 9 and rows[0].failures == rows[1].failures


@pytest.mark.parametrize("workers", [0, 2])
def test_a_head_counts_its_failures_with_those_of_the_tail(make_loader, workers):
    pipe = numbers(60).map(decode).filter(keep_all).map(lambda row: decode(row + 1) - 1).batch(4)
    loader = make_loader(pipe, num_workers=workers, on_error="skip")
    assert rows_of(loader) == [row for row in GOOD_ROWS if row % 7 != 2]
    assert loader.stats().epochs[-1].failed_samples == 18
    assert "on_error covers map(decode), map(<lambda>)" in loader.explain()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_an_endless_stream_of_failures_ends_at_the_limit(make_loader, workers, ahead, sharded):
    pipe = (numbers(8).cycle().sharding_filter() if sharded else numbers(8).cycle()).map(lambda _: decode(3))
    pipe = (pipe.bounded_prefetch("1MiB") if ahead else pipe).filter(keep_all).batch(2)
    _, text = until_error(make_loader(pipe, num_workers=workers, on_error="skip", max_errors=20), WorkerError)
    assert "max_errors=20" in text and "in decode" in text


def test_a_failure_that_would_shift_pairs_or_shards_is_raised(make_loader):
    paired = numbers(9).sharding_filter().map(decode).zip(numbers(9).sharding_filter())
    for pipe in (paired, numbers(9).map(decode).sharding_filter()):
        with pytest.raises(OSError, match="row 3"):
            list(make_loader(pipe.map(str).filter(keep_all), on_error="skip"))


def test_a_generator_cannot_be_covered_and_the_loader_says_so():
    with pytest.warns(UserWarning, match="covers nothing"), pytest.raises(OSError, match="row 3"):
        list(loader_of(Restarting(read=decode), on_error="skip"))


def test_a_collate_error_is_raised_without_batching_too():
    loader = loader_of(range(5), batch=None, collate_fn=lambda row: 1 / row, on_error="skip")
    assert "covers range[index]." in loader.explain()
    with pytest.raises(ZeroDivisionError):
        list(loader)
