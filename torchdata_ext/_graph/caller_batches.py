"""Batches that the caller's own pipes make of the engine's. No lane knows where they stand."""

import math
import time
from collections.abc import Iterator
from typing import Any

from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Counters
from torchdata_ext._state.batch_cursor import BatchCursor
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger, Receipt
from torchdata_ext._streams.digesting import DigestingIterator


class AskedFor(Iterator[Any]):
    """Notes when the step asks. A pipe such as ``fullsync`` waits for the engine on a thread of its own."""

    def __init__(self, batches: Iterator[Any], counters: Counters) -> None:
        self._batches, self._counters = batches, counters

    def __next__(self) -> Any:
        self._counters.asked_since = time.perf_counter()
        batch = next(self._batches)  # no ``finally``: a wait that is cut short is yet to be counted
        self._counters.asked_since = math.inf
        return batch


class CallerBatches(Iterator[Any]):
    """Enters each in the ledger. A resumed epoch makes all the earlier ones again, through those pipes."""

    def __init__(
        self,
        batches: Iterator[Any],
        ledger: Ledger,
        epoch: Epoch,
        exact_resume: bool,
        deferred: DeferredWarnings,
    ) -> None:
        self._batches, self._ledger, self._epoch = DigestingIterator(batches, epoch), ledger, epoch
        self._exact_resume, self._deferred = exact_resume, deferred
        self._is_behind = ledger.start.batches > 0

    def __next__(self) -> Any:
        if self._is_behind:
            self._is_behind = False
            BatchCursor(self._next, self._ledger, self._exact_resume, self._deferred.warn_once).seek(
                self._epoch
            )
            self._deferred.flush()
        return self._next()

    def _next(self) -> Any:
        batch = next(self._batches)
        self._ledger.note(Receipt(self._batches.value), one_stream=True)
        return batch
