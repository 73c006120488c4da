"""What travels with each batch besides its samples, and the account that an epoch keeps of that.

A ``Receipt`` counts when its batch is handed over, not when it is made. So a checkpoint says nothing of
batches that were only prefetched.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torchdata_ext._stages.failures import Failures
from torchdata_ext._state.snapshots import UNKNOWN_START, Snapshot

_MASK = (1 << 64) - 1
_RECENT = 64  # a trainer may be some batches ahead of the place that it saves
_RECENT_IF_LARGE = 2
_LARGE_BYTES = 128 << 10


class Receipt(NamedTuple):
    """What one result says of the stream that made it."""

    digest: int = 0  # of that stream, up to and with this result
    shard: int = 0
    snapshot: Snapshot | None = None
    failures: Failures | None = None
    ended: bool = False  # this is the stream's end, and no result
    dataset: tuple[int, bytes] | None = None  # a worker, and the state of its map-style dataset

    @property
    def nbytes(self) -> int:
        return (len(self.snapshot.data) if self.snapshot else 0) + len(
            self.dataset[1] if self.dataset else b""
        )


NO_RECEIPT = Receipt()


class LeftOut(NamedTuple):
    """A receipt without a batch: all its samples have failed, or a stream has ended."""

    number: int
    receipt: Receipt


class Place(NamedTuple):
    """Where one stream stands. It gets there again from its snapshot, by making the later results anew."""

    results: int = 0
    digest: int | None = None  # what those must agree with
    snapshot: Snapshot | None = None
    ended: bool = False
    first: int | None = None  # for a head: the digest of its first item

    def after(self, receipt: Receipt) -> Place:
        if receipt.ended:
            return Place(self.results, receipt.digest, receipt.snapshot, True, self.first)
        return Place(self.results + 1, receipt.digest, receipt.snapshot or self.snapshot, False, self.first)


class Record(NamedTuple):
    """An epoch just after one of its batches was handed over. It is never changed."""

    batches: int = 0
    digest: int | None = None
    left_out: int = 0  # batches whose samples all failed
    places: Mapping[int, Place] = {}  # by shard; a head is shard 0
    datasets: Mapping[int, bytes] = {}  # by worker
    failures: Failures = Failures()

    @property
    def lacks_places(self) -> bool:
        """Whether it is known only how many batches the streams have given together."""
        return self.batches > 0 and not self.places


_START = Record()
_NOWHERE = Place()


class Ledger:
    """The records of an epoch's latest batches. Its pass owns it, and the consumer's thread writes it."""

    def __init__(self, start: Record = _START, is_resumed: bool = False) -> None:
        self.start = self.now = start
        self.is_resumed = is_resumed  # the user's objects are yet to get the states in ``start``
        self.used: int | None = None  # the batches that the caller has got, if a pipe reads ahead of it
        self.retake: Callable[[Record], Record] | None = (
            None  # with no workers: brings ``carried`` up to date
        )
        self._recent = deque([start])
        self._kept = _RECENT

    @property
    def skipped(self) -> int:
        """The number of a pooled plan's first batch."""
        return self.start.batches + self.start.left_out

    @property
    def head_place(self) -> Place:
        return self.start.places.get(0, _NOWHERE)._replace(results=self.skipped, digest=self.start.digest)

    def after(self, batches: int) -> Record | None:
        return next((one for one in (*self._recent.copy(), self.start) if one.batches == batches), None)

    def note(self, receipt: Receipt, one_stream: bool, is_handed: bool = True) -> None:
        """One stream's digest covers all before it. Those of several add up."""
        batches, digest, left_out, places, datasets, failures = self.now
        if not receipt.ended:
            digest = receipt.digest if one_stream else ((digest or 0) + receipt.digest) & _MASK
            left_out += not is_handed
        if receipt.snapshot or receipt.ended or not one_stream:
            places = {**places, receipt.shard: places.get(receipt.shard, _NOWHERE).after(receipt)}
        if receipt.dataset:
            datasets = {**datasets, receipt.dataset[0]: receipt.dataset[1]}
        if (receipt.snapshot or receipt.dataset) and receipt.nbytes > _LARGE_BYTES:
            self._kept = _RECENT_IF_LARGE
        self.now = Record(
            batches + is_handed, digest, left_out, places, datasets, failures.plus(receipt.failures)
        )
        if is_handed:
            self._recent.append(self.now)
            oldest = (self.now.batches if self.used is None else self.used) - self._kept
            while self._recent[0].batches < oldest:
                self._recent.popleft()

    def amend(self, snapshots: Mapping[int, Snapshot], datasets: Mapping[int, bytes]) -> None:
        """Add states that were taken just after the latest batch."""
        now = self.now
        fresh = {n: now.places.get(n, _NOWHERE)._replace(snapshot=one) for n, one in snapshots.items()}
        self.now = now._replace(places={**now.places, **fresh}, datasets={**now.datasets, **datasets})
        self._recent[-1] = self.now

    def carried(self, may_go_on: Callable[[], bool]) -> Record:
        """How the next epoch starts, if it has the same objects: with the states that this one has left.

        ``may_go_on`` says whether a stream that was left early may begin the next epoch where it stood.
        """
        ends = {shard: at.snapshot for shard, at in self.now.places.items() if at.ended and at.snapshot}
        places = {shard: Place(snapshot=Snapshot(0, 0, one.data)) for shard, one in ends.items()}
        left = [shard for shard, at in self.now.places.items() if at.snapshot and not at.ended]
        if left and may_go_on():
            places.update(dict.fromkeys(left, Place(snapshot=UNKNOWN_START)))
        return Record(places=places, datasets=self.now.datasets)

    def start_replay(self) -> None:
        self.now = Record(digest=0)
        self._recent = deque([self.now])

    def replay_differs(self, expected: int | None) -> bool:
        return expected not in (None, self.now.digest)
