"""Running digests of what a stream has given and an epoch has delivered, to check replays against."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._plan.digest import digest
from torchdata_ext._rng.seeding import mix

_MASK = (1 << 64) - 1
_RECENT = 64  # a trainer or a prefetching pipe may be some batches ahead of the place that is saved

REPLAY_DIFFERS = (
    "{} gave other items when it was replayed, so items of this epoch may be lost or repeated. To resume it "
    "exactly, it needs a state_dict() and load_state_dict() of its own, saved with your checkpoint, or an "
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


class DeliveredDigests:
    """The digests after an epoch's latest batches. Its pass owns it, and the consumer's thread writes it."""

    def __init__(self, skipped: int = 0, expected: int | None = None) -> None:
        """``expected`` is the digest of the batches that a resumed epoch skips."""
        self.skipped, self.expected = skipped, expected
        self._recent: deque[tuple[int, int | None]] = deque([(skipped, expected)], _RECENT)

    def digest_after(self, batches: int) -> int | None:
        return dict([(self.skipped, self.expected), *self._recent.copy()]).get(batches)

    def note_head(self, digest: int) -> None:
        """A pooled plan has one stream, whose own digest covers all before."""
        self._recent.append((self._recent[-1][0] + 1, digest))

    def note_shard(self, digest: int) -> None:
        """The digests of several streams add up."""
        count, total = self._recent[-1]
        self._recent.append((count + 1, ((total or 0) + digest) & _MASK))

    def start_replay(self) -> None:
        self._recent = deque([(0, 0)], _RECENT)

    def replay_differs(self) -> bool:
        return self.expected not in (None, self._recent[-1][1])

    def check_replay(self, deferred: DeferredWarnings) -> None:
        if self.replay_differs():
            deferred.warn_once("replay", REPLAY_DIFFERS.format("The stream"))
            deferred.flush()


class CheckedReplay(Iterator[Any]):
    """Digests the batches that the caller's own pipes make, and skips those before a saved place."""

    def __init__(self, batches: Iterator[Any], digests: DeliveredDigests, deferred: DeferredWarnings) -> None:
        self._batches, self._skip = DigestingIterator(batches), digests.skipped
        self._digests, self._deferred = digests, deferred

    def __next__(self) -> Any:
        if self._skip:
            skip, self._skip = self._skip, 0
            self._digests.start_replay()
            for _ in itertools.islice(self._batches, skip):
                self._digests.note_head(self._batches.value)
            self._digests.check_replay(self._deferred)
        batch = next(self._batches)
        self._digests.note_head(self._batches.value)
        return batch
