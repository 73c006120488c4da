"""A head, or the shards of a replica, in the process that runs them: a worker, or else the caller's."""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchdata_ext._borrowing import Kept
from torchdata_ext._compat import torch_compat, worker_info
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.datasets import Streamed
from torchdata_ext._pipes.traits import traits
from torchdata_ext._report.stats import Usage, total
from torchdata_ext._rng import draws, generators, seeding
from torchdata_ext._rng.generators import PrivateRandomState, PrivateRng, SavedStates
from torchdata_ext._samples.concurrent_map import ConcurrentMap
from torchdata_ext._samples.meter import Reading
from torchdata_ext._samples.ordered_map import OrderedMap, PlainMap
from torchdata_ext._state.cursor import END, OnReplay, Warn
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import LimitReached, joined
from torchdata_ext._state.ledger import Place, Receipt
from torchdata_ext._state.snapshots import Snapshot
from torchdata_ext._streams import shard_copies
from torchdata_ext._streams.branch import Branch
from torchdata_ext._streams.branch_runner import BranchRunner
from torchdata_ext._streams.digesting import DigestingIterator
from torchdata_ext._streams.lane import Lane
from torchdata_ext._streams.overlapped import Overlap, Overlapped, add_overlapped
from torchdata_ext._streams.stream_state import StreamState, is_lossy

_LOOK_EVERY = 64  # results, between looks at the size of shuffle buffers

Grouping = Callable[[Iterator[Any]], Iterator[Any]]  # makes a head's results of its items


class Stream(Lane):
    """One copy of a branch. ``Streams`` owns it."""

    noun = "The stream"

    def __init__(
        self, branch: Branch, shard: int, warn: Warn, in_caller: bool, shared: set[int] | None
    ) -> None:
        """If other shards run in its process, ``shared`` has the ids of the generators that they share."""
        super().__init__(shard, branch.policy, warn)
        self.name, self._in_caller = graph.name(branch.root), in_caller
        self._turn: list[Any] = [_worker_info(branch, shard, in_caller)] if branch.is_shard else []
        self._state = StreamState(warn, branch, in_caller)
        is_private = branch.policy.seeds_globals and (in_caller or shared is not None)
        with self, PrivateRandomState(0) if is_private else contextlib.nullcontext():
            self.runner = BranchRunner(branch, shard, self._state, in_caller)
        if is_private:
            seeded = self.runner.generators if branch.policy.seeds_owned else []
            owned = [g for g in seeded if shared is None or id(g) in shared]
            self._turn.append(PrivateRandomState(0, owned))
            for pipe in graph.pipes(self.runner.root) if shared else ():
                traits(pipe)._takes_turns_with(owned)
        elif in_caller:
            self._turn.append(PrivateRng())
        else:
            self._follow_draws()
            self._state.drawn_since = draws.DrawWatch() if self._draws else None
        self.retaken = self._state.retaken
        self.items = DigestingIterator(iter(()))
        self._results: Iterator[Any] = self.items
        self.group: Grouping = iter
        self._began_at = 0
        self._overlapped: list[Overlapped] = []

    def overlap(self, overlap: Overlap) -> None:
        """Have its maps work on several items at once."""
        self.runner.root, self._overlapped = add_overlapped(self.runner.root, overlap)

    def __enter__(self) -> None:
        """Every use of the user's objects is ``with`` this."""
        for part in self._turn:
            part.__enter__()

    def __exit__(self, *_: object) -> None:
        for part in reversed(self._turn):
            part.__exit__()

    @property
    def digest(self) -> int:
        return self.items.value

    def seek(
        self, epoch: Epoch, place: Place, has_last_state: bool = False, on_replay: OnReplay = lambda _: None
    ) -> None:
        self._began_at = place.results
        if self._policy.exact_resume and not place.ended and is_lossy(place.snapshot):
            place = place.from_origin()
        uses_callers = self._in_caller and not self._policy.seeds_globals
        self._draws_at_start = SavedStates() if uses_callers or self._draws else None
        with self:
            super().seek(epoch, place, has_last_state)
        if uses_callers and self._draws_at_start and (self._behind or (place.snapshot and place.snapshot.at)):
            with Kept(self._draws_at_start.restore):  # a replay must not move the caller's generators
                self.catch_up(on_replay)

    def _open(self, epoch: Epoch, place: Place, in_place: bool) -> None:
        of_samples = seeding.mix(self.runner.seeds.global_seed(epoch), seeding.SAMPLES)
        for number, pipe in enumerate(self._overlapped):
            pipe.seed = seeding.mix(of_samples, number)
        snapshot, self._epoch = place.snapshot, epoch
        self.items = DigestingIterator(self.runner.begin(epoch, snapshot, in_place), epoch)
        self.items.value = snapshot.digest if snapshot else 0
        self._results = self.group(self.items)

    def catch_up(self, on_replay: OnReplay = lambda _: None) -> None:
        if self._behind is not None:
            with self:
                super().catch_up(on_replay)
                self.runner.failures.take()  # they have been counted

    def _again(self, place: Place, number: int) -> Any:
        self.runner.failures.take()
        return self._next(number)

    def _next(self, number: int) -> Any:
        if self._policy.seeds_rng_by_batch:
            generators.seed_rng(
                self._epoch.rng_seed_of_batch(number, None if self._in_caller else self.shard)
            )
        return next(self._results, END)

    def _leave(self, release: bool = False) -> None:
        self._results = self.items = DigestingIterator(iter(()))
        self.runner.end(release)

    def _try_from_origin(self) -> bool:
        assert self._behind is not None
        if not self._state.is_doubtful:
            return False
        self._leave()
        self._state.take_back()
        if self._draws_at_start is not None:
            self._draws_at_start.restore()
            draws.load(self._behind[1].draws)
        return True

    def next(self) -> tuple[Any, Receipt]:
        """The next result, or ``END``."""
        with self:
            try:
                result = self._next(self.results)
            except LimitReached as error:
                return END, self.receipt_at_limit(error)
            return result, self.receipt(result is END)

    def receipt_at_limit(self, error: LimitReached) -> Receipt:
        """The loader raises when it counts this one."""
        self.ended, failures = True, joined(self.runner.failures.take(), *error.args)
        return Receipt(self.items.value, self.shard, None, failures, ended=True)

    def receipt(self, ended: bool = False) -> Receipt:
        """For the result that was just made of ``items``, or for their end."""
        if self.results % _LOOK_EVERY == 0:
            self.runner.look_at_buffers()
        self.results, self.ended, digest = self.results + (not ended), ended, self.items.value
        snapshot = (self._state.last_snapshot if ended else self._state.snapshot)(self.results, digest)
        return Receipt(digest, self.shard, snapshot, self.runner.failures.take(), ended, draws=self._drawn())

    def save(self) -> Snapshot | None:
        """A snapshot of this very moment, if one can be had."""
        if self.ended or self._behind is not None or not self.results:
            return None
        with self:
            return self._state.snapshot(self.results, self.items.value, now=True)

    def end(self, release: bool) -> None:
        is_unread = self._behind is not None or 0 < self._began_at == self.results
        if is_unread and not self.ended:  # its objects never got as far as the place
            self._is_in_place = False
        with self:
            self.ended, self._behind = True, None
            self._leave(release)


