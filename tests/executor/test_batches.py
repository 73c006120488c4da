"""On an executor the batches are those of `mode="pooled"`, whatever else shares its processes."""

import copy
import multiprocessing
import os
import pickle
import platform
import random
import shutil
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import programs
import pytest
import torch
from mishaps import notices
from setups import TorchdatasOwn, make
from support import Log, assert_same, draws, explained, indices, keep_all, numbers, seeds
from torch.utils import data
from toys import Samples, Stream

from executor.executors import BOTH_FRONTS, EACH_FRONT, AtOnce, SendsLate, TwoThreads, Watched, loader_of
from torchdata_ext import (
    CachedDataset,
    DataLoader,
    DataLoader2,
    MemoryAwareReadingService,
    SharedList,
    WorkerError,
    from_dataset,
    install,
    rng,
)


def epochs(loader, count=2):
    return [list(loader) for _ in range(count)]


class Noisy(Samples):
    def __init__(self, ballast=0):
        super().__init__(draws)
        self.own, self.ballast, self.scale = np.random.default_rng(0), bytes(ballast), 1

    def __getitem__(self, index):
        return {**draws(index), "own": self.own.random(), "rng": rng().random(), "scale": int(self.scale)}


class Staged(Noisy):
    def set_epoch(self, epoch):
        self.scale = epoch


@EACH_FRONT
def test_the_batches_equal_a_pools_on_any_number_of_calls_and_across_a_resume(front, pool):
    expected = epochs(loader_of(front, Noisy(), None))
    assert_same(epochs(loader_of(front, Noisy(), pool, workers=3)), expected)
    first, second = loader_of(front, Noisy(), pool), loader_of(front, Noisy(), pool, workers=1)
    batches = iter(first)
    before = [next(batches), next(batches)]
    state = first.state_dict()
    for loader in (second, loader_of(front, Noisy(), None, mode=None)):
        loader.load_state_dict(state)
        rest, following = epochs(loader)
        assert_same([before + rest, following], expected)


@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize("seed", seeds(3, 80))
def test_a_random_program_goes_as_in_a_pool(seed, pool):
    program, pick = programs.make_program(seed), random.Random(seed).choice
    program.kind, program.workers = pick(programs.MAP_KINDS), program.workers or 1
    program.draws -= {"worker"}
    program.collate = pick(["default", "function"])  # the method would make samples depend on one another
    options = {"on_error": pick(["raise", "skip", "replace"]), "mode": "pooled", **program.ours}
    program.ours = {}
    with notices():
        expected = programs.run(program, DataLoader, **options)
        assert_same(programs.run(program, DataLoader, executor=pool, **options), expected)


async def awaited(index):
    return {"index": index, "rng": rng().random()}


@BOTH_FRONTS
def test_coroutines_run_in_the_executors_processes(front, pool):
    def build(executor):
        if front == "service":
            return loader_of(front, numbers(22).sharding_filter().map(awaited), executor)
        return loader_of(front, Awaiting(), executor)

    assert_same(epochs(build(pool)), epochs(build(None)))


class Awaiting(Samples):
    async def __getitem__(self, index):
        return await awaited(index)


def slowly_drawn(index):
    first = random.random()
    time.sleep(0.002)
    return {"index": index, "draws": first + random.random()}


def test_two_calls_in_one_process_do_not_mix_their_draws(pool):
    expected = list(loader_of("new workers", Samples(slowly_drawn), None))
    assert_same(list(loader_of("new workers", Samples(slowly_drawn), TwoThreads(pool))), expected)


class CountsInItsBuffer(Samples):
    def __init__(self):
        super().__init__(length=4)
        self.buffer = torch.zeros(100_000)

    def __getitem__(self, index):
        return self.buffer.add_(1)


