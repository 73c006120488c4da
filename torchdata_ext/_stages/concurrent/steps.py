"""Calls the user's functions for one of several samples in flight: on its thread, or in its task."""

import inspect
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

from torchdata_ext._calls.pool import CallPool
from torchdata_ext._compat import pipes_compat
from torchdata_ext._plan.concurrent import coroutines
from torchdata_ext._plan.parts import Concurrency
from torchdata_ext._plan.tail import stage_error
from torchdata_ext._stages.meter import Count, Timer


class Step(NamedTuple):
    """A stage, with what decides where it is called."""

    name: str
    fn: Callable[[Any], Any]
    timer: Timer | None
    blocks: bool  # it is kept off the event loop


def step_of(name: str, fn: Callable[[Any], Any], concurrency: Concurrency) -> Step:
    timer = fn if isinstance(fn, Timer) else None
    fn = timer.func if timer else fn
    if coroutines.is_async(fn):
        return Step(name, pipes_compat.awaiting_columns(fn), timer, False)
    return Step(name, fn, timer, concurrency.asked)


class _Stopped(BaseException):
    """Unwinds a sample whose epoch is over."""


async def run(pool: CallPool, steps: Iterable[Step], value: Any, subject: Any, noun: str = "item") -> Any:
    """Take a value through these steps. An error is raised as the cause of a ``StageError``."""
    for step in steps:
        if pool.stopped:
            raise _Stopped
        if type(step.fn) is Count:
            with pool.tally:
                step.fn(value)
            continue
        started = perf_counter()
        if step.blocks:
            value = await pool.call(_call, step, value, subject, noun)
        else:
            value = _call(step, value, subject, noun)
        if inspect.iscoroutine(value):
            try:
                value = await pool.resolve(value)
            except (Exception, SystemExit) as error:
                raise stage_error(step.name, noun, subject) from error
        if step.timer is not None:
            with pool.tally:
                step.timer.seconds += perf_counter() - started
    return value


async def in_bulk(pool: CallPool, many: Step, items: list[Any]) -> list[Any]:
    """The samples of one call of ``__getitems__``."""
    values = await run(pool, [many], items, items, "items")
    # A part of a concatenation that has no ``__getitems__`` gives a coroutine for each of its samples.
    awaited = [Step(many.name, lambda value: value, many.timer, False)]
    for row, value in enumerate(values):
        if inspect.iscoroutine(value):
            values[row] = await run(pool, awaited, value, items[row])
    return values


def _call(step: Step, value: Any, subject: Any, noun: str) -> Any:
    """Not a coroutine, which would turn the user's StopIteration into another error."""
    try:
        return step.fn(value)
    except (Exception, SystemExit) as error:
        raise stage_error(step.name, noun, subject) from error
