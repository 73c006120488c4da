"""Takes the state of a branch that runs as it stands, and brings a new copy of it to that state."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torchdata_ext._compat import datasets_compat
from torchdata_ext._plan import cursors, graph, resumable, set_epoch_analysis, set_epoch_calls
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.set_epoch_calls import HookOrders
from torchdata_ext._rng import draws
from torchdata_ext._rng.generators import AnyGenerator
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.user_state import CounterWatch
from torchdata_ext._state import snapshots, sources
from torchdata_ext._state.snapshots import NotYet, Pacer, Snapshot, Unsavable, has_state
from torchdata_ext._state.sources import Cursor, Keeper

Warn = Callable[[str, str], None]  # a topic and a text

_MOST_UNASKED_BYTES = 8 << 20  # of a pipe's buffers, where none of the user's objects has the protocol
_EXACT_RESULTS = 1000  # up to here, a replay is better than a state that loses rows

REPLAYED = (
    "The stream's state is not saved, because {}. So a resumed run or a new worker reads its items again, "
    "which takes long late in an epoch."
)
_LOSES_BUFFER = (
    "The state of a Hugging Face stream leaves out the rows in its shuffle buffer, so those are lost for "
    "this epoch. To lose none, shuffle with from_dataset(stream).bounded_shuffle(...) instead."
)
_FORGETS = (
    "{} keeps count of what it has seen, but is no part of the stream's state, so it starts afresh. Move "
    "that count into a dataset or pipe that has state_dict() and load_state_dict()."
)
_STARTS_AFRESH = (
    "The last epoch was left before the stream's end, and this copy of the stream has given no state since, "
    "so it starts afresh. If it would have gone on where it stood, its items are repeated. Read the stream "
    "with one iterator throughout, or save after every worker or shard has given a batch."
)


class Start(NamedTuple):
    """Where a stream begins its epoch."""

    snapshot: Snapshot
    is_in_place: bool = False  # it is of the last epoch's end, and the objects are still in that state
    repeats_start: bool = False  # see ``Keeper``


class _State(NamedTuple):
    """What a snapshot holds, as a plain tuple. Checkpoints store it."""

    place: Any  # of the cursors; None at an epoch's end
    finished: dict[int, bytes]
    spent: list[int]
    datasets: list[bytes | None]
    draws: dict[int, Any]
    remarks: list[str]  # warnings for whoever restores it
    is_doubtful: bool


def load_between_passes(objects: Sequence[Any], orders: HookOrders, load: Callable[[], None]) -> None:
    """A state from the last epoch must not undo the ``set_epoch`` that was called for this one."""
    records = ((obj, set_epoch_calls.find(obj)) for obj in objects if set_epoch_calls.has_set_epoch(obj))
    told = [
        obj
        for obj, r in records
        if orders.policy or (r and r.history.token in orders.callers | orders.counted)
    ]
    before = list(map(set_epoch_analysis.stored_epoch, told))
    load()
    with set_epoch_calls.by_the_loader():
        for obj, epoch in zip(told, before, strict=True):
            if epoch is not None and set_epoch_analysis.stored_epoch(obj) != epoch:
                obj.set_epoch(epoch)


def may_go_on(root: Pipe) -> bool:
    """Whether a pass after an unfinished one may depend on that. One of Hugging Face's never does."""
    objects = filter(has_state, resumable.keeper_for(root, 0).objects)
    return any(not any(obj is hub for hub in datasets_compat.streams_in(obj)) for obj in objects)


def hugging_face_streams(root: Pipe) -> list[Any]:
    return [hub for obj in resumable.keeper_for(root, 0).objects for hub in datasets_compat.streams_in(obj)]


