"""Pacing, on a simulated clock: the real scheduler and pacer, with workers and a loop that only take time."""

import dataclasses
import heapq
import itertools
import multiprocessing
import random
import time
from collections import deque
from statistics import quantiles

import numpy as np
import pytest
import torch
from support import MIB, assert_same, numbers, seeded, seeds, wait_until

from torchdata_ext import DataLoader, from_dataset
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.scheduling.budget import Budget, SizeEstimate
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext
from torchdata_ext._engine.scheduling.prefetch_depth import PrefetchDepth
from torchdata_ext._engine.scheduling.worker_log import WorkerLogs
from torchdata_ext._engine.settings import Settings
from torchdata_ext._graph import planner
from torchdata_ext._plan.choice import Request
from torchdata_ext._plan.lanes import pacer
from torchdata_ext._rng.policy import SEEDS_ALL
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger, Receipt
from torchdata_ext._transport.buffers import BufferPool
from torchdata_ext._transport.delivery import Delivery
from torchdata_ext._transport.payloads import NO_BUFFER, Payload

SAMPLES = 32


@dataclasses.dataclass
class Job:
    workers: int
    batches: int
    load_s: object  # of a batch, by its number
    step_s: object  # likewise
    nbytes: int = MIB
    opens_s: float = 0.0  # at each worker's first sample
    mode: str | None = None
    trial_errs_by: float = 1.0  # a factor
    prefetch_batches: object = "auto"


class Lane:
    available = True

    def __init__(self, slot, run):
        self.slot, self.run, self.tasks, self.free_at, self.made = slot, run, deque(), 0.0, 0
        self.done = 0.0  # the share of its next batch that a trial has loaded

    def attach(self, buffer):
        """No page is ever touched."""

    def submit(self, task):
        run, job = self.run, self.run.job
        number = task.number * job.workers + self.slot
        whole_s = job.load_s(number)
        start = self.free_at if job.mode == "replicas" else max(run.now, self.free_at)
        busy_s = job.opens_s * (not self.free_at)
        if number >= job.batches:
            result = m.Exhausted(Receipt(shard=self.slot, ended=True) if self.made == task.number else None)
        elif task.is_trial:
            self.done = 2 / SAMPLES
            busy_s, result = busy_s + whole_s * self.done, m.Declined(job.nbytes, whole_s * job.trial_errs_by)
        else:
            busy_s, self.done = busy_s + whole_s * (1 - self.done), 0.0
            result = m.Emitted(Payload(b"", NO_BUFFER, [(0, job.nbytes)]), Receipt(shard=self.slot))
            run.loads[number] = start, start + busy_s
        self.made += not task.is_trial
        self.free_at = max(run.now, start + busy_s)
        run.at(self.free_at, lambda: run.scheduler.on_reply(self, m.Reply(result, busy_s), []))


class Run:
    def __init__(self, job):
        self.job, self.now, self.events, self.count = job, 1.0, [], itertools.count()
        self.loads, self.taken_at, self.waits, self.ready, self.asked_at = {}, [], [], deque(), 1.0
        settings = Settings(job.workers, mode=job.mode, prefetch_batches=job.prefetch_batches)
        pipe = from_dataset(range(job.batches * SAMPLES)).sharding_filter().batch(SAMPLES)
        plan = planner.make_plan(pipe, Request(settings, SEEDS_ALL, job.workers))
        lanes = [Lane(slot, self) for slot in range(job.workers)]
        for lane in lanes if job.mode == "replicas" else ():
            lane.free_at = self.now
        buffers, budget = BufferPool(lambda: None, lambda _: None), Budget(1 << 40)
        depth = PrefetchDepth(
            settings.fixed_prefetch() or 2 * job.workers, job.workers, job.workers
        )  # as torch
        context = SchedulerContext(
            plan, lanes, buffers, depth, SizeEstimate(), None, 1, budget, self.ready.append, None
        )
        if (order := plan.local_order()) is not None:
            order.begin(Epoch(0, (1,), (2,)), Ledger())
        logs, pace = WorkerLogs(plan, Ledger()).workers, plan.measurements(None, settings)
        self.scheduler = plan.scheduler(context, order, logs, pace)
        self._play()
        self.seconds = self.now - 1.0
        buffers.release()
        vars(self.scheduler).clear()

    def at(self, moment, event):
        heapq.heappush(self.events, (moment, next(self.count), event))

    def _play(self):
        scheduler = self.scheduler
        while True:
            scheduler.advance(self.now)
            if self.ready and self.asked_at <= self.now:
                if type(outcome := self.ready.popleft()) is m.Exhausted:
                    return
                scheduler.on_taken(self.now, waited_s := self.now - self.asked_at)
                if type(outcome) is Delivery:
                    self.asked_at = self.now + self.job.step_s(len(self.waits))
                    self.at(self.asked_at, lambda: None)
                    self.waits.append(waited_s)
                    self.taken_at.append(self.now)
            elif scheduler.wake_at and (not self.events or scheduler.wake_at < self.events[0][0]):
                assert scheduler.wake_at > self.now
                self.now = scheduler.wake_at
            else:
                assert self.events, "deadlock"
                self.now, _, event = heapq.heappop(self.events)
                scheduler.now = self.now
                event()

    @property
    def p95_wait_s(self):
        return quantiles(self.waits, n=20)[-1]

    def peak(self, since=0):
        """In batches, each counted as far as it has been written."""

        def written(number, now):
            start, end = self.loads[number]
            return min(1, max(0, (now - start) / (end - start)))

        last, depth = len(self.taken_at), 2 * self.job.workers
        return max(
            sum(written(later, now) for later in range(number, min(last, number + depth)))
            for number, now in enumerate(self.taken_at)
            if number >= since
        )


