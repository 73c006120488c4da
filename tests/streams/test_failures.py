"""`on_error` in the maps of a stream."""

import pytest
from mishaps import notices, until_error
from support import numbers

from streams.sources import Restarting, loader_of, plain, resumed, rows_of, stopped
from torchdata_ext import WorkerError, from_dataset

pytestmark = pytest.mark.filterwarnings("ignore:In epoch")

GOOD = [row for row in range(60) if row % 7 != 3]


def decode(row):
    if row % 7 == 3:
        raise OSError(f"row {row} is damaged")
    return row


def decode_lazily(row):
    yield decode(row)


def anything(row):
    return True


SOURCES = {
    "state": lambda: from_dataset(Restarting(60)).map(decode),
    "replay": lambda: numbers(60).sharding_filter().map(decode).filter(anything),
    "flatmap": lambda: from_dataset(Restarting(60)).flatmap(decode_lazily),
    "prefetch": lambda: from_dataset(Restarting(60)).map(decode).bounded_prefetch("1MiB").filter(anything),
    "prefetch, replay": lambda: (
        numbers(60).sharding_filter().map(decode).bounded_prefetch("1MiB").filter(anything)
    ),
}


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
    assert sorted(rows_of(expected)) == GOOD and len(texts) == 1
    before, state = stopped(load(2), 7)
    loader = load(1)
    assert before + resumed(loader, state) == expected
    rows = loader.stats().epochs[-1], whole.stats().epochs[-1]
    assert rows[0].failed_samples == rows[1].failed_samples == 9 and rows[0].failures == rows[1].failures


@pytest.mark.parametrize("workers", [0, 2])
def test_a_head_counts_its_failures_with_those_of_the_tail(make_loader, workers):
    pipe = numbers(60).map(decode).filter(anything).map(lambda row: decode(row + 1) - 1).batch(4)
    loader = make_loader(pipe, num_workers=workers, on_error="skip")
    assert rows_of(loader) == [row for row in GOOD if row % 7 != 2]
    assert loader.stats().epochs[-1].failed_samples == 18
    assert "on_error covers map(decode), map(<lambda>)" in loader.explain()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_an_endless_stream_of_failures_ends_at_the_limit(make_loader, workers, ahead, sharded):
    pipe = (numbers(8).cycle().sharding_filter() if sharded else numbers(8).cycle()).map(lambda _: decode(3))
    pipe = (pipe.bounded_prefetch("1MiB") if ahead else pipe).filter(anything).batch(2)
    _, text = until_error(make_loader(pipe, num_workers=workers, on_error="skip", max_errors=20), WorkerError)
    assert "max_errors=20" in text and "in decode" in text


def test_a_failure_that_would_shift_pairs_or_shards_is_raised(make_loader):
    paired = numbers(9).sharding_filter().map(decode).zip(numbers(9).sharding_filter())
    for pipe in (paired, numbers(9).map(decode).sharding_filter()):
        with pytest.raises(OSError, match="row 3"):
            list(make_loader(pipe.map(str).filter(anything), on_error="skip"))


def test_a_generator_cannot_be_covered_and_the_loader_says_so():
    with pytest.warns(UserWarning, match="covers nothing"), pytest.raises(OSError, match="row 3"):
        list(loader_of(Restarting(read=decode), on_error="skip"))
