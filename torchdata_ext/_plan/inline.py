"""A plan with no workers, on the consumer's thread. Where the loader seeds, the caller's generators stay."""

import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.runner import Runner
from torchdata_ext._engine.errors import FailedBatch, WorkerError
from torchdata_ext._engine.plan_interface import EpochStart, PlanInterface
from torchdata_ext._engine.processes.pool import STOP_GRACE_S
from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan.inline_watch import InlineWatch
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._samples.dataset_states import DatasetStates
from torchdata_ext._samples.meter import Reading
from torchdata_ext._samples.ordered_map import OrderedMap
from torchdata_ext._samples.stages import StageError, raised_here
from torchdata_ext._state.cursor import END, Warn
from torchdata_ext._state.failures import FAILED, describe_item
from torchdata_ext._state.ledger import NO_RECEIPT, Delivered, LeftOut, Receipt
from torchdata_ext._state.snapshots import Snapshot
from torchdata_ext._streams.branch import Branch
from torchdata_ext._streams.streams import Streams
from torchdata_ext._system import heap

_ACCOUNT_EVERY = 16  # batches
_ACCOUNT_FROM_S = 0.01  # and after each that takes so long
_BRIEF_S = 0.5  # that an epoch's end waits for running calls, if no hook needs them to have ended


class Deadline:
    """When ``timeout`` runs out for the batch that the consumer has asked for."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self.asked_at = timeout or math.inf, math.inf

    @property
    def has_passed(self) -> bool:
        return time.perf_counter() >= self.asked_at + self._timeout

    def check(self, item: Any, batch: int | None = None) -> None:
        if self.has_passed:
            where = "" if batch is None else f" of batch {batch}"
            raise WorkerError(
                f"No batch came within timeout={self._timeout:g} s. Fix the item, or raise timeout.\n"
                f"The calling process was loading item {describe_item(item)}{where}."
            )


def _retaken(
    of_stream: Callable[[Snapshot], Snapshot] | None, datasets: DatasetStates, warn: Warn, carried: Delivered
) -> Delivered:
    """Between epochs the objects are the caller's again, so a checkpoint asks them anew."""
    place = carried.places.get(0)
    if of_stream and place and place.snapshot:
        carried = carried._replace(places={0: place._replace(snapshot=of_stream(place.snapshot))})
    state = datasets.state(warn)
    return carried._replace(datasets={0: state}) if state else carried


