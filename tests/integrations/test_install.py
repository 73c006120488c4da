"""``install()`` on torch's own loader and on subclasses of it. Torch without it is the oracle."""

import contextlib
import copy
import gc
import inspect
import itertools
import json
import multiprocessing
import pickle
import random
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from mishaps import notices
from support import MIB, READS_STACKS, Filled, assert_same, draws, is_gone, numbers, wait_until
from torch.utils import data
from torch.utils.data import dataloader as torchs
from toys import Samples, Stream

import torchdata_ext
from torchdata_ext import install
from torchdata_ext._integrations import loader_log
from torchdata_ext.monitor import _report

WORKERS = pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)


def both(program, **options):
    """Run it under torch and under install(), and return the installation once all has been equal."""

    def run():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return program(), torch.get_rng_state(), random.random(), np.random.rand()

    expected = run()
    with notices() as said, install(**options) as installed:
        assert_same(run(), expected)
    assert not said
    return installed


def epochs(loader, count=3):
    return [list(itertools.islice(loader, 2 if number == 1 else None)) for number in range(count)]


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


@pytest.mark.each_value_once
@WORKERS
@pytest.mark.parametrize("dataset", [Samples, Stream])
def test_the_batches_and_the_callers_generators_are_torchs(workers, dataset):
    installed = both(lambda: epochs(data.DataLoader(dataset(), 4, dataset is Samples, **workers)))
    (stats,) = installed.stats()
    assert stats.mode == "torch" and [row.complete for row in stats.epochs] == [True, False, True]


# ---- subclasses, as libraries write them


class Graphs:
    """A batch type of the loader's own."""

    def __init__(self, samples):
        self.nodes, self.noise = torch.cat([torch.ones(s["index"] + 1) for s in samples]), np.random.rand()

    def __eq__(self, other):
        return torch.equal(self.nodes, other.nodes) and self.noise == other.noise


class CollatesItself(data.DataLoader):
    def __init__(self, dataset, *arguments, **more):
        self.mode, self.device, self.memory_budget = "train", "cuda:7", "none of ours"
        super().__init__(dataset, *arguments, collate_fn=self.collate, worker_init_fn=self.seed, **more)

    def collate(self, samples):
        return Graphs(samples)

    def seed(self, worker):
        np.random.seed((data.get_worker_info().seed + len(self.dataset)) % 2**32)


class SeedsItself(data.DataLoader):
    def __init__(self, dataset, *arguments, **more):
        super().__init__(dataset, *arguments, generator=torch.Generator(), **more)
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        self.generator.manual_seed(self.epoch)
        batches = super().__iter__()
        yield from ({**batch, "seed": batches._base_seed} for batch in batches)


class NeverRestarts(data.DataLoader):
    """It keeps one iterator on an endless sampler, as detection libraries do."""

    def __init__(self, dataset, *arguments, **more):
        super().__init__(dataset, *arguments, **more)
        self.steps, endless = len(self), itertools.chain.from_iterable(itertools.repeat(self.batch_sampler))
        object.__setattr__(self, "batch_sampler", endless)
        self.iterator = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.iterator, self.steps)


class WrapsItsIterator(data.DataLoader):
    def _get_iterator(self):
        self.made = getattr(self, "made", 0) + 1
        return super()._get_iterator()


@pytest.mark.each_value_once
@WORKERS
@pytest.mark.parametrize("cls", [CollatesItself, SeedsItself, NeverRestarts, WrapsItsIterator])
def test_a_subclass_gets_torchs_batches_from_the_engine(cls, workers):
    def program():
        found = epochs(loader := cls(Samples(), 4, True, **workers))
        loader._iterator = None  # torch's workers do not end cleanly under the cycle collector
        return found

    installed = both(program)
    gc.collect()  # some hold their own methods
    assert [stats.mode for stats in installed.stats()] == ["torch"]
    assert installed.report().count(f"{__file__}:") == 1


def test_a_subclass_with_its_own_methods_loads_under_every_start_method(start_method):
    arguments = {"num_workers": 1, "multiprocessing_context": start_method}
    assert both(lambda: list(CollatesItself(Samples(), 4, **arguments))).stats()


def test_a_subclass_that_collates_itself_takes_its_workers_with_it():
    with install() as installed:
        loader = CollatesItself(Samples(), 4, num_workers=2, persistent_workers=True)
        list(loader)
        pids = installed.stats()[0].worker_pids
        del loader
        gc.collect()
        assert len(pids) == 2 and all(map(is_gone, pids))


def test_an_iterator_outlives_a_subclass_that_collates_itself():
    def program():
        batches = iter(CollatesItself(Samples(), 2, num_workers=1))
        gc.collect()
        return list(batches)

    both(program)


# ---- what stays torch's


class OwnIterator(torchs._MultiProcessingDataLoaderIter):
    pass


