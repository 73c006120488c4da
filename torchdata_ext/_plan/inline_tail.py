"""A tail with no workers: the consumer's thread reads the order, loads samples and makes batches."""

import functools
import threading
from collections import deque
from typing import Any, NamedTuple, cast

from torchdata_ext._borrowing import Kept
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.order import Order, Taken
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
from torchdata_ext._state.ledger import NO_RECEIPT, Receipt
from torchdata_ext._streams.branch import Branch
from torchdata_ext._transport.measure import added_size


class OrderRunner(InlineRunner):
    """The base of those that read an order on the consumer's thread: a sampler's, or that of ``head``."""

    _reads_ahead = False

    def __init__(
        self,
        plan: PlanInterface,
        head: Branch | None,
        tail: Tail,
        settings: Settings,
        deferred: DeferredWarnings,
        device: Accelerator | None,
    ) -> None:
        """``head`` is None if it is cheap."""
        super().__init__(plan, head, settings, deferred, device)
        self._tail, streams = tail, self._streams
        self._head_order = (
            StreamOrder(streams.all[0], tail, self._reads_ahead) if streams else plan.local_order()
        )

    def _begin(self, start: EpochStart) -> None:
        ledger = start.ledger
        if self._streams is not None:
            in_batches = functools.partial(pipes.groups, size=self._tail.batch_size, drop_last=False)
            self._streams.begin(start.epoch, {0: ledger.head_place}, in_batches, not ledger.is_resumed)
        self._order, self._order_has_ended = cast(Order, self._head_order or start.sampler), False
        self._order.begin(start.epoch, ledger)

    def _without_batch(self, entry: Taken | None, number: int) -> tuple[Any, Receipt]:
        """For an exception in the place of an entry, and for the order's end."""
        if isinstance(entry, Exception):
            self._counters.latest = number
            return Raised(entry), NO_RECEIPT
        if entry is not None and entry.receipt is not None:
            return FAILED, entry.receipt
        if isinstance(self._order, StreamOrder) and self._order.failure is not None:
            return self._order.failure, NO_RECEIPT
        self._at_rest_in = threading.get_ident()
        raise StopIteration

    def take_states(self) -> None:
        if not self._reads_ahead:
            super().take_states()
        elif self._in_epoch and self._streams:  # only the snapshots that travel with its batches count
            head, ledger = self._streams.all[0], self._start.ledger
            ledger.unseen = head.results + head.ended - (ledger.now.batches + ledger.now.left_out)

    def _source_reading(self) -> Reading:
        return self._streams.read() if self._streams else self._order.reading()

    def _end(self, release: bool) -> None:
        super()._end(release)
        self._order.end(release)


