"""Every item exactly once, in the order of one process."""

import pytest
import torch
from support import IterableWrapper, Log, StockLoader, assert_same, keep_all, numbers, same, twice
from torch.utils.data import IterDataPipe
from torchdata import dataloader2
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext import DataLoader2

BOTH_LOADERS = pytest.mark.parametrize("cls", [DataLoader2, StockLoader], ids=["ours", "torchdata"])
BOTH_MODES = pytest.mark.parametrize("mode", ["pooled", "replicas"])


def is_even(x):
    return x % 2 == 0


class Loads:
    def __init__(self, log, length):
        self.log, self.length = log, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.log(index)


class UnevenShards(IterDataPipe):
    def apply_sharding(self, count, index):
        self.index = index

    def __iter__(self):
        yield from [range(4), range(10, 16)][self.index]


class Unpicklable(IterDataPipe):
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        for number in range(12):
            yield (n for n in [number]) if number >= self.start else iter([number])


def first_of_each(generators):
    return [next(generator) for generator in generators]


def as_generator(number):
    return (n for n in [number])


@BOTH_LOADERS
def test_a_graph_without_a_sharding_pipe_gives_each_item_once(make_loader, cls):
    assert list(make_loader(numbers(100), cls=cls)) == list(range(100))


def test_an_unsharded_graph_that_cannot_be_pooled_runs_in_one_worker(make_loader):
    loader = make_loader(numbers(100).filter(keep_all))
    with pytest.warns(UserWarning, match="one worker runs it.*sharding_filter"):
        assert list(loader) == list(range(100))
    assert len(loader.reading_service.stats().worker_pids) == 1


def test_an_unsharded_input_to_concat_is_not_repeated(make_loader):
    loader = make_loader(numbers(4).sharding_filter().concat(IterableWrapper([7, 8])))
    with pytest.warns(UserWarning, match="unsharded"):
        assert list(loader) == [0, 1, 2, 3, 7, 8]


@pytest.mark.parametrize("workers", [0, 1, 2, 3])
def test_drop_last_gives_the_same_batches_for_any_number_of_workers(make_loader, workers):
    loader = make_loader(numbers(23).sharding_filter().batch(4, drop_last=True), num_workers=workers)
    assert list(loader) == [list(range(start, start + 4)) for start in range(0, 20, 4)]
    assert len(loader) == 5


@BOTH_MODES
@pytest.mark.parametrize("count", [0, 1, 3])
def test_fewer_items_than_workers(make_loader, mode, count):
    loader = make_loader(numbers(count).sharding_filter().map(same), num_workers=4, mode=mode)
    assert [list(loader), list(loader)] == [list(range(count))] * 2


def test_uneven_shards_are_read_to_their_ends(make_loader):
    assert list(make_loader(UnevenShards())) == [0, 10, 1, 11, 2, 12, 3, 13, 14, 15]


def test_a_filter_may_empty_a_shard(make_loader):
    assert list(make_loader(numbers(20).sharding_filter().filter(is_even))) == list(range(0, 20, 2))


@BOTH_LOADERS
@BOTH_MODES
def test_an_indexed_source_loads_each_item_once(make_loader, tmp_path, cls, mode):
    log = Log(tmp_path / "loads")
    pipe = SequenceWrapper(Loads(log, 40)).shuffle().sharding_filter()
    assert sorted(make_loader(pipe, num_workers=4, cls=cls, mode=mode)) == list(range(40))
    assert len(log.lines()) == 40


def test_keys_are_shuffled_and_cut_before_they_are_looked_up(make_loader, tmp_path):
    log = Log(tmp_path / "loads")
    pipe = SequenceWrapper(Loads(log, 40)).to_iter_datapipe().shuffle().header(5).sharding_filter()
    assert sorted(map(str, make_loader(pipe))) == sorted(log.lines())
    assert len(log.lines()) == 5


def test_a_map_pipe_can_be_the_whole_graph(make_loader):
    assert list(make_loader(SequenceWrapper([3, 1, 2]).map(str))) == ["3", "1", "2"]


@BOTH_LOADERS
@BOTH_MODES
def test_a_second_iterator_gets_a_whole_epoch_and_the_first_raises(make_loader, cls, mode):
    loader = make_loader(numbers(30).sharding_filter().map(same), cls=cls, mode=mode)
    old = iter(loader)
    assert [next(old) for _ in range(15)] == list(range(15))
    new = iter(loader)
    assert next(new) == 0
    with pytest.raises(RuntimeError, match="invalidated"):
        next(old)
    assert [next(new) for _ in range(29)] == list(range(1, 30))
    assert next(new, None) is None


@BOTH_LOADERS
@BOTH_MODES
def test_the_epoch_after_a_break_is_whole(make_loader, cls, mode):
    loader = make_loader(numbers(30).sharding_filter().map(same), cls=cls, mode=mode)
    for stop in (0, 7, 29):
        for item in loader:
            if item == stop:
                break
        assert list(loader) == list(range(30))


def test_a_seed_shuffles_as_it_does_in_one_process(make_loader):
    pipe = numbers(50).shuffle().shuffle(buffer_size=5).sharding_filter().map(twice).batch(4).collate()
    in_process = getattr(dataloader2, "InProcessReadingService", dataloader2.MultiProcessingReadingService)
    reference = StockLoader(pipe, reading_service=in_process())
    reference.seed(3)
    loader = make_loader(pipe, seed=3)
    for _ in range(3):
        assert_same(list(loader), list(reference))


def test_a_head_with_user_code_runs_once(make_loader, tmp_path):
    log = Log(tmp_path / "head")
    loader = make_loader(
        numbers(20).map(log).flatmap(twice).sharding_filter().map(same).batch(3), num_workers=3
    )
    assert [item for batch in loader for item in batch] == sorted([*range(20)] * 2)
    assert len(log.lines()) == 20
    assert "a process of its own" in loader.reading_service.explain()


def test_items_that_do_not_pickle_move_the_plan_to_replicas(make_loader):
    loader = make_loader(Unpicklable().sharding_filter().map(next))
    assert list(loader) == list(range(12))
    assert loader.reading_service.stats().mode == "replicas"
    assert "cannot be pickled" in loader.reading_service.explain()


def test_an_item_that_stops_pickling_mid_epoch_is_an_error_that_names_replicas(make_loader):
    batches = iter(make_loader(Unpicklable(start=5).sharding_filter().map(next)))
    assert [next(batches) for _ in range(5)] == list(range(5))
    with pytest.raises(RuntimeError, match=r"generator from .* mode='replicas'"):
        next(batches)


def test_samples_that_do_not_pickle_stay_with_their_collate_function(make_loader):
    pipe = numbers(30).sharding_filter().map(as_generator).batch(8).collate(first_of_each)
    assert [item for batch in make_loader(pipe, num_workers=3) for item in batch] == list(range(30))


@pytest.mark.parametrize("workers", [0, 2])
@BOTH_MODES
def test_a_map_that_changes_its_item_in_place_leaves_the_source_alone(make_loader, workers, mode):
    records = [{"value": torch.zeros(1)} for _ in range(6)]
    pipe = IterableWrapper(records).sharding_filter().map(lambda value: value.add_(1), input_col="value")
    loader = make_loader(pipe, num_workers=workers, mode=mode)
    assert [[record["value"].item() for record in loader] for _ in range(2)] == [[1.0] * 6] * 2
    assert not any(record["value"].item() for record in records)
