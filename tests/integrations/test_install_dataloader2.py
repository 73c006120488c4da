"""``install()`` on torchdata's own DataLoader2. The same program without it is the oracle."""

import inspect
import itertools
import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from graphs import make_graph
from launches import Forked
from support import StockLoader, assert_same, draws, keep_all, numbers, seeds, slow, start_script, wait_until
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torchdata.dataloader2 import (
    DistributedReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
    reading_service,
)

import torchdata_ext
from torchdata_ext import install

# Torchdata 0.6.1 has only the second.
InProcessReadingService = getattr(reading_service, "InProcessReadingService", MultiProcessingReadingService)
pytestmark = [
    pytest.mark.torchdata_makes_cycles,
    pytest.mark.filterwarnings("ignore:Please use `InProcessReadingService`", "ignore:Some child DataPipes"),
    pytest.mark.filterwarnings("ignore:The operation of `round_robin_demux`"),
]


def both(program, **options):
    def run():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return program(), torch.get_rng_state(), random.random(), np.random.rand()

    expected = run()
    for process in multiprocessing.active_children():  # stock sometimes leaves its dispatching process
        process.kill()
        process.join()
    with install(**options) as installed:
        assert_same(run(), expected)
    return installed


def shuffled(count=23):
    return numbers(count).shuffle().sharding_filter().shuffle(buffer_size=4).map(draws).batch(3).collate()


def epochs(pipe, service, cls=StockLoader):
    with cls(pipe, reading_service=service) as loader:
        return [list(loader) for _ in range(3)]


def in_process(workers, worker_reset_fn):
    return InProcessReadingService()


@pytest.mark.parametrize("service", [MultiProcessingReadingService, in_process, None])
@pytest.mark.parametrize("seed", seeds(4, 40))
def test_random_graphs_give_the_same_batches_and_leave_the_same_generators(seed, service, monkeypatch):
    monkeypatch.setattr(reading_service, "default_dl2_worker_join_timeout_in_s", 1)
    graph = make_graph(100 + seed)
    (stats,) = both(lambda: graph.run(service)).stats()
    assert stats.mode == "torch" and [row.complete for row in stats.epochs] == [True] * 3


def test_the_report_names_the_line_and_the_service_keeps_its_type_and_its_state():
    def program():
        service = MultiProcessingReadingService(2)
        loader, lines[:] = StockLoader(shuffled(), reading_service=service), [inspect.currentframe().f_lineno]
        with loader:
            loader.seed(3)
            first, state = list(loader), loader.state_dict()
            with StockLoader.from_state(state, service) as resumed:
                kept = type(loader.reading_service), loader.reading_service.num_workers
                return first, list(resumed), state["reading_service_state"], kept

    lines = []
    report = both(program).report()
    assert "2 loaders ran" in report and "DataLoader2, num_workers=2\n  1 epoch, 8 batches." in report
    assert f"{__file__}:{lines[0]} (loader" in report


def test_our_loader_with_stock_and_a_subclass_that_only_sets_arguments_are_served():
    class Two(MultiProcessingReadingService):
        def __init__(self):
            super().__init__(2, worker_prefetch_cnt=2, main_prefetch_cnt=1)

    with install() as installed, torchdata_ext.DataLoader2(shuffled(), reading_service=Two()) as loader:
        next(batches := iter(loader))
        assert installed.stats()[0].prefetch_batches == 5 and len(list(batches)) == 7


@pytest.mark.parametrize("workers", [0, 2])
def test_a_limit_and_a_break_work_as_before(workers):
    if not workers and InProcessReadingService is MultiProcessingReadingService:
        pytest.skip("it cannot pause without workers")

    def program():
        service = MultiProcessingReadingService(workers) if workers else InProcessReadingService()
        with StockLoader(shuffled(), reading_service=service) as loader:
            left, batches = list(itertools.islice(loader, 2)), iter(loader)
            batches.limit(3)
            limited = list(batches)
            batches.resume()
            batches.limit(None)
            return left, limited, list(batches)

    assert len(both(program).stats()[0].epochs) == 2