class InlineTailRunner(OrderRunner):
    """Loads each batch when it is asked for. It has generators of its own, which it swaps in for that."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._runner = runner = TailRunner(self._tail, self._deferred.warn_once)
        self._own_map(runner.ordered_map)
        self._datasets = runner.datasets
        self._own_draws = PrivateRandomState(0) if self._plan.policy.seeds_globals else PrivateRng()

    def _begin(self, start: EpochStart) -> None:
        super()._begin(start)
        ledger = start.ledger
        with self._own_draws:
            self._runner.begin(start.epoch)
            saved = ledger.start.datasets.get(0) if ledger.is_resumed else None
            self._runner.load_datasets(saved, is_of_last_epoch=not ledger.skipped)

    def _make(self) -> tuple[Any, Receipt]:
        entry, number = self._order.take(), self._order.number
        if type(entry) is not m.Entry:
            return self._without_batch(entry, number)
        return self._batch(entry, number, self._runner.select(entry.items))

    def _work(self, entry: m.Entry, number: int) -> Work:
        items, others, tail = entry.items, [], self._tail
        length = len(items) if type(items) is list else tail.batch_size
        if tail.replaces_within_batch:
            others = list(map(pipes.copied, items))
            items = list(map(pipes.copied, others))
        return Work(items, tail.start_of(number, length), length, others)

    def _batch(
        self, entry: m.Entry, number: int, samples: list[Any] | Selection | Raised | None
    ) -> tuple[Any, Receipt]:
        """Without ``samples``, they are loaded now."""
        runner, self._counters.latest = self._runner, number
        try:
            if isinstance(samples, Raised):
                result, receipt = samples, entry.receipt
            elif samples is not None and not self._tail.collates_itself:  # none of the user's code is left
                result, receipt = self._join(entry, number, samples)
            else:
                with self._own_draws:
                    runner.begin_batch(number)
                    if runner.randomness.has_owned:
                        with Kept(runner.randomness.restore):
                            result, receipt = self._join(entry, number, samples)
                    else:
                        result, receipt = self._join(entry, number, samples)
        except StageError as error:
            result, receipt = Raised(error), entry.receipt
        if receipt.ended:
            return FAILED, receipt
        if (failures := runner.failures.take()) is not None:
            receipt = receipt._replace(failures=joined(receipt.failures, failures))
        if self._tail.stateful and (state := self._datasets.state(self._deferred.warn_once, paced=True)):
            receipt = receipt._replace(dataset=(0, state))
        return result, receipt

    def _join(
        self, entry: m.Entry, number: int, samples: list[Any] | Selection | None
    ) -> tuple[Any, Receipt]:
        runner = self._runner
        if samples is None:
            samples = list(runner.samples(self._work(entry, number)))
        elif isinstance(samples, Selection):
            return runner.transform(samples.batch(), number), entry.receipt
        receipt = self._order.receipt_of(entry)
        if self._tail.on_error != "raise":
            samples = [sample for sample in samples if sample is not FAILED]
        if receipt.ended or (entry.items and not samples):
            return FAILED, receipt
        return runner.join(samples, number), receipt

    def _account(self) -> None:
        super()._account()
        self._counters.local_parts["tail"] = Usage(self._runner.meter.read())

    @property
    def _has_release_hooks(self) -> bool:
        return super()._has_release_hooks or self._runner.hooks.has_release

    def _end(self, release: bool) -> None:
        super()._end(release)
        if release:
            with self._own_draws:
                self._runner.release()


class _Started(NamedTuple):
    """An entry that has been taken from the order, and is not handed over yet."""

    entry: Taken
    number: int
    length: int = 0  # the most samples that it has
    samples: Any = ()


class ConcurrentTailRunner(InlineTailRunner):
    """Under ``concurrency``, the next batches load while the consumer trains.

    Nothing swaps the global generators on another thread, so the caller's draws are never rewound.
    """

    _reads_ahead = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._depth = self._settings.fixed_prefetch() or self._plan.batches_for_all_workers + 1
        self._ahead: deque[_Started] = deque()
        self._sample_bytes = SizeEstimate()

    def _begin(self, start: EpochStart) -> None:
        if self._runner.scan.with_epochs:  # the last epoch's samples must not see this one's ``set_epoch``
            self._runner.ordered_map.join(STOP_GRACE_S)
        start.counters.budget_bytes = self._settings.budget_bytes(free_memory())
        super()._begin(start)

    def _bytes_in_flight(self, more_samples: int = 0) -> int:
        return (self._sample_bytes.value or 0) * (sum(one.length for one in self._ahead) + more_samples)

    def _has_room(self) -> bool:
        if not self._ahead:
            return True
        fits = self._bytes_in_flight(self._ahead[-1].length) <= self._counters.budget_bytes
        return fits and self._sample_bytes.value is not None and len(self._ahead) < self._depth

    def _read_ahead(self) -> None:
        """Keep as many batches started as ``concurrency`` needs, within the budget and the prefetch depth."""
        order, counters = self._order, self._counters
        while not self._order_has_ended and self._has_room() and (entry := order.take()) is not None:
            self._order_has_ended = isinstance(entry, m.Exhausted)
            if isinstance(entry, m.Entry):
                work = self._work(entry, order.number)
                waiter = Waiter.checking(functools.partial(self._deadline.check, batch=order.number))
                self._ahead.append(
                    _Started(entry, order.number, work.length, self._runner.samples(work, waiter))
                )
            elif isinstance(entry, Exception) or entry.receipt is not None:
                self._ahead.append(_Started(entry, order.number))
        counters.peak_batches_in_flight = max(counters.peak_batches_in_flight, len(self._ahead))
        counters.peak_bytes_in_flight = max(counters.peak_bytes_in_flight, self._bytes_in_flight())

    def _make(self) -> tuple[Any, Receipt]:
        self._runner.watch_draws()  # while the caller is in here, any draw is a sample's
        self._read_ahead()
        if not self._ahead:
            return self._without_batch(None, self._order.number)
        entry, number, _, coming = self._ahead[0]
        samples = self._await(coming)
        if isinstance(entry, m.Entry):
            return self._batch(entry, number, samples)
        return self._without_batch(entry, number)

    def _await(self, coming: Any) -> list[Any] | Raised:
        """The samples of the first batch that is in flight."""
        samples = []
        try:
            for sample in coming:
                samples.append(sample)
                if self._sample_bytes.value is None and sample is not FAILED:
                    self._sample_bytes.observe(added_size(sample, self._runner.scan.objects))
                    self._read_ahead()
        except StageError as error:
            coming.close()
            return Raised(error)
        finally:
            self._ahead.popleft()
            self._runner.check_draws()
        if loaded := [sample for sample in samples if sample is not FAILED]:
            self._sample_bytes.observe(added_size(loaded, self._runner.scan.objects) // len(loaded))
        self._read_ahead()
        return samples

    def stats(self) -> Stats:
        return Stats(None, (), 0, self._depth, self._bytes_in_flight(), len(self._ahead))

    def _stop_loading(self) -> None:
        super()._stop_loading()
        self._ahead.clear()
