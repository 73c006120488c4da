"""Under ``num_workers="auto"``: tells the ``WorkerCount`` what happens, and carries out what it decides."""

import dataclasses
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.coordinator.shared_epoch import SharedEpoch
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.processes.pool import STOP_GRACE_S, WorkerPool
from torchdata_ext._engine.scheduling.pooled import PooledScheduler
from torchdata_ext._engine.scheduling.worker_count import MemoryRoom, WorkerCount
from torchdata_ext._engine.settings import Settings
from torchdata_ext._system import resources

_RESERVE_SHARE, _MOST_RESERVE_BYTES = 0.1, 4 << 30  # of the machine's or the container's memory


def memory_room(memory: resources.Memory, each: float, ranks: int) -> MemoryRoom:
    reserve = min(_RESERVE_SHARE * memory.total, _MOST_RESERVE_BYTES)
    return MemoryRoom(memory.available / ranks, reserve / ranks, each)


class Resizer:
    """Adds and removes workers during one epoch. The scheduler's thread owns it.

    The workers are always those of the first slots. One that leaves answers its tasks, ends its epoch and
    exits while the others go on, and its slot is not filled again before it is gone.
    """

    def __init__(
        self,
        choice: WorkerCount,
        pool: WorkerPool,
        scheduler: PooledScheduler,
        shared: SharedEpoch,
        settings: Settings,
    ) -> None:
        self._choice, self._pool, self._scheduler = choice, pool, scheduler
        self._shared, self._settings, self._ranks = shared, settings, resources.local_ranks()
        self._loaded, self._sized_for = 0.0, 0
        self._exits_due: dict[int, float] = {}  # by pid
        self._began_at = self._counted_at = time.monotonic()
        self._worker_seconds, self._added_at = 0.0, 0.0
        shared.start.counters.workers = pool.wanted
        choice.begin_epoch()

    def note_cost(self, reply: m.Reply, cost: m.TaskCost) -> None:
        """Call this once the scheduler has heard the reply."""
        choice, before, self._loaded = self._choice, self._loaded, self._scheduler.loaded
        choice.tick(time.monotonic(), self._is_steady())
        choice.note_task(self._loaded - before, reply.busy_s, cost.cpu_s, cost.blocked_s)
        # The memory of workers that are leaving is not free yet, and must not make others leave.
        if cost.memory is not None and not any(worker.alive for worker in self._pool.workers[choice.count :]):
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
        """Move towards the chosen count. Return whether to call this again without waiting for an event."""
        choice, pool, since = self._choice, self._pool, self._shared.waiting_since
        if self._scheduler.failed:
            return False
        self._count_workers(now)
        if self._added_at and all(worker.ready for worker in pool.workers):
            choice.note_start(now - self._added_at)
            self._added_at = 0.0
        choice.tick(now, self._is_steady())
        choice.review(now, now - since if since is not None and self._scheduler.starved else 0.0)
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
