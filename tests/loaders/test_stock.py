"""What users of torchdata's MultiProcessingReadingService rely on, compared with that service."""

import functools
import inspect
import itertools
import multiprocessing
import os
import pickle

import pytest
from support import IterableWrapper, Log, StockLoader, keep_all, numbers, same, twice, wait_until
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torchdata.dataloader2 import (
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)
from torchdata.dataloader2.adapter import Adapter, Shuffle
from torchdata.dataloader2.graph import find_dps, traverse_dps
from torchdata.datapipes.iter import ShardingFilter
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext import DataLoader2, MemoryAwareReadingService

BOTH_LOADERS = pytest.mark.parametrize("cls", [DataLoader2, StockLoader], ids=["ours", "torchdata"])
BOTH_MODES = pytest.mark.parametrize("mode", ["pooled", "replicas"])


@pytest.fixture
def load(make_loader):
    return functools.partial(make_loader, multiprocessing_context="fork")


def stock(pipe, workers=2, epochs=1, before=(), **arguments):
    """The stock service's epochs. It runs in a process of its own, since it leaves threads and queues."""

    def run():
        service = MultiProcessingReadingService(workers, "fork", 0, 0, **arguments)
        service = SequentialReadingService(*before, service) if before else service
        loader = StockLoader(pipe, reading_service=service)
        try:
            sender.send(epochs_of(loader, epochs))
        finally:
            for child in multiprocessing.active_children():  # its own shutdown can wait 20 s for each
                child.kill()
                child.join()
        os._exit(0)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run)
    with receiver:
        with sender:
            process.start()
        results = receiver.recv()
    process.join()
    return results


def plain(item):
    return list(item) if isinstance(item, list) else item


def epochs_of(loader, epochs=1):
    return [[plain(item) for item in loader] for _ in range(epochs)]


def dispatched(pipe):
    return pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)


def negative(x):
    return -x


def not_a_fifth(x):
    return x % 5 != 0


class InCaller(IterDataPipe):
    """Numbers its items, and may not be replicated."""

    def __init__(self, source):
        self.source = source

    def is_replicable(self):
        return False

    def __iter__(self):
        yield from enumerate(self.source)


def forked_and_zipped():
    one, other = dispatched(numbers(24)).fork(2)
    return one.zip(other.map(negative))


def split_and_muxed():
    even, odd = numbers(24).sharding_filter().demux(2, by_sixes)
    return even.mux(odd)


def by_sixes(x):
    return x // 6 % 2


