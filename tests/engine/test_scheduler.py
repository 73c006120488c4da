"""The schedulers under random orders of replies, deaths and batches taken.

No process starts and no clock runs: each worker runs the real handler, one message at a time, when a seeded
generator says so. `SCHEDULER_SEEDS=2000 pytest tests/engine/test_scheduler.py` tries more orders.
"""

import dataclasses
import io
import os
import pickle
import random
from collections import deque

import numpy as np
import pytest
import torch
from support import IterableWrapper, assert_same, keep_all, numbers, seeds
from torch.utils.data import default_collate

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._engine.scheduling.budget import Budget, SizeEstimate
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext
from torchdata_ext._engine.scheduling.prefetch_depth import PrefetchDepth
from torchdata_ext._engine.scheduling.remote_order import RemoteOrder
from torchdata_ext._engine.scheduling.worker_log import WorkerLogs
from torchdata_ext._engine.settings import Settings
from torchdata_ext._graph import planner
from torchdata_ext._plan.choice import Request
from torchdata_ext._rng.generators import PrivateRandomState
from torchdata_ext._rng.policy import SEEDS_ALL
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger, LeftOut
from torchdata_ext._system import shm
from torchdata_ext._transport.buffers import BufferPool
from torchdata_ext._transport.channel import close_all
from torchdata_ext._transport.delivery import Delivery
from torchdata_ext._transport.worker_buffers import WorkerBuffers

QUICK = int(os.environ.get("SCHEDULER_SEEDS", 4))
SEEDS = seeds(QUICK, max(QUICK, 10))
MOST_STEPS = 50_000
LOADED = set()  # the items whose samples have been made and not yet taken

pytestmark = [
    pytest.mark.parametrize("mode", ["pooled", "replicas", pytest.param(None, id="lanes")]),
    pytest.mark.usefixtures("as_in_a_worker"),
]


# ---- the harness


class FakeWorker:
    """Both ends of a worker's channel, and the worker."""

    name = "a simulated worker"

    def __init__(self, slot, workers, job):
        self.slot, self.unanswered, self.buffers, self.page = slot, 0, WorkerBuffers(), status.StatusPage()
        self.inbox, self.outbox, self._attached = deque(), deque(), set()
        job = pickle.loads(pickle.dumps(job))
        self.handler = job.handler(self, job.part, m.Setup(slot, workers, self.name))

    @property
    def available(self):
        return not (self.page.recalled and self.unanswered)

    def recall(self, positions):
        """Tasks take no time here, so a slow one is one that has run and whose reply is not heard yet."""
        while self.inbox and not self.outbox:
            self.work(0.1)
        self.page.recalled = True
        return len(self.outbox) == 1

    def warn(self, topic, text):
        raise AssertionError(text)

    def check(self, position, cancellable=True):
        """No epoch is cancelled here."""

    def send(self, message, file=None):
        self.page.recalled = self.page.recalled and bool(self.unanswered)
        self.inbox.append((pickle.loads(pickle.dumps(message)), file))

    def submit(self, task):
        self.send(task)
        self.unanswered += 1

    def attach(self, buffer):
        if buffer.number not in self._attached:
            self._attached.add(buffer.number)
            self.send(m.Attach(buffer.number), io.FileIO(os.dup(buffer.file.fileno()), "r+"))

    def forget(self, number):
        if number in self._attached:
            self._attached.remove(number)
            self.send(m.Forget(number))

    def work(self, busy_s):
        message, file = self.inbox.popleft()
        if isinstance(message, m.Attach):
            return self.buffers.attach(message.buffer, file)
        if isinstance(message, m.Forget):
            return self.buffers.forget(message.buffer)
        if isinstance(message, m.Begin):
            self.handler.begin(message.epoch, message.start)
        else:
            result, files = self.handler.run(message)
            self.outbox.append((pickle.loads(pickle.dumps(m.Reply(result, busy_s))), files))
        self.handler.look_ahead()

    def close(self):
        close_all([file for _, file in self.inbox if file])
        close_all([file for _, files in self.outbox for file in files])
        self.outbox.clear()
        self.handler.close()
        del self.handler  # it refers back to this worker


