"""The service's four methods in any order, and what our DataLoader2 mends in torchdata's."""

import copy
import functools
import itertools
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from support import MIB, IterableWrapper, Log, StockLoader, is_gone, keep_all, numbers, same
from torch.utils.data import IterDataPipe
from torchdata.dataloader2 import ReadingServiceInterface
from torchdata.dataloader2.adapter import Shuffle
from torchdata.dataloader2.random import SeedGenerator
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext import DataLoader2, MemoryAwareReadingService

BOTH_LOADERS = pytest.mark.parametrize("cls", [DataLoader2, StockLoader], ids=["ours", "torchdata"])
PLANS = pytest.mark.parametrize(
    "plan",
    [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "mode": "replicas"}],
    ids=["no workers", "pooled", "replicas"],
)
COUNT = 12
WHOLE = list(range(COUNT))


def graph(fn=same):
    return numbers(COUNT).sharding_filter().map(fn)


def fail_at_five(flag, item):
    if item == 5 and flag.exists():
        raise KeyError("five")
    return item


class Hooks:
    def __init__(self, log):
        self.log = log

    def __call__(self, item):
        return item

    def set_epoch(self, number):
        self.log(number)

    def release(self):
        self.log("release")


class NeverCopied:
    """Data that fails the test if anything pickles or copies it."""

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return WHOLE[index]

    def __reduce_ex__(self, protocol):
        raise AssertionError("the data was copied")


class Unsized(IterDataPipe):
    def __iter__(self):
        yield from WHOLE


class Plain(ReadingServiceInterface):
    def initialize(self, datapipe):
        return datapipe


# ---- the interface


def test_the_service_is_torchdatas_kind():
    assert isinstance(MemoryAwareReadingService(), ReadingServiceInterface)
    assert issubclass(DataLoader2, StockLoader)


def test_before_initialize_only_starting_an_epoch_is_an_error():
    service = MemoryAwareReadingService(2)
    for method in (service.finalize_iteration, service.finalize) * 2:
        method()
    with pytest.raises(RuntimeError, match=r"before initialize\(datapipe\)"):
        service.initialize_iteration(SeedGenerator(0))


def every_run_of(calls, length):
    """A short sequence in which every `length` calls come in a row (Martin's de Bruijn sequence)."""
    sequence, seen = [calls[0]] * length, {(calls[0],) * length}
    while fresh := [call for call in calls if (*sequence[1 - length :], call) not in seen]:
        sequence.append(fresh[-1])
        seen.add(tuple(sequence[-length:]))
    assert len(seen) == len(calls) ** length
    return sequence


@PLANS
def test_the_methods_are_safe_in_every_order(plan):
    service = MemoryAwareReadingService(**plan)
    output, batches, position = service.initialize(graph()), None, None
    try:
        for call in every_run_of(["initialize", "begin", "next", "end", "finalize"], 3):
            workers = service.stats().worker_pids
            if call == "initialize":
                output, position = service.initialize(graph()), None
            elif call == "begin":
                service.initialize_iteration(SeedGenerator(0))
                batches, position = iter(output), 0
            elif call == "end":
                position = service.finalize_iteration()
                assert (service.stats().bytes_in_flight, service.stats().worker_pids) == (0, workers)
            elif call == "finalize":
                position = service.finalize()
            elif position is not None:
                assert next(batches) == position
                position += 1
            elif batches is not None:  # an epoch that was cut short must not look whole
                with pytest.raises(RuntimeError, match="ended early"):
                    next(batches)
            if call in ("initialize", "finalize"):
                assert all(map(is_gone, workers))
    finally:
        service.finalize()


def test_the_output_pipe_says_what_must_come_first():
    with pytest.raises(RuntimeError, match="initialize_iteration"):
        list(MemoryAwareReadingService(2).initialize(graph()))


