"""The scheduler's thread. It alone touches the workers, their channels and the buffer pool.

    idle --Run--> serve until the consumer stops it --> wind down --> idle

It sleeps in one ``poll`` on every channel, every process and a waker, with a time limit only while a
deadline is pending.
"""

from __future__ import annotations

import math
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from torchdata_ext._engine.coordinator.shared_epoch import Run, abandon
from torchdata_ext._engine.coordinator.supervisor import Supervisor
from torchdata_ext._engine.coordinator.teardown import EpochTeardown
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.processes.pool import WorkerPool
from torchdata_ext._engine.processes.waker import Waker
from torchdata_ext._engine.scheduling.budget import Budget, PrefetchDepth
from torchdata_ext._engine.scheduling.bundles import BundlingScheduler
from torchdata_ext._engine.scheduling.dispatcher import Dispatcher
from torchdata_ext._engine.scheduling.feeds import LocalFeed, RemoteFeed, SamplerFeed
from torchdata_ext._engine.scheduling.replicas import ReplicaScheduler
from torchdata_ext._engine.scheduling.scheduler import Context, Scheduler
from torchdata_ext._engine.scheduling.task_sizer import TaskSizer
from torchdata_ext._engine.scheduling.torch_order import TorchScheduler
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import EpochCounters, Usage
from torchdata_ext._engine.worker.handler import boxed_groups
from torchdata_ext._plan import graph
from torchdata_ext._plan.branch import BranchRunner
from torchdata_ext._plan.indices import items_from
from torchdata_ext._plan.plan import Plan
from torchdata_ext._system import heap
from torchdata_ext._transport.pool import Pool

_LONGEST_NAP_S = 0.005
_MOST_NAPS = 4  # in a row with no news: workers that are stuck are not polled


