"""Datasets as pipes."""

import itertools
import random
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import MIB, Log, StockLoader, keep_all, same
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info
from torchdata.dataloader2 import MultiProcessingReadingService
from torchdata.dataloader2.adapter import Shuffle

import torchdata_ext
from torchdata_ext import from_dataset
from torchdata_ext._compat.datapipe_types import SHARDING_PRIORITIES
from torchdata_ext._rng.permutation import FeistelPermutation

BOTH_MODES = pytest.mark.parametrize("mode", ["pooled", "replicas"])


class Numbers:
    def __init__(self, length, start=0, log=same):
        self.length, self.start, self.log = length, start, log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int
        return self.log(self.start + index)


class Batched(Numbers):
    def __getitems__(self, indices):
        self.log(len(indices))
        return [self.start + index for index in indices]

    def __getitem__(self, index):
        raise AssertionError("__getitems__ should be used")


class Epochs(Numbers):
    def set_epoch(self, epoch):
        self.start = 100 * epoch


class Unpicklable(Numbers):
    def __reduce__(self):
        raise AssertionError("copied")


class Dividing(IterableDataset):
    """Shuffles alike in every worker, then takes its share."""

    def __init__(self):
        self.generator = random.Random(1)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.generator.sample(range(30), 30)[info.id :: info.num_workers])


class Undivided(IterableDataset):
    def __iter__(self):
        return iter(range(30))


@BOTH_MODES
@pytest.mark.parametrize("cls", [None, StockLoader], ids=["ours", "torchdata"])
def test_each_item_is_loaded_once(make_loader, tmp_path, mode, cls):
    log = Log(tmp_path / "loads")
    loader = make_loader(from_dataset(Numbers(40, log=log)).shuffle().sharding_filter(), mode=mode, cls=cls)
    first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(40)) and first != second
    assert len(log.lines()) == 80


@pytest.mark.parametrize("sharded", [True, False])
def test_validation_needs_no_shuffle(make_loader, sharded):
    pipe = from_dataset(Numbers(10))
    loader = make_loader((pipe.sharding_filter() if sharded else pipe).batch(4).collate())
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert len(loader) == 3 and loader.reading_service.stats().mode == "lanes"


def test_it_works_without_our_service(tmp_path):
    log = Log(tmp_path / "loads")
    pipe = from_dataset(Numbers(20, log=log)).shuffle().sharding_filter()
    stock = StockLoader(pipe, reading_service=MultiProcessingReadingService(2))
    for loader in (pipe, DataLoader(pipe, batch_size=None, num_workers=2), stock):
        order = list(loader)
        assert sorted(order) == list(range(20)) != order
    stock.shutdown()
    assert len(log.lines()) == 60


def test_the_shuffle_is_a_full_permutation_and_can_be_switched_off(make_loader):
    pipe = from_dataset(range(100_000)).shuffle(buffer_size=10).batch(100)
    assert max(next(iter(make_loader(pipe)))) > 90_000
    assert next(iter(make_loader(pipe, adapter=Shuffle(False)))) == list(range(100))


@pytest.mark.parametrize("length", [1_000_000, 20_000_000, 2_000_000_000])
def test_shuffled_indices_take_a_few_megabytes_at_most(length):
    pipe = from_dataset(range(length)).shuffle().sharding_filter()
    tracemalloc.start()
    try:
        next(iter(pipe))
        assert tracemalloc.get_traced_memory()[1] < 4_500_000
    finally:
        tracemalloc.stop()


def scrambled(length, seed, start=0, step=1):
    return [
        n
        for block in FeistelPermutation(length, np.random.RandomState(seed)).blocks(start, step)
        for n in block
    ]


@pytest.mark.parametrize("seed", range(12))
def test_a_computed_order_is_a_permutation_from_any_position(seed):
    rng = random.Random(seed)
    length = rng.choice([1, 2, 500, 1000, 1024, 1025, rng.randrange(3, 5000), rng.randrange(3, 5000)])
    order, start, step = scrambled(length, seed), rng.randrange(length + 9), rng.randrange(1, 9)
    assert sorted(order) == list(range(length))
    assert scrambled(length, seed, start, step) == order[start::step]


