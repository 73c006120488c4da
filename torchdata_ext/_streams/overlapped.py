"""A stream's maps under ``concurrency``: its items are read ahead, mapped at once, and given in order.

The source runs on the stream's own thread, and is always the same number of items ahead, so timing changes
nothing that it gives. Memory decides only when those items are started. A snapshot holds the ones that were
read and not yet given, and a restored stream maps them again. A failure counts when its turn comes.
"""

import dataclasses
import itertools
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, cast

from torchdata_ext._calls.pool import Call
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._objects.object_scan import NotUserData, UserObjectScan
from torchdata_ext._pipes import graph, runs, savable
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import GETITEMS_CHUNK, PerItem, SameLength, SharedDraws, copied
from torchdata_ext._pipes.resumable import open_source
from torchdata_ext._pipes.traits import traits
from torchdata_ext._rng import seeding
from torchdata_ext._rng.shared_draws import SharedDrawCheck
from torchdata_ext._samples.concurrent_map import (
    ConcurrentMap,
    Results,
    await_results,
    count_failures,
    holds_a_file,
    start_calls,
)
from torchdata_ext._samples.ordered_map import Waiter, Work
from torchdata_ext._samples.randomness import ConcurrentSeeds, SampleSeeds
from torchdata_ext._samples.sample_function import SampleFunction, Step
from torchdata_ext._samples.stages import StageError
from torchdata_ext._state.cursor import Warn
from torchdata_ext._state.failures import FAILED, FailureLog, Failures
from torchdata_ext._state.snapshots import NotYet, freeze
from torchdata_ext._state.sources import Keeper, SavableItems
from torchdata_ext._transport.measure import size_of

_IN_TURN = (
    "The items of {0} hold open files, which may be parts of one, so concurrency maps them one after "
    "another. Give it paths or bytes, and open each file inside the map."
)
_SHIFTS_SHARDS = (
    "{} has drawn from a global generator under concurrency, and so does the code before the sharding "
    "point. The workers would disagree on their shares, and lose or repeat items. Draw from "
    "torchdata_ext.rng() in the map."
)
_MEASURE_EVERY = 16  # calls


class Overlap(NotUserData):
    """What the overlapped maps of one process share: one ordered map, and so one limit."""

    def __init__(self, ordered_map: ConcurrentMap, warn: Warn, check: Callable[[Any], None]) -> None:
        """``check`` is that of ``Waiter.checking``."""
        self.ordered_map, self.concurrency, self.check = ordered_map, ordered_map.concurrency, check
        self._warn = warn
        self._topics: set[str] = set()
        self.source_draws: bool | None = None  # from a global generator, before the sharding point

    def begin(self) -> None:
        self.ordered_map.begin()
        self._topics.clear()
        self.source_draws = None

    def warn_once(self, topic: str, text: str) -> None:
        """Once in each epoch, since in a worker every warning is a message."""
        if topic not in self._topics:
            self._topics.add(topic)
            self._warn(topic, text)


class Overlapped(SameLength):
    """Follows a run of maps, and calls their functions in their place. They stay for whoever looks."""

    _passes_on = True
    seed = 0

    def __init__(self, run: runs.Run, overlap: Overlap) -> None:
        super().__init__(run[-1])
        self._depth, self._overlap = len(run), overlap

    def _run(self) -> runs.Run:
        run = [self.source]
        while len(run) < self._depth:
            run.insert(0, runs.source_of(run[0]))
        return run

    def __iter__(self) -> Iterator[Any]:
        run = self._run()
        yield from _OverlappedPass(run, self._overlap, self._next_seed()).items(iter(runs.source_of(run[0])))

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        inner, frozen = saved or (None, None)
        run = self._run()
        source = open_source(runs.source_of(run[0]), inner, keeper)
        one = _OverlappedPass(run, self._overlap, self._next_seed())
        if frozen is not None:
            one.restore(frozen)
        return SavableItems(one.items(source.items), lambda: (source.save(), one.save(keeper)))

    def _next_seed(self) -> int:
        seed, self.seed = self.seed, seeding.following(self.seed)
        return seed

    def _describe(self) -> str:
        return graph.name(self.source)


def add_overlapped(root: Pipe, overlap: Overlap) -> tuple[Pipe, list[Overlapped]]:
    """The graph with one of these after each run of maps, and those in the order of their seeds."""
    added = [Overlapped(run, overlap) for run in runs.find(root, overlap.concurrency.asked)]
    for pipe in added:
        root = graph.replace(root, pipe.source, pipe)
    return root, added


@dataclasses.dataclass(slots=True)
class _Chunk:
    """The items of one call: a single one, or those for a ``__getitems__``."""

    position: int
    items: list[Any]
    in_turn: bool = False
    call: Call | None = None


def _function_of(run: runs.Run, overlap: Overlap, seeds: SampleSeeds) -> SampleFunction:
    steps = []
    for pipe in run:
        fn: Any = traits(pipe)._count or vars(pipe).get("_timed") or runs.function_of(pipe)
        steps.append(Step.of(graph.name(pipe), fn, _log_of(pipe) is not None, overlap.concurrency))
    bulk, grain = (steps.pop(0), GETITEMS_CHUNK) if runs.in_bulk(run[0]) else (None, 1)
    return SampleFunction(bulk, steps, seeds, overlap.ordered_map.caller, grain, in_stream=True)


