"""A stream's maps under ``concurrency``: its items are read ahead, mapped at once, and given in order.

The source runs on the stream's own thread, and is always the same number of items ahead, so timing changes
nothing that it gives. Memory decides only when those items are started. A snapshot holds the ones that were
read and not yet given, and a restored stream maps them again. A failure counts when its turn comes.
"""

import dataclasses
import functools
import itertools
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from torchdata_ext._calls.pool import Call, CallPool
from torchdata_ext._compat import worker_info
from torchdata_ext._plan import cursors, graph
from torchdata_ext._plan.concurrent import runs
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.object_scan import NotUserData, UserObjectScan
from torchdata_ext._plan.pipes import GETITEMS_CHUNK, SameLength, SharedDraws, copied
from torchdata_ext._plan.resumable import open_source
from torchdata_ext._plan.tail import StageError
from torchdata_ext._rng import seeding
from torchdata_ext._rng.draw_watch import DrawWatch
from torchdata_ext._stages.concurrent import steps
from torchdata_ext._stages.concurrent.inputs import holds_a_file
from torchdata_ext._stages.concurrent.stream_calls import StreamCalls
from torchdata_ext._stages.meter import Count
from torchdata_ext._stages.randomness import SampleSeeds
from torchdata_ext._state.snapshots import NotYet, freeze
from torchdata_ext._state.sources import Cursor, Keeper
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


class Overlapped(SameLength):
    """Follows a run of maps, and calls their functions in their place. They stay for whoever looks."""

    _passes_on = True
    seed = 0

    def __init__(self, run: runs.Run, calls: StreamCalls) -> None:
        super().__init__(run[-1])
        self._depth, self._calls = len(run), calls

    def _run(self) -> runs.Run:
        run = [self.source]
        while len(run) < self._depth:
            run.insert(0, runs.source_of(run[0]))
        return run

    def __iter__(self) -> Iterator[Any]:
        run = self._run()
        yield from _Pass(run, self._calls, self._next_seed()).items(iter(runs.source_of(run[0])))

    def _open(self, saved: Any, keeper: Keeper) -> Cursor:
        inner, frozen = saved or (None, None)
        run = self._run()
        source, one = (
            open_source(runs.source_of(run[0]), inner, keeper),
            _Pass(run, self._calls, self._next_seed()),
        )
        if frozen is not None:
            one.restore(frozen)
        return Cursor(one.items(source.items), lambda: (source.save(), one.save(keeper)))

    def _next_seed(self) -> int:
        seed, self.seed = self.seed, seeding.following(self.seed)
        return seed

    def _describe(self) -> str:
        return graph.name(self.source)


def overlap(root: Pipe, calls: StreamCalls) -> tuple[Pipe, list[Overlapped]]:
    """The graph with one of these after each run of maps, and those in the order of their seeds."""
    added = [Overlapped(run, calls) for run in runs.find(root, calls.concurrency.asked)]
    for pipe in added:
        root = graph.replace(root, pipe.source, pipe)
    return root, added


class _Failed(NamedTuple):
    """In the place of a sample whose map has raised."""

    step: int
    value: Any  # that the map was given
    error: BaseException


@dataclasses.dataclass(slots=True)
class _Entry:
    """The items of one call: a single one, or those for a ``__getitems__``."""

    position: int
    items: list[Any]
    in_turn: bool = False
    call: Call | None = None


class _Loader(NotUserData):
    """The part of a pass that runs on the threads or in the tasks. It changes nothing of its own."""

    def __init__(self, run: runs.Run, calls: StreamCalls, seed: int, uses_opencv: bool) -> None:
        assert calls.pool is not None
        self.pool: CallPool = calls.pool
        self.in_bulk = runs.in_bulk(run[0])
        functions: list[Any] = [
            vars(p).get("_count") or vars(p).get("_timed") or runs.function_of(p) for p in run
        ]
        named = zip(map(graph.name, run), functions, strict=True)
        self._steps = [steps.step_of(name, fn, calls.concurrency) for name, fn in named]
        self._seeds = SampleSeeds(seed, uses_opencv)

    async def load(self, entry: _Entry, info: object) -> deque[Any]:
        worker_info.set_for_this_context(info)
        # A map may change its item, and a snapshot may need that later.
        values = deque(entry.items if entry.in_turn else map(copied, entry.items))
        if self.in_bulk:
            self._seeds.use(self._seeds.of_chunk(entry.position))
            values = deque(await self._fetch(list(values)))
        for position in range(entry.position, entry.position + len(values)):
            self._seeds.use(self._seeds.of_sample(position))
            values.append(await self._map(values.popleft()))
        return values

    async def _fetch(self, items: list[Any]) -> list[Any]:
        """If the call fails, each item is tried alone."""
        try:
            return await steps.in_bulk(self.pool, self._steps[0], items)
        except StageError as error:
            if len(items) == 1:
                return [_Failed(0, items[0], error.__cause__ or error)]
        return [value for item in items for value in await self._fetch([item])]

    async def _map(self, value: Any) -> Any:
        started = perf_counter()
        for number in range(self.in_bulk, len(self._steps)) if type(value) is not _Failed else ():
            step = self._steps[number]
            if type(step.fn) is Count:
                with self.pool.tally:
                    step.fn.seconds += perf_counter() - started
            try:
                value = await steps.run(self.pool, [step], value, None)
            except StageError as error:
                return _Failed(number, value, error.__cause__ or error)
        return value


