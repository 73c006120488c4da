"""A tail with no workers, under ``concurrency``: the next batches load while the consumer trains.

The consumer's thread reads the head, starts samples and makes batches, all within ``next``. Nothing swaps
the global generators on another thread, so the caller's draws are never rewound.
"""

import contextlib
import dataclasses
import itertools
import weakref
from collections import deque
from typing import Any

from torchdata_ext._calls.pool import Call, Sleeper
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.inline import InlineRunner
from torchdata_ext._engine.consumer.waiting import let_calls_end
from torchdata_ext._engine.coordinator.shared_epoch import EpochStart
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import CannotPool, WorkerError
from torchdata_ext._engine.ledger import NO_RECEIPT, Receipt
from torchdata_ext._engine.processes.pool import STOP_GRACE_S
from torchdata_ext._engine.scheduling.budget import SizeEstimate
from torchdata_ext._engine.settings import Settings, free_memory
from torchdata_ext._engine.stats import Stats
from torchdata_ext._plan import pipes
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.tail import StageError, describe_item
from torchdata_ext._stages.concurrent.inputs import holds_a_file
from torchdata_ext._stages.concurrent.tail_runner import ConcurrentTailRunner
from torchdata_ext._stages.failures import FAILED, LimitReached, joined
from torchdata_ext._stages.tail_runner import TailRunner
from torchdata_ext._transport.measure import added_size

_HOLDS_A_FILE = (
    "concurrency cannot read ahead of item {}, which holds an open file. Give the map paths or bytes, and "
    "open each file inside it."
)


def _detached(item: Any) -> Any:
    """A copy, as on the way to a worker, since a source may reuse an item's memory for the next."""
    if holds_a_file(item):
        raise CannotPool(_HOLDS_A_FILE.format(describe_item(item)))
    return pipes.copied(item)


@dataclasses.dataclass
class _Batch:
    """A batch that has been read from the head, and is not handed over yet."""

    index: int
    items: list[Any]
    receipt: Receipt = NO_RECEIPT  # the head's, as it was just after these items
    error: Raised | None = None  # the head's, in their place
    calls: deque[Call] = dataclasses.field(default_factory=deque)


class ConcurrentInlineRunner(InlineRunner):
    """Keeps as many batches started as ``concurrency`` needs, within the budget and the prefetch depth."""

    _tail_runner = ConcurrentTailRunner
    _tail: ConcurrentTailRunner

    def __init__(
        self, plan: Plan, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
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
        self._head_has_ended = bool(self._head and self._head.ended)

    def take_states(self) -> None:
        """The head is ahead of the consumer, so only the snapshots that travel with its batches count."""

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
        batch = (
            self._read_sampler()
            if self._sampler
            else self._read_stream()
            if self._head
            else self._read_cheap()
        )
        self._index += batch is not None
        return batch

    def _read_sampler(self) -> _Batch | None:
        assert self._sampler is not None
        while isinstance(group := self._sampler.take(), m.Gap):
            self._index += 1
        if group is None or isinstance(group, m.Exhausted):
            self._head_has_ended = group is not None
            return None
        if isinstance(group, Exception):
            return _Batch(self._index, [], error=Raised(group))
        return _Batch(self._index, group.items)

    def _is_a_batch(self, items: list[Any]) -> bool:
        return len(items) >= (self._tail.tail.batch_size if self._tail.tail.drop_last else 1)

    def _read_cheap(self) -> _Batch | None:
        items = list(map(pipes.copied, itertools.islice(self._items, self._tail.tail.batch_size)))
        self._head_has_ended = not self._is_a_batch(items)
        return None if self._head_has_ended else _Batch(self._index, items)

    def _read_stream(self) -> _Batch:
        head, self._head_has_ended = self._head, True
        assert head is not None
        try:
            head.catch_up()
            items = list(map(_detached, self._head_items(head, self._tail.tail.batch_size)))
        except LimitReached as error:
            return _Batch(self._index, [], head.last_receipt(error))
        except WorkerError:
            raise
        except Exception as error:
            return _Batch(self._index, [], error=Raised(error))
        if not self._is_a_batch(items):
            return _Batch(self._index, [], head.last_receipt(StopIteration()))
        self._head_has_ended = False
        with head:
            return _Batch(self._index, items, head.receipt())

    # ---- taking one

    def _next_of_tail(self, runner: TailRunner) -> tuple[Any, Receipt]:
        self._tail.draws.start()  # while the caller is in here, any draw is a sample's
        self._fill()
        if not self._ahead:
            raise StopIteration
        receipt = self._ahead[0].receipt
        if receipt.ended:
            self._ahead.clear()
            return FAILED, receipt
        try:
            result = self._next_batch(runner)
        except StageError as error:
            result = Raised(error)
        return result, receipt._replace(failures=joined(receipt.failures, runner.take_failures()))

    def _next_batch(self, runner: TailRunner) -> Any:
        batch, draws = self._ahead[0], self._tail.draws
        self._counters.latest = batch.index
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
        samples: list[Any] = []
        sleeper = Sleeper()

        def sleep() -> None:
            self._deadline.check(batch.items[len(samples)], batch.index)
            sleeper.nap()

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
        super()._stop_loading()
        self._tail.stop()
        self._ahead.clear()

    def _end_calls(self, wait: bool) -> bool:
        self._stop_loading()
        if (pool := self._tail.pool) is None:
            return super()._end_calls(wait)
        have_ended = let_calls_end(pool, self._tail.has_release_hooks, wait)
        self._cpu_s += pool.cpu_s
        return super()._end_calls(wait) and have_ended

    def stats(self) -> Stats:
        return Stats(None, (), 0, self._depth, self._bytes_in_flight(), len(self._ahead))
