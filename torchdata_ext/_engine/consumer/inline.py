"""A plan with no workers. Where the loader seeds, the caller's generators are left as they were."""

import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.runner import Runner
from torchdata_ext._engine.consumer.waiting import Deadline, let_calls_end
from torchdata_ext._engine.coordinator.shared_epoch import EpochStart
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import FailedBatch, raised_here
from torchdata_ext._engine.lane import END
from torchdata_ext._engine.ledger import NO_RECEIPT, LeftOut, Receipt, Record
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Usage
from torchdata_ext._engine.streams import Stream, Streams
from torchdata_ext._plan import pipes
from torchdata_ext._plan.parts import HeadProcess
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.tail import StageError
from torchdata_ext._rng.generators import PrivateRandomState, PrivateRng
from torchdata_ext._rng.seeding import Seeding
from torchdata_ext._stages.branch_runner import BranchRunner
from torchdata_ext._stages.failures import FAILED, LimitReached, joined
from torchdata_ext._stages.meter import Meter, Metered
from torchdata_ext._stages.tail_runner import TailRunner
from torchdata_ext._state.snapshots import Snapshot
from torchdata_ext._system import heap
from torchdata_ext._system.usage import ProcessCounters
from torchdata_ext._transport.items import all_ints

_ACCOUNT_EVERY = 16  # batches


def _retaken(
    stream: Callable[[Snapshot], Snapshot] | None,
    datasets: Callable[[], bytes | None] | None,
    carried: Record,
) -> Record:
    """Between epochs the objects are the caller's again, so a checkpoint asks them anew."""
    if stream and (place := carried.places.get(0)) and place.snapshot:
        carried = carried._replace(places={0: place._replace(snapshot=stream(place.snapshot))})
    return carried._replace(datasets={0: state}) if datasets and (state := datasets()) else carried