class SchedulerThread:
    def __init__(self, plan: Plan, settings: Settings, deferred: DeferredWarnings, copies: int) -> None:
        self._plan, self._settings, self._deferred, self._copies = plan, settings, deferred, copies
        self._head = BranchRunner(plan.head) if plan.head and plan.head_is_cheap else None
        self.crew = WorkerPool(plan, settings.multiprocessing_context)  # before any thread or buffer exists
        self.waker = Waker()
        self.pool = Pool(self.waker.wake, self.crew.forget)
        tail = plan.tail
        tasks = math.ceil(tail.batch_size / tail.grain) if tail else plan.workers
        tasks = 1 if plan.fetching or (tail and tail.whole_because) else tasks
        self.window = PrefetchDepth(settings.fixed_window(), plan.workers, math.ceil(plan.workers / tasks))
        self.in_flight = 0, 0  # bytes, batches
        self.runs: deque[Run] = deque()
        self.closing = threading.Event()
        self._context = Context(
            self.crew.links,
            plan.workers,
            self.pool,
            self.window,
            deferred.warn_once,
            plan.in_order,
            plan.survives_errors,
        )
        self._profile = TaskSizer(tail, plan.workers, settings.timeout is not None) if tail else None
        self._intermission = EpochTeardown(self.crew, self.waker, plan, settings, deferred, self.closing)
        self._serial = self._budget_bytes = 0
        self.thread = threading.Thread(target=self._main, name="torchdata_ext scheduler", daemon=True)
        self.thread.start()

    def _main(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # so that it interrupts the consumer's wait
        try:
            while self.runs or not self.closing.is_set():
                if self.runs:
                    self._epoch(self.runs.popleft())
                else:
                    self._recover(self._idle, self._report)
        finally:
            self.closing.set()
            for run in list(self.runs):
                abandon(run.ready)
                run.started.set()
                run.released.set()
            self.crew.close()
            self.pool.release()
            self.in_flight = 0, 0

    def _recover(self, step: Callable[[], None], report: Callable[..., None]) -> None:
        """Run ``step``. If the system refuses it something, report that and start afresh."""
        try:
            step()
        except Exception as error:
            self.crew.dismiss(self.crew.living)
            traceback.clear_frames(error.__traceback__)  # they hold buffers
            report(error)

    def _report(self, error: Exception) -> None:
        self._deferred.warn(f"The workers were stopped between epochs and will be replaced: {error!r}")

    def _idle(self) -> None:
        self._rest()
        for link, dead in self.crew.wait(self.waker, None):
            self._intermission.hear(link, dead)

    def _rest(self) -> None:
        self.pool.collect(0.0)
        self.pool.trim(self._budget_bytes)
        self.in_flight = self.pool.free_bytes, 0

    def _epoch(self, run: Run) -> None:
        self._serial += 1
        self._budget_bytes = run.budget_bytes
        held: list[Scheduler] = []  # it claims the buffers that workers may write until they have ended

        def release_failed(error: Exception) -> None:
            run.release_error = run.release_error or error

        try:
            self._recover(lambda: self._serve(run, held), run.ready.put)
            run.started.set()
            while not (run.stopped or self.runs or self.closing.is_set()):
                self._recover(self._idle, self._report)
            self._recover(lambda: self._intermission.wind_down(run, self._serial), release_failed)
        finally:
            for link in self.crew.links:
                link.tasks.clear()
            held.clear()
            abandon(run.ready)
            try:
                self._recover(lambda: self._release(run.counters), release_failed)
            finally:
                run.started.set()
                run.released.set()

    def _scheduler(self, run: Run) -> Scheduler:
        plan, context, budget = self._plan, self._context, Budget(run.budget_bytes, self._copies)
        if plan.fetching is not None:
            assert run.supply is not None
            return TorchScheduler(context, budget, run.ready.put, run.supply, first=self._serial == 1)
        if plan.tail is None:
            dispatcher = Dispatcher(context, budget, self._stop_head) if plan.head else None
            return ReplicaScheduler(context, budget, run.ready.put, dispatcher)
        feed: LocalFeed | RemoteFeed | SamplerFeed
        if run.supply is not None:
            feed = run.supply
        elif self._head is None:
            feed = RemoteFeed(context, budget, run.skip, run.skipped_digest)
        else:
            self._head.prepare(run.epoch)
            items = items_from(self._head.root, run.skip * plan.tail.batch_size, run.epoch.offset)
            name = graph.name(graph.pipes(self._head.root)[-1])
            feed = LocalFeed(boxed_groups(items, plan.tail.batch_size, plan.tail.drop_last, name))
        assert self._profile is not None
        return BundlingScheduler(context, budget, run.ready.put, plan.tail, self._profile, feed, run.skip)

    def _stop_head(self) -> None:
        if self.crew.links[-1].alive:
            self.crew.dismiss(self.crew.links[-1:])

    def _serve(self, run: Run, held: list[Scheduler]) -> None:
        scheduler, counters = self._scheduler(run), run.counters
        held.append(scheduler)
        supervisor = Supervisor(
            self.crew, scheduler, run, self._serial, self._plan, self._settings, self._deferred
        )
        self.window.begin_epoch()
        self._context.head_began_with, naps = None, 0
        while self._goes_on(run, scheduler):
            supervisor.enlist()
            if not run.started.is_set():
                run.started.set()
            now = time.monotonic()
            while run.taken and not run.stopped:
                scheduler.on_taken(now, run.taken.popleft())
            scheduler.advance(now)
            if scheduler.done and self._settings.between_epochs != "keep":
                counters.released_buffers += self.pool.free_bytes
                self.pool.trim(0)  # during the consumer's last steps, not after them
            self.in_flight = nbytes, batches = scheduler.nbytes, scheduler.batches
            counters.peak_bytes_in_flight = max(counters.peak_bytes_in_flight, nbytes)
            counters.peak_batches_in_flight = max(counters.peak_batches_in_flight, batches)
            counters.refused_batches = scheduler.refused
            deadline = supervisor.deadline()
            if deadline is not None and deadline <= now:
                supervisor.time_out()
                continue
            if run.stopped and scheduler.done:
                continue
            wakes = deadline, scheduler.wake_at, supervisor.watch_for_lost_locks(now)
            wake_at = min(filter(None, wakes), default=None)
            if naps < _MOST_NAPS and self._gather_news(scheduler.slack_s):
                wake_at, naps = now, naps + 1
            for link, dead in self.crew.wait(self.waker, wake_at and wake_at - now):
                naps = 0
                if link.alive:
                    supervisor.hear(link, dead)

    def _goes_on(self, run: Run, scheduler: Scheduler) -> bool:
        """Torch's persistent workers load all that they were given, also after the consumer has left."""
        if not (run.stopped or self.runs or self.closing.is_set()):
            return True
        if not isinstance(scheduler, TorchScheduler) or self._settings.between_epochs == "restart":
            return False
        for link in self.crew.links if scheduler.failed else ():
            link.lacks_state = True
        if not scheduler.draining:
            run.stopped = True
            scheduler.drain()
            abandon(run.ready)
        if self.runs and run.waiting_since is None:  # the consumer waits for the next epoch
            run.waiting_since = time.monotonic()
        return not (scheduler.done or self.closing.is_set())

    def _gather_news(self, slack_s: float) -> bool:
        """Waking for each reply costs more than a tiny task does, so let a few come in first."""
        if slack_s:
            for link in self.crew.living:
                link.channel.flush()
            self.waker.napping = True
            time.sleep(min(slack_s, _LONGEST_NAP_S))
            self.waker.napping = False
        return bool(slack_s)

    def _release(self, counters: EpochCounters) -> None:
        try:
            if self._head is not None:
                counters.parts[0] = Usage(self._head.meter.read())
                self._head.release()
        finally:
            counters.fold()
            if self._settings.between_epochs != "keep":
                counters.released_buffers += self.pool.release()
                heap.trim()
            self._rest()
            for link in self.crew.living:
                link.channel.flush()