@BOTH_LOADERS
@PLANS
def test_a_random_use_of_a_loader_never_loses_an_item(make_loader, cls, plan):
    rng, loader = random.Random(0), make_loader(graph(), cls=cls, **plan)
    current, stale, position = iter(loader), [], 0
    for action in rng.choices(
        ["iter", "drop and iter", "next", "rest", "stale", "drop stale", "seed"], k=120
    ):
        if action in ("iter", "drop and iter"):
            stale += [current] if action == "iter" else []
            del current
            current, position = iter(loader), 0
        elif action in ("next", "rest"):
            wanted = WHOLE[position:][: 3 if action == "next" else None]
            assert list(itertools.islice(current, 3 if action == "next" else None)) == wanted
            position += len(wanted)
        elif action == "stale" and stale:
            with pytest.raises(RuntimeError, match="invalidated"):
                next(rng.choice(stale))
        elif action == "drop stale":
            stale.clear()
        elif action == "seed":
            loader.seed(position)


@BOTH_LOADERS
@pytest.mark.parametrize("taken", [None, 0, 3, COUNT + 1], ids=["unused", "begun", "midway", "done"])
def test_shutdown_works_at_any_point_and_twice(make_loader, cls, taken):
    loader = make_loader(graph(), cls=cls)
    batches = iter(()) if taken is None else iter(loader)
    list(itertools.islice(batches, taken))
    workers = loader.reading_service.stats().worker_pids
    assert len(workers) == (0 if taken is None else 2)
    loader.shutdown()
    loader.shutdown()
    assert all(map(is_gone, workers))
    if taken == 3:
        with pytest.raises(RuntimeError, match=r"shutdown\(\)"):
            next(batches)
    with pytest.raises(RuntimeError, match="shut down"):
        iter(loader)


@BOTH_LOADERS
@pytest.mark.parametrize("workers", [0, 1])
def test_each_epoch_is_begun_and_released_once(make_loader, tmp_path, cls, workers):
    log = Log(tmp_path / "hooks")
    loader = make_loader(graph(Hooks(log)), cls=cls, num_workers=workers, hooks=True)
    batches = iter(loader)
    assert [list(batches), list(batches)] == [WHOLE, []]  # finalize_iteration twice
    next(iter(loader))  # and, in torchdata's loader, not at all
    iter(loader)  # an epoch that nobody touched is picked up
    assert list(loader) == WHOLE
    loader.shutdown()
    assert log.lines() == ["0", "release", "1", "release", "2", "release"]


@BOTH_LOADERS
@PLANS
def test_limit_pauses_an_epoch_and_resume_continues_it(make_loader, cls, plan):
    batches = iter(make_loader(graph(), cls=cls, **plan))
    batches.limit(5)
    parts = [list(batches)]
    for _ in range(2):
        batches.resume()
        parts.append(list(batches))
    assert parts == [WHOLE[:5], WHOLE[5:10], WHOLE[10:]]


@BOTH_LOADERS
def test_one_service_and_one_graph_serve_two_loaders_at_once(cls):
    pipe, service = graph(), MemoryAwareReadingService(2, mode="replicas")
    with cls(pipe, reading_service=service) as one, cls(pipe, reading_service=service) as other:
        assert list(zip(one, other, strict=True)) == list(zip(WHOLE, WHOLE, strict=True))
    assert list(pipe) == WHOLE  # it has not been sharded


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_of_a_running_service_has_its_arguments_and_none_of_its_workers(make_loader, duplicate):
    loader = make_loader(graph(), prefetch_batches=3, worker_init_fn=lambda pipe, info: pipe.map(str))
    batches = iter(loader)
    twin = duplicate(loader.reading_service)
    assert (twin.prefetch_batches, twin.stats().worker_pids) == (3, ())
    twin.finalize()
    with StockLoader(graph(), reading_service=twin) as other:
        assert list(other) == list(batches) == list(map(str, WHOLE))


# ---- what our DataLoader2 mends


@PLANS
def test_the_data_is_never_copied(make_loader, plan):
    pipe = SequenceWrapper(WHOLE)
    pipe.sequence = NeverCopied()  # SequenceWrapper itself copies what it is given
    pipe = pipe.shuffle().sharding_filter()
    loader = make_loader(pipe, adapter=Shuffle(True), multiprocessing_context="fork", **plan)
    assert [sorted(loader), sorted(loader)] == [WHOLE, WHOLE]


