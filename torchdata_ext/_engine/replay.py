"""Running digests of what a stream has given, to check replays against."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import refuse_inexact, replay_differs
from torchdata_ext._engine.ledger import Ledger, Receipt
from torchdata_ext._plan import digest
from torchdata_ext._rng.seeding import mix
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._transport.row_batch import RowBatch


class DigestingIterator(Iterator[Any]):
    """Passes a stream's items on to its owner, and keeps a digest of all that it has passed on."""

    def __init__(self, items: Iterator[Any], epoch: Epoch | None = None) -> None:
        self.value = 0
        self._items, self._digest = items, digest.OF_RESULTS[epoch.digests if epoch else "whole"]

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._items = iter(())  # some sources would start again
            raise
        self.value = mix(self.value, self._digest(item.values() if type(item) is RowBatch else item))
        return item


def differs(what: str, epoch: Epoch) -> str:
    return replay_differs(what, from_old_release=epoch.digests == "sampled")


def check_replay(ledger: Ledger, epoch: Epoch, exact_resume: bool, deferred: DeferredWarnings) -> None:
    """Once a resumed epoch has made all of its earlier batches again, or has ended before that."""
    if ledger.start.digest not in (None, ledger.now.digest):
        refuse_inexact(differs("The stream", epoch), exact_resume, deferred.warn_once)
        deferred.flush()


class CheckedReplay(Iterator[Any]):
    """Digests the batches that the caller's own pipes make, and skips those before a saved place."""

    def __init__(
        self,
        batches: Iterator[Any],
        ledger: Ledger,
        epoch: Epoch,
        exact_resume: bool,
        deferred: DeferredWarnings,
    ) -> None:
        self._batches, self._skip = DigestingIterator(batches, epoch), ledger.start.batches
        self._ledger, self._check = (
            ledger,
            functools.partial(check_replay, ledger, epoch, exact_resume, deferred),
        )

    def __next__(self) -> Any:
        if self._skip:
            skip, self._skip = self._skip, 0
            self._ledger.start_replay()
            for _ in itertools.islice(self._batches, skip):
                self._ledger.note(Receipt(self._batches.value), one_stream=True)
            self._check()
        batch = next(self._batches)
        self._ledger.note(Receipt(self._batches.value), one_stream=True)
        return batch
