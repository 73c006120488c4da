"""The consumer's side of an executor. The order is read on its thread, as without workers."""

import dataclasses
import functools
import hashlib
import itertools
import pickle
import weakref
from collections.abc import Callable
from typing import Any, cast

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import executors
from torchdata_ext._engine.consumer.runner import STOPPED
from torchdata_ext._engine.errors import CannotPool, ExceptionWrapper, WorkerError, unsendable
from torchdata_ext._engine.messages import Entry, Exhausted
from torchdata_ext._engine.plan_interface import EpochStart
from torchdata_ext._engine.scheduling.budget import SizeEstimate, oversize_warning
from torchdata_ext._engine.settings import free_memory
from torchdata_ext._engine.worker import job_pickling
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._plan import guess
from torchdata_ext._plan.inline_tail import OrderRunner
from torchdata_ext._plan.remote import messages as m
from torchdata_ext._plan.remote.submitter import OpenCall, Submitter
from torchdata_ext._report.stats import Stats, Usage, total
from torchdata_ext._state.failures import FAILED, describe_item, joined
from torchdata_ext._state.ledger import NO_RECEIPT, Receipt
from torchdata_ext._system import identity
from torchdata_ext._transport import items

_DEEPEST = 256  # batches, whatever ``prefetch_batches`` allows, since each step looks at all
_NO_ITEMS = Entry([], 0)

_numbers = itertools.count(1)  # of sessions and of epochs
_open_sessions: set[int] = set()