def test_a_memory_map_stays_a_map_of_its_file(make_loader, tmp_path):
    rows = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(COUNT, 4))
    loader = make_loader(IterableWrapper(rows).sharding_filter().map(sum))
    rows[:, 0] = WHOLE  # a copy would not see this
    assert list(loader) == WHOLE


@pytest.mark.parametrize("arange", [np.arange, torch.arange, lambda count: list(range(count))])
def test_the_first_batch_does_no_work_for_each_item_of_the_source(make_loader, arange):
    pipe = IterableWrapper(arange(200_000)).sharding_filter().map(int).batch(2)
    tracemalloc.start()
    try:
        assert next(iter(make_loader(pipe, num_workers=0))) == [0, 1]
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_later_changes_to_the_graph_do_not_reach_the_loader(make_loader):
    pipe = numbers(COUNT).batch(4)
    loader = make_loader(pipe, num_workers=0)
    pipe.batch_size = 1
    assert list(map(len, loader)) == [4, 4, 4]


@pytest.mark.parametrize(
    "service",
    [None, Plain(), MemoryAwareReadingService(2)],
    ids=["none", "another", "ours"],
)
def test_lambdas_and_len_work_with_any_service(service):
    step = 3
    with DataLoader2(graph(lambda x: x * step), reading_service=service) as loader:
        assert (len(loader), list(loader)) == (COUNT, [x * step for x in WHOLE])


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_len_is_the_number_of_batches_that_come(make_loader, mode, drop_last):
    pipe = numbers(23).shuffle().sharding_filter().batch(5, drop_last=drop_last)
    loader = make_loader(pipe, num_workers=3, mode=mode)
    assert len(loader) == sum(1 for _ in loader) == len(loader)


@pytest.mark.parametrize("pipe", [Unsized().map(same), graph().filter(keep_all)], ids=["source", "filter"])
def test_a_graph_without_a_length_still_makes_a_list(make_loader, pipe):
    loader = make_loader(pipe)
    with pytest.raises(TypeError):
        len(loader)
    assert loader
    assert list(loader) == WHOLE


def test_an_empty_loader_is_true(make_loader):
    loader = make_loader(numbers(0).map(same))
    assert (bool(loader), len(loader), list(loader)) == (True, 0, [])


def test_a_loop_that_is_left_while_paused_does_not_empty_the_next_epoch(make_loader):
    loader = make_loader(graph())
    batches = iter(loader)
    batches.limit(2)
    assert list(batches) == [0, 1]
    del batches
    assert list(loader) == WHOLE


@PLANS
def test_our_loader_survives_an_exception_that_shuts_torchdatas_down(make_loader, tmp_path, plan):
    flag = tmp_path / "fail"
    pipe = graph(functools.partial(fail_at_five, flag))
    ours, theirs = (make_loader(pipe, cls=cls, **plan) for cls in (DataLoader2, StockLoader))
    flag.touch()
    for loader in (theirs, ours):
        batches = iter(loader)
        assert [next(batches) for _ in range(5)] == WHOLE[:5]
        with pytest.raises(KeyError, match="five"):
            next(batches)
        with pytest.raises(RuntimeError, match="ended early"):
            next(batches)
    flag.unlink()
    assert list(ours) == WHOLE
    assert theirs.reading_service.stats().worker_pids == ()


@BOTH_LOADERS
def test_the_shuffle_adapter_turns_shuffling_off_and_on(make_loader, cls):
    pipe = numbers(COUNT).shuffle().sharding_filter()
    assert list(make_loader(pipe, cls=cls, adapter=Shuffle(False))) == WHOLE
    assert list(make_loader(pipe, cls=cls)) != WHOLE
    with pytest.warns(UserWarning, match="does not contain a `Shuffler`"):
        added = make_loader(numbers(COUNT), cls=cls, adapter=[Shuffle(True)], num_workers=0)
    assert sorted(order := list(added)) == WHOLE != order
