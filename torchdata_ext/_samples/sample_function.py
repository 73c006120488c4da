"""The one function that loads a sample, with its seeding, its timing and ``on_error``.

It is a coroutine, so that it is written once for every ordered map. It suspends only on an event loop.
Anywhere else its ``Caller`` blocks, and it runs to its end in one step.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Awaitable, Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torchdata_ext._calls.pool import Caller
from torchdata_ext._compat import pipes_compat
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._pipes import coroutines
from torchdata_ext._pipes.timer import Timer
from torchdata_ext._rng import seeding
from torchdata_ext._samples.meter import Count
from torchdata_ext._samples.randomness import SampleSeeds
from torchdata_ext._samples.replacements import replacements
from torchdata_ext._samples.stages import StageError, stage_error
from torchdata_ext._samples.tail import Concurrency
from torchdata_ext._state.failures import FAILED, FailureLog, Failures, failure_of


class Step(NamedTuple):
    """A stage as the function calls it."""

    name: str
    fn: Callable[[Any], Any]
    timer: Timer | None
    is_covered: bool  # by ``on_error``
    blocks: bool  # it must be kept off the event loop

    @staticmethod
    def of(name: str, fn: Callable[[Any], Any], is_covered: bool, concurrency: Concurrency | None) -> "Step":
        timer = fn if isinstance(fn, Timer) else None
        fn = timer.func if timer else fn
        if concurrency is not None and coroutines.is_async(fn):
            return Step(name, pipes_compat.awaiting_columns(fn), timer, is_covered, blocks=False)
        return Step(name, fn, timer, is_covered, blocks=concurrency is not None and concurrency.asked)


class SampleCancelled(BaseException):
    """Unwinds a sample whose epoch is over."""


@dataclasses.dataclass(frozen=True)
class SampleFunction(NotUserData):
    """It changes nothing of its own, so any number of threads may call it at once."""

    bulk: Step | None  # a ``__getitems__``, which comes before the other steps
    steps: Sequence[Step]
    seeds: SampleSeeds
    caller: Caller
    grain: int = 1  # items for each call of ``bulk``
    replaces: bool = False  # a failed sample gets a replacement, and is not just skipped
    spare_items: Any = None  # as in ``Tail``
    takes_batches: bool = False  # likewise
    in_stream: bool = False  # the steps are a stream's own pipes, each of which knows only its own input

    @functools.cached_property
    def may_fail(self) -> bool:
        """Whether ``on_error`` covers any step."""
        return any(step.is_covered for step in (self.bulk, *self.steps) if step is not None)

    @functools.cached_property
    def timed_steps(self) -> list[tuple[str, Callable[[Any], Any], Timer]]:
        """The steps as the fast loop of a ``PlainMap`` calls them."""
        return [(step.name, step.fn, step.timer or Timer(step.fn)) for step in self.steps]

    async def fetch(self, items: list[Any], position: int) -> list[Any]:
        """The values that ``load`` starts from. If ``__getitems__`` fails, each item is tried alone."""
        if self.bulk is None:
            return items
        self.seeds.seed_chunk(items, position)
        values = await _or_failure(self._in_bulk(self.bulk, items, items))
        if type(values) is not Failures:
            return values
        alone = [await _or_failure(self._in_bulk(self.bulk, [item], item)) for item in items]
        return [one if type(one) is Failures else one[0] for one in alone]

    async def load(
        self, item: Any, value: Any, position: int, seed: int, batch: Sequence[Any], log: FailureLog
    ) -> Any:
        """The sample, or ``FAILED``. ``seed`` is what ``seeds.in_turn`` has just given.

        A failure that ``on_error`` covers goes into ``log``. Any other is raised as a ``StageError``.
        """
        self.seeds.seed_owned(item, seed)
        if type(value) is not Failures:
            value = await _or_failure(self._apply(self.steps, value, item))
        if type(value) is not Failures:
            return value
        if self.takes_batches:
            return await self._without_failed_indices(list(item), self.seeds.seed_at(position), log)
        log.add(value)
        for other, other_seed in self._replacements(batch, self.seeds.seed_at(position)):
            with contextlib.suppress(StageError):
                return await self._load_alone(other, other_seed)
        return FAILED

    # ---- ``on_error``

    def _replacements(self, batch: Sequence[Any], seed: int) -> Iterable[tuple[Any, int]]:
        return replacements(self.spare_items, batch, seed) if self.replaces else ()

    async def _load_alone(self, item: Any, seed: int) -> Any:
        """One sample, outside the epoch's order."""
        self.seeds.seed_alone(item, seed)
        value = item if self.bulk is None else (await self._in_bulk(self.bulk, [item], item))[0]
        return await self._apply(self.steps, value, item)

    async def _without_failed_indices(self, indices: list[Any], seed: int, log: FailureLog) -> Any:
        """A dataset's ``__getitems__`` does not say which index has failed, so each is tried alone."""
        kept = []
        for row, index in enumerate(indices):
            if (failure := await self._failure_of_index(index)) is None:
                kept.append(index)
                continue
            log.add(failure)
            for other, _ in self._replacements(indices, seeding.mix(seed, row)):
                if await self._failure_of_index(other) is None:
                    kept.append(other)
                    break
        return await self._load_alone(kept, seed) if kept else FAILED

    async def _failure_of_index(self, index: Any) -> Failures | None:
        result = await _or_failure(self._apply(self.steps[:1], [index], index))
        return result if type(result) is Failures else None

    # ---- calling the user's functions

    async def _in_bulk(self, bulk: Step, items: list[Any], subject: Any) -> list[Any]:
        values = await self._apply([bulk], items, subject, "items" if subject is items else "item")
        # A part of a concatenation that has no ``__getitems__`` gives a coroutine for each of its samples.
        for row, value in enumerate(values):
            if type(value) is types.CoroutineType:
                values[row] = await self._apply([bulk._replace(fn=_same, blocks=False)], value, items[row])
        return values

    async def _apply(self, steps: Iterable[Step], value: Any, subject: Any, noun: str = "item") -> Any:
        caller, first_started = self.caller, perf_counter()
        for step in steps:
            if caller.stopped:
                raise SampleCancelled
            if type(step.fn) is Count:
                with caller.tally:
                    step.fn.seconds += perf_counter() - first_started if self.in_stream else 0.0
                    step.fn(value)
                continue
            started = perf_counter()
            named = value if self.in_stream and step is not self.bulk else subject
            if step.blocks:
                value = await caller.call(_call, step, value, noun, named)
            else:
                value = _call(step, value, noun, named)
            if type(value) is types.CoroutineType:
                try:
                    value = await caller.resolve(value)
                except (Exception, SystemExit) as error:
                    raise stage_error(step.name, noun, named, step.is_covered) from error
            if step.timer is not None:
                with caller.tally:
                    step.timer.seconds += perf_counter() - started
        return value


def _call(step: Step, value: Any, noun: str, subject: Any) -> Any:
    """Not a coroutine, which would turn the user's StopIteration into another error."""
    try:
        return step.fn(value)
    except (Exception, SystemExit) as error:
        raise stage_error(step.name, noun, subject, step.is_covered) from error


def _same(value: Any) -> Any:
    return value


async def _or_failure(loading: Awaitable[Any]) -> Any:
    """The result, or ``Failures`` in its place if ``on_error`` covers what was raised."""
    try:
        return await loading
    except StageError as error:
        if not (error.is_covered and isinstance(error.__cause__, Exception)):
            raise
        return failure_of(error.subject, error.stage, error.__cause__)
