"""Under ``num_workers="auto"``: tells the ``WorkerCount`` what happens, and carries out what it decides."""

import abc
import dataclasses
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.coordinator.shared_epoch import SharedEpoch
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.processes.pool import STOP_GRACE_S, WorkerPool
from torchdata_ext._engine.scheduling.scheduler import Scheduler
from torchdata_ext._engine.scheduling.worker_count import MemoryRoom, ShardWorkerCount, WorkerCount
from torchdata_ext._engine.settings import Settings
from torchdata_ext._system import resources

_RESERVE_SHARE, _MOST_RESERVE_BYTES = 0.1, 4 << 30  # of the machine's or the container's memory


def memory_room(memory: resources.Memory, each: float, ranks: int) -> MemoryRoom:
    reserve = min(_RESERVE_SHARE * memory.total, _MOST_RESERVE_BYTES)
    return MemoryRoom(memory.available / ranks, reserve / ranks, each)


def resize_shards(choice: ShardWorkerCount, pool: WorkerPool, settings: Settings) -> None:
    """Before an epoch, take the chosen count if all workers are to be new anyway.

    Workers that are kept may hold state that nobody can see, and moving a shard would lose it.
    """
    if not (settings.keeps_workers or pool.living):
        choice.note_new_workers()
        pool.wanted = choice.count
        pool.forget_the_gone()


class Observer(abc.ABC):
    """Tells the ``WorkerCount`` what happens during one epoch. The scheduler's thread owns it."""

    def __init__(
        self, choice: WorkerCount, pool: WorkerPool, scheduler: Scheduler, shared: SharedEpoch
    ) -> None:
        self._choice, self._pool, self._scheduler, self._shared = choice, pool, scheduler, shared
        self._ranks = resources.local_ranks()
        shared.start.counters.workers = pool.wanted
        choice.begin_epoch()

    @abc.abstractmethod
    def _batches_in(self, reply: m.Reply) -> float: ...

    def note_cost(self, reply: m.Reply, cost: m.TaskCost) -> None:
        """Call this once the scheduler has heard the reply."""
        choice, batches = self._choice, self._batches_in(reply)
        choice.tick(time.monotonic(), self._is_steady())
        choice.note_task(batches, cost.busy_s, cost.cpu_s, cost.blocked_s)
        # What is free says nothing of the chosen count while workers are still to come or to go.
        if cost.memory is not None and len(self._pool.workers) == choice.count:
            choice.note_memory(memory_room(*cost.memory, self._ranks))

    def note_taken(self, now: float, waited_s: float) -> None:
        self._choice.note_taken(now, waited_s)

    def _is_steady(self) -> bool:
        """Whether all workers, and no others, are at work. A first task may open files or load libraries."""
        workers = self._pool.workers
        if (self._scheduler.done and not self._scheduler.batches) or len(workers) != self._choice.count:
            return False
        return all(w.begun and not w.leaving and (w.has_answered or not w.unanswered) for w in workers)

    def step(self, now: float) -> bool:
        """Review the count. Return whether to call this again without waiting for an event."""
        since = self._shared.waiting_since
        self._choice.tick(now, self._is_steady())
        self._choice.review(now, now - since if since is not None and self._scheduler.starved else 0.0)
        return False


class ShardObserver(Observer):
    """Measures a stream's workers, from when each shard has given a batch until the first has ended."""

    def __init__(
        self, choice: WorkerCount, pool: WorkerPool, scheduler: Scheduler, shared: SharedEpoch
    ) -> None:
        super().__init__(choice, pool, scheduler, shared)
        self._started: set[int] = set()  # a shard's first batch may fill a buffer, or follow a replay
        self._has_ended = False

    def _batches_in(self, reply: m.Reply) -> float:
        result = reply.result
        self._has_ended |= isinstance(result, m.Exhausted)
        if not isinstance(result, (m.Emitted, m.EmittedRows, m.Skipped)):
            return 0
        self._started.add(result.receipt.shard)
        return 1

    def _is_steady(self) -> bool:
        return len(self._started) == self._choice.shards and not self._has_ended and super()._is_steady()


class Resizer(Observer):
    """Adds and removes interchangeable workers during one epoch.

    The workers are always those of the first slots. One that leaves answers its tasks, ends its epoch and
    exits while the others go on, and its slot is not filled again before it is gone.
    """

    def __init__(
        self,
        choice: WorkerCount,
        pool: WorkerPool,
        scheduler: Scheduler,
        shared: SharedEpoch,
        settings: Settings,
    ) -> None:
        super().__init__(choice, pool, scheduler, shared)
        self._settings, self._loaded, self._sized_for = settings, 0.0, 0
        self._exits_due: dict[int, float] = {}  # by pid
        self._began_at = self._counted_at = time.monotonic()
        self._worker_seconds, self._added_at = 0.0, 0.0

    def _batches_in(self, reply: m.Reply) -> float:
        before, self._loaded = self._loaded, self._scheduler.loaded
        return self._loaded - before

    def step(self, now: float) -> bool:
        """Also move towards the chosen count."""
        choice, pool = self._choice, self._pool
        if self._scheduler.failed:
            return False
        self._count_workers(now)
        if self._added_at and all(worker.ready for worker in pool.workers):
            choice.note_start(now - self._added_at)
            self._added_at = 0.0
        super().step(now)
        pool.wanted = min(pool.wanted, choice.count)
        for worker in pool.workers[pool.wanted :]:
            self._let_go(worker, now)
        pool.forget_the_gone()
        # One at a time, since a fork holds up this thread, and the others need their tasks meanwhile.
        adds = len(pool.workers) == pool.wanted < choice.count and not self._scheduler.done
        if adds and (obstacle := pool.add()) is not None:
            choice.note_refusal(now, pool.wanted, obstacle)
        elif adds:
            self._added_at = now
        if pool.wanted != self._sized_for:
            self._size_tasks(pool.wanted)
        return adds

    def _let_go(self, worker: WorkerHandle, now: float) -> None:
        if worker.begun and not worker.leaving:
            worker.leaving = True
            worker.send(m.End(self._settings.between_epochs != "keep", exits=True))
        is_exiting = worker.leaving and worker.alive and not worker.begun
        if is_exiting and now > self._exits_due.setdefault(worker.pid, now + STOP_GRACE_S):
            self._pool.stop(worker)

    def _size_tasks(self, workers: int) -> None:
        context, self._sized_for = self._scheduler.context, workers
        batches = dataclasses.replace(context.plan, workers=workers).batches_for_all_workers
        context.prefetch.set_workers(self._settings.fixed_prefetch(workers), workers, batches)
        self._scheduler.set_workers(workers)

    def _count_workers(self, now: float) -> None:
        """The epoch's counters get the mean count, which is what the workers' busy time is a share of."""
        self._worker_seconds += self._pool.wanted * (now - self._counted_at)
        self._counted_at = now
        if now > self._began_at:
            self._shared.start.counters.workers = round(self._worker_seconds / (now - self._began_at))