def test_a_batch_is_not_changed_by_a_later_call_and_can_be_written_to():
    with ProcessPoolExecutor(1) as pool:
        batches = list(DataLoader(CountsInItsBuffer(), None, num_workers=1, executor=SendsLate(pool)))
    assert [int(batch.neg_()[-1]) % 2 for batch in batches] == [1] * 4
    assert all(batch.numpy().flags.aligned for batch in batches)


def state_of_the_process():
    return data.get_worker_info(), random.getstate(), torch.get_rng_state().tolist()


def test_two_loaders_and_the_users_own_calls_share_a_process():
    def both(executor):
        datasets = Staged(), Staged()
        loaders = [loader_of("persistent", dataset, executor) for dataset in datasets]
        found = []
        for epoch in range(3):
            datasets[0].set_epoch(epoch + 5)
            found += list(zip(*loaders, strict=True))
        return found

    with ProcessPoolExecutor(1) as pool:
        before = pool.submit(state_of_the_process).result()
        assert_same(both(pool), both(None))
        assert pool.submit(state_of_the_process).result() == before


# ---- what is sent


@EACH_FRONT
def test_each_process_is_sent_the_dataset_once_and_every_call_is_unique(front):
    with ProcessPoolExecutor(1) as pool:
        epochs(loader_of(front, Noisy(1 << 20), executor := Watched(pool), workers=1), 3)
    assert executor.larger_than(10_000) == 1 and len(set(executor.arguments)) == 3 * 6 + 1


def test_an_executor_that_deals_calls_in_turn_is_not_sent_it_for_ever():
    dataset = Noisy(1 << 20)
    dataset.length = 60
    with ProcessPoolExecutor(1) as one, ProcessPoolExecutor(1) as other:
        loader = loader_of("new workers", dataset, executor := Watched(one, other), 1, workers=1)
        assert indices(loader) == list(range(60))
    assert 2 <= executor.larger_than(10_000) <= 6


@pytest.mark.parametrize(
    ("front", "options"), [("new workers", {}), ("service", {"between_epochs": "restart"})], ids=str
)
def test_a_change_to_the_dataset_shows_wherever_new_workers_would_see_it(front, options, pool):
    loader = loader_of(front, dataset := Noisy(1 << 20), pool, **options)
    for dataset.scale in (1, 2, 1):
        assert {scale for batch in loader for scale in batch["scale"].tolist()} == {dataset.scale}


class ReadsOnce(Samples):
    def __init__(self, path):
        super().__init__()
        self.path, self.label = path, None

    def __getitem__(self, index):
        self.label = self.label or int(self.path.read_text())
        return self.label


def test_so_does_a_change_to_a_file_that_it_reads_once(pool, tmp_path):
    loader = loader_of("new workers", ReadsOnce(path := tmp_path / "label"), pool)
    for label in (1, 2):
        path.write_text(str(label))
        assert set(torch.cat(list(loader)).tolist()) == {label}


class Reordered(Samples):
    order = np.arange(22)

    def set_epoch(self, epoch):
        self.order = np.roll(np.arange(100_000), -epoch)

    def __getitem__(self, index):
        return self.order[index]


@pytest.mark.parametrize("front", ["persistent", "service"])
def test_a_large_effect_of_set_epoch_is_sent_once_in_an_epoch(front):
    with ProcessPoolExecutor(1) as pool:
        loader = loader_of(front, dataset := Reordered(), executor := Watched(pool), workers=1)
        for epoch in range(3):
            assert torch.cat(list(loader)).tolist() == list(range(epoch, epoch + 22))
            dataset.set_epoch(epoch + 1)
    assert executor.larger_than(100_000) == 2


@pytest.mark.parametrize("front", ["persistent", "service"])
def test_a_change_in_shared_memory_shows_in_the_next_epoch(front, pool):
    dataset = Noisy()
    dataset.scale = torch.ones(()).share_memory_()
    loader = loader_of(front, dataset, pool)
    for scale in (1, 2, 3):
        dataset.scale.fill_(scale)
        assert {one for batch in loader for one in batch["scale"].tolist()} == {scale}


