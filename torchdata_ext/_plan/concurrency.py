"""Decides which stages of a plan run for several samples at once, or why none can."""

from collections.abc import Iterable, Sequence
from typing import Any

from torchdata_ext._engine.settings import Settings, free_memory
from torchdata_ext._pipes import coroutines, graph, runs
from torchdata_ext._pipes.datasets import Streamed
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.traits import traits
from torchdata_ext._plan.plan import Plan
from torchdata_ext._samples.stages import Stage
from torchdata_ext._samples.tail import Concurrency, Tail
from torchdata_ext._state.snapshots import has_state
from torchdata_ext._streams.branch import Branch

FOR_COROUTINES = 32  # samples in flight, if a stage is an ``async def`` and no number is given


def add_to(plan: Plan, settings: Settings) -> None:
    if not plan.policy.seeds_globals:
        return
    asked = settings.concurrency
    if plan.stream is not None:
        _add_to_stream(plan, plan.stream, settings)
    if plan.tail is not None:
        _add_to_tail(plan, plan.tail, asked)
    if asked is not None:
        _refuse_unawaited(plan, asked)
        if not plan.overlap:
            raise ValueError(f"concurrency={asked} would have no effect, because {_no_effect(plan)}")


def _stages_of(pipes: Iterable[Pipe]) -> list[Stage]:
    functions = ((pipe, runs.function_of(pipe)) for pipe in pipes if not runs.only_watches(pipe))
    return [Stage(graph.name(pipe), fn) for pipe, fn in functions if fn is not None]


def _add_to_stream(plan: Plan, branch: Branch, settings: Settings) -> None:
    if not (found := runs.find(branch.root, settings.concurrency is not None)):
        return
    pipes = [pipe for run in found for pipe in run]
    stages = _stages_of(pipes)
    if (chosen := _choose(stages, settings.concurrency)) is None:
        return
    _refuse_state([traits(pipe)._looked_up() for pipe in pipes], chosen, "")
    is_replica = plan.replica is not None
    share = settings.budget_bytes(free_memory()) // (len(found) * (len(plan.shards) if is_replica else 1))
    branch.concurrency = chosen._replace(most_bytes=share)
    where = " in each worker" if is_replica else " in the process that runs once"
    plan.overlap.append(_describe(chosen, stages, f"samples at once{where * bool(plan.workers)}"))


def _add_to_tail(plan: Plan, tail: Tail, asked: int | None) -> None:
    stages = [Stage(stage.name, stage.many or stage.fn) for stage in tail.item_stages]
    tail.concurrency = _choose(stages, asked) if stages else None
    if tail.concurrency is not None:
        _refuse_state(tail.stateful, tail.concurrency, ", or pass mode='pooled', which does not save it")
        noun = "calls of __getitems__" if tail.takes_batches or tail.item_stages[0].many else "samples"
        what = f"{noun} at once{' in each worker' * bool(plan.workers or plan.remote_calls)}"
        plan.overlap.append(_describe(tail.concurrency, stages, what))


def _choose(stages: Sequence[Stage], asked: int | None) -> Concurrency | None:
    awaited = [coroutines.is_async(stage.fn) for stage in stages]
    if asked is not None:
        return Concurrency(asked, any(awaited), True)
    return Concurrency(FOR_COROUTINES, True, False) if any(awaited) else None


def _describe(concurrency: Concurrency, stages: Sequence[Stage], what: str) -> str:
    awaited = [stage.name for stage in stages if coroutines.is_async(stage.fn)]
    others = [stage.name for stage in stages if not coroutines.is_async(stage.fn)]
    places = [f"{', '.join(awaited)} on an event loop"] if awaited else []
    if others:
        places.append(f"{', '.join(others)} on {'threads' if concurrency.asked else 'its thread, in turn'}")
    default = "" if concurrency.asked else " That is the default for an async def; concurrency changes it."
    return f"Up to {concurrency.limit} {what}: {'; '.join(places)}.{default}"


# ---- refusals


def _refuse_state(datasets: Iterable[Any], concurrency: Concurrency, other_fix: str) -> None:
    for dataset in filter(has_state, datasets):
        cause = f"concurrency={concurrency.limit}" if concurrency.asked else "An async def"
        raise ValueError(
            f"{cause} conflicts with the state_dict() of {type(dataset).__name__}: with samples in flight, "
            "that state belongs to no batch. If it holds a random generator, draw from torchdata_ext.rng() "
            f"and remove the method{other_fix}."
        )


def _refuse_unawaited(plan: Plan, asked: int) -> None:
    stages = list(plan.tail.batch_stages) if plan.tail else []
    for branch in plan.branches:
        covered = {id(pipe) for run in runs.find(branch.root, True) for pipe in run if branch.concurrency}
        stages += _stages_of(pipe for pipe in graph.pipes(branch.root) if id(pipe) not in covered)
    for stage in (stage for stage in stages if coroutines.is_async(stage.fn)):
        raise ValueError(
            f"concurrency={asked} cannot await {stage.name}, because it reaches only the look-ups and maps "
            "between the sharding point and the batch. Move that map there."
        )


def _no_effect(plan: Plan) -> str:
    branch = plan.replica or plan.head
    for pipe in graph.pipes(branch.root) if branch else ():
        if isinstance(pipe, Streamed):
            return (
                f"{graph.name(pipe)} gives one item after another, and no map follows it between the "
                "sharding point and the batch. Have it yield keys, and move the code that waits into a map "
                "there, as in from_dataset(stream).sharding_filter().map(fetch)."
            )
    return (
        "the graph has no look-up or map between its sharding point and its batches. Move the code that "
        "waits into a map there."
    )
