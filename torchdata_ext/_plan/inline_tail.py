"""A tail with no workers: the consumer's thread reads the order, loads samples and makes batches in ``next``.

Under ``concurrency`` the next batches load while the consumer trains. Nothing swaps the global generators on
another thread, so the caller's draws are never rewound.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from torchdata_ext._borrowing import Kept
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.order import Order
from torchdata_ext._engine.plan_interface import EpochStart, PlanInterface
from torchdata_ext._engine.processes.pool import STOP_GRACE_S
from torchdata_ext._engine.scheduling.budget import SizeEstimate
from torchdata_ext._engine.settings import Settings, free_memory
from torchdata_ext._pipes import pipes
from torchdata_ext._plan.head_orders import StreamOrder
from torchdata_ext._plan.inline import InlineRunner
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Stats, Usage
from torchdata_ext._rng.generators import PrivateRandomState, PrivateRng
from torchdata_ext._samples.meter import Reading
from torchdata_ext._samples.ordered_map import Waiter, Work
from torchdata_ext._samples.stages import StageError
from torchdata_ext._samples.tables import Selection
from torchdata_ext._samples.tail import Tail
from torchdata_ext._samples.tail_runner import TailRunner
from torchdata_ext._state.failures import FAILED, joined
from torchdata_ext._state.ledger import NO_RECEIPT, Delivered, Receipt
from torchdata_ext._streams.branch import Branch
from torchdata_ext._transport.measure import added_size


class _Started(NamedTuple):
    """An entry that has been taken from the order, and is not handed over yet."""

    number: int
    entry: m.Entry | m.Exhausted | Raised
    length: int = 0  # the most samples that it has
    content: Any = None  # its ``Samples``, or a ``Selection`` of rows


def _with_datasets_of_now(
    retake_stream: Callable[[Delivered], Delivered], state_of: Callable[[], bytes | None], carried: Delivered
) -> Delivered:
    carried, state = retake_stream(carried), state_of()
    return carried._replace(datasets={0: state}) if state else carried


class InlineTailRunner(InlineRunner):
    """Has generators of its own, which it swaps in for each batch."""

    def __init__(
        self,
        plan: PlanInterface,
        head: Branch | None,
        tail: Tail,
        settings: Settings,
        deferred: DeferredWarnings,
        device: Accelerator | None,
    ) -> None:
        super().__init__(plan, None if head is None or head.is_cheap else head, settings, deferred, device)
        self._reads_ahead = ahead = tail.concurrency is not None
        streams = self._streams
        self._head_order = StreamOrder(streams.all[0], tail, ahead) if streams else plan.local_order()
        self._tail, self._runner = tail, TailRunner(tail, deferred.warn_once)
        self._own_map(self._runner.ordered_map)
        self._own_draws = PrivateRandomState(0) if plan.policy.seeds_globals else PrivateRng()
        self._depth = settings.fixed_prefetch() or plan.batches_for_all_workers + 1
        self._ahead: deque[_Started] = deque()
        self._sample_bytes = SizeEstimate()

    def _begin(self, start: EpochStart) -> None:
        runner, ledger = self._runner, start.ledger
        if runner.scan.with_epochs:  # the last epoch's samples must not see this one's ``set_epoch``
            runner.ordered_map.join(STOP_GRACE_S)
        if self._reads_ahead:
            start.counters.budget_bytes = self._settings.budget_bytes(free_memory())
        in_batches = functools.partial(pipes.groups, size=self._tail.batch_size, drop_last=False)
        self._begin_streams(start, {0: ledger.head_place}, in_batches)
        self._order, self._order_has_ended = cast(Order, self._head_order or start.sampler), False
        self._order.begin(start.epoch, ledger)
        with self._own_draws:
            runner.begin(start.epoch)
            saved = ledger.start.datasets.get(0) if ledger.is_resumed else None
            runner.load_datasets(saved, is_of_last_epoch=not ledger.skipped)

    # ---- starting batches

    def _start_next(self) -> _Started | None:
        """None if the order has no entry now."""
        entry, number, tail = self._order.take(), self._order.number, self._tail
        if isinstance(entry, m.Entry):
            items = entry.items
            length = len(items) if type(items) is list else tail.batch_size
            if (selection := self._runner.select(items)) is not None:
                return _Started(number, entry, length, selection)
            others = []
            if tail.replaces_within_batch:
                others = list(map(pipes.copied, items))
                items = list(map(pipes.copied, others))
            work = Work(items, tail.start_of(number, length), length, others)
            waiter = self._waiter_for(number) if self._reads_ahead else None
            return _Started(number, entry, length, self._runner.samples(work, waiter))
        if isinstance(entry, Exception):
            return _Started(number, Raised(entry))
        self._order_has_ended = entry is not None
        return _Started(number, entry) if entry is not None and entry.receipt is not None else None

    def _waiter_for(self, number: int) -> Waiter:
        return Waiter.checking(functools.partial(self._deadline.check, batch=number))

    def _bytes_in_flight(self, more_samples: int = 0) -> int:
        return (self._sample_bytes.value or 0) * (sum(one.length for one in self._ahead) + more_samples)

    def _has_room(self) -> bool:
        if not self._ahead:
            return True
        fits = self._bytes_in_flight(self._ahead[-1].length) <= self._counters.budget_bytes
        return fits and self._sample_bytes.value is not None and len(self._ahead) < self._depth

    def _read_ahead(self) -> None:
        """Keep as many batches started as ``concurrency`` needs, within the budget and the prefetch depth."""
        while not self._order_has_ended and self._has_room() and (batch := self._start_next()) is not None:
            self._ahead.append(batch)
        counters = self._counters
        counters.peak_batches_in_flight = max(counters.peak_batches_in_flight, len(self._ahead))
        counters.peak_bytes_in_flight = max(counters.peak_bytes_in_flight, self._bytes_in_flight())

    # ---- making one

    def _make(self) -> tuple[Any, Receipt]:
        batch, samples = self._await_first() if self._reads_ahead else (self._start_next(), None)
        if batch is None:
            self._at_rest_in = threading.get_ident()
            raise StopIteration
        entry = batch.entry
        if isinstance(entry, m.Exhausted):
            return FAILED, entry.receipt or NO_RECEIPT
        self._counters.latest = batch.number
        if isinstance(entry, Raised):
            return entry, NO_RECEIPT
        try:
            result, receipt = (
                (samples, entry.receipt) if type(samples) is Raised else self._join(batch, entry, samples)
            )
        except StageError as error:
            result, receipt = Raised(error), entry.receipt
        if receipt.ended:
            return FAILED, receipt
        if (failures := self._runner.failures.take()) is not None:
            receipt = receipt._replace(failures=joined(receipt.failures, failures))
        if state := self._runner.datasets.state(self._deferred.warn_once, paced=True):
            receipt = receipt._replace(dataset=(0, state))
        return result, receipt

    def _await_first(self) -> tuple[_Started | None, list[Any] | Raised | None]:
        """The first batch that is in flight, and its samples."""
        self._runner.watch_draws()  # while the caller is in here, any draw is a sample's
        self._read_ahead()
        if not self._ahead:
            return None, None
        batch, samples = self._ahead[0], []
        try:
            for sample in batch.content or ():
                samples.append(sample)
                if self._sample_bytes.value is None and sample is not FAILED:
                    self._sample_bytes.observe(added_size(sample, self._runner.scan.objects))
                    self._read_ahead()
        except StageError as error:
            batch.content.close()
            return batch, Raised(error)
        finally:
            self._ahead.popleft()
            self._runner.check_draws()
        if loaded := [sample for sample in samples if sample is not FAILED]:
            self._sample_bytes.observe(added_size(loaded, self._runner.scan.objects) // len(loaded))
        self._read_ahead()
        return batch, samples

    def _join(self, batch: _Started, entry: m.Entry, samples: Any) -> tuple[Any, Receipt]:
        """Make the batch. Without ``samples``, they are loaded now."""
        runner, tail, is_selection = self._runner, self._tail, type(batch.content) is Selection
        if is_selection and tail.only_joins:
            return batch.content.batch(), entry.receipt
        runs_users_code = samples is None or tail.collates_itself
        with self._own_draws if runs_users_code else contextlib.nullcontext():
            if runner.randomness.has_owned:
                with Kept(runner.randomness.restore):
                    return self._load_and_join(batch, entry, samples)
            return self._load_and_join(batch, entry, samples)

    def _load_and_join(self, batch: _Started, entry: m.Entry, samples: Any) -> tuple[Any, Receipt]:
        runner = self._runner
        runner.begin_batch(batch.number)
        if type(batch.content) is Selection:
            return runner.transform(batch.content.batch(), batch.number), entry.receipt
        samples = list(batch.content) if samples is None else samples
        receipt = self._order.receipt_of(entry)
        if self._tail.on_error != "raise":
            samples = [sample for sample in samples if sample is not FAILED]
        if receipt.ended or (batch.length and not samples):
            return FAILED, receipt
        return runner.join(samples, batch.number), receipt

    # ---- states, counts and the end

    def take_states(self) -> None:
        if (
            not self._reads_ahead
        ):  # if the head is ahead, only the snapshots that travel with its batches count
            super().take_states()

    def _dataset_states(self) -> dict[int, bytes]:
        state = self._runner.datasets.state(self._deferred.warn_once)
        return {} if state is None else {0: state}

    def _retaker(self) -> Callable[[Delivered], Delivered]:
        state_of = functools.partial(self._runner.datasets.state, self._deferred.warn_once)
        return functools.partial(_with_datasets_of_now, super()._retaker(), state_of)

    def _account(self) -> None:
        super()._account()
        self._counters.local_parts["tail"] = Usage(self._runner.meter.read())

    def _source_reading(self) -> Reading:
        return self._streams.read() if self._streams else self._order.reading()

    def stats(self) -> Stats:
        if not self._reads_ahead:
            return Stats()
        return Stats(None, (), 0, self._depth, self._bytes_in_flight(), len(self._ahead))

    def _stop_loading(self) -> None:
        super()._stop_loading()
        self._ahead.clear()

    @property
    def _has_release_hooks(self) -> bool:
        return super()._has_release_hooks or self._runner.hooks.has_release

    def _end(self, release: bool) -> None:
        super()._end(release)
        self._order.end(release)
        if release:
            with self._own_draws:
                self._runner.release()
