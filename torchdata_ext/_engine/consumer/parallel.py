"""The consumer's side of a plan that has workers."""

from __future__ import annotations

import multiprocessing.util
import threading
import time
from collections import deque
from typing import Any

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.pinning import PinMemoryThread, Pinned
from torchdata_ext._engine.coordinator.shared_epoch import LOOK_AT_NOTICES, Run
from torchdata_ext._engine.coordinator.thread import SchedulerThread
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import FailedBatch, with_text_of_traceback
from torchdata_ext._engine.processes.handle import Link
from torchdata_ext._engine.processes.pool import STOP_GRACE_S
from torchdata_ext._engine.replay import DeliveredDigests
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._plan.plan import Plan
from torchdata_ext._rng.seeding import Epoch
from torchdata_ext._transport.delivery import Delivery

STOPPED = (
    "This epoch was ended early, by an error, an interrupt, finalize_iteration() or shutdown(). "
    "Call iter(loader) for a new one."
)


class ParallelRunner:
    def __init__(
        self, plan: Plan, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> None:
        self._plan, self._settings, self._deferred, self._device = plan, settings, deferred, device
        self._pump = SchedulerThread(plan, settings, deferred, copies=2 if device else 1)
        self._pinners: deque[PinMemoryThread] = deque(maxlen=1)  # the latest epoch's
        # Unlike atexit's, this runs before multiprocessing ends its children, and also in a child.
        self.close = multiprocessing.util.Finalize(self, _close, (self._pump, self._pinners), exitpriority=10)
        self._run: Run | None = None
        self._discard, self._delivered = 0, DeliveredDigests()

    def begin(
        self,
        epoch: Epoch,
        skip: int,
        supply: SamplerFeed | None,
        counters: EpochCounters,
        delivered: DeliveredDigests,
    ) -> None:
        settings, pump, pooled = self._settings, self._pump, self._plan.tail is not None
        limit = settings.growth_limit_bytes(self._plan.caches)
        run = Run(
            epoch, skip if pooled else 0, supply, counters, settings.budget_bytes(), limit, delivered.expected
        )
        self._discard, self._delivered = 0 if pooled else skip, delivered
        if supply is not None:
            supply.wake = pump.waker.wake
        counters.budget_bytes = run.budget_bytes
        pump.runs.append(run)
        self._run = run
        pump.waker.wake()
        if not pump.thread.is_alive():
            raise RuntimeError("The loader's scheduler has stopped. Make a new loader.")
        if self._device is not None:
            self._pinners.append(PinMemoryThread(self._device, run, pump.pool.returns))
        run.started.wait()

    def next(self) -> Any:
        if self._discard:
            self._delivered.start_replay()
            try:
                while self._discard:
                    self._discard -= 1
                    self._take(opened=False)
            except StopIteration:
                self._discard = 0
                self._delivered.check_replay(self._deferred)
                raise
            self._delivered.check_replay(self._deferred)
        return self._take(opened=True)

    def _take(self, opened: bool) -> Any:
        run, pump = self._run, self._pump
        if run is None or run.stopped:
            raise RuntimeError(STOPPED)
        ready = self._pinners[0].ready if self._pinners else run.ready
        started = time.monotonic()
        if self._settings.timeout is not None and ready.empty():
            run.waiting_since = started
            pump.waker.wake()
        while (entry := ready.get()) is LOOK_AT_NOTICES:
            self._deferred.flush()
        run.waiting_since = None
        waited_s = time.monotonic() - started
        run.counters.note_wait(waited_s)
        self._deferred.flush()
        if run.stopped or entry is None:
            ready.put(None)  # for the thread that it was meant for
            raise RuntimeError(STOPPED)
        if isinstance(entry, Exception):
            try:
                raise entry
            finally:
                del entry  # or the error's traceback would hold the error, and with it the loader
        if not isinstance(entry, (Delivery, Pinned, FailedBatch)):
            raise StopIteration
        (self._delivered.note_head if self._plan.tail else self._delivered.note_shard)(entry.digest)
        batch, run.counters.latest = entry, entry.number
        if opened and not isinstance(entry, FailedBatch):
            try:
                batch = entry.open(pump.pool.returns) if isinstance(entry, Delivery) else entry.batch
                run.counters.bytes += entry.nbytes
            except Exception as error:  # the leaves that are no arrays are collated only now
                batch = FailedBatch(with_text_of_traceback(error), entry.number)
        run.taken.append(waited_s)
        pump.waker.wake()
        if type(batch) is FailedBatch and not self._plan.survives_errors:
            raise batch.error
        return batch

    def end(self, wait: bool) -> Exception | None:
        """Stop the epoch. Return what its release raised."""
        run, pinner = self._run, next(iter(self._pinners), None)
        if run is None:
            return None
        run.stopped = True
        self._pump.waker.wake()
        # The cycle collector can end an epoch from any thread.
        if not wait or threading.current_thread() in (self._pump.thread, pinner and pinner.thread):
            return None
        # Torch's workers may take long over the batches that they were given. The next epoch waits for that.
        limit_s = STOP_GRACE_S if self._plan.fetching else None
        if self._pump.thread.is_alive() and not run.released.wait(limit_s):
            return None
        if pinner is not None and self._device is not None:
            pinner.thread.join()
            if self._settings.between_epochs != "keep":
                self._device.release()
        error, run.release_error = run.release_error, None
        return error

    def worker_links(self) -> list[Link]:
        return self._pump.crew.links[: self._plan.workers]

    def gauges(self) -> dict[str, Any]:
        pump = self._pump
        nbytes, batches = pump.in_flight
        return {
            "worker_pids": tuple(link.pid for link in self.worker_links() if link.alive),
            "prefetch_batches": pump.window.size,
            "bytes_in_flight": nbytes,
            "batches_in_flight": batches,
        }


def _close(pump: SchedulerThread, pinners: deque[PinMemoryThread]) -> None:
    pump.closing.set()
    pump.waker.wake()
    if threading.current_thread() is not pump.thread:
        pump.thread.join()
        for pinner in pinners:
            if threading.current_thread() is not pinner.thread:
                pinner.thread.join()
        pump.waker.close()