def test_a_computed_order_is_well_mixed():
    length = 1_100_003
    order, other = (np.array(scrambled(length, seed)) for seed in (1, 2))
    assert (np.sort(order) == np.arange(length)).all()
    for partner in (np.arange(length), np.roll(order, 1), np.roll(order, 1049), other):  # 1049 is the base
        for part in (lambda a: a * 32 // length, lambda a: a % 32):
            counts = np.bincount(part(order) * 32 + part(partner), minlength=1024)
            chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
            assert 961 - 220 < chi_squared < 961 + 220  # five standard deviations


def test_a_long_shuffle_is_as_version_1_states_rely_on_and_resumes(make_loader):
    pipe = from_dataset(range(3_000_000)).shuffle().sharding_filter().batch(300)
    first, second = make_loader(pipe, seed=7), make_loader(pipe, num_workers=0)
    batches = iter(first)
    assert next(batches)[:4] == [1528313, 2414714, 1236775, 2513758]
    second.load_state_dict(first.state_dict())
    assert list(itertools.islice(second, 3)) == list(itertools.islice(batches, 3))


def test_a_long_shuffle_can_be_shuffled_again():
    twice = iter(from_dataset(range(1_100_000)).shuffle().shuffle())
    assert max(next(twice) for _ in range(100)) > 500_000


def test_loaders_over_subsets_share_the_dataset(make_loader):
    whole = Unpicklable(20)
    for part in (range(5), [19, 7]):
        assert list(make_loader(from_dataset(Subset(whole, part)), multiprocessing_context="fork")) == list(
            part
        )


@BOTH_MODES
def test_getitems_is_used_through_subset_and_concat(make_loader, tmp_path, mode):
    log = Log(tmp_path / "calls")
    dataset = Subset(
        ConcatDataset([Batched(50, log=log), Numbers(10, 50), Batched(40, 60, log)]), range(1, 100)
    )
    batches = make_loader(from_dataset(dataset).shuffle().sharding_filter().batch(32), mode=mode)
    assert sorted(item for batch in batches for item in batch) == list(range(1, 100))
    assert sum(map(int, log.lines())) == 89 and len(log.lines()) <= 16


@pytest.mark.parametrize("seed", range(10))
def test_parts_of_any_sizes_give_what_concat_gives(seed):
    rng = random.Random(seed)
    sizes = rng.choices([0, 1, 2, 7, 64, 1000], k=rng.choice([1, 3, 60]))
    dataset = ConcatDataset([Numbers(size, 10_000 * part) for part, size in enumerate(sizes)])
    assert list(from_dataset(dataset)) == [dataset[index] for index in range(len(dataset))]


@BOTH_MODES
def test_parts_may_be_exchanged_between_epochs(make_loader, mode):
    class Mixture(ConcatDataset):
        def set_epoch(self, epoch):
            self.__init__([Numbers(epoch + 1, 100 * epoch), Numbers(2 - epoch, 50)])

    loader = make_loader(from_dataset(Mixture([Numbers(3)])).sharding_filter(), mode=mode, hooks=True)
    assert [list(loader) for _ in range(3)] == [[0, 50, 51], [100, 101, 50], [200, 201, 202]]

    plain = ConcatDataset([Numbers(1), Numbers(1, 10)])
    pipe = from_dataset(plain)
    readers = pipe, make_loader(pipe.sharding_filter(), mode=mode, num_workers=0)
    assert [list(reader) for reader in readers] == [[0, 10]] * 2
    plain.datasets[1] = Numbers(1, 20)
    assert [list(reader) for reader in readers[::-1]] == [[0, 20]] * 2


def test_getitems_that_makes_whole_batches_is_refused(make_loader):
    class Stacks(Numbers):
        def __getitems__(self, indices):
            return {"index": torch.tensor(indices)}

    with pytest.raises(TypeError, match=r"one sample for each index.*torchdata_ext.DataLoader"):
        list(make_loader(from_dataset(Stacks(8)).batch(4)))


def test_workers_see_each_epochs_number(make_loader, start_method):
    loader = make_loader(
        from_dataset(ConcatDataset([Epochs(2), Epochs(1)])), multiprocessing_context=start_method, hooks=True
    )
    assert [list(loader) for _ in range(3)] == [[100 * e, 100 * e + 1, 100 * e] for e in range(3)]


@pytest.mark.parametrize("arguments", [{}, {"mode": "replicas"}, {"num_workers": 0}], ids=str)
def test_a_length_that_changes_with_the_epoch_is_refused(make_loader, arguments):
    class Grows(Numbers):
        def set_epoch(self, epoch):
            self.length = 4 + epoch

    loader = make_loader(from_dataset(Grows(4)).sharding_filter(), hooks=True, **arguments)
    assert list(loader) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"Grows had 4 items.*has 5 now.*set_epoch.*new pipe"):
        list(loader)