class StreamState:
    """The snapshots of one branch. Its ``BranchRunner`` owns it."""

    def __init__(self, warn: Warn, copies: int, in_caller: bool) -> None:
        """In the calling process a state can be taken when it is wanted, so it is rarely taken before."""
        self._warn, self._copies, self._pacer = warn, copies, Pacer(cheap_is_free=not in_caller)
        self._keeper = Keeper(0)
        self._save: Callable[[], Any] | None = None  # None while no state is taken
        self._tracked: list[resumable.Tracked] = []
        self._datasets: list[Any] = []  # the map-style ones that have the protocol
        self._late: Snapshot | None = None
        self.is_doubtful = False  # the snapshot that was restored must be checked by a replay

    def begin(self, root: Pipe, owned: Sequence[AnyGenerator], replayed_because: str | None) -> bool:
        """Say whether this epoch's state is taken. Call this once all is seeded."""
        self.end()
        pipes, earlier = graph.pipes(root), self._keeper
        self._keeper = keeper = resumable.keeper_for(root, _MOST_UNASKED_BYTES // self._copies)
        keeper.finished, keeper.spent = earlier.finished, earlier.spent
        self._datasets = [
            ds for p in pipes if graph.has_method(p, "_looked_up") and has_state(ds := p._looked_up())
        ]
        stateful = [*filter(has_state, keeper.objects), *self._datasets]
        if stateful:
            keeper.findings.add(sources.HAS_STATE)
            keeper.most_bytes = resumable.MOST_BYTES // self._copies
        if not (keeper.objects or self._datasets or any(isinstance(p, resumable.Resumable) for p in pipes)):
            return False
        if (reason := replayed_because or cursors.obstacle(root)) is not None:
            self._give_up(reason)
            return False
        self._tracked = resumable.track_inputs(root)
        saved_apart = [*keeper.objects, *self._datasets]
        parts = [
            v for p in pipes if not cursors.is_users(p) for v in vars(p).values() if not graph.is_pipe(v)
        ]
        theirs = {id(g) for g in UserObjectScan(saved_apart, [*self._tracked]).generators}
        self._owned = keeper.generators = [generator for generator in owned if id(generator) not in theirs]
        self._counters, self._at_start = CounterWatch(parts, [*saved_apart, *pipes]), draws.marks()
        return True

    def _give_up(self, reason: str) -> None:
        self._save = None
        if sources.HAS_STATE in self._keeper.findings:
            self._warn("state", REPLAYED.format(reason))

    def open(
        self, open_at: Callable[[Any, Keeper], Cursor], start: Start | None, orders: HookOrders
    ) -> Iterator[Any]:
        """The items after ``start``."""
        keeper, self.is_doubtful = self._keeper, False
        keeper.repeats_start = bool(start and start.repeats_start)
        state = _State(*pickle.loads(start.snapshot.data)) if start and start.snapshot.data else None
        if start and state and start.is_in_place:
            keeper.finished.update(state.finished)
            keeper.spent.update(state.spent)
        elif state:
            load_between_passes([*keeper.objects, *self._datasets], orders, lambda: self._load(state))
            draws.restore(state.draws, self._owned)
            self.is_doubtful = state.is_doubtful
            for remark in state.remarks:
                self._warn(remark, remark)
        elif start and not start.is_in_place:
            self._warn("afresh", _STARTS_AFRESH)
        cursor = open_at(state and state.place, keeper)
        self._save = cursor.save
        return cursor.items

    def _load(self, state: _State) -> None:
        self._keeper.restore(state.finished)
        for dataset, frozen in zip(self._datasets, state.datasets, strict=False):
            snapshots.load(dataset, frozen)

    def _data(self, at: int, ended: bool = False) -> bytes:
        assert self._save is not None
        findings, remarks = self._keeper.findings, []
        if not ended and sources.LOSES_BUFFER in findings:
            if at <= _EXACT_RESULTS:
                raise NotYet
            remarks.append(_LOSES_BUFFER)
        findings.discard(sources.DOUBTFUL)
        saved = None if ended else self._save()
        if not ended and (counter := self._counters.changed()) is not None:
            if sources.HAS_STATE not in findings:
                raise Unsavable(f"{counter} keeps count")
            remarks.append(_FORGETS.format(counter))
        datasets = list(map(snapshots.frozen_state_of, self._datasets))
        states = {} if ended else draws.states(draws.moved_since(self._at_start), self._owned)
        objects = self._keeper.finished, list(self._keeper.spent), datasets
        return pickle.dumps((saved, *objects, states, remarks, sources.DOUBTFUL in findings), 4)

    def snapshot(self, at: int, digest: int, now: bool = False) -> Snapshot | None:
        """One for the result that was just made, if it is time for one. It may be that of the last result."""
        if self._save is None:
            return None
        try:
            data = self._data(at) if now else self._pacer.take(lambda: self._data(at))
        except NotYet as error:
            if str(error) and at == _EXACT_RESULTS:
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
        state, objects = _State(*pickle.loads(last.data)), self._keeper.objects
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


class DatasetStates:
    """The states of a tail's map-style datasets, in one process. Its ``TailRunner`` owns it."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets, self._pacer, self._can_save = datasets, Pacer(cheap_is_free=False), bool(datasets)

    def load(self, data: bytes | None, epoch: Epoch) -> None:
        def load() -> None:
            for dataset, frozen in zip(self._datasets, pickle.loads(data or b""), strict=False):
                snapshots.load(dataset, frozen)

        if data:
            load_between_passes(self._datasets, epoch.hooks, load)

    def _data(self) -> bytes:
        return pickle.dumps(list(map(snapshots.frozen_state_of, self._datasets)), 4)

    def state(self, warn: Warn, paced: bool = False) -> bytes | None:
        try:
            return None if not self._can_save else self._pacer.take(self._data) if paced else self._data()
        except Unsavable as error:
            self._can_save = False
            warn("state", f"The dataset's state is not saved, because {error}.")
            return None