class Counts(IterDataPipe):
    """It is its own iterator."""

    epoch = resets = 0

    def reset(self):
        self.at, self.resets = 0, self.resets + 1

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at == 3 and self.epoch == 2:
            raise KeyError("a bad item")
        return next(iter([(self.epoch, self.resets, self.at)] * (self.at < 5)))

    def place(self):
        return self.at


@pytest.mark.parametrize("service", [None, InProcessReadingService()])
def test_without_workers_the_program_still_has_its_own_pipes(service):
    def program():
        loader, found = StockLoader(Counts(), reading_service=service), []
        for loader.datapipe.epoch in range(2):
            iter(loader)
            batches = iter(loader)
            found += [next(batches), batches.place(), list(batches), next(batches, None)]
        loader.datapipe.epoch = 2
        with pytest.raises(KeyError, match="a bad item"):
            list(loader)
        return found, next(iter(StockLoader(Counts())))

    assert [row.batches for row in both(program).stats()[0].epochs] == [4, 4, 2]


def drawn_from_rng(_):
    return torchdata_ext.rng().random()


def test_without_workers_each_item_has_an_rng_and_the_loop_has_none():
    with install():
        loader = StockLoader(numbers(4).map(drawn_from_rng))
        assert len({*loader, *loader}) == 8
        next(iter(loader))
        with pytest.raises(RuntimeError, match="outside a sample"):
            torchdata_ext.rng()


def fails_at_three(index):
    return 1 / (index - 3)


@pytest.mark.parametrize("service", [None, MultiProcessingReadingService(2)])
def test_the_options_reach_it(service):
    pipe = numbers(6).sharding_filter().map(fails_at_three)
    with install(mode="auto", on_error="skip"), pytest.warns(UserWarning, match="failed on item 3"):
        assert epochs(pipe, service) == [list(map(fails_at_three, (0, 1, 2, 4, 5)))] * 3
    with install(device="meta"):
        assert epochs(shuffled(), service)[0][0]["index"].device.type == "meta"


class ReadsAhead(IterDataPipe):
    """Like ``fullsync``, it stays in the training process, and reads the next batch during a step."""

    def __init__(self, source):
        self.source = source

    def is_replicable(self):
        return False

    def __iter__(self):
        batches = iter(self.source)
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, batches, None)
                yield batch


def slowly(index):
    time.sleep(0.02)
    return index


def test_a_wait_of_a_pipe_that_reads_ahead_is_not_the_steps():
    pipe, asked_s = ReadsAhead(numbers(8).sharding_filter().map(slowly)), 0.0
    with (
        install() as installed,
        StockLoader(pipe, reading_service=MultiProcessingReadingService(1)) as loader,
    ):
        batches = iter(loader)
        for step in range(8):
            started = time.perf_counter()
            assert next(batches) == step
            asked_s += time.perf_counter() - started
            wait_until(lambda step=step: installed.stats()[0].epochs[0].batches >= min(8, step + 2))
        assert 0 < installed.stats()[0].wait_seconds <= asked_s
        assert not list(batches)


# ---- what stays torchdata's


class Doubles(ReadingServiceInterface):
    def initialize(self, datapipe):
        return datapipe.repeat(2)


class CountsItsWorkers(MultiProcessingReadingService):
    def initialize_iteration(self, *arguments, **more):
        assert len(self._worker_processes) == 1
        return super().initialize_iteration(*arguments, **more)


def one_worker():
    return MultiProcessingReadingService(1)


@pytest.mark.parametrize(
    ("service", "reason"),
    [
        (Doubles, "Its reading service, Doubles, has code of its own"),
        (lambda: CountsItsWorkers(1), "Its reading service, CountsItsWorkers, has code of its own"),
        (lambda: SequentialReadingService(Doubles(), one_worker()), "Doubles, has code of its own"),
        (lambda: SequentialReadingService(one_worker(), InProcessReadingService()), "Service followed by"),
        (lambda: MultiProcessingReadingService(1, main_prefetch_cnt=-1), "refuses it: main_prefetch_cnt=-1"),
    ],
    ids=["its own", "a subclass", "in a chain", "another order", "an argument"],
)
def test_a_service_that_the_engine_cannot_serve_is_left_alone_and_named(service, reason):
    installed = both(lambda: epochs(shuffled(), service()))
    assert installed.stats() == () and "1 loader ran" in installed.report() and reason in installed.report()


