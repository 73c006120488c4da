"""Keeps an executor busy with one epoch's batches, within the budget, also while the consumer trains.

The consumer's thread adds each ``OpenCall`` and takes it away once it has an outcome. Only the submitter
changes a call in between. They share no lock, and the executor's own threads do nothing but wake it.

Every call but the first in line has an allowance, and a larger batch does not come back. So the budget holds
before any size is known, and the next batch that the consumer needs is never refused.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import threading
from collections import deque
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, cast

from torchdata_ext._calls.pool import Sleeper
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import executors
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.messages import Entry, Exhausted
from torchdata_ext._engine.scheduling.budget import SizeEstimate
from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan.remote import messages as m
from torchdata_ext._plan.remote.serving import serve
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Counters

_SMALL_PARCEL_BYTES = 16 << 10  # it goes with every call, which is quicker than asking for it
_FIRST_ALLOWANCE_BYTES = 32 << 20  # while no size is known. With less room, the first batch loads alone
_JOIN_S = 1.0


@dataclasses.dataclass(eq=False)
class OpenCall:
    """One entry of the order, through all the attempts to load it."""

    number: int
    entry: Entry
    outcome: m.Made | Exhausted | Raised | Exception | None = None  # a bare exception ends the epoch
    future: "Future[m.Response] | None" = None
    nbytes: int = 0  # of its batch, once that has been made
    charge: int = 0  # to the budget: its allowance, and then its batch's size
    parcels: int = 0  # that a process has lacked for it
    was_refused: bool = False

    @property
    def is_in_flight(self) -> bool:
        return self.future is not None or type(self.outcome) is m.Made


def _wake(news: "SimpleQueue[None]", _: object = None) -> None:
    news.put(None)


class Submitter:
    """Has a thread from its first call until ``stop``. It holds nothing that holds its runner."""

    def __init__(
        self,
        header: m.Header,
        parcels: tuple[bytes, bytes],
        settings: Settings,
        depth: int,
        sizes: SizeEstimate,
        counters: Counters,
        deferred: DeferredWarnings,
    ) -> None:
        self.calls: deque[OpenCall] = deque()
        self.consumer, self.is_stopped = Sleeper(), False
        self._header, self._parcels, self._settings, self._depth = header, parcels, settings, depth
        self._sizes, self._counters, self._deferred = sizes, counters, deferred
        self._name = executors.name_of(settings.executor)
        self._news: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._losses = 0
        self._processes: set[str] = set()  # that have answered
        self._have_lacked: set[str] = set()
        self._unasked: list[int] = []  # the parcels for each of the next calls

    # ---- for the consumer

    def add(self, call: OpenCall) -> None:
        self.calls.append(call)
        if self._thread is None:
            self._advance()  # a ProcessPoolExecutor forks at its first call, while training holds no lock
            self._thread = threading.Thread(target=self._run, name="torchdata_ext submitter", daemon=True)
            self._thread.start()
        _wake(self._news)

    def remove(self, call: OpenCall) -> None:
        with contextlib.suppress(ValueError):  # another thread has just stopped the epoch
            self.calls.remove(call)
        _wake(self._news)

    @property
    def is_running(self) -> bool:
        return not self.is_stopped and self._thread is not None and self._thread.is_alive()

    def in_flight(self) -> tuple[int, int]:
        """The bytes and the number of the batches that are loading or waiting."""
        calls = list(self.calls)
        sizes = [call.nbytes or self._sizes.value or 0 for call in calls if call.is_in_flight]
        return sum(sizes) + sum(call.entry.nbytes for call in calls), len(sizes)

    def stop(self, wait: bool = True) -> None:
        """Any thread may call this, also the garbage collector. A call that has begun runs to its end."""
        self.is_stopped = True
        _wake(self._news)
        self.consumer.wake()
        thread = self._thread
        if wait and thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_JOIN_S)

    # ---- on its thread

    def _run(self) -> None:
        try:
            while self._news.get() is None and not self.is_stopped:
                if self._news.empty():
                    self._advance()
        finally:
            self.is_stopped = True
            self._cancel_waiting()
            self.calls.clear()

    def _cancel_waiting(self) -> None:
        """Only where that is safe.

        Dask marks no future as running, and logs an error if it finishes one that was cancelled. Before
        Python 3.12, a ProcessPoolExecutor that is breaking never ends if it meets one.
        """
        futures = [call.future for call in list(self.calls) if call.future is not None]
        if not self._losses and any(future.running() for future in futures):
            for future in futures:
                future.cancel()

    def _advance(self) -> None:
        calls, counters = list(self.calls), self._counters
        for call in calls:
            if call.future is not None and call.future.done():
                self._hear(call, call.future)
        free = self._settings.num_workers - sum(call.future is not None for call in calls)
        room = counters.budget_bytes - sum(call.charge + call.entry.nbytes for call in calls)
        for call in [call for call in calls if call.future is None and call.outcome is None][:free]:
            allowance, is_first = self._allowance(call), call is calls[0]
            if self.is_stopped or (allowance > room and not is_first):
                counters.refused_batches += self._sizes.value is not None and not call.was_refused
                call.was_refused = True
                break
            call.charge, room = allowance, room - allowance
            self._submit(call, None if is_first else allowance)
        nbytes, batches = self.in_flight()
        counters.peak_bytes_in_flight = max(counters.peak_bytes_in_flight, nbytes)
        counters.peak_batches_in_flight = max(counters.peak_batches_in_flight, batches)

    def _allowance(self, call: OpenCall) -> int:
        """Ample where the budget is, so that a batch which is larger than the others is not loaded twice."""
        size = call.nbytes or self._sizes.value
        needed = _FIRST_ALLOWANCE_BYTES if size is None else size + size // 32
        return max(needed, self._counters.budget_bytes // (2 * self._depth))

    def _submit(self, call: OpenCall, allowance: int | None) -> None:
        count = call.parcels or (self._unasked.pop() if self._unasked else 0)
        parcels = [
            parcel if place < count or len(parcel) < _SMALL_PARCEL_BYTES else None
            for place, parcel in enumerate(self._parcels)
        ]
        task = m.Task(self._header, call.number, call.entry.items, allowance, os.urandom(16))
        try:
            call.future = cast(Any, self._settings.executor).submit(serve, pickle.dumps(task), *parcels)
            # It must not hold the future, or a result would wait for the cycle collector.
            call.future.add_done_callback(functools.partial(_wake, self._news))
        except Exception as error:
            problem = f"{self._name} takes no more calls ({error!r}). Give the loader one that is running."
            self._settle(call, WorkerError(problem))

    def _hear(self, call: OpenCall, future: "Future[m.Response]") -> None:
        call.charge = 0
        if future.cancelled() or future.exception() is not None:
            self._lose(call, "it was cancelled" if future.cancelled() else repr(future.exception()))
            return
        process, result, warnings = future.result()
        call.future = None
        self._counters.messages += 1
        self._processes.add(process)
        for topic, text in warnings:
            self._deferred.warn_once(topic, text)
        if isinstance(result, m.Lacks):
            call.parcels = max(call.parcels, result.parcels)
            # An executor that deals calls in turn may never give it a second attempt, so all get a round.
            if process in self._have_lacked:
                self._unasked = [result.parcels] * len(self._processes)
            self._have_lacked.add(process)
        elif isinstance(result, m.TooLarge):
            call.nbytes = result.nbytes
            self._sizes.observe(call.nbytes)
        elif isinstance(result, m.Made):
            if isinstance(result.batch, bytes):
                call.nbytes = call.charge = len(result.batch)
                self._sizes.observe(call.nbytes)
            self._settle(call, result)
        elif isinstance(result, m.CannotStart):
            self._settle(call, result.error.rebuild())
        elif isinstance(result, m.InCaller):
            self._settle(call, executors.runs_here(self._settings.executor))

    def _lose(self, call: OpenCall, reason: str) -> None:
        call.future, most = None, self._settings.max_restarts
        self._losses += 1
        event = f"{self._name} has lost the call for batch {call.number} ({reason})."
        if self._losses > most:
            verdict = f"That is loss {self._losses} of this epoch, and max_restarts={most}."
            self._settle(call, WorkerError(f"{event} {verdict} See the logs of the executor's processes."))
        else:
            self._counters.restarts += 1
            self._deferred.warn(f"{event} It is tried again.")

    def _settle(self, call: OpenCall, outcome: m.Made | Exception) -> None:
        call.outcome = outcome
        self.consumer.wake()
