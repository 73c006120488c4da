"""The maps of a stream overlap, and its order, state and failures stay as they are."""

import asyncio
import io
import random
import tarfile
import threading

import numpy as np
import pytest
import torch
from mishaps import notices, until_error
from support import DieOnce, Log, indices, numbers, wait_until
from torch.utils.data import IterableDataset, get_worker_info

from torchdata_ext import DataLoader, WorkerError, from_dataset, rng

from .stores import AsyncStore, Store, content, either_store, here_or_in_a_worker, loader_of, our_threads
from .test_batches import AsyncInBulk, InBulk, double


class Keys(IterableDataset):
    """A stream that has no state, and so is replayed."""

    def __init__(self, length=48, log=None, fails_at=None):
        self.length, self.log, self.fails_at, self.at = length, log, fails_at, 0

    def __iter__(self):
        while self.at < self.length:
            if self.at == self.fails_at:
                raise OSError("the listing broke off")
            self.at += 1
            if self.log is not None:
                self.log(self.at - 1)
            yield self.at - 1
        self.at = 0


class SavedKeys(Keys):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def keep(sample):
    return True


def stream_of(store, keys=None):
    return from_dataset(keys or Keys()).sharding_filter().map(store.__getitem__).filter(keep)


@either_store
@pytest.mark.parametrize(("workers", "options"), [(0, {}), (2, {}), (1, {"num_shards": 3})])
def test_exactly_that_many_samples_run_at_once_in_order(store, workers, options):
    dataset = store(holds=lambda store, index: index >= 3 and len(store.begun) > 1 and store.peak < 12)
    batches = list(loader_of(stream_of(dataset, Keys(96)), workers, concurrency=12, **options))
    assert indices(batches) == indices(loader_of(stream_of(Store(), Keys(96)), workers, **options))
    assert max(batch["peak"].max() for batch in batches) == 12


@here_or_in_a_worker
@pytest.mark.parametrize("sharded", [True, False], ids=["replicas", "in the head"])
def test_it_reaches_graphs_under_the_service(make_loader, workers, sharded):
    source = from_dataset(Keys()).sharding_filter() if sharded else from_dataset(Keys())
    dataset = Store(holds=lambda store, index: index >= 1 and store.peak < 12)
    pipe = source.map(int).probe("keys").map(dataset.__getitem__).filter(keep).map(dict).batch(4).collate()
    loader = make_loader(pipe, num_workers=workers, concurrency=12)
    batches = list(loader)
    assert indices(batches) == list(range(48)) and batches[-1]["peak"].max() == 12
    assert loader.stats().epochs[0].probes["keys"].items == 48
    assert "map(int), map(__getitem__) on threads" in " ".join(loader.explain().split()).replace(
        ", map(dict)", ""
    )


@pytest.mark.parametrize("store", [InBulk, AsyncInBulk, AsyncStore])
@pytest.mark.filterwarnings("ignore:In epoch")
def test_look_ups_before_a_filter_overlap_too(store):
    def load(dataset, **options):
        pipe = from_dataset(dataset).shuffle().sharding_filter().filter(keep)
        return loader_of(pipe, on_error="skip", shuffle=True, **options)

    assert indices(load(store(70, bad={3, 40}), concurrency=3)) == indices(load(Store(70, bad={3, 40})))


def test_an_async_map_is_awaited_without_being_asked(make_loader):
    pipe = numbers(6).sharding_filter().map(lambda n: {"n": n}).map(double, "n").filter(keep)
    assert list(make_loader(pipe, num_workers=0)) == [{"n": 2 * n} for n in range(6)]


def test_draws_depend_neither_on_workers_nor_on_how_samples_overlap():
    def two_epochs(store, workers, concurrency):
        pipe = stream_of(store(), Keys(24)).cycle(2)
        loader = loader_of(pipe, workers, concurrency=concurrency, num_shards=2)
        return content([*loader, *loader])

    with notices() as texts:
        expected = two_epochs(Store, 0, 1)
        assert two_epochs(AsyncStore, 0, None) == two_epochs(Store, 2, 7) == expected
    assert len({draws[0] for batch in expected for draws in batch[2]}) == 96 and not texts