class RemoteRunner(OrderRunner):
    """Gives each epoch's entries to a ``Submitter``, and opens the batches that come back."""

    _reads_ahead = True
    _submitter: Submitter  # the latest epoch's

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        usual = executors.BATCHES_FOR_EACH_CALL * self._plan.remote_calls
        self._depth = min(self._settings.fixed_prefetch() or usual, max(usual, _DEEPEST))
        self._sizes = SizeEstimate()
        # Finalizers, so that dropping the runner does the same.
        self._stop_submitter: Callable[[], object] = lambda: None
        self._close_session: Callable[[], object] = lambda: None
        self._session, self._pickle, self._digest = 0, b"", b""

    def _begin(self, start: EpochStart) -> None:
        settings, setup, counters = self._settings, self._tail.setup, start.counters
        self._stop_submitter()
        self._renew_session()
        counters.workers, counters.budget_bytes = settings.num_workers, settings.budget_bytes(free_memory())
        header = m.Header(
            identity.of_this_process(),
            self._session,
            frozenset(_open_sessions),
            next(_numbers),
            self._digest,
            setup.base_seed if setup else 0,
            settings.between_epochs,
        )
        parcels = pickle.dumps(start.epoch), self._pickle
        self._submitter = Submitter(
            header, parcels, settings, self._depth, self._sizes, counters, self._deferred
        )
        self._stop_submitter = weakref.finalize(self, self._submitter.stop)
        super()._begin(start)
        if start.sampler is not None:
            start.sampler.wake = functools.partial(_call_if_alive, weakref.WeakMethod(self._read_ahead))
        elif self._streams is None:  # the user's code would run outside ``timeout``
            self._read_ahead()

    def _renew_session(self) -> None:
        """Pickle the job whenever local workers would come to see the caller's changes to it."""
        tail, stays = self._tail, self._session and self._settings.keeps_workers
        if stays and not any(map(guess.is_writable_by_all, UserObjectScan(tail.roots()).objects.values())):
            return
        part = dataclasses.replace(tail, setup=tail.setup and dataclasses.replace(tail.setup, base_seed=0))
        data = job_pickling.for_other_machines(self._plan.worker_job()._replace(part=part))
        if not stays or data != self._pickle:
            self._close_session()
            self._session, self._pickle, self._digest = next(_numbers), data, hashlib.sha256(data).digest()
            self._close_session = weakref.finalize(self, _open_sessions.discard, self._session)
            _open_sessions.add(self._session)

    # ---- starting batches

    def _read_ahead(self) -> None:
        try:
            self._start_batches()
        except BaseException:  # an entry may be lost, and a sampler's pass calls this outside ``next``
            self._stop_loading()
            raise

    def _start_batches(self) -> None:
        submitter, order = self._submitter, self._order
        while not (self._order_has_ended or submitter.is_stopped) and self._has_room():
            if (entry := order.take()) is None:
                return
            if isinstance(entry, Entry):
                submitter.add(self._call_for(entry))
            elif isinstance(entry, Exception):
                submitter.add(OpenCall(order.number, _NO_ITEMS, Raised(entry)))
            else:
                self._order_has_ended = True
                if entry.receipt is not None:
                    submitter.add(OpenCall(order.number, _NO_ITEMS, entry))

    def _has_room(self) -> bool:
        calls = list(self._submitter.calls)
        held = sum(call.entry.nbytes for call in calls)
        return len(calls) < self._depth and 2 * held <= self._counters.budget_bytes

    def _call_for(self, entry: Entry) -> OpenCall:
        try:
            boxed = [item if type(item) is items.Boxed else items.box(item) for item in entry.items]
        except Exception as error:
            fix = "Move sharding_filter() before the stage that makes it."
            problem = CannotPool(unsendable(entry.items[0], "the graph", error, fix))
            return OpenCall(self._order.number, _NO_ITEMS, Raised(problem))
        return OpenCall(self._order.number, Entry(boxed, items.size(boxed), entry.receipt))

    # ---- taking one

    def _make(self) -> tuple[Any, Receipt]:
        self._read_ahead()
        if not (self._submitter.calls or self._submitter.is_stopped):
            return self._without_batch(None, self._order.number)
        call = self._await_one()
        self._submitter.remove(call)
        self._read_ahead()
        if isinstance(call.outcome, Exhausted):
            return FAILED, call.outcome.receipt or NO_RECEIPT
        self._counters.latest = call.number
        if isinstance(call.outcome, m.Made):
            return self._open(call.outcome, call.entry.receipt)
        if isinstance(call.outcome, Raised):
            return call.outcome, NO_RECEIPT
        try:
            raise cast(Exception, call.outcome)
        finally:
            call.outcome = None  # or the error's traceback would hold the error, and with it the loader

    def _await_one(self) -> OpenCall:
        submitter = self._submitter
        while (calls := list(submitter.calls)) and submitter.is_running:
            for call in calls[:1] if self._plan.in_order else calls:
                if call.outcome is not None:
                    return call
            if self._deadline.has_passed:
                raise WorkerError(
                    f"No batch came within timeout={self._settings.timeout:g} s. "
                    f"{executors.name_of(self._settings.executor)} has not answered for batch "
                    f"{calls[0].number}, of items {describe_item(items.unbox_all(calls[0].entry.items))}. "
                    "Fix the item, check that the executor has processes that are free, or raise timeout."
                )
            submitter.consumer.nap()
        raise RuntimeError(STOPPED)

    def _open(self, made: m.Made, receipt: Receipt) -> tuple[Any, Receipt]:
        counters = self._counters
        counters.parts[0] = total([*counters.parts.values(), made.usage])
        if isinstance(made.batch, ExceptionWrapper):
            return Raised(made.batch.rebuild()), receipt
        receipt = receipt._replace(failures=joined(receipt.failures, made.failures))
        if made.batch is None:
            return FAILED, receipt
        counters.bytes += len(made.batch)
        if len(made.batch) > counters.budget_bytes:
            self._deferred.warn_once("oversize", oversize_warning(len(made.batch), counters.budget_bytes))
        return pickle.loads(made.batch), receipt

    # ---- counts and the end

    def _account(self) -> None:
        self._counters.local_parts["source"] = Usage(self._source_reading())

    def stats(self) -> Stats:
        in_flight = self._submitter.in_flight() if self._in_epoch else (0, 0)
        return Stats(None, (), 0, self._depth, *in_flight)

    def _stop_loading(self) -> None:
        super()._stop_loading()
        self._submitter.stop(wait=False)

    def _end(self, release: bool) -> None:
        self._submitter.stop()
        super()._end(release)

    def _stop(self) -> None:
        super()._stop()
        self._stop_submitter()
        self._close_session()


def _call_if_alive(method: "weakref.WeakMethod[Callable[[], None]]") -> None:
    if (bound := method()) is not None:
        bound()