class Simulation:
    def __init__(self, case, rng):
        self.case, self.rng, self.now = case, rng, 1.0
        settings = Settings(case.workers, mode=case.mode)
        self.plan = plan = planner.make_plan(case.pipe(), Request(settings, SEEDS_ALL, case.workers))
        self.jobs = [plan.worker_job()] * case.workers + list(filter(None, [plan.head_job()]))
        self.workers = [FakeWorker(slot, case.workers, job) for slot, job in enumerate(self.jobs)]
        self.pool = BufferPool(
            lambda: None, lambda number: [worker.forget(number) for worker in self.workers]
        )
        pooled = plan.interchangeable
        self.depth = PrefetchDepth(case.depth, case.workers, 1 if pooled else case.workers)
        self.slots, self.output = self.workers[: case.workers], SizeEstimate()
        self.sizer = plan.measurements(None, settings)

    def _scheduler(self, budget, publish):
        lasting = self.plan, self.slots, self.pool, self.depth, self.output
        context = SchedulerContext(*lasting, lambda topic, text: None, 1, budget, publish, lambda: None)
        logs = WorkerLogs(self.plan, Ledger())
        self.order = RemoteOrder(context, logs.head) if logs.head else self.plan.local_order()
        if self.order is not None:
            self.order.begin(Epoch(0, (1,), (2,)), Ledger())
        return self.plan.scheduler(context, self.order, logs.workers, self.sizer)

    def _source(self, worker):
        return self.scheduler if worker.slot < self.case.workers else self.order

    def _enlist(self, worker):
        if (replay := self._source(worker).join(worker)) is not None:
            worker.send(m.Begin(1, Epoch(0, (1,), (2,)), replay))

    def _hear(self, worker):
        reply, files = worker.outbox.popleft()
        worker.unanswered -= 1
        self._source(worker).on_reply(worker, reply, files)
        close_all(files)
        if (log := self._source(worker).log_of(worker)) and log.wants_repeat and not log.has_ended:
            self._replace(worker)

    def _kill(self, worker):
        for _ in range(self.rng.randint(0, len(worker.outbox))):  # the rest were never sent whole
            if worker in self.workers:
                self._hear(worker)
        if worker in self.workers:
            self._replace(worker)

    def _replace(self, worker):
        worker.close()
        self._source(worker).on_lost(worker)
        self.workers[worker.slot] = FakeWorker(worker.slot, self.case.workers, self.jobs[worker.slot])
        self.slots[:] = self.workers[: self.case.workers]
        self._enlist(self.workers[worker.slot])

    def epoch(self, deaths=0, check=lambda: None):
        """Yield the batches, and call `check` after every event."""
        rng, ready = self.rng, deque()
        self.budget = Budget(self.case.budget)
        self.scheduler = scheduler = self._scheduler(self.budget, ready.append)
        for worker in self.workers:
            self._enlist(worker)
        # Uneven speeds reach states that a fair coin would not: a stalled consumer, one slow worker.
        *speeds, hearing, taking = rng.choices([0.001, 1, 30], k=len(self.workers) + 2)
        task_s = self.case.task_s or rng.choice([1e-5, 1e-3, 0.1])
        for _ in range(MOST_STEPS):
            scheduler.advance(self.now)
            check()
            events = [("work", worker, speeds[worker.slot]) for worker in self.workers if worker.inbox]
            events += [("hear", worker, hearing) for worker in self.workers if worker.outbox]
            events += [("take", None, taking)] * bool(ready) + [("wake", None, 1)] * bool(scheduler.wake_at)
            assert events, "deadlock"
            event, worker, _ = rng.choices(events, [weight for _, _, weight in events])[0]
            self.now = max(
                self.now + rng.choice([0.002] * 9 + [0.5]), scheduler.wake_at if event == "wake" else 0
            )
            if deaths and worker and rng.random() < 0.05:
                deaths -= 1
                self._kill(worker)
            elif event == "work":
                worker.work(task_s * rng.uniform(0.2, 5))
            elif event == "hear":
                self._hear(worker)
            elif event == "take" and isinstance(ready[0], Delivery):
                yield ready.popleft().open(self.pool.returns)
                scheduler.on_taken(self.now, rng.choice([0, 0.1]))
            elif event == "take" and isinstance(ready[0], LeftOut):  # a stream has ended
                ready.popleft()
                scheduler.on_taken(self.now, 0)
            elif event == "take" and isinstance(ready[0], FailedBatch):
                raise ready.popleft().take()
            elif event == "take" and isinstance(ready[0], Exception):
                raise ready.pop()
            elif event == "take":
                return self._drain()
        pytest.fail("the epoch makes no progress")

    def _drain(self):
        for worker in self.workers:
            while worker.inbox:
                worker.work(0.001)
            while worker.outbox:
                self._hear(worker)

    def close(self):
        for worker in self.workers:
            worker.close()
        self.pool.release()
        # A raised error and the scheduler refer to each other, and so do the pool and this simulation.
        vars(self.scheduler).clear()
        vars(self).clear()