@pytest.fixture
def both(monkeypatch):
    def both(job):
        with monkeypatch.context() as patch:
            patch.setattr(pacer, "_LEAST_LOAD_S", float("inf"))
            unpaced = Run(job)
        return Run(job), unpaced

    return both


def always(seconds):
    return lambda number: seconds


def around(seconds, scatter, seed=0):
    return lambda number: seconds * random.Random(seed * 10_000 + number).lognormvariate(0, scatter)


def test_workers_that_cannot_keep_up_give_their_batches_evenly_from_the_first_round(both):
    paced, unpaced = both(Job(10, 400, around(0.4, 0.01), always(0.02)))
    assert paced.p95_wait_s < 0.3 * unpaced.p95_wait_s
    assert max(paced.waits[1:30]) < 0.05
    assert paced.seconds < 1.02 * unpaced.seconds


def test_streams_of_unknown_length_are_spread_once_that_is_affordable(both):
    paced, unpaced = both(Job(6, 900, around(0.6, 0.005), always(0.02), mode="replicas"))
    assert max(paced.waits[450:]) < 0.3 * max(unpaced.waits[450:])
    assert paced.seconds < 1.03 * unpaced.seconds


def test_large_batches_start_one_load_time_before_they_are_due(both):
    paced, unpaced = both(Job(18, 600, around(1.6, 0.01), always(0.1), 55 * MIB))
    assert unpaced.peak() > 25 and paced.peak() < 12 and paced.peak(since=40) < 10
    assert paced.seconds < 1.005 * unpaced.seconds


def test_it_follows_a_step_that_changes_and_a_pause_for_validation(both):
    def step_s(number):
        return 30 if number == 400 else 0.1 if number < 200 or number > 600 else 0.4

    paced, unpaced = both(Job(12, 900, always(0.8), step_s, 55 * MIB))
    assert paced.peak() < 12 < unpaced.peak() and paced.peak(since=650) < 6.5
    assert sum(paced.waits[400:450]) == 0
    assert paced.seconds < 1.01 * unpaced.seconds


def test_prefetch_batches_keeps_the_queue_full():
    assert Run(Job(4, 200, always(0.2), always(0.2), 55 * MIB, prefetch_batches=8)).peak() > 7


def test_a_short_epoch_goes_without(both):
    paced, unpaced = both(Job(10, 80, always(0.4), always(0.002)))
    assert paced.waits == unpaced.waits


def test_a_slow_first_sample_is_not_taken_for_the_load_time(both):
    paced, unpaced = both(Job(4, 200, always(0.06), always(0.0), opens_s=2.0))
    assert paced.seconds < unpaced.seconds + 0.06


@pytest.mark.parametrize("workers", [2, 4, 12])
@pytest.mark.parametrize("batches", [300, 1500])
def test_a_slow_second_sample_is_forgotten_with_the_first_batch(both, workers, batches):
    paced, unpaced = both(Job(workers, batches, always(0.2), always(0.0), trial_errs_by=SAMPLES))
    assert max(paced.waits) < 2 * max(unpaced.waits)