class MakesItsIterator(data.DataLoader):
    def _get_iterator(self):
        return OwnIterator(self)


class OwnContext(multiprocessing.context.ForkContext):
    pass


@pytest.mark.parametrize(
    ("cls", "arguments", "reason"),
    [
        (MakesItsIterator, {}, "MakesItsIterator makes an iterator of its own, OwnIterator."),
        (data.DataLoader, {"multiprocessing_context": OwnContext()}, "starts its workers with OwnContext"),
    ],
)
def test_a_loader_that_the_engine_cannot_serve_stays_torchs_and_is_told_why(cls, arguments, reason):
    installed = both(lambda: list(cls(Samples(), 4, num_workers=1, **arguments)))
    gc.collect()
    assert installed.stats() == () and reason in installed.report()


def test_another_librarys_patch_is_not_bypassed(monkeypatch):
    monkeypatch.setattr(torchs, "_MultiProcessingDataLoaderIter", OwnIterator)
    with install() as installed:
        assert type(iter(data.DataLoader(range(2), num_workers=1))) is OwnIterator
    assert "has replaced torch's _MultiProcessingDataLoaderIter" in installed.report()


def test_torchdatas_stateful_loader_stays_as_it_is():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    installed = both(lambda: list(stateful.StatefulDataLoader(Samples(), 4)))
    assert "StatefulDataLoader makes an iterator of its own" in installed.report()


def test_a_loader_inside_a_worker_is_left_alone():
    def load(_):
        return type(iter(data.DataLoader(range(1)))).__name__

    assert both(lambda: list(data.DataLoader(Samples(load), None, num_workers=1))).stats()


# ---- before, twice and after


def patched():
    return [vars(cls).copy() for cls in (data.DataLoader, torchs._BaseDataLoaderIter)]


def is_served(loader):
    return type(iter(loader)).__module__.startswith("torchdata_ext.")


def test_an_exception_in_the_block_undoes_it_and_keeps_the_figures():
    before = patched()
    with pytest.raises(KeyError), install() as installed:
        next(iter(data.DataLoader(Samples(), 4, num_workers=1)))
        raise KeyError
    assert patched() == before
    assert installed.stats()[0].epochs[0].batches == 1


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_the_later_of_two_blocks_decides_and_they_end_in_any_order(first_to_end):
    before, loader = patched(), data.DataLoader(Samples(), 4, num_workers=1)
    two = [install(memory_budget=budget * MIB).__enter__() for budget in (3, 5)]
    list(loader)
    two[first_to_end].uninstall()
    two[first_to_end].uninstall()
    list(loader)
    two[not first_to_end].__exit__()
    assert patched() == before and not is_served(loader)
    ended, left = (two[n].stats()[0] for n in (first_to_end, not first_to_end))
    assert (len(ended.epochs), ended.memory_budget) == (1, 5 * MIB)
    assert (len(left.epochs), left.memory_budget) == (2, (3 if first_to_end else 5) * MIB)


@pytest.mark.parametrize("which", [0, 1])
def test_uninstall_turns_the_engine_off_however_often_a_cell_has_installed_it(which):
    before, loader = patched(), data.DataLoader(range(2))
    two = [install(), install()]
    with install():
        pass
    assert list(loader) and is_served(loader)
    two[which].uninstall()
    assert patched() == before and not is_served(loader)
    assert [len(one.stats()) for one in two] == [1, 1]


@pytest.mark.each_value_once
@WORKERS
@pytest.mark.parametrize("when", [(False, True, False), (True, False, True), (False, False, True)])
def test_a_loader_gives_torchs_batches_whenever_it_is_installed(workers, when):
    def program(installing):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        loader, found, reports = data.DataLoader(Samples(), 4, True, **workers), [], []
        for wanted in when:
            with install() if wanted and installing else contextlib.nullcontext() as installed:
                found.append(list(loader))
            reports += [installed.report()] if installed else []
        return found, reports

    found, reports = program(True)
    assert_same(found, program(False)[0])
    too_late = "persistent_workers" in workers and not when[0]
    assert all(("started before install()" if too_late else "1 epoch, ") in text for text in reports)


def test_an_epoch_under_way_is_finished_by_whoever_began_it():
    loader = data.DataLoader(range(6), None, num_workers=1)
    early = iter(loader)
    with install():
        late = iter(loader)
        assert next(early) == next(late) == 0
    assert list(early) == list(late) == [1, 2, 3, 4, 5]


def test_a_wrapper_that_was_added_later_survives_the_end(monkeypatch):
    monkeypatch.setattr(data.DataLoader, "_get_iterator", data.DataLoader._get_iterator)
    with install():
        ours = data.DataLoader._get_iterator
        data.DataLoader._get_iterator = theirs = lambda loader: ours(loader)
    assert data.DataLoader._get_iterator is theirs and not is_served(data.DataLoader(range(2)))


