"""Decides which stages of a plan run for several samples at once, or why none can."""

from collections.abc import Sequence

from torchdata_ext._plan import coroutines
from torchdata_ext._plan.parts import Concurrency
from torchdata_ext._plan.plan import Plan, PooledPlan, ReplicaPlan
from torchdata_ext._plan.tail import Stage

FOR_COROUTINES = 32  # samples in flight, if a stage is an ``async def`` and no number is given


def add_to(plan: Plan, asked: int | None) -> None:
    """``asked`` is the ``concurrency`` argument."""
    if isinstance(plan, PooledPlan):
        _add_to_tail(plan, asked)
    elif isinstance(plan, ReplicaPlan) and asked is not None:
        raise ValueError(f"concurrency={asked} cannot run a stream.")


def _add_to_tail(plan: PooledPlan, asked: int | None) -> None:
    tail = plan.tail
    stages = [Stage(stage.name, stage.many or stage.fn) for stage in tail.item_stages]
    plan.concurrency = tail.concurrency = _choose(stages, asked, tail.collating())
    if asked is not None and not stages:
        raise ValueError(
            f"concurrency={asked} would have no effect, because the graph has no look-up or map between its "
            "sharding point and its batches. Move the map that waits there."
        )
    if tail.concurrency is not None:
        in_bulk = tail.takes_batches or bool(tail.item_stages[0].many)
        plan.overlap = _describe(
            tail.concurrency, stages, "calls of __getitems__" if in_bulk else "samples", plan
        )


def _choose(stages: Sequence[Stage], asked: int | None, later: Sequence[object]) -> Concurrency | None:
    awaited = [coroutines.is_async(stage.fn) for stage in stages]
    if asked is not None:
        return Concurrency(asked, any(awaited), True)
    if not any(awaited):
        return None
    later = [*(stage.fn for stage in stages[awaited.index(True) :]), *later]
    return None if coroutines.awaited_by(later) else Concurrency(FOR_COROUTINES, True, False)


def _describe(concurrency: Concurrency, stages: Sequence[Stage], noun: str, plan: Plan) -> str:
    awaited = [stage.name for stage in stages if coroutines.is_async(stage.fn)]
    others = [stage.name for stage in stages if not coroutines.is_async(stage.fn)]
    places = [f"{', '.join(awaited)} on an event loop"] if awaited else []
    if others:
        places.append(f"{', '.join(others)} on {'threads' if concurrency.asked else 'its thread, in turn'}")
    text = f"Up to {concurrency.limit} {noun} at once{' in each worker' * bool(plan.workers)}: "
    default = "" if concurrency.asked else " That is the default for an async def; concurrency changes it."
    return f"{text}{'; '.join(places)}.{default}"
