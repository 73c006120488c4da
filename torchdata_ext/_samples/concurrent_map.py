"""The ordered map under ``concurrency``: samples start when they are asked for, and load at the same time."""

import functools
import io
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from torchdata_ext._calls.event_loop import LoopLease
from torchdata_ext._calls.pool import Call, CallPool
from torchdata_ext._compat import worker_info
from torchdata_ext._compat.datapipe_types import StreamWrapper
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._pipes.pipes import copied
from torchdata_ext._samples.ordered_map import OrderedMap, Samples, Waiter, Work
from torchdata_ext._samples.sample_function import SampleFunction
from torchdata_ext._samples.stages import StageError
from torchdata_ext._samples.tail import Concurrency
from torchdata_ext._state.failures import FailureLog, Failures
from torchdata_ext._transport.items import unbox_all

_LOOKED_AT = 16  # elements of one container


# What one call gives: its samples, each after its ``Failures`` if it has any, and perhaps a last ``Raised``.
Results = deque[Any]


class ConcurrentMap(OrderedMap):
    """Has a new pool of threads or tasks for each epoch. Only the thread that owns it takes results."""

    def __init__(self, concurrency: Concurrency, keeps_loop: bool) -> None:
        """``keeps_loop`` is for a worker. In the calling process, the engine keeps the event loop open."""
        self.concurrency = concurrency
        self._lease = LoopLease.take() if keeps_loop else None
        self._pool: CallPool | None = None  # the latest epoch's

    def begin(self) -> None:
        self.stop()
        self.caller = self._pool = CallPool(self.concurrency.limit, self.concurrency.on_loop)

    def map(self, function: SampleFunction, work: Work, log: FailureLog, waiter: Waiter | None) -> Samples:
        assert waiter is not None
        items, grain = list(work.items), function.grain
        chunks = [
            Work(items[start : start + grain], work.position + start, grain, work.batch)
            for start in range(0, len(items), grain)
        ]
        return _InFlight(
            function, deque(zip(start_calls(function, chunks), items[::grain], strict=True)), log, waiter
        )

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.stop()

    def join(self, seconds: float | None) -> bool:
        return self._pool is None or self._pool.join(seconds)

    @property
    def is_busy(self) -> bool:
        return self._pool is not None and self._pool.busy

    @property
    def cpu_s(self) -> float:
        return self._pool.cpu_s if self._pool else 0.0


def _pool_of(function: SampleFunction) -> CallPool:
    assert isinstance(function.caller, CallPool)
    return function.caller


def start_calls(function: SampleFunction, chunks: Iterable[Work]) -> deque[Call]:
    """One call for each chunk, which is one item or those for one ``__getitems__``."""
    info = get_worker_info()  # a stream's shards each have their own
    return _pool_of(function).start(functools.partial(_load, function, chunk, info) for chunk in chunks)


async def _load(function: SampleFunction, chunk: Work, info: object) -> Results:
    results, log = Results(), FailureLog()
    items = unbox_all(list(chunk.items))
    if function.in_stream:  # a map may change its item, and a snapshot may need that later
        worker_info.set_for_this_context(info)
        items = [item if holds_a_file(item) else copied(item) for item in items]
    try:
        values = deque(await function.fetch(items, chunk.position))
        seeds = function.seeds.in_turn(chunk.position, len(items))
        for position, item, seed in zip(itertools.count(chunk.position), items, seeds):
            sample = await function.load(item, values.popleft(), position, seed, chunk.batch, log)
            results += [*filter(None, [log.take()]), sample]
    except StageError as error:
        # In no variable, since the error's traceback holds this frame.
        return Results([*results, *filter(None, [log.take()]), Raised(error)])
    return results


def await_results(function: SampleFunction, call: Call, item: Any, waiter: Waiter) -> Results:
    return _pool_of(function).result(call, functools.partial(waiter.sleep, item), waiter.wake)


def count_failures(results: Results, log: FailureLog) -> None:
    """Take away what comes before the first sample. Raise the call's error if it has its turn."""
    while results and type(results[0]) is Failures:
        log.add(results.popleft())
    if results and type(results[0]) is Raised:
        raise results.popleft().take()


class _InFlight(Iterator[Any]):
    def __init__(
        self, function: SampleFunction, calls: deque[tuple[Call, Any]], log: FailureLog, waiter: Waiter
    ) -> None:
        """Each call comes with its first item."""
        self._function, self._calls, self._log, self._waiter = function, calls, log, waiter
        self._results = Results()

    def __next__(self) -> Any:
        if not self._results:
            if not self._calls:
                raise StopIteration
            self._results = await_results(self._function, *self._calls.popleft(), self._waiter)
        count_failures(self._results, self._log)
        return self._results.popleft()

    def close(self) -> None:
        self._results.clear()
        while self._calls:
            self._calls.pop()[0].drop()


def holds_a_file(item: Any, depth: int = 2) -> bool:
    """The members of an archive share one file, so each must be read before the next is asked for."""
    if isinstance(item, (tuple, list, dict)):
        values = zip(range(_LOOKED_AT), item.values() if isinstance(item, dict) else item, strict=False)
        return depth > 0 and any(holds_a_file(value, depth - 1) for _, value in values)
    return isinstance(item, (io.IOBase, StreamWrapper)) and type(item) is not io.BytesIO