# ---- the cases


def reverse(samples):
    return samples[::-1]


def without_locals(samples):
    return [{"data": sample["data"], "index": sample["index"]} for sample in samples]


def first_field(record):
    return np.full(100, record[0])


def wrap(batch):
    return {"batch": batch}


ENDINGS = {  # name: the stages after `batch`
    "rows": [default_collate],
    "rows and a batch map": [default_collate, wrap],
    "lists": [],
    "a custom collate": [reverse],
    "samples that do not pickle": [without_locals],
    "a batch map that loads": [],
}


@dataclasses.dataclass
class Case:
    mode: str | None
    workers: int
    depth: int | None
    budget: int
    batch_size: int
    sizes: list[int] = dataclasses.field(repr=False)  # of each sample, in bytes
    ending: str
    costly_head: bool
    bad: tuple[int, ...] = ()
    task_s: float | None = None
    is_in_a_worker = False

    @staticmethod
    def random(rng, mode):
        ending, batch_size = rng.choice(list(ENDINGS)), rng.choice([1, 2, 5, 8])
        size, count = rng.choice([400, 30_000, 80_000]), rng.choice([0, 1, *[rng.randrange(2, 90)] * 10])
        factors = rng.choice([[1] * count, [1] * (count // 2) + [6] * count, rng.choices([1, 2, 5], k=count)])
        # Default collation needs one shape within a batch, however the items are sharded.
        sizes = [size * factors[n] for n in range(count)]
        workers = rng.choice([1, 2, 3, 6])
        if ending.startswith("rows"):
            sizes = [sizes[n - n % (batch_size * workers)] for n in range(count)]
        budget = int(rng.choice([0, 0.5, 2, 5, 100]) * size * batch_size) + 1
        depth = rng.choice([None, 1, 2, 4, 30])
        return Case(mode, workers, depth, budget, batch_size, sizes, ending, rng.random() < 0.3)

    def load(self, index):
        if index in self.bad:
            raise ValueError(f"bad item {index}.")
        LOADED.add(index)
        sample = {"data": np.full(self.sizes[index] // 4, index, np.int32), "index": index}
        return {**sample, "local": (n for n in ())} if "pickle" in self.ending else sample

    def in_its_turn(self, index):
        """In lanes, each worker gets its own batches alone, and none twice or out of order."""
        earlier = vars(self).setdefault("earlier", [])
        if earlier and index >= self.batch_size * self.workers and self.is_in_a_worker:
            turns = (index // self.batch_size, earlier[-1] // self.batch_size)
            assert index > earlier[-1] and turns[0] - turns[1] in (0, self.workers), (earlier, index)
        earlier.append(index)
        return index

    def __getstate__(self):
        return {**vars(self), "is_in_a_worker": True, "earlier": []}

    def load_all(self, indices):
        return list(map(self.load, indices))

    def pipe(self, shard=(1, 0)):
        head = numbers(len(self.sizes))
        pipe = (head.filter(keep_all) if self.costly_head else head).sharding_filter()
        if shard[0] > 1:
            pipe.apply_sharding(*shard)
        if self.mode is None and "loads" not in self.ending:
            pipe = pipe.map(self.in_its_turn)
        if "loads" in self.ending:
            return pipe.batch(self.batch_size).map(self.load_all)
        pipe = pipe.map(self.load).batch(self.batch_size)
        for stage in ENDINGS[self.ending]:
            pipe = pipe.map(stage)
        return pipe

    def expected(self):
        """Each batch's items, and the batch."""
        count = self.workers if self.mode == "replicas" else 1
        good, found = dataclasses.replace(self, bad=()), []
        for slot in range(count):
            items = range(slot, len(self.sizes), count)
            for turn, batch in enumerate(good.pipe((count, slot))):
                found.append((turn, slot, items[turn * self.batch_size :][: self.batch_size], batch))
        LOADED.clear()
        return [entry[2:] for entry in sorted(found, key=lambda entry: entry[:2])]


@pytest.fixture
def as_in_a_worker():
    """With generators of its own, and one thread: more only wait for each other on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with PrivateRandomState(0):
        yield
    torch.set_num_threads(before)


@pytest.fixture(params=SEEDS)
def simulate(request, mode):
    """`simulate(**changes)` gives a simulation of this seed's case."""
    rng, made = random.Random(request.param), []
    case = Case.random(rng, mode)

    def make(fails=False, **changes):
        changed = dataclasses.replace(case, **changes)
        first = rng.randrange(len(changed.sizes) or 1)
        bad = (first, first + 1, first + rng.randrange(2, 20)) if fails else ()
        made.append(Simulation(dataclasses.replace(changed, bad=bad), rng))
        print(made[0].case)
        return made[0]

    yield make
    made.pop().close()


# ---- the properties


SUDDEN_GROWTH = {"sizes": [400] * 48 + [40_000] * 48, "batch_size": 4, "budget": 100_000, "depth": 30}
ONE_SHARED_BATCH = {"sizes": [400] * 6, "batch_size": 6, "workers": 3}
# Several batches go into one task. The shape changes on the way, and the last batch is short.
TINY = {"sizes": [400] * 120 + [800] * 81, "batch_size": 2, "workers": 2, "depth": 32, "budget": 1 << 24}
TINY |= {"ending": "rows", "task_s": 1e-5}


@pytest.mark.parametrize("changes", [{}, TINY], ids=["any sizes", "tiny"])
def test_batches_come_whole_and_in_order_whoever_dies(simulate, changes):
    simulation = simulate(**changes)
    expected = [batch for _, batch in simulation.case.expected()]
    for deaths in (6, 2):  # the second epoch starts with what the first has learned
        assert_same(list(simulation.epoch(deaths)), expected)
        assert (simulation.budget.charged, simulation.scheduler.batches) == (0, 0)


@pytest.mark.parametrize(
    "changes", [{}, SUDDEN_GROWTH, TINY | {"budget": 150_000}], ids=["any sizes", "sudden growth", "tiny"]
)
def test_what_is_in_flight_stays_within_the_limits(simulate, changes):
    simulation = simulate(**changes)
    case = simulation.case
    expected = case.expected()
    sample = max(case.sizes, default=0)
    batch = sample * case.batch_size
    by_the_batch = case.mode != "pooled" or "pickle" in case.ending or "loads" in case.ending
    each = batch if by_the_batch else sample
    most = case.budget + batch + case.workers * each

    def check():
        assert sum(case.sizes[index] for index in LOADED) <= most
        assert simulation.budget.charged >= 0
        assert simulation.scheduler.batches <= (case.depth or float("inf"))
        # The charge counts whole pages, a margin on estimates, and a batch's samples beside their result.
        assert simulation.scheduler.nbytes <= most + 5 * case.batch_size * shm.whole_pages(sample + 1024)

    for _ in range(2):
        for actual, (items, wanted) in zip(simulation.epoch(check=check), expected, strict=True):
            assert_same(actual, wanted)  # and it is dropped, so that its buffer is used again
            LOADED.difference_update(items)
        assert simulation.budget.charged == 0


def test_large_items_that_make_tiny_batches_stay_within_the_budget(simulate, monkeypatch):
    item_bytes, count = 50_000, 120
    records = [(index, bytes(item_bytes)) for index in range(count)]
    pipe = IterableWrapper(records).sharding_filter().map(first_field).batch(2).collate()
    monkeypatch.setattr(Case, "pipe", lambda _: pipe)
    simulation = simulate(**TINY | {"budget": 6 * item_bytes})

    def check():
        # A batch's items are known only once it is opened, so one batch can go over.
        assert simulation.budget.charged <= simulation.case.budget + 3 * item_bytes

    found = [int(row[0]) for batch in simulation.epoch(check=check) for row in batch]
    assert sorted(found) == list(range(count))


@pytest.mark.parametrize(
    "changes", [{}, ONE_SHARED_BATCH, TINY], ids=["any sizes", "one shared batch", "tiny"]
)
def test_the_first_error_comes_after_every_batch_before_it(simulate, changes):
    simulation = simulate(fails=True, **changes)
    batches = simulation.epoch(deaths=2)
    for items, wanted in simulation.case.expected():
        if bad := [item for item in items if item in simulation.case.bad]:
            with pytest.raises(ValueError, match=rf"bad item {bad[0]}\."):
                next(batches)
            break
        assert_same(next(batches), wanted)
    assert next(batches, None) is None
