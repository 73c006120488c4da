"""What travels with each batch besides its samples, and the account that an epoch keeps of that.

A ``Receipt`` counts when its batch is handed over, not when it is made. So a checkpoint says nothing of
batches that were only prefetched.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import Failures
from torchdata_ext._state.snapshots import Snapshot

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
    draws: tuple[int, bytes] | None = None  # a worker, and its global generators if they run on

    @property
    def nbytes(self) -> int:
        of_stream = len(self.snapshot.data) if self.snapshot else 0
        return of_stream + (len(self.dataset[1]) if self.dataset else 0)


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
    first: int | None = None  # the digest after its first result
    origin: Snapshot | None = None  # what it began this epoch with, once ``snapshot`` is a later one
    before: tuple[Unfinished, ...] = ()  # without a snapshot, what a new copy must go through first
    draws: bytes | None = None  # the global generators that a new worker starts with
    entries: tuple[Any, ...] = ()  # if a head feeds it, the sealed ones of the results after the snapshot

    def after(self, receipt: Receipt) -> Place:
        origin = self.snapshot if self.snapshot and not self.snapshot.at else self.origin
        if receipt.ended:
            return Place(self.results, receipt.digest, receipt.snapshot, True, self.first, draws=self.draws)
        first, snapshot = self.first if self.results else receipt.digest, receipt.snapshot or self.snapshot
        return Place(
            self.results + 1, receipt.digest, snapshot, False, first, origin, self.before, self.draws
        )

    @property
    def replayed(self) -> range:
        """The numbers of the results that lie between its snapshot and itself."""
        return range(self.snapshot.at if self.snapshot else 0, self.results)

    def from_origin(self) -> Place:
        """The same place, reached by making all of the epoch's results again."""
        return self._replace(snapshot=self.origin) if self.snapshot and self.snapshot.at else self

    def carried(self, may_go_on: bool, epoch: Epoch | None = None) -> Place:
        """Where the next epoch starts on the same objects. ``may_go_on`` is that of ``UserStreams``.

        Nobody can tell whether a stream that was left early starts again or goes on, and loading its state
        would force the latter. So a new copy goes through the end of that pass, and is left in the same way.
        """
        if self.ended:
            return Place(snapshot=self.snapshot and Snapshot(0, 0, self.snapshot.data))
        if not self.results:
            return self
        if not may_go_on:
            return Place()
        left = Unfinished(Place(self.results, snapshot=self.snapshot), epoch)
        return Place(before=(left,) if self.snapshot else (*self.before, left), draws=self.draws)


class Unfinished(NamedTuple):
    """An earlier pass of a stream, as far as it came."""

    place: Place
    epoch: Epoch | None = None  # a checkpoint does not hold it


class Delivered(NamedTuple):
    """What an epoch has delivered, just after one of its batches was handed over. It is never changed."""

    batches: int = 0
    digest: int | None = None
    left_out: int = 0  # batches whose samples all failed
    places: Mapping[int, Place] = {}  # by shard; a head is shard 0
    datasets: Mapping[int, bytes] = {}  # by worker
    failures: Failures = Failures()
    draws: Mapping[int, bytes] = {}  # by worker

    @property
    def lacks_places(self) -> bool:
        """Whether it is known only how many batches the streams have given together."""
        return self.batches > 0 and not self.places


_START = Delivered()
_NOWHERE = Place()


class Ledger:
    """A ``Delivered`` for each of an epoch's latest batches. Only the consumer's thread writes it."""

    def __init__(self, start: Delivered = _START, is_resumed: bool = False) -> None:
        self.start = self.now = start
        self.is_resumed = is_resumed  # the user's objects are yet to get the states in ``start``
        self.used: int | None = None  # the batches that the caller has got, if a pipe reads ahead of it
        self.unseen = 0  # results of a head in the calling process that were read and not handed over
        # Without workers, this brings the result of ``carried`` up to date with the caller's objects.
        self.retake: Callable[[Delivered], Delivered] = lambda carried: carried
        self._recent = deque([start])
        self._kept = _RECENT

    @property
    def skipped(self) -> int:
        """The number of a head's first batch."""
        return self.start.batches + self.start.left_out

    @property
    def head_place(self) -> Place:
        return self.start.places.get(0, _NOWHERE)._replace(results=self.skipped, digest=self.start.digest)

    def after(self, batches: int) -> Delivered | None:
        return next((one for one in (*self._recent.copy(), self.start) if one.batches == batches), None)

    def note(self, receipt: Receipt, one_stream: bool, is_handed: bool = True) -> None:
        """One stream's digest covers all before it. Those of several add up."""
        batches, digest, left_out, places, datasets, failures, draws = self.now
        if not receipt.ended:
            digest = receipt.digest if one_stream else ((digest or 0) + receipt.digest) & _MASK
            left_out += not is_handed
        if receipt.snapshot or receipt.ended or not one_stream:
            places = {**places, receipt.shard: places.get(receipt.shard, _NOWHERE).after(receipt)}
        if receipt.dataset:
            datasets = {**datasets, receipt.dataset[0]: receipt.dataset[1]}
        if receipt.draws:
            draws = {**draws, receipt.draws[0]: receipt.draws[1]}
        if (receipt.snapshot or receipt.dataset) and receipt.nbytes > _LARGE_BYTES:
            self._kept = _RECENT_IF_LARGE
        if receipt.failures:
            failures = failures.plus(receipt.failures)
        self.now = Delivered(batches + is_handed, digest, left_out, places, datasets, failures, draws)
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

    def carried(self, shards: Iterable[int], may_go_on: bool, ahead: int, one_stream: bool) -> Delivered:
        """How the next epoch starts, if it has the same objects: with the states that this one has left.

        Each of these streams has made ``ahead`` results that were never handed over.
        """
        now, places = self.now, {}
        earlier = self.after(now.batches - 1) or self.start
        for shard in shards:
            at = now.places.get(shard, _NOWHERE)
            results = (now.batches + now.left_out if one_stream else at.results) + ahead + self.unseen
            if at.snapshot and at.snapshot.at == results and not at.ended:  # a copy must enter the pass
                at = at._replace(snapshot=earlier.places.get(shard, _NOWHERE).snapshot)
            places[shard] = at._replace(results=results).carried(may_go_on)
        draws = self.start.draws if any(at.before for at in places.values()) else now.draws
        return Delivered(places=places, datasets=now.datasets, draws=draws)

    def start_from(self, carried: Delivered) -> None:
        """Before the first batch, take what the workers have shown since the last epoch was left."""
        self.start = self.now = self._recent[0] = carried

    def start_replay(self) -> None:
        self.now = Delivered(digest=0, draws=self.start.draws)
        self._recent = deque([self.now])