class InlineRunner(Runner):
    """Counts, times and ends what is loaded in the calling process. As it stands, it runs streams."""

    def __init__(
        self,
        plan: PlanInterface,
        stream: Branch | None,
        settings: Settings,
        deferred: DeferredWarnings,
        device: Accelerator | None,
    ) -> None:
        """``stream`` is the user's code that is iterated from its start, if there is any."""
        super().__init__(plan, settings, deferred, device)
        self._deadline = Deadline(settings.timeout)  # only samples on other threads can miss it
        self._streams: Streams | None = None
        self._maps: list[OrderedMap] = []
        self._datasets = DatasetStates(())
        if stream is not None:
            self._streams = Streams(stream, plan.shards, deferred.warn_once, True, self._deadline.check)
            self._own_map(self._streams.ordered_map)
        self._as_torch, self._in_epoch = plan.policy.as_torch, False
        self._at_rest_in: int | None = None  # the thread that has taken the latest batch, until it wants more

    def _own_map(self, ordered_map: OrderedMap) -> None:
        self._maps.append(ordered_map)
        weakref.finalize(self, ordered_map.stop).atexit = False  # type: ignore[misc]

    def begin(self, start: EpochStart) -> None:
        super().begin(start)
        self._counters, self._cpu_s, self._at_rest_in = start.counters, 0.0, None
        self._watch = InlineWatch(start.counters, __file__, bool(self._plan.overlap))
        self._begin(start)
        self._in_epoch = True

    def _begin(self, start: EpochStart) -> None:
        assert self._streams is not None
        ledger = start.ledger
        self._streams.begin(start.epoch, ledger.start.places, iter, not ledger.is_resumed, start.on_replay)

    # ---- batches

    def next(self) -> Any:
        try:
            self._watch.before_batch()
            return super().next()
        except BaseException as error:  # the engine gives no more of this epoch
            if not isinstance(error, Exception):
                self._watch.note_interrupt(error)
            self._stop_loading()
            raise
        finally:
            self._watch.after_batch()
            self._deadline.asked_at = math.inf

    def _next(self, opened: bool = True) -> Any:
        started, cpu_before, self._at_rest_in = time.perf_counter(), time.thread_time(), None
        self._deadline.asked_at = started
        try:
            result, receipt = self._make()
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
        self._counters.note_wait(waited_s := time.perf_counter() - started)
        self._cpu_s += time.thread_time() - cpu_before
        if self._counters.batches % _ACCOUNT_EVERY == 0 or waited_s > _ACCOUNT_FROM_S:
            self._account()
        return self._device.pin(result) if self._device and opened else result

    def _make(self) -> tuple[Any, Receipt]:
        """The next batch, which may be ``FAILED`` or a ``Raised``."""
        if self._streams is None or (stream := self._streams.next_in_turn()) is None:
            raise StopIteration
        stream.catch_up()
        result, receipt = stream.next()
        return FAILED if result is END else result, receipt

    def _failed(self, error: BaseException) -> FailedBatch:
        if self._plan.survives_errors and isinstance(error, Exception):
            return FailedBatch(error, self._counters.latest)
        try:
            raise error
        finally:
            del error  # or the error's traceback would hold the error, and with it the loader

    def _account(self) -> None:
        self._counters.local_parts["source"] = self._watch.usage(self._source_reading(), self._cpu_s)

    def _source_reading(self) -> Reading:
        assert self._streams is not None
        return self._streams.read()

    # ---- states

    def take_states(self) -> None:
        """Not from a signal's handler in the middle of a batch, and not from another thread."""
        if self._at_rest_in == threading.get_ident():
            streams = self._streams.all.items() if self._streams else ()
            snapshots = {shard: found for shard, stream in streams if (found := stream.save())}
            state = self._datasets.state(self._deferred.warn_once)
            self._start.ledger.amend(snapshots, {0: state} if state else {})
            self._at_rest_in = None

    # ---- the end

    def _stop_loading(self) -> None:
        self._watch.stop()
        for ordered_map in self._maps:
            ordered_map.stop()

    @property
    def _has_release_hooks(self) -> bool:
        return self._streams is not None and self._streams.has_release_hooks

    def _patience_s(self, ordered_map: OrderedMap) -> float:
        return STOP_GRACE_S if self._has_release_hooks or not ordered_map.is_busy else _BRIEF_S

    def end(self, wait: bool) -> Exception | None:
        if not self._in_epoch:
            return None
        self.take_states()  # a checkpoint may follow a ``break``
        of_stream = self._streams.all[0].retaken if self._streams and not self._plan.num_shards else None
        self._start.ledger.retake = functools.partial(
            _retaken, of_stream, self._datasets, self._deferred.warn_once
        )
        self._in_epoch, self._at_rest_in = False, None
        self._stop_loading()
        have_ended = [one.join(self._patience_s(one) if wait else 0.0) for one in self._maps]
        self._cpu_s += sum(one.cpu_s for one in self._maps)
        self._account()
        keep = self._settings.between_epochs == "keep"
        try:
            self._end(release=all(have_ended) and not keep)  # a hook could take what a running sample needs
        except Exception as error:
            return error
        may_release = self._leave_pinned_memory()
        if not keep:
            heap.trim_after(self._cpu_s)
            if self._device is not None and may_release:
                self._device.release()
        return None

    def _end(self, release: bool) -> None:
        if self._streams is not None:
            self._streams.end(release)
