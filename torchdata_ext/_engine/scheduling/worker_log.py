"""What the worker of some lanes has made, so that another process can take its place and be checked.

Nobody can see what the user's code keeps. So a successor makes again all that followed a snapshot, with at
least one result among it, and must come to the same digest. That result is this epoch's latest; failing that,
the last epoch's; failing that, one that a first successor makes and a second must repeat.
"""

from collections import deque

from torchdata_ext._engine.plan_interface import PlanInterface
from torchdata_ext._pipes.user_streams import UserStreams
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Delivered, Ledger, Place, Receipt, Unfinished
from torchdata_ext._state.snapshots import Snapshot
from torchdata_ext._transport.items import Sealed

_MOST_ENTRY_BYTES = 8 << 20  # of all workers' entries, beyond which each keeps only its latest
_MOST_KEPT_BYTES = 1 << 20  # of an entry that stays after its epoch


class _LaneLog:
    """One lane's results in the running epoch."""

    def __init__(self, start: Place, last_pass: Unfinished | None = None) -> None:
        self.start = self.earlier = self.now = start  # ``earlier`` is the place before the latest result
        self.last_pass, self.draws = last_pass, start.draws
        self.entries: deque[Sealed] = deque()
        self.entry_bytes = 0

    @property
    def has_results(self) -> bool:
        return self.now.results > self.start.results

    def note(self, receipt: Receipt, entry: Sealed | None, most_bytes: int) -> None:
        self.earlier = self.earlier if receipt.ended else self.now
        self.now, self.draws = self.now.after(receipt), receipt.draws[1] if receipt.draws else self.draws
        if entry is not None:  # its snapshot leaves out the generators, which a stream's holds
            self.now = self.now._replace(draws=self.draws)
            self.entry_bytes += entry.nbytes
            if self.entry_bytes > most_bytes:
                self.entries.clear()
            self.entries.append(entry)

    def before_latest(self) -> Place:
        """The present place, with a snapshot from before the latest result."""
        at, entries = self.earlier, (self.entries[-1],) if self.entries else ()
        return self.now._replace(
            snapshot=at.snapshot, origin=at.origin, before=at.before, draws=at.draws, entries=entries
        )

    def to_check(self) -> Place:
        if self.has_results and not self.now.ended:
            return self.before_latest()
        if self.last_pass and not (self.now.results or self.now.ended):
            return Place(digest=0, before=(self.last_pass,))
        return self.now

    def from_origin(self) -> Place | None:
        """The present place, reached from the epoch's start, if that is another way than ``to_check``."""
        snapshot = self.to_check().snapshot
        if self.now.ended or not (snapshot and snapshot.at) or 0 < len(self.entries) < self.now.results:
            return None
        return self.now.from_origin()._replace(draws=self.start.draws, entries=tuple(self.entries))

    def following(self, epoch: Epoch, streams: UserStreams, is_fed: bool) -> "_LaneLog":
        if is_fed:
            start = Place(snapshot=self.now.snapshot and Snapshot(0, 0, self.now.snapshot.data))
        else:
            left_at = self.before_latest() if self.has_results and not self.now.ended else self.now
            start = left_at.carried(streams.may_go_on, epoch)
        last_pass = self.last_pass
        if self.has_results and not (streams.all_have_state or streams.is_dispatched):
            place = self.before_latest()
            entries = tuple(entry for entry in place.entries if entry.nbytes <= _MOST_KEPT_BYTES)
            last_pass = Unfinished(place._replace(entries=entries), epoch)
        return _LaneLog(start if start.before else start._replace(draws=self.draws), last_pass)