def fetch(key):
    if key % 11 == 5:
        raise OSError(f"file {key} is damaged")
    return {"index": key, "data": np.full(2, key), "draws": rng().random(2)}


@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize(
    ("keys", "workers", "taken"), [(Keys, 0, 3), (SavedKeys, 0, 3), (SavedKeys, 0, 10), (SavedKeys, 1, 5)]
)
def test_failures_are_skipped_and_a_resume_loses_nothing_in_flight(keys, workers, taken, tmp_path):
    def load(concurrency, log=None):
        pipe = from_dataset(keys(log=log)).sharding_filter().map(fetch)
        return loader_of(pipe, workers, concurrency=concurrency, on_error="skip")

    expected = content(whole := load(1))
    assert [index for batch in expected for index in batch[0]] == [n for n in range(48) if n % 11 != 5]
    first, second = load(4), load(9, log := Log(tmp_path / "read"))
    with notices() as texts:
        batches = iter(first)
        before = [next(batches) for _ in range(taken)]
        second.load_state_dict(first.state_dict())
        assert content([*before, *second]) == expected
    assert not [text for text in texts if "In epoch" not in text]
    assert second.stats().epochs[0].failures == whole.stats().epochs[0].failures
    assert [failure.item for failure in whole.stats().epochs[0].failures] == ["5", "16", "27", "38"]
    assert workers or ("0" in log.lines()) == (keys is Keys)


def change_in_place(record):
    record["value"] *= 2
    return record["value"]


class Reusing(SavedKeys):
    def __iter__(self):
        record = {}
        for key in super().__iter__():
            record["value"] = key
            yield record


def test_a_source_may_reuse_its_item_and_a_map_may_change_it():
    first, second = (loader_of(from_dataset(Reusing()).map(change_in_place), concurrency=8) for _ in range(2))
    batches = iter(first)
    before = [next(batches) for _ in range(3)]
    second.load_state_dict(first.state_dict())
    assert torch.cat([*before, *second]).tolist() == list(range(0, 96, 2))


@pytest.mark.parametrize(("saved", "resumed"), [(4, None), (None, 4)])
def test_it_cannot_be_switched_in_the_middle_of_an_epoch(saved, resumed):
    first, second = (loader_of(stream_of(Store(), SavedKeys()), concurrency=n) for n in (saved, resumed))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"epoch with(out)? concurrency"):
        next(iter(second))
    list(batches)
    second.load_state_dict(first.state_dict())
    assert indices(second) == list(range(48))


@pytest.mark.parametrize(("store", "keys"), [(Store(bad={9}), Keys()), (Store(), Keys(fails_at=9))])
def test_an_error_comes_after_the_items_before_it(make_loader, store, keys):
    before, _ = until_error(make_loader(stream_of(store, keys), num_workers=0, concurrency=8), OSError)
    assert [sample["index"] for sample in before] == list(range(9))


def test_max_errors_ends_a_stream_in_which_all_fails():
    loader = loader_of(stream_of(Store(bad=range(48))), concurrency=4, on_error="skip", max_errors=5)
    with pytest.raises(Exception, match="max_errors=5"):
        list(loader)


@pytest.mark.filterwarnings("ignore:Worker", "ignore:Store keeps count")
@pytest.mark.parametrize("keys", [Keys, SavedKeys])
def test_a_dead_worker_is_replaced_and_no_batch_changes(keys, tmp_path):
    def load(before=None):
        return loader_of(stream_of(Store(before=before), keys()), 1, concurrency=4)

    assert content(loader := load(DieOnce(tmp_path, {21}))) == content(load())
    assert loader.stats().restarts == 1


def test_the_budget_limits_the_samples_that_are_loaded_ahead():
    dataset = Store(size=1 << 16)  # a sample has 256 KiB
    for number, _ in enumerate(loader_of(stream_of(dataset), concurrency=32, memory_budget="2MiB"), 1):
        assert len(dataset.begun) <= 4 * number + 8
    assert len(dataset.begun) == 48