def _worker_info(branch: Branch, shard: int, in_caller: bool) -> worker_info.InForce:
    streams = (pipe.held.dataset for pipe in graph.pipes(branch.root) if isinstance(pipe, Streamed))
    dataset = branch.setup.dataset if branch.setup else next(streams, branch.root)
    seed = branch.setup.base_seed if branch.setup else 0
    info = torch_compat.make_worker_info(shard, branch.copies or 1, seed + shard, dataset)
    return worker_info.InForce(info, whole_process=not in_caller)


class Streams:
    """The streams of one process, which give their results in the scheduler's order."""

    def __init__(
        self, branch: Branch, shards: Sequence[int], warn: Warn, in_caller: bool, check: Callable[[Any], None]
    ) -> None:
        branches, shared = [branch], None
        if branch.is_shard and (in_caller or len(shards) > 1 or branch.may_share_a_process):
            branches = shard_copies.copies(branch, len(shards))
            shared = set(map(id, UserObjectScan(branch.roots()).generators))
        pairs = zip(shards, branches, strict=True)
        self.all = {shard: Stream(one, shard, warn, in_caller, shared) for shard, one in pairs}
        self._turns: list[tuple[int, int]] = []  # a heap, as in the ``LaneScheduler``
        self.ordered_map: OrderedMap = PlainMap()
        self._overlap: Overlap | None = None
        if branch.concurrency:
            self.ordered_map = ConcurrentMap(branch.concurrency, keeps_loop=not in_caller)
            self._overlap = Overlap(self.ordered_map, warn, check)
            for stream in self.all.values():
                stream.overlap(self._overlap)

    def begin(
        self,
        epoch: Epoch,
        places: Mapping[int, Place],
        group: Grouping = iter,
        has_last_state: bool = False,
        on_replay: OnReplay = lambda _: None,
    ) -> None:
        if self._overlap is not None:
            self._overlap.begin()
        for shard, stream in self.all.items():
            stream.group = group
            stream.seek(epoch, places.get(shard, Place()), has_last_state, on_replay)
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

    @property
    def has_release_hooks(self) -> bool:
        return any(stream.runner.hooks.has_release for stream in self.all.values())

    def read(self) -> Reading:
        return total([Usage(stream.runner.meter.read()) for stream in self.all.values()]).reading

    def end(self, release: bool) -> None:
        with contextlib.ExitStack() as stack:  # one that raises does not keep the others from ending
            for stream in reversed(self.all.values()):
                stack.callback(stream.end, release)