@pytest.mark.parametrize(
    "wrap",
    [same, lambda r: Subset(r, [3, 0, 1, 2]), lambda r: ConcatDataset([r[:1], Subset(tuple(r), [1, 2, -1])])],
    ids=["list", "subset", "concat"],
)
def test_a_map_cannot_change_a_lists_records(make_loader, wrap):
    records = wrap([{"value": np.zeros(1)} for _ in range(4)])
    loader = make_loader(from_dataset(records).map(lambda v: v + 1, input_col="value"), num_workers=1)
    assert [record["value"][0] for record in (*loader, *loader)] == [1] * 8


def test_a_memory_map_in_a_lists_record_is_shared_and_cannot_be_changed(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(4, 100))
    for record in from_dataset([{"at": (rows, number)} for number in range(4)]):
        found = record["at"][0]
        assert np.shares_memory(found, rows) and not found.flags.writeable
    assert rows.flags.writeable


def test_its_shuffle_and_filter_have_the_controls_of_torchs():
    def pipe():
        return from_dataset(range(50))

    assert list(pipe().shuffle().set_shuffle(False).sharding_filter()) == list(range(50))
    one, again, other = (list(pipe().shuffle().set_seed(seed)) for seed in (3, 3, 4))
    assert one == again != other
    sharded = pipe().sharding_filter()
    sharded.apply_sharding(2, 1)
    assert list(sharded) == list(range(1, 50, 2))
    assert not hasattr(pipe(), "set_seed") and not hasattr(pipe().shuffle(), "apply_sharding")


@pytest.mark.filterwarnings("ignore:`shuffle=True` was set")
def test_a_loader_can_add_the_shuffle(make_loader):
    pipe = from_dataset(range(50))
    for loader in (
        make_loader(pipe, adapter=Shuffle(True)),
        torchdata_ext.DataLoader(pipe, None, True, mode="auto"),
    ):
        order = list(loader)
        assert sorted(order) == list(range(50)) != order
    assert sorted(DataLoader(pipe, None, True)) == list(range(50))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("ending", ["none", "filter", "replicas"])
def test_an_iterable_dataset_that_divides_itself_gives_each_item_once(make_loader, workers, ending):
    pipe = from_dataset(Dividing())
    pipe = pipe if ending == "none" else pipe.map(same).sharding_filter()
    loader = make_loader(pipe.filter(keep_all) if ending == "replicas" else pipe, num_workers=workers)
    first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(30)) and first != second


@pytest.mark.parametrize("cls", [DataLoader, torchdata_ext.DataLoader], ids=["torch", "ours"])
@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("filtered", [False, True])
def test_an_iterable_dataset_gives_each_item_once_under_a_dataloader(cls, context, filtered):
    pipe = from_dataset(Dividing()).map(same)
    pipe = pipe.sharding_filter() if filtered else pipe
    loader = cls(pipe, batch_size=None, num_workers=2, multiprocessing_context=context)
    assert sorted(loader) == list(range(30))