@pytest.mark.parametrize("mode", [None, "replicas"])
@pytest.mark.parametrize("workers", [2, 4])
def test_no_worker_waits_for_its_slow_turn_once_loading_has_become_quick(both, mode, workers):
    paced, unpaced = both(Job(workers, 400, lambda n: 10 if n < 200 else 0.1, always(0.0), mode=mode))
    assert sum(paced.waits[200:]) < sum(unpaced.waits[200:]) + 10


@pytest.mark.parametrize("seed", seeds(15, 40))
def test_it_costs_at_most_about_three_percent(both, seed):
    rng = random.Random(seed)
    workers, load_s = rng.choice([1, 2, 4, 12]), rng.choice([0.06, 0.5, 3])
    loads, steps = around(load_s, rng.choice([0, 0.02, 0.5]), seed), around(1, rng.choice([0, 0.5]), seed + 1)
    phases, length = rng.choices([0, 0.5, 1, 4], k=rng.choice([1, 2])), rng.choice([1, 10, 50])
    spike = rng.choice([1, 8])
    job = Job(
        workers,
        workers * rng.choice([20, 40, 60]),
        lambda number: loads(number) * (spike if number % 53 == 52 else 1),
        lambda number: steps(number) * load_s / workers * phases[number // length % len(phases)],
        rng.choice([MIB, 80 * MIB]),
        mode=rng.choice([None, None, "replicas"]),
    )
    paced, unpaced = both(job)
    assert len(paced.waits) == job.batches
    slowest_s = max(map(job.load_s, range(job.batches)))
    assert paced.seconds < 1.03 * unpaced.seconds + slowest_s / 2  # a change shows only once it has cost


# ---- with real workers


class Stateful:
    """Slow enough to be paced. A sample shows what its worker has loaded and drawn before."""

    count = 0

    def __len__(self):
        return 4 * 68

    def __getitem__(self, index):
        time.sleep(0.001)
        self.count += 1
        return np.full(4096, index), self.count, torch.rand(())


def test_the_batches_stay_those_of_torch_and_of_an_unpaced_graph(make_loader, monkeypatch):
    def graph():
        return list(
            make_loader(numbers(4 * 68).sharding_filter().map(Stateful().__getitem__).batch(4).collate())
        )

    arguments = {"batch_size": 4, "shuffle": True, "num_workers": 2}
    unpaced, trials, note_trial = graph(), [], pacer.LanePacer.note_trial
    monkeypatch.setattr(pacer, "_LEAST_LOAD_S", 0.001)
    monkeypatch.setattr(pacer, "_CHEAP_BYTES", 0)
    monkeypatch.setattr(pacer.LanePacer, "note_trial", lambda *told: trials.append(note_trial(*told)))
    ours, theirs = (
        list(cls(Stateful(), generator=seeded(), **arguments))
        for cls in (DataLoader, torch.utils.data.DataLoader)
    )
    assert_same(ours, theirs)
    assert_same(graph(), unpaced)
    assert len(trials) >= 2


class SlowOnce:
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(3.0 if index == 14 else 0.06)
        return np.full(1 << 14, index)


@pytest.mark.slow
def test_a_hold_does_not_count_towards_the_timeout(monkeypatch):
    """Without the hold, the slow batch would have begun six steps before it was due."""
    monkeypatch.setattr(pacer, "_CHEAP_BYTES", 0)
    found = []
    for batch in itertools.islice(DataLoader(SlowOnce(), num_workers=6, timeout=1.5), 15):
        found.append(int(batch[0, 0]))
        time.sleep(0.5)
    assert found == list(range(15))


class WaitsForTheRest:
    def __init__(self):
        self.loaded = multiprocessing.Value("i", 0)

    def __len__(self):
        return 160

    def __getitem__(self, index):
        wait_until(lambda: index or self.loaded.value >= 120)
        with self.loaded.get_lock():
            self.loaded.value += 1
        return index


def test_out_of_order_the_free_worker_gets_the_batches():
    batches = DataLoader(WaitsForTheRest(), 4, num_workers=2, in_order=False, timeout=20)
    assert sorted(torch.cat(list(batches)).tolist()) == list(range(160))
