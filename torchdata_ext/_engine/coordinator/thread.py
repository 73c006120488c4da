"""The scheduler's thread. Once it runs, it alone changes the workers, their channels and the buffer pool.

    idle --SharedEpoch--> serve until the consumer leaves it --> tear it down --> idle

An epoch that a guess follows is torn down as soon as it is loaded, and its last batches stay in their queue.

It sleeps in one ``poll`` on every channel, every process and a waker, with a time limit only while a
deadline is pending.
"""

import dataclasses
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata_ext._engine.coordinator.resizer import Observer, Resizer, ShardObserver, resize_shards
from torchdata_ext._engine.coordinator.shared_epoch import Errand, Latch, SharedEpoch, abandon
from torchdata_ext._engine.coordinator.supervisor import Supervisor
from torchdata_ext._engine.coordinator.teardown import Teardown
from torchdata_ext._engine.plan_interface import PlanInterface
from torchdata_ext._engine.processes.pool import STOP_GRACE_S, WorkerPool
from torchdata_ext._engine.processes.waker import Waker
from torchdata_ext._engine.scheduling.budget import Budget, PinnedUse, SizeEstimate
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext
from torchdata_ext._engine.scheduling.prefetch_depth import PrefetchDepth
from torchdata_ext._engine.scheduling.remote_order import RemoteOrder
from torchdata_ext._engine.scheduling.scheduler import Scheduler
from torchdata_ext._engine.scheduling.worker_count import ShardWorkerCount, WorkerCount
from torchdata_ext._engine.scheduling.worker_log import WorkerLogs
from torchdata_ext._engine.settings import Settings
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Counters, Usage
from torchdata_ext._system import heap
from torchdata_ext._transport.buffers import BufferPool

_ERRAND_CHECK_S = 0.02
_LONGEST_NAP_S = 0.005
_PICKLED_AT_START = "the dataset can be pickled only while a worker starts, and may have changed by then"
_MOST_NAPS = 4  # in a row without news, so that workers which are stuck are not polled for ever


class Experience(NamedTuple):
    """What a loader's earlier workers have shown. Its engine makes it for the next ones."""

    measurements: Any  # the plan's own
    brief: bool  # the last epoch was so short that one more fork would show in its time
    choice: WorkerCount | None  # under ``num_workers="auto"``


@dataclasses.dataclass
class _Earlier:
    """The epoch before a guess, which the scheduler's thread keeps until the consumer has left it."""

    shared: SharedEpoch
    scheduler: Scheduler
    untaken: int = 0  # its batches that count against the guess's limits