class Threaded(IterableDataset):
    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            yield from pool.submit(iter, Dividing()).result()


class Prefetching(IterableDataset):
    def __iter__(self):
        return iter(from_dataset(Dividing()).bounded_prefetch(MIB))


@pytest.mark.parametrize("cls", [DataLoader, torchdata_ext.DataLoader], ids=["torch", "ours"])
@pytest.mark.parametrize("dataset", [Threaded, Prefetching])
def test_a_datasets_own_thread_gets_the_datasets_worker_info(cls, dataset):
    for pipe in (from_dataset(dataset()), from_dataset(dataset()).sharding_filter()):
        assert sorted(cls(pipe, None, num_workers=2, multiprocessing_context="fork")) == list(range(30))


@pytest.mark.parametrize("cls", [DataLoader, torchdata_ext.DataLoader], ids=["torch", "ours"])
@pytest.mark.parametrize("group", ["DISTRIBUTED", "MULTIPROCESSING", "dispatch"])
def test_a_dataset_divides_itself_where_a_dataloader_does_not_use_the_sharding_pipe(cls, group):
    pipe = from_dataset(Dividing())
    if group == "dispatch":
        pipe = pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    else:
        pipe = pipe.sharding_filter(SHARDING_PRIORITIES[group])
    assert sorted(cls(pipe, None, num_workers=2, multiprocessing_context="fork")) == list(range(30))


@pytest.mark.parametrize("join", ["zip", "mux", "cycle"])
def test_a_dataset_that_ignores_its_worker_is_refused_where_one_reader_will_not_do(make_loader, join):
    stream, other = from_dataset(Undivided()), from_dataset(range(30)).sharding_filter()
    pipe = stream.cycle() if join == "cycle" else getattr(other, join)(stream)
    with pytest.raises(RuntimeError, match=r"Undivided does not divide.*every worker. Add .sharding_filter"):
        list(make_loader(pipe))


class Overlapping(IterableDataset):
    """Its second item is made while the other thread is inside its own dataset, or outside any."""

    def __init__(self, barrier):
        self.barrier = barrier

    def __iter__(self):
        yield get_worker_info().id == 0
        self.barrier.wait(30)
        mine = get_worker_info().dataset is self
        self.barrier.wait(30)
        yield mine


def test_datasets_in_two_threads_each_see_their_own_worker_info(make_loader):
    barrier = threading.Barrier(2)
    first, second = (from_dataset(Overlapping(barrier)) for _ in range(2))
    loader = make_loader(first.zip(second.bounded_prefetch(MIB)), num_workers=0)
    assert list(loader) == [(True, True)] * 2 and get_worker_info() is None


def test_the_training_loop_sees_no_worker_info_while_a_dataset_is_read_ahead(make_loader):
    barrier = threading.Barrier(2)
    items = iter(
        make_loader(from_dataset(Overlapping(barrier)).bounded_prefetch(MIB).filter(keep_all), num_workers=0)
    )
    assert next(items)
    barrier.wait(30)
    seen = get_worker_info()
    barrier.wait(30)
    assert seen is None and list(items) == [True]


def test_a_dataset_may_start_workers_of_its_own(make_loader):
    class Outer(IterableDataset):
        def __iter__(self):
            yield from DataLoader(Dividing(), None, num_workers=2, multiprocessing_context="fork")

    assert sorted(make_loader(from_dataset(Outer()), num_workers=0)) == list(range(30))


def test_an_iterable_dataset_that_ignores_its_worker_is_not_repeated(make_loader):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert list(make_loader(from_dataset(Undivided()), num_workers=3)) == list(range(30))


@pytest.mark.parametrize(
    ("source", "fix"),
    [("data/train", "list of paths"), ({"a": 1}, "values"), (iter([1]), "only once"), (5, "__getitem__")],
)
def test_what_is_no_dataset_is_refused(source, fix):
    with pytest.raises(TypeError, match=fix):
        from_dataset(source)
