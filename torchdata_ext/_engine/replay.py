"""Running digests of what a stream has given, to check replays against."""

import itertools
from collections.abc import Iterator
from typing import Any

from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.ledger import Ledger, Receipt
from torchdata_ext._plan.digest import digest
from torchdata_ext._rng.seeding import mix

REPLAY_DIFFERS = (
    "{} gave other items when it was replayed, so items of this epoch may be lost or repeated. To resume it "
    "exactly, it needs a state_dict() and load_state_dict() of its own, or an "
    "order that depends only on a seed and on the epoch given to set_epoch()."
)


class DigestingIterator(Iterator[Any]):
    """Passes a stream's items on to its owner, and keeps a digest of all that it has passed on."""

    def __init__(self, items: Iterator[Any], sought: int | None = None) -> None:
        self.value = 0
        self.first: int | None = None  # the digest of the first item
        self.sought = sought  # the digest of an item to look out for; None once it has come
        self._items = items

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._items = iter(())  # some sources would start again
            raise
        own = item if type(item) is int else digest(item)
        self.value = mix(self.value, own)
        if self.first is None:
            self.first = own
        if own == self.sought:
            self.sought = None
        return item


def check_replay(ledger: Ledger, expected: int | None, deferred: DeferredWarnings) -> None:
    if ledger.replay_differs(expected):
        deferred.warn_once("replay", REPLAY_DIFFERS.format("The stream"))
        deferred.flush()


class CheckedReplay(Iterator[Any]):
    """Digests the batches that the caller's own pipes make, and skips those before a saved place."""

    def __init__(self, batches: Iterator[Any], ledger: Ledger, deferred: DeferredWarnings) -> None:
        self._batches, self._skip = DigestingIterator(batches), ledger.start.batches
        self._ledger, self._deferred = ledger, deferred

    def __next__(self) -> Any:
        if self._skip:
            skip, self._skip = self._skip, 0
            self._ledger.start_replay()
            for _ in itertools.islice(self._batches, skip):
                self._ledger.note(Receipt(self._batches.value), one_stream=True)
            check_replay(self._ledger, self._ledger.start.digest, self._deferred)
        batch = next(self._batches)
        self._ledger.note(Receipt(self._batches.value), one_stream=True)
        return batch