class WorkerLog:
    """The lanes of one slot, through all the processes that fill it."""

    def __init__(
        self, starts: dict[int, Place], streams: UserStreams, plan: PlanInterface, is_fed: bool
    ) -> None:
        self._lanes = {shard: _LaneLog(start) for shard, start in starts.items()}
        self._streams, self._is_fed, self._is_checked = streams, is_fed, plan.policy.exact_resume
        self._most_bytes = _MOST_ENTRY_BYTES // plan.workers
        self._holder: object = None  # the process in which the lanes' state lives, or has lived
        self.replaying: object = None  # one that is on its way to that state, and of no use if it stops
        self._from_origin = self._is_unchecked = False

    def place(self, shard: int) -> Place:
        return self._lanes[shard].now

    @property
    def has_ended(self) -> bool:
        return all(lane.now.ended for lane in self._lanes.values())

    def follows_a_loss(self, worker: object) -> bool:
        return self._holder not in (None, worker)

    def start_for(self, worker: object) -> dict[int, Place]:
        checks, places = self._is_checked and self.follows_a_loss(worker), {}
        for shard, lane in self._lanes.items():
            places[shard] = (self._from_origin and lane.from_origin()) or (
                lane.to_check() if checks else lane.now
            )
        under_way = [at for at in places.values() if not at.ended]
        if worker is not self._holder and any(
            at.replayed or (at.before and not at.snapshot) for at in under_way
        ):
            self.replaying = worker
        else:
            self._holder, self.replaying = worker, None
        has_evidence = any(
            lane.has_results or lane.last_pass or lane.now.results for lane in self._lanes.values()
        )
        self._is_unchecked = checks and not has_evidence
        return places

    def note(self, worker: object, receipt: Receipt, entry: Sealed | None = None) -> None:
        self._lanes[receipt.shard].note(receipt, entry, self._most_bytes)
        self._holder, self.replaying, self._from_origin = worker, None, False

    @property
    def wants_repeat(self) -> bool:
        """Whether a successor that nothing has checked has made a result, which another must now repeat."""
        return self._is_unchecked and any(lane.has_results for lane in self._lanes.values())

    @property
    def cannot_be_checked(self) -> bool:
        """Whether such a successor has found its stream empty, as it would if the dead one had used it up."""
        return (
            self._is_unchecked and self.has_ended and self._streams.exist and not self._streams.all_have_state
        )

    def try_from_origin(self) -> bool:
        """After a replay has differed, say whether a longer one could still rebuild the state."""
        self._from_origin = not self._from_origin and any(lane.from_origin() for lane in self._lanes.values())
        return self._from_origin

    @property
    def can_hand_over(self) -> bool:
        """Whether a new worker gets all that a stream's next epoch depends on, without loading anything."""
        if not self._streams.exist:
            return True
        has_all = all(lane.now.ended and lane.now.snapshot for lane in self._lanes.values())
        return self._streams.all_have_state and (has_all or not self._streams.may_go_on)

    def hand_over(self) -> None:
        """The next process starts from what is saved, unchecked."""
        self._holder = None

    def rewind(self) -> None:
        """Have the next process make all of this epoch's results again, as new ones."""
        self._lanes = {shard: _LaneLog(lane.start, lane.last_pass) for shard, lane in self._lanes.items()}
        self._holder = self._holder if any(lane.last_pass for lane in self._lanes.values()) else None

    def next_epoch(self, last: Epoch) -> None:
        self._lanes = {
            n: lane.following(last, self._streams, self._is_fed) for n, lane in self._lanes.items()
        }
        self.replaying, self._from_origin, self._is_unchecked = None, False, False


class WorkerLogs:
    """Those of a plan's workers and of its head's process, for as long as they stay."""

    def __init__(self, plan: PlanInterface, ledger: Ledger) -> None:
        self._is_fed, self.workers = plan.is_fed, []
        streams = plan.worker_job().streams
        for slot in () if plan.interchangeable else range(plan.workers):
            shards = plan.shards[slot :: plan.workers]
            starts = {shard: self._start_of(shard, ledger.start) for shard in shards}
            self.workers.append(WorkerLog(starts, streams, plan, self._is_fed))
        self.head: WorkerLog | None = None
        if (head := plan.head_job()) is not None:
            self.head = WorkerLog(
                {0: ledger.head_place if self._is_fed else Place()}, head.streams, plan, False
            )

    def _start_of(self, shard: int, start: Delivered) -> Place:
        if not self._is_fed:
            return start.places.get(shard, Place(digest=0))._replace(draws=start.draws.get(shard))
        data = start.datasets.get(shard)
        return Place(snapshot=Snapshot(0, 0, data) if data else None, draws=start.draws.get(shard))

    @property
    def all(self) -> list[WorkerLog]:
        return [*self.workers, *filter(None, [self.head])]

    def next_epoch(self, last: Epoch) -> None:
        for log in self.all:
            log.next_epoch(last)

    def at_start(self) -> Delivered:
        """Where the lanes stand at an epoch's start."""
        lanes = {shard: lane.now for log in self.workers for shard, lane in log._lanes.items()}
        draws = {shard: at.draws for shard, at in lanes.items() if at.draws}
        if not self._is_fed:
            return Delivered(places=lanes, draws=draws)
        datasets = {
            shard: at.snapshot.data for shard, at in lanes.items() if at.snapshot and at.snapshot.data
        }
        return Delivered(places={0: self.head.place(0)} if self.head else {}, datasets=datasets, draws=draws)