class Hooked(Staged):
    def release(self):
        self.log(f"release {self.scale}")


@pytest.mark.parametrize("front", ["persistent", "service"])
def test_hooks_are_called_on_the_copies_alone(front, tmp_path):
    dataset = Hooked()
    dataset.log = Log(tmp_path / "log")
    with ProcessPoolExecutor(1) as pool:
        found = epochs(loader_of(front, dataset, pool, hooks=True), 3)
    assert [{one for batch in epoch for one in batch["scale"].tolist()} for epoch in found] == [{0}, {1}, {2}]
    assert dataset.scale == 1 and dataset.log.lines() == ["release 0", "release 1"]


def count_start(worker):
    info = data.get_worker_info()
    info.dataset.scale += 10 * (info.id == worker < info.num_workers)


@pytest.mark.parametrize("front", ["new workers", "persistent"])
def test_worker_init_fn_runs_once_on_each_copy(front, pool):
    found = epochs(loader_of(front, Noisy(), pool, worker_init_fn=count_start))
    assert {one for epoch in found for batch in epoch for one in batch["scale"].tolist()} == {11}


def test_a_memory_map_goes_by_its_path_and_a_shared_list_by_value(pool, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(1 << 18).reshape(64, -1))
    rows, executor = np.load(tmp_path / "rows.npy", mmap_mode="c"), Watched(pool)
    assert torch.cat(list(loader_of("new workers", rows, executor))).tolist() == rows.tolist()
    assert not executor.larger_than(100_000)
    records = SharedList(range(30_000))
    assert torch.cat(list(loader_of("service", records, pool, 5000))).tolist() == list(records)


class AfterReplacing(Watched):
    def pass_on(self, executor, fn, args):
        os.replace(shutil.copy("rows.npy", "copy.npy"), "rows.npy")
        return super().pass_on(executor, fn, args)


def rename_machine():
    platform.node = lambda: "another"


def test_only_another_machine_may_have_its_own_copy_of_a_mapped_file(pool, tmp_path, monkeypatch):
    def rows_on(executor):
        loader = loader_of("new workers", np.load("rows.npy", mmap_mode="c"), AfterReplacing(executor))
        return torch.cat(list(loader)).tolist()

    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.arange(8))
    with pytest.raises(OSError, match="was replaced"):
        rows_on(pool)
    with ProcessPoolExecutor(1, initializer=rename_machine) as elsewhere:
        assert rows_on(elsewhere) == list(range(8))


def test_caches_on_disk_and_saved_lists_serve_the_executors_processes(pool, tmp_path):
    SharedList(range(30_000)).save(tmp_path / "records")
    log = Log(tmp_path / "log")
    loader = loader_of("service", SharedList.open(tmp_path / "records"), pool, 5000)
    assert torch.cat(list(loader)).tolist() == list(range(30_000))
    loader = loader_of("new workers", CachedDataset(Samples(log), "1MiB", tmp_path / "cache"), pool)
    assert [torch.cat(epoch).tolist() for epoch in epochs(loader)] == [list(range(22))] * 2
    assert len(log.lines()) <= 22 + 4  # each copy loads its first hit again
    later = CachedDataset(Samples(again := Log(tmp_path / "again")), "1MiB", tmp_path / "cache")
    assert len([later[index] for index in range(22)]) == 22
    assert len(again.lines()) == 1  # the copies have written as one run


def test_local_classes_and_lambdas_travel_and_come_back_as_themselves(pool):
    class Boxed:
        def __init__(self, rows):
            self.rows = rows

    list(DataLoader(range(4), num_workers=1, executor=pool))  # its processes do not know the class
    loader = DataLoader(range(4), 2, num_workers=2, collate_fn=lambda rows: Boxed(rows), executor=pool)
    assert [(type(batch), batch.rows) for batch in loader] == [(Boxed, [0, 1]), (Boxed, [2, 3])]