class _Pass(NotUserData):
    """One iteration of an ``Overlapped``. Only the thread that takes its items uses it."""

    def __init__(self, run: runs.Run, calls: StreamCalls, seed: int) -> None:
        scan = UserObjectScan(map(runs.function_of, run))
        self._run, self._calls, self._name = run, calls, graph.name(run[0])
        self._loader = _Loader(run, calls, seed, scan.uses_opencv and "cv2" in sys.modules)
        self._draws = DrawWatch(scan.generators)
        self._entries: deque[_Entry] = deque()  # the first ``_started`` have calls
        self._ready: deque[Any] = deque()  # the samples of the last entry that are yet to be given
        self._position = self._started = self._taken = 0
        self._call_bytes: int | None = None  # the most that one has returned
        self._source_has_ended = False
        self._source_errors: list[Exception] = []  # one at most, which follows the entries

    def items(self, source: Iterator[Any]) -> Iterator[Any]:
        try:
            while True:
                while self._ready:
                    if type(self._ready[0]) is _Failed:
                        self._fail()
                    else:
                        yield self._ready.popleft()
                self._read(source)
                if not self._entries:
                    break
                self._ready = self._take()
            if self._source_errors:
                raise self._source_errors.pop()
        finally:
            for entry in self._entries:
                if entry.call is not None:
                    entry.call.drop()
            self._entries.clear()
            self._ready.clear()

    def _fail(self) -> None:
        step, value, error = self._ready.popleft()
        try:
            note = getattr(self._run[step], "__dict__", {}).get("_on_failure")
            if note is None or not isinstance(error, Exception):
                raise error
            note(value, error)
        finally:
            del error  # or its traceback would hold it

    def _read(self, source: Iterator[Any]) -> None:
        """The first call runs alone, to show its size and whether it draws."""
        entries, size = self._entries, GETITEMS_CHUNK if self._loader.in_bulk else 1
        wanted = self._calls.concurrency.queued if self._position else 1
        while len(entries) < wanted and not (self._source_has_ended or (entries and entries[-1].in_turn)):
            entry = _Entry(self._position, [])
            try:
                for item in itertools.islice(source, size):  # a source may reuse an item's memory
                    entry.in_turn |= holds_a_file(item)
                    entry.items.append(item if entry.in_turn else copied(item))
            except Exception as error:
                self._source_errors.append(error)
            self._position += len(entry.items)
            self._source_has_ended = len(entry.items) < size
            entries.extend([entry] if entry.items else ())
            if entry.in_turn:
                self._calls.warn_once("files", _IN_TURN.format(self._name))
            if self._call_bytes is not None:
                self._start()

    def _start(self) -> None:
        room = self._calls.concurrency.most_bytes // max(1, self._call_bytes or 1)
        most = min(len(self._entries), 1 if self._call_bytes is None else max(1, room))
        while self._started < most:
            entry = self._entries[self._started]
            job = functools.partial(self._loader.load, dataclasses.replace(entry), get_worker_info())
            (entry.call,) = self._loader.pool.start([job])
            self._started += 1

    def _take(self) -> deque[Any]:
        entry = self._entries[0]
        if self._calls.source_draws is None:  # no call has begun, so any draw so far was the source's
            shared = (pipe for pipe in graph.pipes(self._run[0]) if isinstance(pipe, SharedDraws))
            self._calls.source_draws = any(pipe.draws_globally for pipe in shared)
        # While this thread waits, any draw is a sample's. Beside a thread that reads ahead, others draw too.
        is_alone = threading.current_thread() is threading.main_thread() or not self._position - len(
            entry.items
        )
        if is_alone and not (entry.call and entry.call.done):
            self._draws.start()
        self._start()
        assert entry.call is not None
        samples: deque[Any] = self._calls.result(self._loader.pool, entry.call, entry.items[0])
        self._look_for_draws()
        self._entries.popleft()
        if self._taken % _MEASURE_EVERY == 0:
            nbytes = sum(size_of(sample) for sample in samples if type(sample) is not _Failed)
            self._call_bytes = max(nbytes, self._call_bytes or 0) or None
        self._started, self._taken = self._started - 1, self._taken + (self._call_bytes is not None)
        return samples

    def _look_for_draws(self) -> None:
        self._draws.look()
        if self._draws.warning is None:
            return
        if self._draws.is_global and self._calls.source_draws:
            raise RuntimeError(_SHIFTS_SHARDS.format(" or ".join(map(graph.name, self._run))))
        self._calls.warn_once("draws", self._draws.warning)

    def save(self, keeper: Keeper) -> bytes:
        if self._source_errors or any(type(sample) is _Failed for sample in self._ready):
            raise NotYet
        waiting = [(entry.position, entry.items) for entry in self._entries]
        cursors.check_buffer(waiting, self._name, keeper)
        return freeze((self._position, waiting, self._ready), self._name)

    def restore(self, frozen: bytes) -> None:
        self._position, waiting, self._ready = pickle.loads(frozen)
        self._entries.extend(itertools.starmap(_Entry, waiting))