class InlineRunner(Runner):
    """Runs a plan on the consumer's thread, with generators of its own that it swaps in for each step."""

    _tail_runner: type[TailRunner] = TailRunner

    def __init__(
        self, plan: Plan, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> None:
        super().__init__(plan, settings, deferred, device)
        self._streams: Streams | None = None  # the user's code before the tail, if there is any
        self._cheap: BranchRunner | None = None
        self._deadline = deadline = Deadline(settings.timeout)  # only samples on other threads can miss it
        if plan.replica is not None:
            self._streams = Streams(plan.replica, plan.shards, deferred.warn_once, True, deadline.check)
        elif isinstance(plan.head, HeadProcess):
            self._streams = Streams(plan.head.branch, [0], deferred.warn_once, True, deadline.check)
        elif plan.head_branch is not None:
            self._cheap = BranchRunner(plan.head_branch)
        self._calls = self._streams.calls if self._streams else None
        if self._calls:
            weakref.finalize(self, self._calls.stop).atexit = False  # type: ignore[misc]
        self._tail = self._tail_runner(plan.tail) if plan.tail else None
        self._head = self._streams.all[0] if self._streams and self._tail else None
        is_ours = plan.policy.seeding.is_ours
        self._source_draws, self._tail_draws = (
            PrivateRandomState(0) if is_ours else PrivateRng() for _ in range(2)
        )
        self._as_torch = plan.policy.seeding is Seeding.TORCH
        self._items: Iterator[Any] = iter(())  # a cheap head's
        self._in_epoch = False
        self._at_rest_in: int | None = None  # the thread that has taken the latest batch, until it wants more

    def begin(self, start: EpochStart) -> None:
        super().begin(start)
        epoch, self._counters, ledger, self._sampler = start
        self._index, self._cpu_s, self._at_rest_in = ledger.skipped, 0.0, None
        size = self._tail.tail.batch_size if self._tail else 1
        if self._streams is not None:
            places = {0: ledger.head_place} if self._head else ledger.start.places
            group = functools.partial(pipes.groups, size=size, drop_last=False) if self._head else iter
            self._streams.begin(epoch, places, group, not ledger.is_resumed, ledger.before_replay)
        elif self._cheap is not None:
            with self._source_draws:
                self._items = self._cheap.begin(epoch, self._index * size)
        if self._tail is not None:
            with self._tail_draws:
                self._tail.begin(epoch)
                self._tail.load_datasets(
                    ledger.start.datasets.get(0) if ledger.is_resumed else None, not ledger.skipped
                )
        self._in_epoch = True

    def next(self) -> Any:
        try:
            return super().next()
        except BaseException:  # the engine gives no more of this epoch
            self._stop_loading()
            raise
        finally:
            self._deadline.clear()

    def _stop_loading(self) -> None:
        if self._calls:
            self._calls.stop()

    def _next(self, opened: bool = True) -> Any:
        started, cpu_before, self._at_rest_in = time.perf_counter(), time.thread_time(), None
        self._deadline.start()
        try:
            result, receipt = self._next_of_stream() if self._tail is None else self._next_of_tail(self._tail)
        except StageError as error:
            result, receipt = Raised(error), NO_RECEIPT
        self._deferred.flush()
        if type(result) is Raised and not self._plan.survives_errors:
            self._failed(raised_here(result.take()))
        self._count(receipt, result is not FAILED)
        if result is FAILED:
            return LeftOut(self._counters.latest, receipt)
        self._at_rest_in = threading.get_ident()
        if type(result) is Raised:
            return self._failed(raised_here(result.take(), self._as_torch))
        self._counters.note_wait(time.perf_counter() - started)
        self._cpu_s += time.thread_time() - cpu_before
        if self._counters.batches % _ACCOUNT_EVERY == 0:
            self._account()
        return self._device.pin(result) if self._device and opened else result

    def take_states(self) -> None:
        """Not from a signal's handler in the middle of a batch, and not from another thread."""
        if self._at_rest_in == threading.get_ident():
            streams = self._streams.all.items() if self._streams else ()
            snapshots = {shard: found for shard, stream in streams if (found := stream.snapshot_now())}
            state = self._tail and self._tail.datasets.state(self._deferred.warn_once)
            self._start.ledger.amend(snapshots, {0: state} if isinstance(state, bytes) else {})
            self._at_rest_in = None

    def _failed(self, error: BaseException) -> FailedBatch:
        if self._plan.survives_errors and isinstance(error, Exception):
            return FailedBatch(error, self._counters.latest)
        try:
            raise error
        finally:
            del error  # or the error's traceback would hold the error, and with it the loader

    def _next_of_stream(self) -> tuple[Any, Receipt]:
        if self._streams is None or (stream := self._streams.next_in_turn()) is None:
            raise StopIteration
        stream.catch_up()
        result, receipt = stream.make()
        return FAILED if result is END else result, receipt

    def _next_of_tail(self, runner: TailRunner) -> tuple[Any, Receipt]:
        head = self._head
        if head is not None and head.ended:
            raise StopIteration
        try:
            if head is not None:
                head.catch_up()
            result = self._next_batch(runner)
        except (StopIteration, LimitReached) as error:
            if head is None:
                self._at_rest_in = threading.get_ident()
                raise
            return FAILED, head.last_receipt(error)
        except StageError as error:
            result = Raised(error)
        receipt, failures = NO_RECEIPT, runner.take_failures()
        if head is not None:
            with head:
                receipt = head.receipt()
        state = runner.datasets.state(self._deferred.warn_once, paced=True)
        if failures or state:
            receipt = receipt._replace(
                failures=joined(receipt.failures, failures), dataset=(0, state) if state else None
            )
        return result, receipt

    def _head_items(self, head: Stream, count: int) -> Iterator[Any]:
        """Each is made only when the last has gone through the maps, since a source may reuse its memory."""
        for _ in range(count):
            with head:
                item = next(head.items, END)
            if item is END:
                return
            yield item

    def _next_batch(self, runner: TailRunner) -> Any:
        tail, count = runner.tail, runner.tail.batch_size
        items: Iterable[Any]
        if self._sampler is not None:
            while isinstance(group := self._sampler.take(), m.Gap):
                self._index += 1
            if not isinstance(group, (m.Group, Exception)):
                raise StopIteration
            if isinstance(group, Exception):
                self._counters.latest, self._index = self._index, self._index + 1
                return Raised(group)
            items, count = group.items, len(group.items)
        elif self._head is not None:
            items = self._head_items(self._head, count)
        else:  # they are copied, as they would be on their way to a worker
            items = list(itertools.islice(self._items, count))
            items = items if all_ints(items) else list(map(pipes.copied, items))
            if len(items) < (count if tail.drop_last else 1):
                raise StopIteration
        others = list(map(pipes.copied, items)) if tail.replaces_within_batch else []
        items = list(map(pipes.copied, others)) if others else items
        self._counters.latest, self._index = self._index, self._index + 1
        if (selection := runner.select(items)) is not None and tail.only_joins:
            return selection.batch()
        with self._tail_draws:
            try:
                runner.begin_batch(self._counters.latest)
                if selection is not None:
                    return runner.transform(selection.batch(), self._counters.latest)
                samples = list(
                    runner.samples(items, tail.start_of(self._counters.latest, count), count, others)
                )
                if count and len(samples) < (count if tail.drop_last else 1):
                    raise StopIteration
                if tail.on_error != "raise":
                    samples = [sample for sample in samples if sample is not FAILED]
                return runner.join(samples, self._counters.latest) if samples or not count else FAILED
            finally:
                runner.randomness.restore()

    def _account(self) -> None:
        if self._cheap is not None:
            self._cheap.look_at_buffers()
        meter: Metered = self._streams or (self._cheap.meter if self._cheap else Meter())
        parts, counters = self._counters.local_parts, ProcessCounters(self._cpu_s)
        parts["source"] = Usage(meter.read(), self._counters.wait_seconds, counters=counters)
        if self._tail is not None:
            parts["tail"] = Usage(self._tail.meter.read())

    def _end_calls(self, wait: bool) -> bool:
        """Say whether no sample is loading on another thread any more."""
        if not (self._streams and self._calls and (pool := self._calls.pool)):
            return True
        has_hooks = any(stream.runner.has_release_hooks for stream in self._streams.all.values())
        have_ended = let_calls_end(pool, has_hooks, wait)
        self._cpu_s += pool.cpu_s
        return have_ended

    def end(self, wait: bool) -> Exception | None:
        if not self._in_epoch:
            return None
        self.take_states()  # a checkpoint may follow a ``break``
        stream = self._streams.all[0].retaken if self._streams and not self._plan.num_shards else None
        tail = self._tail
        datasets = functools.partial(tail.datasets.state, self._deferred.warn_once) if tail else None
        self._start.ledger.retake = functools.partial(_retaken, stream, datasets)
        self._in_epoch, self._items, self._at_rest_in = False, iter(()), None
        is_idle = self._end_calls(wait)  # if not, a hook could take something away from a running call
        self._account()
        keep = self._settings.between_epochs == "keep"
        try:
            if self._streams is not None:
                self._streams.end(release=is_idle and not keep)
            elif self._cheap is not None:
                with self._source_draws:
                    self._cheap.end(release=not keep)
            if self._tail is not None and is_idle and not keep:
                with self._tail_draws:
                    self._tail.release()
        except Exception as error:
            return error
        if not keep:
            heap.trim_after(self._cpu_s)
            if self._device is not None:
                self._device.release()
        return None
