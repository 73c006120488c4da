"""A pooled plan with no workers, under ``concurrency``: the next batches load while the consumer trains.

The consumer's thread reads the head, starts samples and makes batches, all within ``next``. Nothing swaps
the global generators on another thread, so the caller's draws are never rewound.
"""

import contextlib
import dataclasses
import itertools
import time
import weakref
from collections import deque
from typing import Any

from torchdata_ext._calls.pool import Call, Sleeper
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.inline import InlineRunner
from torchdata_ext._engine.coordinator.shared_epoch import EpochStart
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.ledger import NO_RECEIPT, Receipt
from torchdata_ext._engine.processes.pool import STOP_GRACE_S
from torchdata_ext._engine.scheduling.budget import SizeEstimate
from torchdata_ext._engine.settings import Settings, free_memory
from torchdata_ext._engine.stats import Stats
from torchdata_ext._plan import pipes
from torchdata_ext._plan.plan import PooledPlan
from torchdata_ext._plan.tail import describe_item
from torchdata_ext._stages.concurrent_tail import ConcurrentTailRunner
from torchdata_ext._stages.failures import FAILED, joined
from torchdata_ext._stages.tail_runner import TailRunner
from torchdata_ext._transport.measure import added_size

_BRIEF_S = 0.5  # that an epoch's end waits for running calls, if no hook needs them to have ended


@dataclasses.dataclass
class _Batch:
    """A batch that has been read from the head, and is not handed over yet."""

    index: int
    items: list[Any]
    receipt: Receipt  # the head's, as it was just after these items
    error: Raised | None = None  # the head's, in their place
    calls: deque[Call] = dataclasses.field(default_factory=deque)


class ConcurrentInlineRunner(InlineRunner):
    """Keeps as many batches started as ``concurrency`` needs, within the budget and the prefetch depth."""

    _tail_runner = ConcurrentTailRunner
    _tail: ConcurrentTailRunner

    def __init__(
        self, plan: PooledPlan, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> None:
        super().__init__(plan, settings, deferred, device)
        self._depth = settings.fixed_prefetch() or plan.batches_for_all_workers + 1
        self._ahead: deque[_Batch] = deque()
        self._sample_bytes = SizeEstimate()
        weakref.finalize(self, self._tail.stop).atexit = False  # type: ignore[misc]

    def begin(self, start: EpochStart) -> None:
        if self._tail.pool is not None and self._tail.scan.with_epochs:
            self._tail.pool.join(STOP_GRACE_S)
        super().begin(start)
        self._counters.budget_bytes = self._settings.budget_bytes(free_memory())
        self._head_has_ended, self._head_receipt = False, NO_RECEIPT

    def _next(self, opened: bool = True) -> Any:
        try:
            return super()._next(opened)
        except BaseException:  # the engine gives no more of this epoch
            self._stop_loading()
            raise

    def _receipt(self) -> Receipt:
        failures = joined(self._head_receipt.failures, self._tail.take_failures())
        return self._head_receipt._replace(failures=failures)

    # ---- starting batches

    def _bytes_in_flight(self, more_samples: int = 0) -> int:
        return (self._sample_bytes.value or 0) * (sum(len(one.items) for one in self._ahead) + more_samples)

    def _has_room(self) -> bool:
        if not self._ahead:
            return True
        fits = self._bytes_in_flight(len(self._ahead[-1].items)) <= self._counters.budget_bytes
        return fits and self._sample_bytes.value is not None and len(self._ahead) < self._depth

    def _fill(self) -> None:
        tail, counters = self._tail.tail, self._counters
        while not self._head_has_ended and self._has_room() and (batch := self._read()) is not None:
            others = list(map(pipes.copied, batch.items)) if tail.replaces_within_batch else []
            batch.calls = self._tail.start(batch.items, tail.start_of(batch.index, len(batch.items)), others)
            self._ahead.append(batch)
        counters.peak_batches_in_flight = max(counters.peak_batches_in_flight, len(self._ahead))
        counters.peak_bytes_in_flight = max(counters.peak_bytes_in_flight, self._bytes_in_flight())

    def _read(self) -> _Batch | None:
        """The head's next batch, or None if it has none now."""
        tail, items, error = self._tail.tail, [], None
        if self._sampler is not None:
            while isinstance(group := self._sampler.take(), m.Group) and not group.items:
                self._index += 1
            if group is None or isinstance(group, m.Exhausted):
                self._head_has_ended = group is not None
                return None
            items, error = ([], Raised(group)) if isinstance(group, Exception) else (group.items, None)
        else:
            source = self._head_items(tail.batch_size) if self._runs_user_code else self._results
            try:  # each is copied at once, as on its way to a worker, since a source may reuse its memory
                items = list(map(pipes.copied, itertools.islice(source, tail.batch_size)))
            except Exception as raised:
                error = Raised(raised)
            self._head_has_ended = len(items) < tail.batch_size
            if error is None and len(items) < (tail.batch_size if tail.drop_last else 1):
                return None
        self._index += 1
        return _Batch(
            self._index - 1, items, Receipt(self._results.value if self._runs_user_code else 0), error
        )

    # ---- taking one

    def _next_batch(self, runner: TailRunner) -> Any:
        draws = self._tail.draws
        draws.start()  # while the caller is in here, any draw is a sample's
        self._fill()
        if not self._ahead:
            raise StopIteration
        batch = self._ahead[0]
        self._counters.latest, self._head_receipt = batch.index, batch.receipt
        try:
            samples = self._samples_of(batch)
        finally:
            self._ahead.popleft()
            for call in batch.calls:
                call.drop()
            draws.look()
        self._fill()
        if draws.warning:
            self._deferred.warn_once("draws", draws.warning)
            self._deferred.flush()
        if batch.error or not samples:
            return batch.error or FAILED
        with (
            contextlib.nullcontext()
            if runner.tail.only_joins or not runner.tail.batcher
            else self._tail_draws
        ):
            try:
                return runner.join(samples, batch.index)
            finally:
                runner.randomness.restore()

    def _samples_of(self, batch: _Batch) -> list[Any]:
        timeout, sleeper = self._settings.timeout, Sleeper()
        deadline = time.monotonic() + (timeout or float("inf"))
        samples: list[Any] = []

        def sleep() -> None:
            if (left_s := deadline - time.monotonic()) <= 0:
                item = describe_item(batch.items[len(samples)])
                raise WorkerError(
                    f"No batch came within timeout={timeout:g} s. Fix the item, or raise timeout.\n"
                    f"The calling process was loading item {item} of batch {batch.index}."
                )
            sleeper.nap(left_s)

        for sample in self._tail.take(batch.calls, sleep, sleeper.wake):
            samples.append(sample)
            if self._sample_bytes.value is None and sample is not FAILED:
                self._sample_bytes.observe(added_size(sample, self._tail.scan.objects))
                self._fill()
        samples = [sample for sample in samples if sample is not FAILED]
        if samples:
            self._sample_bytes.observe(added_size(samples, self._tail.scan.objects) // len(samples))
        return samples

    # ---- the end

    def _stop_loading(self) -> None:
        self._tail.stop()
        self._ahead.clear()

    def end(self, wait: bool) -> Exception | None:
        pool = self._tail.pool
        self._stop_loading()
        if pool is not None and self._results is not None:
            patient = not pool.busy or self._tail.has_release_hooks
            pool.join((STOP_GRACE_S if patient else _BRIEF_S) if wait else 0.0)
            self._cpu_s += pool.cpu_s
        return super().end(wait)

    def stats(self) -> Stats:
        return Stats(None, (), 0, self._depth, self._bytes_in_flight(), len(self._ahead))