def _log_of(pipe: Pipe) -> FailureLog | None:
    return pipe._failures if isinstance(pipe, PerItem) else None


class _OverlappedPass(NotUserData):
    """One iteration of an ``Overlapped``. Only the thread that takes its items uses it."""

    def __init__(self, run: runs.Run, overlap: Overlap, seed: int) -> None:
        scan = UserObjectScan(map(runs.function_of, run))
        self._run, self._overlap, self._name = run, overlap, graph.name(run[0])
        seeds = ConcurrentSeeds(scan.uses_opencv and "cv2" in sys.modules, seed)
        self._function, self._waiter = _function_of(run, overlap, seeds), Waiter.checking(overlap.check)
        self._log = next(filter(None, map(_log_of, run)), FailureLog())
        self._draws = SharedDrawCheck(scan.generators)
        self._chunks: deque[_Chunk] = deque()  # the first ``_started`` have calls
        self._ready = Results()  # those of the last chunk that are yet to be given
        self._position = self._started = self._taken = 0
        self._call_bytes: int | None = None  # the most that one has returned
        self._source_has_ended = False
        self._source_errors: list[Exception] = []  # one at most, which follows the chunks

    def items(self, source: Iterator[Any]) -> Iterator[Any]:
        try:
            while True:
                while self._ready:
                    self._count_failures()
                    if self._ready[0] is FAILED:
                        self._ready.popleft()
                    else:
                        yield self._ready.popleft()
                self._read(source)
                if not self._chunks:
                    break
                self._ready = self._take()
            if self._source_errors:
                raise self._source_errors.pop()
        finally:
            for chunk in self._chunks:
                if chunk.call is not None:
                    chunk.call.drop()
            self._chunks.clear()
            self._ready.clear()

    def _count_failures(self) -> None:
        """A map's exception is raised as it would be by its own pipe."""
        try:
            return count_failures(self._ready, self._log)
        except StageError as error:
            raised = Raised(cast(Exception, error.__cause__))
        raise raised.take()

    def _read(self, source: Iterator[Any]) -> None:
        """The first call runs alone, to show its size and whether it draws."""
        chunks, size = self._chunks, self._function.grain
        wanted = self._overlap.concurrency.queued if self._position else 1
        while len(chunks) < wanted and not (self._source_has_ended or (chunks and chunks[-1].in_turn)):
            chunk = _Chunk(self._position, [])
            try:
                for item in itertools.islice(source, size):  # a source may reuse an item's memory
                    chunk.in_turn |= holds_a_file(item)
                    chunk.items.append(item if chunk.in_turn else copied(item))
            except Exception as error:
                self._source_errors.append(error)
            self._position += len(chunk.items)
            self._source_has_ended = len(chunk.items) < size
            chunks.extend([chunk] if chunk.items else ())
            if chunk.in_turn:
                self._overlap.warn_once("files", _IN_TURN.format(self._name))
            if self._call_bytes is not None:
                self._start()

    def _start(self) -> None:
        room = self._overlap.concurrency.most_bytes // max(1, self._call_bytes or 1)
        most = min(len(self._chunks), 1 if self._call_bytes is None else max(1, room))
        while self._started < most:
            chunk = self._chunks[self._started]
            (chunk.call,) = start_calls(self._function, [Work(chunk.items, chunk.position, len(chunk.items))])
            self._started += 1

    def _take(self) -> Results:
        chunk = self._chunks[0]
        if self._overlap.source_draws is None:  # no call has begun, so any draw so far was the source's
            shared = (pipe for pipe in graph.pipes(self._run[0]) if isinstance(pipe, SharedDraws))
            self._overlap.source_draws = any(pipe.draws_globally for pipe in shared)
        # While this thread waits, any draw is a sample's. Beside a thread that reads ahead, others draw too.
        is_first = self._position == len(chunk.items)
        is_alone = is_first or threading.current_thread() is threading.main_thread()
        if is_alone and not (chunk.call and chunk.call.done):
            self._draws.start()
        self._start()
        assert chunk.call is not None
        results = await_results(self._function, chunk.call, chunk.items[0], self._waiter)
        self._look_for_draws()
        self._chunks.popleft()
        if self._taken % _MEASURE_EVERY == 0:
            nbytes = sum(map(size_of, filter(_is_sample, results)))
            self._call_bytes = max(nbytes, self._call_bytes or 0) or None
        self._started, self._taken = self._started - 1, self._taken + (self._call_bytes is not None)
        return results

    def _look_for_draws(self) -> None:
        self._draws.look()
        if self._draws.warning is None:
            return
        if self._draws.is_global and self._overlap.source_draws:
            raise RuntimeError(_SHIFTS_SHARDS.format(" or ".join(map(graph.name, self._run))))
        self._overlap.warn_once("draws", self._draws.warning)

    def save(self, keeper: Keeper) -> bytes:
        if self._source_errors or not all(map(_is_sample, self._ready)):
            raise NotYet
        waiting = [(chunk.position, chunk.items) for chunk in self._chunks]
        savable.check_buffer(waiting, self._name, keeper)
        return freeze((self._position, waiting, self._ready), self._name)

    def restore(self, frozen: bytes) -> None:
        self._position, waiting, self._ready = pickle.loads(frozen)
        self._chunks.extend(itertools.starmap(_Chunk, waiting))


def _is_sample(result: Any) -> bool:
    return result is not FAILED and type(result) not in (Failures, Raised)
