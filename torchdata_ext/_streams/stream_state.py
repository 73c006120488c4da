"""Takes the state of a branch that runs as it stands, and brings a new copy of it to that state."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._objects.user_state import CounterWatch
from torchdata_ext._pipes import graph, resumable, savable
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.traits import traits
from torchdata_ext._rng import draws
from torchdata_ext._rng.generators import AnyGenerator
from torchdata_ext._state import snapshots, sources
from torchdata_ext._state.cursor import Warn
from torchdata_ext._state.snapshots import NotYet, Pacer, Snapshot, Unsavable, has_state
from torchdata_ext._state.sources import Keeper, SavableItems
from torchdata_ext._streams.branch import Branch

_MOST_UNASKED_BYTES = 8 << 20  # of a pipe's buffers, where none of the user's objects has the protocol
_PATIENCE = 1000  # results, after which a state that can never be taken yet is given up
REPLAYED = (
    "The stream's state is not saved, because {}. So a resumed run or a new worker reads its items again, "
    "which takes long late in an epoch."
)
_LOSES_BUFFER = (
    "The state of a Hugging Face stream leaves out the rows in its shuffle buffer, so with "
    "exact_resume=False those are lost for this epoch. To lose none, shuffle with "
    "from_dataset(stream).bounded_shuffle(...)."
)
_FORGETS = (
    "{} keeps count of what it has seen, but is no part of the stream's state, so with exact_resume=False it "
    "starts afresh. Move that count into a dataset or pipe that has state_dict() and load_state_dict()."
)


class _SnapshotData(NamedTuple):
    """What a snapshot holds, as a plain tuple. Checkpoints store it."""

    place: Any  # of the pipes; None at an epoch's end
    finished: dict[int, bytes]
    spent: list[int]
    datasets: list[bytes | None]
    draws: dict[int, Any]
    remarks: list[str]  # what it is known to lack
    is_doubtful: bool


def is_lossy(snapshot: Snapshot | None) -> bool:
    """Whether it is known to lack something, so that only a replay is exact."""
    return bool(snapshot and snapshot.data and _SnapshotData(*pickle.loads(snapshot.data)).remarks)


class StreamState:
    """The snapshots of one branch."""

    def __init__(self, warn: Warn, branch: Branch, in_caller: bool) -> None:
        # In the calling process a state can be taken when it is wanted, so it is rarely taken before. But
        # on the caller's own generators, batches since the last one could not be made again.
        on_demand = in_caller and branch.policy.seeds_globals
        self._warn, self._copies, self._pacer = warn, branch.copies or 1, Pacer(cheap_is_free=not on_demand)
        self._opens_at_once = in_caller and branch.policy.as_torch
        self.drawn_since: draws.DrawWatch | None = None  # if the generators run on between epochs
        self._branch, self._keeper = branch, Keeper(0)
        self._save: Callable[[], Any] | None = None  # None while no state is taken
        self._tracked: list[savable.Tracked] = []
        self._datasets: list[Any] = []  # the map-style ones that have the protocol
        self._late: Snapshot | None = None
        self._unread: dict[int, bytes] | None = None  # the objects' states before a doubtful one was loaded

    def begin(self, root: Pipe, owned: Sequence[AnyGenerator]) -> bool:
        """Say whether this epoch's state is taken. Call this once all is seeded."""
        self.end()
        pipes, earlier = graph.pipes(root), self._keeper
        self._keeper = keeper = resumable.keeper_for(root, _MOST_UNASKED_BYTES // self._copies)
        keeper.finished, keeper.spent = earlier.finished, earlier.spent
        keeper.opens_at_once = self._opens_at_once
        self._datasets = list(filter(has_state, (traits(pipe)._looked_up() for pipe in pipes)))
        stateful = [*filter(has_state, keeper.objects), *self._datasets]
        if stateful:
            keeper.findings.add(sources.HAS_STATE)
            keeper.most_bytes = resumable.MOST_BYTES // self._copies
        if not (keeper.objects or self._datasets or any(isinstance(p, resumable.Resumable) for p in pipes)):
            return False
        if (reason := self._branch.replayed_because or savable.obstacle(root)) is not None:
            self._give_up(reason)
            return False
        self._tracked = resumable.track_inputs(root)
        saved_apart = [*keeper.objects, *self._datasets]
        parts = [v for p in pipes if not savable.is_users(p) for v in vars(p).values() if not is_pipe(v)]
        scan = UserObjectScan(saved_apart, self._tracked, nearby=not self._branch.policy.seeds_owned)
        theirs = set(map(id, scan.generators))
        self._owned = keeper.generators = [generator for generator in owned if id(generator) not in theirs]
        self._counters = CounterWatch(parts, [*saved_apart, *pipes])
        self._draws = self.drawn_since or draws.DrawWatch()
        return True

    def _give_up(self, reason: str) -> None:
        self._save = None
        if sources.HAS_STATE in self._keeper.findings:
            self._warn("state", REPLAYED.format(reason))

    def open(
        self,
        open_at: Callable[[Any, Keeper], SavableItems],
        start: Snapshot | None,
        in_place: bool,
        after_load: Callable[[], object],
    ) -> Iterator[Any]:
        """The items after ``start``. ``in_place`` says that the objects are as the last epoch has left them.

        If they are not, and ``start`` is from that epoch's end, ``after_load`` is called.
        """
        keeper, self._unread = self._keeper, None
        state = _SnapshotData(*pickle.loads(start.data)) if start and start.data else None
        if start and state and in_place and not start.at:
            keeper.finished.update(state.finished)
            keeper.spent.update(state.spent)
        elif start and state:
            if state.is_doubtful:
                self._keep_unread_states()
            self._load(state)
            if not start.at:
                after_load()
            draws.restore(state.draws, self._owned)
            for remark in () if self._branch.policy.exact_resume else state.remarks:
                self._warn("replay", remark)
        cursor = open_at(state and state.place, keeper)
        self._save = cursor.save
        return cursor.items

    def _keep_unread_states(self) -> None:
        with contextlib.suppress(Unsavable):
            states = map(snapshots.frozen_state_of, self._keeper.objects)
            self._unread = {number: state for number, state in enumerate(states) if state}

    @property
    def is_doubtful(self) -> bool:
        """Whether the snapshot that was loaded may lack the stream's order, and can be taken back."""
        return self._unread is not None

    def take_back(self) -> None:
        unread, self._unread = self._unread or {}, None
        for number, state in unread.items():
            snapshots.load(self._keeper.objects[number], state)

    def _load(self, state: _SnapshotData) -> None:
        self._keeper.restore(state.finished)
        for dataset, frozen in zip(self._datasets, state.datasets, strict=False):
            snapshots.load(dataset, frozen)

    def _data(self, at: int, ended: bool = False) -> bytes:
        assert self._save is not None
        findings, remarks = self._keeper.findings, []
        if not ended and sources.LOSES_BUFFER in findings:
            remarks.append(_LOSES_BUFFER)
        findings.discard(sources.DOUBTFUL)
        saved = None if ended else self._save()
        if not ended and (counter := self._counters.changed()) is not None:
            if sources.HAS_STATE not in findings:
                raise Unsavable(f"{counter} keeps count")
            remarks.append(_FORGETS.format(counter))
        datasets = list(map(snapshots.frozen_state_of, self._datasets))
        states = {} if ended else draws.states(self._draws.moved(), self._owned)
        objects = self._keeper.finished, list(self._keeper.spent), datasets
        return pickle.dumps((saved, *objects, states, remarks, sources.DOUBTFUL in findings), 4)

    def snapshot(self, at: int, digest: int, now: bool = False) -> Snapshot | None:
        """One for the result that was just made, if it is time for one. It may be that of the last result."""
        if self._save is None:
            return None
        try:
            data = self._data(at) if now else self._pacer.take(lambda: self._data(at))
        except NotYet as error:
            if str(error) and at == _PATIENCE:
                self._give_up(str(error))
            data = None
        except Unsavable as error:
            self._give_up(str(error))
            data = None
        found = Snapshot(at, digest, data) if data else None
        if now:
            return None if sources.DOUBTFUL in self._keeper.findings else found
        if found is not None and sources.DOUBTFUL in self._keeper.findings:
            found, self._late = self._late, found  # so that a restored copy has a result to be checked by
        else:
            found, self._late = found or self._late, None
        return found

    def last_snapshot(self, at: int, digest: int) -> Snapshot | None:
        """What the objects take from this epoch into the next, if anything."""
        try:
            has_any = self._save is not None and (self._keeper.finished or self._datasets)
            return Snapshot(at, digest, self._data(at, ended=True)) if has_any else None
        except Unsavable:
            return None

    def retaken(self, last: Snapshot) -> Snapshot:
        """A ``last_snapshot`` with the states of now, since the caller may have changed its objects."""
        if not last.data:
            return last
        state, objects = _SnapshotData(*pickle.loads(last.data)), self._keeper.objects
        try:
            finished = {n: snapshots.frozen_state_of(objects[n]) or old for n, old in state.finished.items()}
            state = state._replace(
                finished=finished, datasets=list(map(snapshots.frozen_state_of, self._datasets))
            )
        except Unsavable:
            return last
        return last._replace(data=pickle.dumps(tuple(state), 4))

    def end(self) -> None:
        self._save = self._late = None
        for pipe in self._tracked:
            pipe._track = None
        if self._tracked and self._branch.is_borrowed:
            resumable.untrack_inputs(self._branch.root)
