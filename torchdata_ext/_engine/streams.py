"""A head, or the shards of a replica, in the process that runs them: a worker, or else the caller's."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchdata_ext._compat import torch_compat, worker_info
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine.errors import raised_here
from torchdata_ext._engine.ledger import Place, Receipt
from torchdata_ext._engine.replay import REPLAY_DIFFERS, DigestingIterator
from torchdata_ext._engine.stats import Usage, total
from torchdata_ext._plan import graph
from torchdata_ext._plan.datasets import Streamed
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.parts import Branch
from torchdata_ext._rng import seeding
from torchdata_ext._rng.generators import PrivateRandomState
from torchdata_ext._stages import shard_copies
from torchdata_ext._stages.branch_runner import BranchRunner
from torchdata_ext._stages.concurrent.overlapped import Overlapped, overlap
from torchdata_ext._stages.concurrent.stream_calls import Check, StreamCalls
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.failures import LimitReached, joined
from torchdata_ext._stages.meter import Reading
from torchdata_ext._stages.stream_state import Start, StreamState, Warn
from torchdata_ext._state.snapshots import Snapshot

END: Any = object()

_READ_ONCE = "A source that can be read only once cannot be replayed. It needs a state_dict() of its own."
_OTHER_DRAWS = (
    "The stream gave other items after its state was loaded, so that state lacks something that it draws "
    "at its start, such as its order. It gets the random numbers of that start again, but later draws differ "
    "from the saved run's. Put the order, or its seed, into the state."
)
_LOOK_EVERY = 64  # results, between looks at the size of shuffle buffers

Group = Callable[[Iterator[Any]], Iterator[Any]]  # makes a head's results of its items


class Stream:
    """One copy of a branch, which can be brought to any place in an epoch. ``Streams`` owns it."""

    def __init__(
        self, branch: Branch, shard: int, warn: Warn, in_caller: bool, shared: set[int] | None
    ) -> None:
        """If other shards run in its process, ``shared`` has the ids of the generators that they share."""
        self.shard, self.name, self._warn, self._in_caller = shard, graph.name(branch.root), warn, in_caller
        self._turn: list[Any] = [_worker_info(branch, shard, in_caller)] if branch.is_shard else []
        self._state = StreamState(warn, branch.copies or 1, in_caller)
        is_private = in_caller or shared is not None
        with self, PrivateRandomState(0) if is_private else contextlib.nullcontext():
            self.runner = BranchRunner(branch, shard, self._state)
        if is_private:
            owned = [g for g in self.runner.generators if shared is None or id(g) in shared]
            self._turn.append(PrivateRandomState(0, owned))
            for pipe in graph.pipes(self.runner.root) if shared else ():
                if graph.has_method(pipe, "_takes_turns_with"):
                    pipe._takes_turns_with(owned)
        self.retaken = self._state.retaken
        self.items = DigestingIterator(iter(()))
        self._results: Iterator[Any] = self.items
        self.results, self.ended, self._is_new = 0, True, True
        self._behind: tuple[Epoch, Place] | None = None
        self._lacks_state = False
        self._overlapped: list[Overlapped] = []

    def overlap(self, calls: StreamCalls) -> None:
        """Have its maps work on several items at once."""
        self.runner.root, self._overlapped = overlap(self.runner.root, calls)

    def __enter__(self) -> None:
        """Every use of the user's objects is ``with`` this."""
        for part in self._turn:
            part.__enter__()

    def __exit__(self, *_: object) -> None:
        for part in reversed(self._turn):
            part.__exit__()

    def begin(self, epoch: Epoch, place: Place, group: Group, has_last_state: bool = False) -> None:
        """``has_last_state`` says that even new objects are as the last epoch has left them."""
        self._is_in_place = (has_last_state or not self._is_new) and not self._lacks_state
        self._lacks_state = False
        self._group, self._is_new, self._behind = group, False, (epoch, place)
        self.results, self.ended = place.results, place.ended
        with self:
            self._open(epoch, place)

    def _open(self, epoch: Epoch, place: Place, repeats_start: bool = False) -> None:
        for number, pipe in enumerate(self._overlapped):
            pipe.seed = seeding.mix(seeding.mix(self.runner.global_seed(epoch), seeding.SAMPLES), number)
        snapshot = place.snapshot
        sought = None if snapshot and snapshot.at else place.first
        start = snapshot and Start(snapshot, self._is_in_place and not snapshot.at, repeats_start)
        self.items = DigestingIterator(self.runner.begin(epoch, start), sought)
        self.items.value = snapshot.digest if snapshot else 0
        self._results = self._group(self.items)

    def _peek(self) -> int | None:
        self._results = itertools.chain(list(itertools.islice(self._results, 1)), self._results)
        return self.items.first

    def catch_up(self, step: Callable[[int], None] = lambda _: None) -> None:
        """Make the results again that lie between the snapshot and the place. ``step`` hears of each."""
        if self._behind is None:
            return
        (epoch, place), self._behind = self._behind, None
        with self:
            if self.items.sought is not None and (found := self._peek()) != place.first:
                self._reopen(epoch, place)
                if found is not None and self._peek() == found:  # its items differ only between processes
                    self.items.sought = None
            count = self._replay(place, step)
            differs = count and place.digest not in (None, self.items.value)
            if differs and self._state.is_doubtful:
                self._reopen(epoch, place, repeats_start=True)
                self._replay(place, step)
                self._warn("draws", _OTHER_DRAWS)
            elif differs:
                self._warn("replay", REPLAY_DIFFERS.format("The stream"))
            self.runner.failures.take()  # they have been counted

    def _reopen(self, epoch: Epoch, place: Place, repeats_start: bool = False) -> None:
        self.runner.end(release=False)
        self._open(epoch, place, repeats_start)

    def _replay(self, place: Place, step: Callable[[int], None]) -> int:
        numbers = range(place.snapshot.at if place.snapshot else 0, place.results)
        refusal = None  # the objects get their states with the first result, so its error may be theirs
        for number in numbers:
            step(number)
            self.runner.failures.take()
            result = next(self._results, END)
            if type(result) is Raised and number == numbers.start > 0:
                refusal = result
            ended, result = result is END, None
            if refusal and (ended or (number + 1 == place.results and place.digest != self.items.value)):
                raise raised_here(refusal.take())
            if ended and not self._in_caller:
                problem = f"gave {place.results} results, but only {number} when it was replayed."
                raise RuntimeError(f"{self.name} {problem} {_READ_ONCE}")
        return len(numbers)

    def make(self) -> tuple[Any, Receipt]:
        """The next result, or ``END``."""
        with self:
            try:
                result = next(self._results, END)
            except LimitReached as error:
                return END, self._receipt_at_limit(error)
            # A source that starts again in another order gives its first item later. A queue does not.
            if result is END and self.items.sought is not None:
                raise RuntimeError(f"{self.name} gave other items when it was replayed. {_READ_ONCE}")
            return result, self.receipt(result is END)

    def _receipt_at_limit(self, error: LimitReached) -> Receipt:
        """The loader raises when it counts this one."""
        self.ended, failures = True, joined(self.runner.failures.take(), *error.args)
        return Receipt(self.items.value, self.shard, None, failures, ended=True)

    def last_receipt(self, end: StopIteration | LimitReached) -> Receipt:
        """For whoever reads ``items`` itself."""
        with self:
            return self._receipt_at_limit(end) if isinstance(end, LimitReached) else self.receipt(ended=True)

    def receipt(self, ended: bool = False) -> Receipt:
        """For the result that was just made of ``items``, or for their end."""
        if self.results % _LOOK_EVERY == 0:
            self.runner.look_at_buffers()
        self.results, self.ended, digest = self.results + (not ended), ended, self.items.value
        snapshot = (self._state.last_snapshot if ended else self._state.snapshot)(self.results, digest)
        return Receipt(digest, self.shard, snapshot, self.runner.failures.take(), ended)

    def snapshot_now(self) -> Snapshot | None:
        if self.ended or self._behind is not None or not self.results:
            return None
        with self:
            return self._state.snapshot(self.results, self.items.value, now=True)

    def end(self, release: bool) -> None:
        if self._behind is not None and not self.ended and (snapshot := self._behind[1].snapshot):
            self._lacks_state |= bool(
                snapshot.at
            )  # its objects would have got that state with its first result
        with self:
            self._results = self.items = DigestingIterator(iter(()))
            self.ended, self._behind = True, None
            self.runner.end(release)