class SchedulerThread:
    """The event loop of one plan's workers, from their start to their end."""

    def __init__(
        self,
        plan: PlanInterface,
        settings: Settings,
        deferred: DeferredWarnings,
        pinned: PinnedUse | None,
        past: Experience,
    ) -> None:
        self._plan, self._settings, self._deferred, self._pinned = plan, settings, deferred, pinned
        self._local_order = plan.local_order()
        self._choice, first = past.choice, past.choice.count if past.choice else None
        self.pool = WorkerPool(plan, settings.multiprocessing_context, not settings.keeps_workers, first)
        self._was_brief = past.brief
        self.waker = Waker()
        self.buffers = BufferPool(self.waker.wake, self.pool.forget)
        fixed, bridges = settings.fixed_prefetch(plan.workers), settings.between_epochs == "prefetch"
        if fixed and plan.loads_on_by:  # more would change what workers have loaded at a ``break``
            fixed = min(fixed, plan.loads_on_by * plan.workers)
        self.prefetch = PrefetchDepth(
            fixed, plan.workers, plan.batches_for_all_workers, bridges, plan.most_ahead
        )
        self.in_flight = 0, 0  # bytes, batches
        self.requests: deque[SharedEpoch] = deque()
        self.closing = Latch()
        self._serial, self._output = 0, SizeEstimate()
        self._measurements = past.measurements
        self._earlier: _Earlier | None = None
        self._teardown = Teardown(self.pool, self.waker, plan, settings, deferred, self.closing)
        self._budget_bytes, self._drains = 0, bool(plan.loads_on_by) and settings.keeps_workers
        self.thread = threading.Thread(target=self._main, name="torchdata_ext scheduler", daemon=True)

    def start(self) -> None:
        self.pool.start(self._was_brief)  # it may fork, so no thread exists yet
        if self._choice is not None and self._plan.interchangeable and not self.pool.can_add_later:
            self.pool.wanted = self._choice.freeze(_PICKLED_AT_START)
        self.thread.start()

    def _main(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # so that it interrupts the consumer's wait
        try:
            while self.requests or not self.closing.is_set:
                self._run_epoch(self.requests.popleft()) if self.requests else self._idle()
        finally:
            self.closing.set()
            self._forget_earlier()
            for shared in list(self.requests):
                abandon(shared.ready)
                shared.starting.put(None)
                shared.released.set()
            self.pool.close()
            self.buffers.release()
            self.in_flight = 0, 0

    def _recover(self, step: Callable[[], None], report: Callable[[Exception], None]) -> None:
        """Run ``step``. If the system refuses it something, report that and go on with new workers."""
        try:
            step()
        except Exception as error:
            self.pool.dismiss(self.pool.living)
            traceback.clear_frames(error.__traceback__)  # they hold buffers
            report(error)

    def _idle(self) -> None:
        """Sleep until there is news, outside an epoch or after its last batch."""

        def wait() -> None:
            self._collect_buffers()
            for worker, dead in self.pool.wait(self.waker, None):
                self._teardown.hear(worker, dead)

        text = "The workers were stopped between epochs and will be replaced: {!r}"
        self._recover(wait, lambda error: self._deferred.warn(text.format(error)))

    def _collect_buffers(self) -> None:
        self.buffers.collect(0.0)
        self.buffers.trim(self._budget_bytes)
        self.in_flight = self.buffers.free_bytes, 0

    def _is_left(self, shared: SharedEpoch) -> bool:
        """Whether the consumer has ended this epoch, asked for another, or closed the loader."""
        return shared.stopped or bool(self.requests) or self.closing.is_set

    def _run_epoch(self, shared: SharedEpoch) -> None:
        self._serial += 1
        held: list[Scheduler] = []  # its batches claim the buffers that workers may write until they end

        def release_failed(error: Exception) -> None:
            shared.release_error = shared.release_error or error

        try:
            self._budget_bytes = 0
            while shared.is_guess and not (self.pool.can_begin_alone or self._is_left(shared)):
                self._idle()
            self._budget_bytes = shared.budget_bytes
            self._recover(lambda: self._serve(shared, held), shared.publish)
            shared.starting.put(None)
            while not self._is_left(shared):
                self._idle()
            if shared.is_last:
                self.pool.prepare_to_close()
            self._recover(lambda: self._teardown.end_workers(shared, self._serial), release_failed)
            self._close_logs(shared, has_run=bool(held))
        finally:
            for worker in self.pool.all:
                worker.unanswered = 0
            self._forget_earlier()
            if shared.is_followed and held:
                self._earlier = _Earlier(shared, held[0])
            else:
                abandon(shared.ready)
            held.clear()
            try:
                self._recover(lambda: self._release(shared.start.counters), release_failed)
            finally:
                shared.starting.put(None)
                shared.released.set()

    def _close_logs(self, shared: SharedEpoch, has_run: bool) -> None:
        """After an error that the consumer has had, new workers start from what is saved, unchecked."""
        logs = self._teardown.logs
        if logs is None or not (has_run and self._settings.keeps_workers):
            self._teardown.logs = None
            return
        logs.next_epoch(shared.start.epoch)
        for log in logs.all if shared.has_raised else ():
            log.hand_over()

    def _logs_for(self, plan: PlanInterface, shared: SharedEpoch) -> WorkerLogs:
        logs, ledger = self._teardown.logs, shared.start.ledger
        if logs is None:
            logs = self._teardown.logs = WorkerLogs(plan, ledger)
        else:
            shared.carried = logs.at_start()
        return logs

    def _forget_earlier(self) -> None:
        earlier, self._earlier = self._earlier, None
        if earlier is not None:
            abandon(earlier.shared.ready)

    def _follow_earlier(self, earlier: _Earlier, scheduler: Scheduler, now: float) -> None:
        """Give a guess the room of the earlier epoch's batches, as they are taken or dropped."""
        is_over, taken = earlier.shared.stopped, earlier.shared.taken
        while earlier.untaken and (taken or is_over):
            earlier.untaken -= 1
            scheduler.on_taken(now, taken.popleft() if taken else 0.0)
        if is_over:
            self._forget_earlier()

    def _make_scheduler(self, shared: SharedEpoch) -> tuple[Scheduler, RemoteOrder | None]:
        """Also return the order that gives the head's process its tasks, if there is one."""
        plan, start = self._plan, shared.start
        if isinstance(self._choice, ShardWorkerCount):
            resize_shards(self._choice, self.pool, self._settings)
            plan = dataclasses.replace(plan, workers=self.pool.wanted)
            fixed = self._settings.fixed_prefetch(plan.workers)
            self.prefetch.set_workers(fixed, plan.workers, plan.batches_for_all_workers)
        context = SchedulerContext(
            plan=plan,
            workers=self.pool.workers,
            buffers=self.buffers,
            prefetch=self.prefetch,
            output=self._output,
            warn_once=self._deferred.warn_once,
            serial=self._serial,
            budget=Budget(shared.budget_bytes, self._pinned),
            publish=shared.publish,
            restart_head=self.pool.dismiss_head,
        )
        logs = self._logs_for(plan, shared)
        remote = RemoteOrder(context, logs.head) if logs.head else None
        order = remote or self._local_order or start.sampler
        if order is not None:
            order.begin(start.epoch, start.ledger)
        return plan.scheduler(context, order, logs.workers, self._measurements), remote

    def _observer(self, scheduler: Scheduler, shared: SharedEpoch) -> Observer | None:
        if self._choice is None:
            return None
        if self._plan.interchangeable:
            return Resizer(self._choice, self.pool, scheduler, shared, self._settings)
        return ShardObserver(self._choice, self.pool, scheduler, shared)

    def _serve(self, shared: SharedEpoch, held: list[Scheduler]) -> None:
        """The event loop of one epoch."""
        scheduler, head_order = self._make_scheduler(shared)
        counters, naps = shared.start.counters, 0
        held.append(scheduler)
        observer = self._observer(scheduler, shared)
        supervisor = Supervisor(
            self.pool, scheduler, head_order, shared, self._settings, self._deferred, observer
        )
        self.prefetch.begin_epoch()
        has_started = False
        if self._earlier is not None:
            self._earlier.untaken = scheduler.take_over(self._earlier.scheduler)
        while not self._is_left(shared) or self._must_drain(shared, scheduler):
            supervisor.bring_workers_in(lambda fork: self._fork_in_consumer(fork, shared))
            if not has_started:
                has_started = True
                shared.starting.put(None)
            now = time.monotonic()
            if self._earlier is not None:
                self._follow_earlier(self._earlier, scheduler, now)
            while shared.taken and not shared.stopped:
                scheduler.on_taken(now, waited_s := shared.taken.popleft())
                self.pool.note_wait(waited_s)
                if observer is not None:
                    observer.note_taken(now, waited_s)
            is_growing = observer is not None and observer.step(now)
            scheduler.advance(now)
            if scheduler.done and not scheduler.failed:
                shared.is_loaded = True
            if scheduler.done and self._settings.between_epochs in ("release", "restart"):
                counters.released_buffers += self.buffers.free_bytes
                self.buffers.trim(0)  # during the consumer's last steps, not after them
            elif shared.is_guess and self._earlier is None:
                self.buffers.trim(0)  # between epochs, only the batches in flight are held
            self.in_flight = nbytes, batches = scheduler.nbytes, scheduler.batches
            counters.peak_bytes_in_flight = max(counters.peak_bytes_in_flight, nbytes)
            counters.peak_batches_in_flight = max(counters.peak_batches_in_flight, batches)
            counters.refused_batches = scheduler.refused
            deadline = supervisor.deadline()
            if deadline is not None and deadline <= now:
                supervisor.time_out()
                continue
            if shared.stopped and scheduler.done:
                continue
            watches = supervisor.watch_for_lost_locks(now), supervisor.watch_for_stuck_items(now)
            wakes = deadline, scheduler.wake_at, *watches
            wake_at = now if is_growing else min(filter(None, wakes), default=None)
            if naps < _MOST_NAPS and (slack_s := scheduler.slack_s) and not self.pool.has_large_replies:
                self._nap(slack_s)
                wake_at, naps = now, naps + 1
            for worker, dead in self.pool.wait(self.waker, wake_at and wake_at - now):
                naps, scheduler.now = 0, time.monotonic()
                if worker.alive:
                    supervisor.hear(worker, dead)

    def _fork_in_consumer(self, fork: Callable[[], None], shared: SharedEpoch) -> bool:
        """Wait until the consumer's thread has called ``fork``. Return False if it leaves instead.

        A child frees the thread-local values of all other threads, and some, such as PyAV's scaler, then
        wait for ever for threads that the child lacks.
        """
        errand = Errand(fork)
        shared.starting.put(errand)
        shared.ready.put(errand)
        while not (errand.done.wait(_ERRAND_CHECK_S) or self._is_left(shared)):
            pass
        if self._drains and not self.closing.is_set:  # the consumer may be waiting for the next epoch
            errand.run()
        elif errand.take():
            return False
        errand.done.wait(STOP_GRACE_S)  # an interrupt may have hit the consumer just as it took the call
        if errand.raised is not None:
            raise errand.raised.take()
        return True

    def _must_drain(self, shared: SharedEpoch, scheduler: Scheduler) -> bool:
        """Torch's persistent workers load all that they were given, also after the consumer has left."""
        if not self._drains or shared.is_last or shared.is_followed:
            return False
        if not scheduler.draining:
            shared.stopped = True
            scheduler.drain(shared.start.ledger.now)
            abandon(shared.ready)
        if self.requests and shared.waiting_since is None:  # the consumer waits for the next epoch
            shared.waiting_since = time.monotonic()
        return not (scheduler.done or self.closing.is_set)

    def _nap(self, seconds: float) -> None:
        """Let a few replies come in, since waking for each costs more than a tiny task does."""
        self._flush()
        self.waker.napping = True
        time.sleep(min(seconds, _LONGEST_NAP_S))
        self.waker.napping = False

    def _flush(self) -> None:
        for worker in self.pool.living:
            worker.channel.flush()

    def _release(self, counters: Counters) -> None:
        try:
            if self._local_order is not None:
                counters.parts[0] = Usage(self._local_order.reading())
                self._local_order.end(release=True)
        finally:
            counters.fold()
            if self._settings.between_epochs != "keep":
                counters.released_buffers += 0 if self._earlier else self.buffers.release()
                heap.trim()
            self._collect_buffers()
            self._flush()