GRAPHS = {
    "batches": lambda: numbers(24).sharding_filter().map(negative).batch(5),
    "sharded batches": lambda: numbers(24).batch(4).sharding_filter().unbatch(),
    "flatmap": lambda: numbers(12).sharding_filter().flatmap(twice).batch(3),
    "filter": lambda: numbers(30).sharding_filter().filter(not_a_fifth),
    "header": lambda: numbers(24).sharding_filter().header(3),
    "prefetch": lambda: numbers(24).sharding_filter().prefetch(3).batch(2),
    "map style": lambda: SequenceWrapper(range(24)).map(negative).to_iter_datapipe().sharding_filter(),
    "two sharded branches": lambda: numbers(12).sharding_filter().zip(numbers(12).sharding_filter()),
    "demux": split_and_muxed,
    "dispatch": lambda: dispatched(numbers(24).map(negative)).batch(5),
    "dispatch then prefetch": lambda: dispatched(numbers(240)).prefetch(4).batch(5),
    "dispatch on two branches": lambda: dispatched(numbers(24)).zip(dispatched(numbers(24).map(negative))),
    "dispatch on one of two": lambda: dispatched(numbers(24)).zip(numbers(24).sharding_filter()),
    "dispatch then fork": forked_and_zipped,
    "dispatch then concat": lambda: dispatched(numbers(12)).concat(dispatched(numbers(12))).batch(2),
    "not replicable": lambda: InCaller(numbers(24).sharding_filter().batch(2).map(tuple)).batch(3),
    "dispatch and not replicable": lambda: InCaller(dispatched(numbers(24)).map(negative)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_gives_stocks_order(load, name):
    workers = 2 + list(GRAPHS).index(name) % 2
    loader = load(GRAPHS[name](), num_workers=workers, mode="replicas")
    assert epochs_of(loader, 2) == stock(GRAPHS[name](), workers, 2)


@pytest.mark.parametrize("name", [name for name in GRAPHS if "dispatch" in name])
def test_dispatch_in_auto_mode_gives_the_same_items(load, name):
    def flat(items):
        return sorted(
            leaf for item in items for leaf in (flat(item) if isinstance(item, (list, tuple)) else [item])
        )

    assert flat(load(GRAPHS[name]())) == flat(GRAPHS[name]())


@BOTH_MODES
def test_what_precedes_dispatch_runs_once(load, tmp_path, mode):
    log = Log(tmp_path / "log")
    loader = load(dispatched(numbers(20).shuffle().map(log)).map(same), num_workers=3, mode=mode)
    assert list(map(str, loader)) == log.lines()


def with_pid(item):
    return item, os.getpid()


@BOTH_MODES
def test_a_pipe_that_is_not_replicable_and_all_after_it_run_in_the_caller(load, mode):
    pipe = InCaller(numbers(6).sharding_filter().map(with_pid)).map(with_pid)
    loader = load(pipe, mode=mode)
    for position, ((number, (item, loaded_in)), ended_in) in enumerate(loader):
        assert position == number == item
        assert loaded_in in loader.reading_service.stats().worker_pids and ended_in == os.getpid()
    assert position == 5


# ---- worker_init_fn and worker_reset_fn


def labelled(label, item):
    return *label, item


def label_with_worker(pipe, info):
    return pipe.map(functools.partial(labelled, (info.worker_id, info.num_workers)))


def count_epochs(pipe, info, seed_generator):
    seed_generator.generate_seed()
    [source] = find_dps(traverse_dps(pipe), Repeats)
    source.value += 10 + info.worker_id
    return pipe


class Repeats(IterDataPipe):
    value = 0

    def __iter__(self):
        yield from [self.value] * 6


@BOTH_LOADERS
def test_the_two_functions_act_as_in_stock(load, cls):
    functions = {"worker_init_fn": label_with_worker, "worker_reset_fn": count_epochs}
    pipe = Repeats().sharding_filter()
    assert epochs_of(load(pipe, cls=cls, num_workers=3, **functions), 3) == stock(pipe, 3, 3, **functions)


def test_worker_init_fn_finds_the_pipes_that_the_user_built(load):
    def find(pipe, info):
        return pipe.map(functools.partial(labelled, [len(find_dps(traverse_dps(pipe), IterableWrapper))]))

    assert list(load(numbers(2).sharding_filter(), worker_init_fn=find)) == [(1, 0), (1, 1)]


def shard_by_hand(pipe, info):
    pipe = pipe.sharding_filter()
    pipe.apply_sharding(info.num_workers, info.worker_id, SHARDING_PRIORITIES.MULTIPROCESSING)
    return pipe


@pytest.mark.filterwarnings("ignore:The graph has no sharding point")
def test_worker_init_fn_may_do_the_sharding(load):
    assert list(load(numbers(12).map(same), worker_init_fn=shard_by_hand)) == list(range(12))


@BOTH_LOADERS
def test_the_functions_may_be_lambdas_and_are_called_once_and_once_an_epoch(load, tmp_path, cls):
    log = Log(tmp_path / "log")
    loader = load(
        numbers(4).sharding_filter(),
        cls=cls,
        worker_init_fn=lambda pipe, info: log(f"init {info.worker_id}") and pipe,
        worker_reset_fn=lambda pipe, info, seeds: log(f"reset {info.worker_id}") and pipe,
    )
    epochs_of(loader, 2)
    assert sorted(log.lines()) == ["init 0", "init 1", "reset 0", "reset 0", "reset 1", "reset 1"]


def label_with_seeds(pipe, info, seeds):
    return pipe.map(functools.partial(labelled, (seeds.generate_shared_seed(), seeds.generate_seed())))


def test_worker_reset_fn_gets_a_shared_seed_and_one_of_its_own(load):
    first, again = (
        epochs_of(load(numbers(2).sharding_filter(), worker_reset_fn=label_with_seeds), 2) for _ in range(2)
    )
    assert first == again
    assert [len({shared for shared, _, _ in epoch}) for epoch in first] == [1, 1]
    assert len({row[0] for epoch in first for row in epoch}) == 2
    assert len({row[1] for epoch in first for row in epoch}) == 4


@pytest.mark.parametrize("name", ["worker_init_fn", "worker_reset_fn"])
def test_a_function_that_returns_no_pipe_is_named(load, name):
    with pytest.raises(TypeError, match=f"{name} returned NoneType"):
        list(load(numbers(4).sharding_filter(), **{name: lambda *_: None}))


# ---- arguments


def test_the_first_arguments_are_stocks():
    theirs = list(inspect.signature(MultiProcessingReadingService).parameters)
    assert list(inspect.signature(MemoryAwareReadingService).parameters)[: len(theirs)] == theirs
    values = 3, "spawn", 4, 5, label_with_worker, count_epochs
    service = pickle.loads(pickle.dumps(MemoryAwareReadingService(*values)))
    assert tuple(getattr(service, name) for name in theirs) == values


@pytest.mark.each_value_once
@BOTH_MODES
@pytest.mark.parametrize(("each", "main", "held"), [(2, 1, 5), (0, 0, 2), (None, 0, 20), (1, None, 12)])
def test_the_prefetch_counts_set_how_many_batches_are_held(load, mode, each, main, held):
    pipe = numbers(100).sharding_filter().map(same)
    loader = load(pipe, mode=mode, worker_prefetch_cnt=each, main_prefetch_cnt=main)
    batches = iter(loader)
    wait_until(lambda: loader.reading_service.stats().batches_in_flight == held)
    assert list(batches) == list(range(100))
    assert loader.reading_service.stats().epochs[0].peak_batches_in_flight == held


@BOTH_LOADERS
@pytest.mark.parametrize("when", ["before the loader is made", "before its first epoch"])
def test_the_prefetch_counts_can_be_set_as_attributes(cls, when):
    service = MemoryAwareReadingService(2, "fork")
    if when == "before the loader is made":
        service.worker_prefetch_cnt, service.main_prefetch_cnt = 3, 1
    with cls(numbers(8).map(same), reading_service=service) as loader:
        if when == "before its first epoch":
            loader.reading_service.worker_prefetch_cnt, loader.reading_service.main_prefetch_cnt = 3, 1
        list(loader)
        assert loader.reading_service.stats().prefetch_batches == 7


# ---- adapters


@BOTH_LOADERS
@BOTH_MODES
def test_the_shuffle_adapter_turns_shuffling_off_and_on(load, cls, mode):
    shuffled, ordered = numbers(40).shuffle().sharding_filter(), list(range(40))
    assert list(load(shuffled, cls=cls, mode=mode, adapter=Shuffle(False))) == ordered
    off = numbers(40).shuffle().set_shuffle(False).sharding_filter()
    found = list(load(off, cls=cls, mode=mode, adapter=[Shuffle(True)]))
    assert found != ordered == sorted(found)


@BOTH_LOADERS
def test_the_shuffle_adapter_adds_a_shuffle_to_a_graph_that_has_none(load, cls):
    with pytest.warns(UserWarning, match="does not contain a `Shuffler`"):
        loader = load(numbers(40).sharding_filter(), cls=cls, adapter=Shuffle(True))
    found = list(loader)
    assert found != list(range(40)) == sorted(found)


class Negate(Adapter):
    def __call__(self, datapipe):
        return datapipe.map(negative)


@BOTH_LOADERS
def test_an_adapter_of_the_users_own(load, cls):
    assert list(load(numbers(5).sharding_filter(), cls=cls, adapter=Negate())) == [0, -1, -2, -3, -4]


# ---- limit and resume

LIMITED = {
    "pooled": lambda: numbers(10).sharding_filter().map(same),
    "replicas": lambda: numbers(10).sharding_filter().filter(keep_all),
    "dispatch": lambda: dispatched(numbers(10)).filter(keep_all),
    "prefetch in the caller": lambda: InCaller(numbers(10).sharding_filter()).map(max).prefetch(2),
}


@pytest.mark.each_value_once
@BOTH_LOADERS
@pytest.mark.parametrize("name", LIMITED)
def test_limit_and_resume_cut_an_epoch_into_parts(load, cls, name):
    loader = load(LIMITED[name](), cls=cls)
    batches = iter(loader)
    batches.limit(3)
    assert list(batches) == [0, 1, 2]
    assert list(batches) == []
    batches.resume()
    assert list(batches) == [3, 4, 5]
    batches.limit(None)
    batches.resume()
    assert list(batches) == [6, 7, 8, 9]
    assert list(loader) == list(range(10))


def test_a_new_epoch_after_a_pause_is_whole(load):
    loader = load(LIMITED["pooled"]())
    batches = iter(loader)
    batches.limit(3)
    list(batches)
    assert list(loader) == list(range(10))


@pytest.mark.torchdata_makes_cycles
def test_a_break_out_of_a_graph_that_prefetches_in_the_caller(load):
    loader = load(InCaller(numbers(100).sharding_filter()).map(max).prefetch(2))
    for _ in range(3):
        assert list(itertools.islice(loader, 5)) == list(range(5))
    assert list(loader) == list(range(100))


# ---- SequentialReadingService


class SecondOfTwoRanks(ReadingServiceInterface):
    def initialize(self, datapipe):
        for pipe in find_dps(traverse_dps(datapipe), ShardingFilter):
            pipe.apply_sharding(2, 1, SHARDING_PRIORITIES.DISTRIBUTED)
        return datapipe


def set_value(value, pipe):
    [source] = find_dps(traverse_dps(pipe), Repeats)
    source.value = value
    return pipe


class SetsTheEpoch(ReadingServiceInterface):
    epoch = 0

    def initialize(self, datapipe):
        return datapipe

    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        self.epoch += 1
        return functools.partial(set_value, self.epoch)


class Batches(ReadingServiceInterface):
    def initialize(self, datapipe):
        return datapipe.batch(3)


def in_sequence(cls, pipe, *services, epochs=2):
    with cls(pipe, reading_service=SequentialReadingService(*services)) as loader:
        return epochs_of(loader, epochs)


@BOTH_LOADERS
@BOTH_MODES
def test_an_earlier_service_may_shard_the_graph(cls, mode):
    pipe, service = (
        numbers(24).sharding_filter().map(negative),
        MemoryAwareReadingService(2, "fork", mode=mode),
    )
    expected = stock(pipe, 2 if mode == "replicas" else 1, 2, before=[SecondOfTwoRanks()])
    assert len(expected[0]) == 12
    assert in_sequence(cls, pipe, SecondOfTwoRanks(), service) == expected


@BOTH_LOADERS
def test_an_earlier_services_reset_function_runs_in_the_workers(cls):
    pipe = Repeats().sharding_filter().map(same)
    expected = stock(pipe, epochs=2, before=[SetsTheEpoch()])
    assert expected == [[1] * 6, [2] * 6]
    assert in_sequence(cls, pipe, SetsTheEpoch(), MemoryAwareReadingService(2, "fork")) == expected


@BOTH_LOADERS
def test_a_later_service_may_extend_the_graph(cls):
    found = in_sequence(cls, numbers(5).map(same), MemoryAwareReadingService(2, "fork"), Batches())
    assert found == [[[0, 1, 2], [3, 4]]] * 2