@either_store
def test_a_timeout_names_the_item_and_leaves_no_thread(store):
    over = threading.Event()
    dataset = store(holds=lambda _, index: index == 0 and not over.is_set())
    try:
        before, text = until_error(loader_of(stream_of(dataset), concurrency=4, timeout=0.2), WorkerError)
    finally:
        over.set()
    assert not before and "timeout=0.2 s" in text and "loading item 0." in text
    wait_until(lambda: not our_threads())


@here_or_in_a_worker
def test_a_break_cancels_coroutines_and_the_next_epoch_is_whole(workers, tmp_path):
    marker = tmp_path / "free"
    dataset = AsyncStore(holds=lambda _, index: index >= 4 and not marker.exists())
    pipe = numbers(40).sharding_filter().map(dataset.__getitem__)
    loader = loader_of(pipe, workers, concurrency=6, persistent_workers=bool(workers))
    for _ in loader:
        pids = loader.stats().worker_pids
        break
    wait_until(lambda: not (our_threads() or dataset.running))
    marker.touch()
    assert indices(loader) == list(range(40)) and loader.stats().worker_pids == pids


def shard_of(key):
    return key, get_worker_info().id


async def shard_after_a_wait(key):
    await asyncio.sleep(0)
    return shard_of(key)


@pytest.mark.parametrize(("function", "workers"), [(shard_of, 0), (shard_after_a_wait, 1)])
def test_a_sample_sees_its_own_shard(function, workers):
    pipe = numbers(60).sharding_filter().map(function)
    for keys, shards in loader_of(pipe, workers, concurrency=8, num_shards=3):
        assert shards.tolist() == (keys % 3).tolist()


class Shuffled(Keys):
    def __iter__(self):
        return iter(random.sample(range(self.length), self.length))


@here_or_in_a_worker
def test_a_global_draw_is_warned_of_or_refused_if_shards_would_shift(workers):
    def load(keys):
        pipe = stream_of(Store(before=lambda _: random.random()), keys)
        return loader_of(pipe, workers, concurrency=4, num_shards=2)

    with notices() as texts:
        assert sorted(indices(loader := load(Keys()))) == sorted(indices(loader)) == list(range(48))
    assert len(texts) == 1 and "torchdata_ext.rng()" in texts[0]
    with pytest.raises(RuntimeError, match="lose or repeat items"):
        list(load(Shuffled()))


def test_a_source_that_draws_gives_what_it_gives_without_concurrency():
    with notices() as texts:
        found = [
            indices(loader_of(stream_of(Store(), Shuffled()), concurrency=n, num_shards=2)) for n in (None, 5)
        ]
    assert found[0] == found[1] and sorted(found[0]) == list(range(48)) and not texts


@pytest.mark.parametrize("mode", ["auto", "replicas"])
def test_the_members_of_an_archive_are_read_one_after_another(make_loader, mode, tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for number in range(20):
            member = tarfile.TarInfo(str(number))
            member.size = 20_000
            archive.addfile(member, io.BytesIO(bytes([number]) * member.size))

    class Members(IterableDataset):
        def __iter__(self):
            with tarfile.open(tmp_path / "all.tar", "r|") as archive:
                yield from ((member.name, archive.extractfile(member)) for member in archive)

    pipe = from_dataset(Members()).sharding_filter().map(lambda pair: set(pair[1].read()))
    with notices() as texts:
        assert list(make_loader(pipe, num_workers=0, mode=mode, concurrency=8)) == [{n} for n in range(20)]
    assert len(texts) == 1 and "open each file inside the map" in texts[0]


class WithState(Store):
    state_dict, load_state_dict = dict, print


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (Keys(), r"no effect, because Keys gives one item after another.*\.map\(fetch\)"),
        (numbers(8).map(str).sharding_filter(), "no effect, because the graph has no look-up or map"),
        (numbers(8).map(double).sharding_filter().map(str), r"cannot await map\(double\)"),
        (numbers(8).map(str).batch(2).map(double), r"cannot await map\(double\)"),
        (WithState(), r"conflicts with the state_dict\(\) of WithState"),
        (from_dataset(WithState()), r"conflicts with the state_dict\(\) of WithState"),
    ],
)
def test_the_constructor_refuses_where_it_would_do_nothing_or_harm(dataset, words):
    with pytest.raises(ValueError, match=f"concurrency=2 .*{words}"):
        DataLoader(dataset, concurrency=2)
