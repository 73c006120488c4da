"""Runs the sample function on some items, and gives the samples in their order.

A ``PlainMap`` does so in a loop, and a ``ConcurrentMap`` on threads or as coroutines. Whoever wants samples
loaded ahead calls ``map`` early and iterates later, and need not know which of them it has.
"""

import abc
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from torchdata_ext._calls.pool import Caller, Sleeper, run_at_once
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._samples.sample_function import SampleFunction
from torchdata_ext._samples.stages import stage_error
from torchdata_ext._state.failures import FailureLog
from torchdata_ext._transport.items import unbox_all


class Work(NamedTuple):
    """Consecutive samples of an epoch."""

    items: Iterable[Any]  # a list, whose items may be boxed; a ``PlainMap`` also takes an iterator
    position: int  # of the first
    length: int  # the most that there are
    batch: Sequence[Any] = ()  # the items that may replace one


class Waiter(NamedTuple):
    """How a thread waits for a sample that loads elsewhere."""

    sleep: Callable[[Any], None]  # gets the item, returns at ``wake`` or after ``NAP_S``, and may raise
    wake: Callable[[], object]

    @staticmethod
    def checking(check: Callable[[Any], None]) -> "Waiter":
        """``check`` gets the item before each nap, and raises if the wait must end."""
        sleeper = Sleeper()

        def sleep(item: Any) -> None:
            check(item)
            sleeper.nap()

        return Waiter(sleep, sleeper.wake)


class Samples(Protocol):
    """An iterator of samples, with ``FAILED`` for each that is skipped."""

    def __iter__(self) -> Iterator[Any]: ...

    def __next__(self) -> Any: ...

    def close(self) -> None:
        """Load no more of them."""


class OrderedMap(abc.ABC, NotUserData):
    """Lasts as long as the stages that it runs, in the process that runs them."""

    caller = Caller()  # what this epoch's ``SampleFunction`` must call the user's code by

    def begin(self) -> None:
        """Start an epoch."""

    @abc.abstractmethod
    def map(self, function: SampleFunction, work: Work, log: FailureLog, waiter: Waiter | None) -> Samples:
        """A failure that ``on_error`` covers enters ``log`` when its sample's turn comes."""

    def stop(self) -> None:
        """Begin no more of this epoch's samples. Any thread may call this."""

    def join(self, seconds: float | None) -> bool:
        """After ``stop``, wait for the samples that are loading, and say whether they have ended."""
        return True

    @property
    def is_busy(self) -> bool:
        return False

    @property
    def cpu_s(self) -> float:
        """What this epoch has taken on other threads."""
        return 0.0


class PlainMap(OrderedMap):
    """Loads each sample when it is reached, on the thread that asks for it."""

    def map(self, function: SampleFunction, work: Work, log: FailureLog, waiter: Waiter | None) -> Samples:
        items = unbox_all(work.items) if type(work.items) is list else work.items
        values: Iterable[Any]
        if function.bulk is not None:
            values = _fetched(function, items := list(items), work.position)
        else:
            items, values = (items, items) if type(items) is list else itertools.tee(items)
        if function.may_fail:
            return _loop(function, work, items, values, log)
        return _fast_loop(function, work, items, values)


def _fetched(function: SampleFunction, items: list[Any], position: int) -> Iterator[Any]:
    for start in range(0, len(items), function.grain):
        yield from run_at_once(function.fetch(items[start : start + function.grain], position + start))


def _loop(
    function: SampleFunction, work: Work, items: Iterable[Any], values: Iterable[Any], log: FailureLog
) -> Generator[Any, None, None]:
    seeds = function.seeds.in_turn(work.position, work.length)
    for position, item, value, seed in zip(itertools.count(work.position), items, values, seeds):
        yield run_at_once(function.load(item, value, position, seed, work.batch, log))


def _fast_loop(
    function: SampleFunction, work: Work, items: Iterable[Any], values: Iterable[Any]
) -> Generator[Any, None, None]:
    """What ``_loop`` gives without ``on_error``. A coroutine would take as long as a tiny sample does."""
    if not function.steps:
        yield from values
        return
    steps = function.timed_steps
    seed_owned = function.seeds.seed_owned if function.seeds.has_owned else None
    name, only, timer = steps[0]
    is_one_call = len(steps) == 1 and seed_owned is None  # then the clock is read once for all samples
    seeds, began = function.seeds.in_turn(work.position, work.length), perf_counter()
    try:
        for item, value, seed in zip(items, values, seeds, strict=False):
            if seed_owned is not None:
                seed_owned(item, seed)
            try:
                if is_one_call:
                    yield only(value)
                    continue
                for name, fn, timer in steps:  # noqa: B007  (an error has the name)
                    started = perf_counter()
                    value = fn(value)
                    timer.seconds += perf_counter() - started
            except (Exception, SystemExit) as error:
                raise stage_error(name, "item", item) from error
            made = [value]
            del value  # so that whoever takes it can tell that nothing else refers to it
            yield made.pop()
    finally:
        if is_one_call:
            timer.seconds += perf_counter() - began
