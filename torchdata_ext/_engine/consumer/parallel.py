"""The consumer's side of a plan that has workers."""

import threading
import time
from collections import deque
from multiprocessing.util import Finalize
from typing import Any

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.pinned_blocks import PinnedBlocks
from torchdata_ext._engine.consumer.pinning import PinMemoryThread, Pinning
from torchdata_ext._engine.consumer.runner import STOPPED, Runner
from torchdata_ext._engine.consumer.uploader import Uploader
from torchdata_ext._engine.coordinator.shared_epoch import Errand, PinnedBatch, SharedEpoch, Signal, abandon
from torchdata_ext._engine.coordinator.thread import Experience, SchedulerThread
from torchdata_ext._engine.errors import FailedBatch, with_text_of_traceback
from torchdata_ext._engine.plan_interface import EpochStart, PlanInterface
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.settings import Settings, free_memory
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Stats
from torchdata_ext._state.ledger import LeftOut
from torchdata_ext._transport.delivery import Delivery

_BREAK_WAIT_S = 1.0


class ParallelRunner(Runner):
    """Asks the scheduler's thread for each epoch, and opens the batches that it publishes."""

    _shared: SharedEpoch  # the latest epoch
    _guess: SharedEpoch | None = None  # the one after it, if that was started early

    def __init__(
        self,
        plan: PlanInterface,
        settings: Settings,
        deferred: DeferredWarnings,
        device: Accelerator | None,
        past: Experience,
        uploader: Uploader | None,
    ) -> None:
        super().__init__(plan, settings, deferred, device)
        self._pins: Pinning | None = None
        if device is not None:
            pin = uploader.pin if uploader and not settings.pin_memory else device.pin
            self._pins = Pinning(device, pin, PinnedBlocks(device.release), uploader)
        pinned = self._pins.blocks.use if self._pins else None
        self._scheduler = SchedulerThread(plan, settings, deferred, pinned, past)
        self._pinning: deque[PinMemoryThread] = deque(maxlen=1)  # the latest epoch's
        # Unlike atexit's, this runs before multiprocessing ends its children, and also in a child.
        self._finalizer = Finalize(self, _close, (self._scheduler, self._pinning), exitpriority=10)

    def start(self) -> None:
        self._scheduler.start()

    def _request(self, start: EpochStart, is_guess: bool) -> SharedEpoch:
        settings, scheduler, free = self._settings, self._scheduler, free_memory()
        workers = scheduler.pool.wanted if settings.auto_workers else settings.num_workers
        growth_limit = settings.growth_limit_bytes(free, self._plan.caches, workers)
        shared = SharedEpoch(start, settings.budget_bytes(free), growth_limit, is_guess=is_guess)
        if start.sampler is not None:
            start.sampler.wake = scheduler.waker.wake
        start.counters.budget_bytes = shared.budget_bytes
        scheduler.requests.append(shared)
        return shared

    @property
    def is_loaded(self) -> bool:
        return self._shared.is_loaded and not self._shared.stopped

    @property
    def guess_has_failed(self) -> bool:
        return self._guess is not None and (
            self._guess.has_failed or bool(self._guess.start.counters.restarts)
        )

    def begin_early(self, start: EpochStart) -> None:
        self._shared.is_followed = True
        self._guess = self._request(start, is_guess=True)
        self._scheduler.waker.wake()

    def begin(self, start: EpochStart) -> None:
        scheduler, guess, self._guess = self._scheduler, self._guess, None
        super().begin(start)
        if guess is not None and guess.start.counters is start.counters:
            self._shared = shared = guess
            shared.start, shared.is_guess = start, False
        else:
            self._shared = shared = self._request(start, is_guess=False)
        scheduler.waker.wake()
        if not scheduler.thread.is_alive():
            raise RuntimeError("The loader's scheduler has stopped. Make a new loader.")
        if self._pins is not None:
            self._pinning.append(PinMemoryThread(self._pins, shared, scheduler.buffers.returns))
        while (errand := shared.starting.get()) is not None:
            errand.run()
        if shared.carried is not None:
            start.ledger.start_from(shared.carried)

    def _next(self, opened: bool = True) -> Any:
        shared, scheduler = self._shared, self._scheduler
        if shared.stopped:
            raise RuntimeError(STOPPED)
        counters = shared.start.counters
        ready = self._pinning[0].ready if self._pinning else shared.ready
        started = time.monotonic()
        while True:
            if self._settings.timeout is not None and ready.empty():
                shared.waiting_since = shared.waiting_since or time.monotonic()
                scheduler.waker.wake()
            elif self._settings.auto_workers:
                shared.waiting_since = started
            if type(entry := ready.get()) is Errand:
                entry.run()
            else:
                break
        shared.waiting_since = None
        waited_s = time.monotonic() - started
        counters.note_wait(waited_s)
        self._deferred.flush()
        if shared.stopped or entry is Signal.STOPPED:
            ready.put(Signal.STOPPED)  # the pinning thread, or another consumer, may be waiting for it too
            raise RuntimeError(STOPPED)
        if isinstance(entry, Exception):
            shared.has_raised = True
            try:
                raise entry
            finally:
                del entry  # or the error's traceback would hold the error, and with it the loader
        if not isinstance(entry, (Delivery, PinnedBatch, FailedBatch, LeftOut)):
            shared.is_loaded = True  # the scheduler may not have said so yet
            raise StopIteration
        self._count(entry.receipt, type(entry) is not LeftOut)
        batch, counters.latest = entry, entry.number
        if isinstance(entry, PinnedBatch):
            batch = self._pinning[0].hand_over(entry)
            counters.bytes += entry.nbytes * opened
        elif opened and isinstance(entry, Delivery):
            try:
                batch = entry.open(scheduler.buffers.returns)
                counters.bytes += entry.nbytes
            except Exception as error:  # the leaves that are no arrays are collated only now
                batch = FailedBatch(with_text_of_traceback(error), entry.number)
        shared.taken.append(waited_s)
        scheduler.waker.wake()
        if type(batch) is FailedBatch and not self._plan.survives_errors:
            raise batch.take()
        return batch

    def end(self, wait: bool) -> Exception | None:
        if not hasattr(self, "_shared"):
            return None
        shared, thread, pinning = self._shared, self._scheduler.thread, next(iter(self._pinning), None)
        shared.is_aborted, shared.stopped = shared.is_aborted or not wait, True
        may_release = self._leave_pinned_memory()
        if pinning is not None:
            pinning.stop()
        if shared.is_followed:  # the scheduler has moved on
            abandon(shared.ready)
        self._scheduler.waker.wake()
        # The cycle collector can end an epoch from any thread, and none may wait for itself.
        if not wait or threading.current_thread() in (thread, pinning and pinning.thread):
            return None
        # Lanes that stay may take long over the batches that they have begun. The next epoch waits for that.
        stay = self._settings.keeps_workers and not (self._plan.interchangeable or shared.is_last)
        may_be_loading = stay and not (shared.is_loaded or shared.is_aborted)
        while thread.is_alive() and not shared.released.wait(_BREAK_WAIT_S):
            if may_be_loading or any(worker.is_stopped for worker in self._scheduler.pool.living):
                return None
        if pinning is not None and self._pins is not None:
            pinning.thread.join()
            if may_release and self._settings.between_epochs != "keep":
                self._pins.blocks.release()
        error, shared.release_error = shared.release_error, None
        return error

    def prepare_to_close(self) -> None:
        if hasattr(self, "_shared"):
            self._shared.is_last = True

    def _stop(self) -> None:
        _close(self._scheduler, self._pinning)
        self._finalizer.cancel()

    def workers(self) -> list[WorkerHandle]:
        return self._scheduler.pool.workers.copy()

    def stats(self) -> Stats:
        nbytes, batches = self._scheduler.in_flight
        pids = tuple(worker.pid for worker in self.workers() if worker.alive)
        return Stats(None, pids, 0, self._scheduler.prefetch.size, nbytes, batches)


def _close(scheduler: SchedulerThread, pinning: deque[PinMemoryThread]) -> None:
    scheduler.closing.set()
    for one in pinning:
        one.stop()
    scheduler.waker.wake()
    if scheduler.thread.ident is None:  # its start did not come so far
        scheduler.pool.close()
        scheduler.waker.close()
        scheduler.thread = threading.Thread()  # one that has never run keeps its target, in a cycle
    elif threading.current_thread() is not scheduler.thread:
        for thread in (scheduler.thread, *(one.thread for one in pinning)):
            if thread is not threading.current_thread():
                thread.join()
        scheduler.waker.close()