def _worker_info(branch: Branch, shard: int, in_caller: bool) -> worker_info.InForce:
    streams = (pipe.held.dataset for pipe in graph.pipes(branch.root) if isinstance(pipe, Streamed))
    dataset, seed = (
        (branch.setup.dataset, branch.setup.base_seed) if branch.setup else (next(streams, branch.root), 0)
    )
    info = torch_compat.make_worker_info(shard, branch.copies or 1, seed + shard, dataset)
    return worker_info.InForce(info, whole_process=not in_caller)


class Streams:
    """The streams of one process, which give their results in the scheduler's order. Its runner owns it."""

    def __init__(
        self, branch: Branch, shards: Sequence[int], warn: Warn, in_caller: bool, check: Check
    ) -> None:
        branches, shared = [branch], None
        if branch.is_shard and (in_caller or len(shards) > 1 or branch.may_share_a_process):
            branches = shard_copies.copies(branch, len(shards))
            shared = set(map(id, UserObjectScan(branch.roots()).generators))
        pairs = zip(shards, branches, strict=True)
        self.all = {shard: Stream(one, shard, warn, in_caller, shared) for shard, one in pairs}
        self._turns: list[tuple[int, int]] = []  # a heap, as in the ``ReplicaScheduler``
        self.calls = branch.concurrency and StreamCalls(branch.concurrency, warn, check, not in_caller)
        if self.calls:
            for stream in self.all.values():
                stream.overlap(self.calls)

    def begin(
        self, epoch: Epoch, places: Mapping[int, Place], group: Group = iter, has_last_state: bool = False
    ) -> None:
        if self.calls:
            self.calls.begin()
        for shard, stream in self.all.items():
            stream.begin(epoch, places.get(shard, Place()), group, has_last_state)
        self._turns = sorted((one.results, shard) for shard, one in self.all.items() if not one.ended)

    def next_in_turn(self) -> Stream | None:
        while self._turns:
            stream = self.all[self._turns[0][1]]
            if stream.ended:
                heapq.heappop(self._turns)
            elif stream.results != self._turns[0][0]:
                heapq.heapreplace(self._turns, (stream.results, stream.shard))
            else:
                return stream
        return None

    def read(self) -> Reading:
        return total([Usage(stream.runner.meter.read()) for stream in self.all.values()]).reading

    def end(self, release: bool) -> None:
        with contextlib.ExitStack() as stack:  # one that raises does not keep the others from ending
            for stream in reversed(self.all.values()):
                stack.callback(stream.end, release)