def test_a_graph_that_the_plan_refuses_stays_with_stock():
    pipe = numbers(8).sharding_filter().map(draws)
    assert (
        "mode='pooled' cannot run"
        in both(lambda: epochs(pipe.filter(keep_all), one_worker()), mode="pooled").report()
    )


@pytest.mark.parametrize("first", [False, True])
def test_workers_stay_with_whoever_started_them(first):
    def program(installing):
        torch.manual_seed(0)
        with StockLoader(shuffled(), reading_service=MultiProcessingReadingService(2)) as loader:
            found = []
            for wanted in (first, not first):
                installed = install() if wanted and installing else None
                found.append(list(loader))
                if installed:
                    installed.uninstall()
                    reports.append(installed.report())
            return found

    reports, before = [], dict(vars(StockLoader))
    assert_same(program(True), program(False))
    assert ("1 epoch, 8 batches" if first else "started before install()") in reports[0]
    assert dict(vars(StockLoader)) == before


# ---- two ranks


def on_ranks():
    def chained(workers):
        return SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(workers))

    def compare(service, pipe):
        def program():
            torch.manual_seed(dist.get_rank())
            return epochs(pipe(), service())

        installed = both(program)
        return [row.batches for row in installed.stats()[0].epochs], installed.report().partition("\n")[0]

    def by_hand():
        pipe = shuffled()
        torch.utils.data.graph_settings.apply_sharding(
            pipe, 2, dist.get_rank(), SHARDING_PRIORITIES.DISTRIBUTED
        )
        return pipe.fullsync()

    def resumed():
        def make():
            ours = torchdata_ext.MemoryAwareReadingService(2, mode="torch")
            return torchdata_ext.DataLoader2(
                shuffled(48), None, SequentialReadingService(DistributedReadingService(), ours)
            )

        with make() as loader:
            loader.seed(1)
            list(itertools.islice(batches := iter(loader), 3))
            states = [loader.state_dict()]
            rest = list(batches)
        dist.broadcast_object_list(states)
        with make() as loader:
            loader.load_state_dict(states[0])
            assert_same(list(loader), rest)
        return len(rest)

    yield "chained", lambda: compare(lambda: chained(2), shuffled)
    yield "no workers", lambda: compare(lambda: chained(0), shuffled)
    yield "alone", lambda: compare(DistributedReadingService, shuffled)
    yield "by hand", lambda: compare(lambda: MultiProcessingReadingService(2), by_hand)
    yield "resumed", resumed


@pytest.mark.filterwarnings("ignore")
def test_two_ranks_get_stocks_batches(tmp_path):
    launch = Forked(tmp_path, on_ranks, 2)
    for key in ("chained", "no workers", "alone", "by hand"):
        for rank, (batches, title) in enumerate(launch[key]):
            assert min(batches) >= 4 and title == f"torchdata-ext: 1 loader ran on rank {rank}."
    if hasattr(reading_service, "InProcessReadingService"):  # in 0.6.1, torchdata's chain cannot resume
        assert launch["resumed"] == [5, 5]


# ---- the command

SCRIPT = """
    {first}
    from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
    from torchdata.datapipes.iter import IterableWrapper
    import torch

    def noise(index):
        return index + torch.rand(())

    torch.manual_seed(0)
    pipe = IterableWrapper(range(8)).shuffle().sharding_filter().map(noise).batch(2).collate()
    loader = DataLoader2(pipe, reading_service=MultiProcessingReadingService(2))
    print(list(loader), list(loader))
    loader.shutdown()
"""


@pytest.mark.parametrize("first", ["", slow("import torch"), slow("import torchdata_ext.dataloader2")])
def test_the_command_serves_it_whatever_the_script_imports_first(tmp_path, first):
    def run(first, **options):
        with start_script(tmp_path, SCRIPT.format(first=first), **options) as process:
            return process.communicate()

    output, report = run(first, launcher=["-m", "torchdata_ext", "run"])
    assert output.count("tensor") == 8
    assert "script.py:12\n  DataLoader2, num_workers=2\n  2 epochs, 8 batches." in report
    if first:  # this package lets torchdata import on a later torch
        assert output == run("import torchdata_ext")[0]