@pytest.mark.slow
def test_spawned_processes_give_the_same_batches():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(epochs(loader_of("service", Noisy(), pool)), epochs(loader_of("service", Noisy(), None)))


# ---- fronts and refusals


@pytest.mark.torchdata_makes_cycles
def test_torchdatas_own_loader_and_install_take_it_too(pool):
    loader = make("torchdata's loader", Samples(process_id), executor=pool)
    assert type(loader) is TorchdatasOwn and os.getpid() not in torch.cat(list(loader)).tolist()
    loader.shutdown()
    with install(mode="auto", executor=(executor := Watched(pool))):
        assert torch.cat(list(data.DataLoader(range(6), 2, num_workers=2))).tolist() == list(range(6))
    assert len(executor.arguments) == 3


def process_id(_):
    return os.getpid()


def test_a_copy_of_a_loader_has_the_same_executor_and_a_stored_one_asks_for_it():
    executor = ProcessPoolExecutor(1)
    loader = DataLoader(range(4), 2, num_workers=1, executor=executor)
    assert copy.deepcopy(loader).executor is copy.copy(loader).executor is executor
    stored = pickle.dumps(loader)
    del loader, executor
    loader = pickle.loads(stored)
    with pytest.raises(WorkerError, match="without its executor"):
        list(loader)
    with ProcessPoolExecutor(1) as loader.executor:
        assert len(list(loader)) == 2


@BOTH_FRONTS
def test_explain_and_stats_say_what_runs_where(front, pool):
    loader = loader_of(front, Noisy(), pool, workers=3)
    text = explained(loader)
    assert "executor selects mode='auto'" in text and "3 at once" in text and "6 batches" in text
    list(loader)
    (row,) = (stats := loader.stats()).epochs
    assert (stats.mode, stats.worker_pids, stats.batches_in_flight, row.batches) == ("pooled", (), 0, 6)
    assert row.bytes > 0 and row.worker_busy > 0 and any(row.stage_seconds.values())


@BOTH_FRONTS
def test_an_executor_that_runs_in_the_training_process_is_refused_by_name(front, tmp_path):
    with pytest.raises(ValueError, match=r"executor=ThreadPoolExecutor .* concurrency"):
        loader_of(front, Noisy(), ThreadPoolExecutor())
    with pytest.raises(ValueError, match="executor=AtOnce runs its calls in the training process"):
        list(loader_of(front, Samples(log := Log(tmp_path / "log")), AtOnce()))
    assert not log.lines()


class Stateful(Noisy):
    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


@BOTH_FRONTS
def test_what_no_pool_can_run_is_refused_with_the_way_out(front, pool):
    with pytest.raises(ValueError, match=r"executor=ProcessPoolExecutor .*stream"):
        loader_of(front, Stream(), pool)
    with pytest.raises(ValueError, match=r"executor=.*state_dict.*mode='pooled'"):
        loader_of(front, Stateful(), pool)
    assert len(list(loader_of(front, Stateful(), pool, mode="pooled"))) == 6
    with pytest.raises(ValueError, match=r"executor=.*worker_memory_limit"):
        loader_of(front, Noisy(), pool, worker_memory_limit="1GiB")


def test_so_is_a_graph_that_filters_after_its_sharding_point(pool):
    pipe = from_dataset(Noisy()).sharding_filter().filter(keep_all)
    with pytest.raises(ValueError, match=r"executor=.*filter"):
        DataLoader2(pipe, reading_service=MemoryAwareReadingService(2, executor=pool))


@pytest.mark.parametrize("held", [multiprocessing.Lock, lambda: multiprocessing.Pipe(False)])
def test_a_dataset_that_cannot_be_sent_gets_the_cause_and_the_fix(held, pool):
    dataset = Noisy()
    dataset.held = held()
    with pytest.raises(TypeError, match=r"cannot be pickled for the executor .* on first use"):
        iter(loader_of("new workers", dataset, pool))