def test_a_loader_pickles_copies_and_is_freed_as_before():
    signature = inspect.signature(data.DataLoader.__init__)
    with install() as installed:
        assert inspect.signature(data.DataLoader.__init__) == signature
        loader = data.DataLoader(data.TensorDataset(torch.arange(8)), 4, num_workers=1)
        expected = list(loader)
        assert b"torchdata_ext." not in pickle.dumps(loader)
        for twin in (pickle.loads(pickle.dumps(loader)), copy.copy(loader), copy.deepcopy(loader)):
            assert_same(list(twin), expected)
        dataset = weakref.ref(loader.dataset)
        del loader, twin
        assert [len(stats.epochs) for stats in installed.stats()] == [1] * 4
    gc.collect()
    assert dataset() is None


# ---- options


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"memory_budgit": 1}, TypeError, "no option 'memory_budgit'.*memory_budget"),
        ({"num_workers": 2}, TypeError, "no option 'num_workers'"),
        ({"memory_budget": "lots"}, ValueError, "memory_budget='lots'"),
        ({"mode": "fast"}, ValueError, "mode='fast'"),
        ({"concurrency": 2}, ValueError, "concurrency.*conflicts with mode='torch'"),
        ({"between_epochs": "prefetch"}, ValueError, "between_epochs='prefetch' conflicts"),
        ({"device": "gpu"}, ValueError, "device='gpu'"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_installed(options, error, named):
    before = patched()
    with pytest.raises(error, match=named):
        install(**options)
    assert patched() == before


@WORKERS
def test_mode_auto_gives_the_batches_of_our_own_loader(workers):
    def run(cls, **more):
        torch.manual_seed(0)
        return epochs(cls(Samples(), 4, True, **workers, **more))

    with install(mode="auto", between_epochs="prefetch") as installed:
        found = run(data.DataLoader)
    assert_same(found, run(torchdata_ext.DataLoader, mode="auto"))
    assert installed.stats()[0].mode == "pooled"


@pytest.mark.parametrize(("factor", "option", "depth"), [(3, "auto", 6), (3, 2, 2)])
def test_the_option_limits_the_prefetch_and_else_the_loaders_own_factor_does(factor, option, depth):
    with install(prefetch_batches=option) as installed:
        batches = iter(data.DataLoader(Samples(), num_workers=2, prefetch_factor=factor))
        next(batches)
        assert installed.stats()[0].prefetch_batches == depth


# ---- the report


def slowly(index):
    time.sleep(0.02)
    return Filled(MIB)(index)


@pytest.mark.parametrize("workers", [0, 1])
@READS_STACKS
def test_the_report_has_the_place_the_waits_the_memory_and_the_change(workers):
    with install() as installed:
        loader, place = data.DataLoader(Samples(slowly), 2, num_workers=workers), here()
        list(loader)
        data.DataLoader(range(3))  # it never runs
    report = installed.report()
    assert repr(report) == report and report.startswith(f"torchdata-ext: 1 loader ran.\n\n{place}\n")
    assert f"Samples of 22 items, batch_size=2, num_workers={workers}" in report
    assert int(report.partition("The step waited for ")[2].partition("%")[0]) > 50
    assert ("MiB in batches and workers" if workers else "none of its own") in report
    assert "mostly waits in slowly." in report and "num_workers" in report.partition("Change:")[2]


def test_an_epoch_that_is_left_open_counts_only_while_it_is_used():
    with install() as installed:
        loader = data.DataLoader(Samples(slowly), 2, num_workers=1, persistent_workers=True)
        assert len(list(itertools.islice(loader, len(loader)))) == 11
        report = installed.report()
        time.sleep(0.2)
        assert installed.report().partition("Peak")[0] == report.partition("Peak")[0]


def test_loaders_that_one_line_makes_alike_share_an_entry():
    with install() as installed:
        assert installed.report() == "torchdata-ext: no loader ran."
        for length in (4, 4, 4, 6):
            list(data.DataLoader(range(length), 2))
    assert len(installed.stats()) == 4
    assert "3 epochs of 3 loaders, 6 batches." in installed.report() and "1 epoch, 3 b" in installed.report()


def labels(installed):
    return [entry.partition("\n")[0] for entry in installed.report().split("\n\n")[1:]]


def test_loaders_from_one_line_are_told_apart_by_their_callers_and_numbers():
    def create_loader():  # as in a library that is not installed
        return data.DataLoader(range(4), 2), here()

    def through_a_helper():
        return *create_loader(), here()

    with install() as installed:
        (train, line), train_at = create_loader(), here()
        (valid, _, helper_at), valid_at = through_a_helper(), here()
        (test, _, _), test_at = through_a_helper(), here()
        splits = [data.DataLoader(range(4), 2) for _ in range(2)]
        for loader in (train, valid, test, *splits) * 2:
            list(loader)
    names, numbers = zip(
        *(label.removesuffix(")").split(" (loader ") for label in labels(installed)), strict=True
    )
    assert names[:3] == (
        f"{line}, called from {train_at}",
        f"{line}, called from {helper_at}, called from {valid_at}",
        f"{line}, called from {helper_at}, called from {test_at}",
    )
    assert [int(number) - int(numbers[0]) for number in numbers] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("blocks_at", [0, 3])
def test_a_wait_counts_while_it_lasts_and_after_ctrl_c_has_cut_it_short(workers, blocks_at, tmp_path):
    def load(index):
        if index == blocks_at:
            (tmp_path / "blocks").touch()
            wait_until((tmp_path / "goes on").exists)
        return index

    def interrupt():
        wait_until(lambda: (tmp_path / "blocks").exists() and installed.stats()[0].wait_seconds > 0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with install() as installed:
        batches = iter(data.DataLoader(Samples(load), num_workers=workers))
        (thread := threading.Thread(target=interrupt)).start()
        with pytest.raises(KeyboardInterrupt):
            list(batches)
        thread.join()
        (tmp_path / "goes on").touch()
    (entry,) = json.loads(_report.as_json(installed._log))["loaders"]
    assert entry["batches"] == blocks_at and entry["seconds"] >= entry["wait_seconds"] > 0.3
    assert installed.stats()[0].wait_seconds == installed.stats()[0].wait_seconds > 0.3


def test_our_own_loaders_keep_their_options_and_are_reported(make_loader):
    with install(memory_budget=3 * MIB) as installed:
        options = {"num_workers": 1, "memory_budget": 5 * MIB, "mode": "pooled"}
        loader, place = torchdata_ext.DataLoader(Samples(), **options), here()
        list(loader)
        list(torchdata_ext.DataLoader(Samples(), mode="torch"))
        list(make_loader(numbers(8).sharding_filter().map(draws), memory_budget=7 * MIB))
    found = [(stats.mode, stats.memory_budget) for stats in installed.stats()]
    assert found == [("pooled", 5 * MIB), ("torch", 0), ("lanes", 7 * MIB)]
    assert place in installed.report() and "DataLoader2, num_workers=2" in installed.report()
    assert "stayed" not in installed.report()


def test_old_epochs_and_loaders_count_in_the_report_but_are_not_held(monkeypatch):
    monkeypatch.setattr(loader_log, "_KEPT", 5)
    loader = data.DataLoader(range(4), 2)
    with install() as installed:
        list(data.DataLoader(range(7)))
        with install() as inner:
            list(loader)
        for step in range(50):
            list(data.DataLoader(range(step + 1), step + 1))
            list(loader)
    assert len(installed.stats()) < 15 and max(len(stats.epochs) for stats in installed.stats()) <= 10
    for expected in ("52 loaders ran", "1 epoch, 7 b", "51 epochs, 102 b", "50 epochs of 50 loaders, 50 b"):
        assert expected in installed.report()
    assert "1 epoch, 2 batches" in inner.report()


def test_the_callers_variables_are_freed_as_under_torch():
    def main(_):
        model = torch.nn.Linear(1, 1)
        held = [weakref.ref(model)]
        for _ in range(2):
            loader = data.DataLoader(range(2), num_workers=1, persistent_workers=True)
            held.append(weakref.ref(loader))
            list(loader)
        del model, loader
        return [reference() is None for reference in held]

    both(lambda: main(None))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_goes_on_after_a_look_ups_stop_iteration(workers):
    def program():
        dataset = Samples(lambda index: next(iter([] if index == 2 else [index])))
        batches = iter(data.DataLoader(dataset, None, num_workers=workers))
        found = [next(batches, "stop") for _ in range(5)]
        if workers:  # torch's iterator is in a cycle with its error
            batches._shutdown_workers()
        return found

    both(program)


def test_a_stream_stays_torchs_where_the_mode_needs_indices():
    installed = both(lambda: list(data.DataLoader(Stream(), 4)), mode="pooled")
    assert "mode='pooled' cannot run an IterableDataset" in installed.report()


def test_the_report_copes_with_a_sampler_of_several_batch_sizes():
    class Buckets(list):
        batch_size = np.array([1, 2])

    installed = both(lambda: list(data.DataLoader(Samples(), batch_sampler=Buckets([[0], [1, 2]]))))
    assert "Samples of 22 items, num_workers=0" in installed.report()


def test_an_iterator_of_a_librarys_own_may_name_its_loader():
    loader = data.DataLoader(range(3))
    both(lambda: list(torchs._SingleProcessDataLoaderIter(loader=loader)))
    with install():
        torchs._BaseDataLoaderIter(loader=loader)._reset(loader=loader)
