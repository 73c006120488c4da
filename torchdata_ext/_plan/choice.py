"""The choices that a graph and a DataLoader share: a pool or lanes, shards, and what each argument adds."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._engine import executors
from torchdata_ext._engine.settings import Settings
from torchdata_ext._pipes import graph, pipes
from torchdata_ext._pipes.datasets import Divided
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._plan import concurrency
from torchdata_ext._plan.lanes.plan import LanePlan
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.pool.plan import PooledPlan
from torchdata_ext._plan.remote.plan import RemotePlan
from torchdata_ext._rng.policy import Policy
from torchdata_ext._samples.tail import Tail
from torchdata_ext._state.epoch import Rank
from torchdata_ext._state.snapshots import has_state
from torchdata_ext._streams.branch import Branch

_OWN_COLLATION = "your own code collates or maps each batch"
WHY_LANES = {
    None: "no argument declares that the samples are independent",
    "torch": "mode='torch' asks for the very batches of the loader that this one replaces",
    "replicas": "mode='replicas' asks for it",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """What a plan depends on besides the data."""

    settings: Settings
    policy: Policy
    workers: int  # under ``num_workers="auto"``, the most that there can be
    rank: Rank = dataclasses.field(default_factory=Rank)
    obstacle: str | None = None  # a reason not to pool that showed only at run time
    chained: bool = False  # an earlier reading service changes the graph at each epoch

    @property
    def resets(self) -> bool:
        return self.chained or self.settings.worker_reset_fn is not None


def with_tail(ending: Tail, datasets: list[Any], why_pooled: str, request: Request) -> Plan:
    """A pool where the user's declaration covers all that ``ending`` does, and lanes otherwise."""
    ending.on_error, mode = request.settings.on_error, request.settings.mode
    ending.stateful = [] if mode == "pooled" else list(filter(has_state, datasets))
    if not request.settings.is_declared:
        reason = WHY_LANES[mode]
    elif ending.stateful:
        reason = f"{type(ending.stateful[0]).__name__} has a state_dict()"
    elif request.settings.executor is not None and request.workers:
        return RemotePlan(reason=why_pooled, remote_calls=request.workers, job=ending)
    elif mode == "auto" and ending.collates_itself and not request.settings.auto_workers:
        reason = _OWN_COLLATION
    else:
        ending.whole_because = _OWN_COLLATION if mode == "auto" and ending.collates_itself else None
        return PooledPlan(reason=why_pooled, workers=request.workers, job=ending)
    name = "replicas" if mode == "replicas" else "lanes"
    return LanePlan(reason=reason, workers=request.workers, job=ending, mode=name)


def in_shards(replica: Branch, request: Request) -> LanePlan:
    """``num_shards`` copies of a branch, of which each rank gets every nth."""
    count, (rank, ranks) = request.settings.num_shards or 1, request.rank
    if count % ranks:
        raise ValueError(
            f"num_shards={count} cannot be dealt evenly to {ranks} ranks. Give a multiple of the world size."
        )
    if any(pipes_compat.kind(pipe) == "dispatch" for pipe in graph.pipes(replica.root)):
        raise ValueError(
            "num_shards conflicts with sharding_round_robin_dispatch(), which deals items to workers. "
            "Use sharding_filter() instead."
        )
    warnings: list[str] = []
    alone = False
    if count > 1:
        warnings, alone = duplication(replica.root, lambda pipe: isinstance(pipe, Divided))
    if alone:
        raise ValueError(
            f"With num_shards={count}, each shard would repeat items, because some of them pass no sharding "
            "point. Add .sharding_filter() after each source."
        )
    replica.copies, replica.shards = count, range(rank, count, ranks)
    workers = min(request.workers, count // ranks)
    reason = f"num_shards={count} asks for copies of the stream"
    return LanePlan(reason=reason, workers=workers, job=replica, mode="replicas", warnings=warnings)


def completed(plan: Plan, request: Request) -> Plan:
    """Add to a plan of either front what the other arguments ask for."""
    _refuse_idle_executor(plan, request)
    for part in plan.parts:
        part.policy = request.policy
    if not request.policy.seeds_globals:
        plan.mode = "torch"
    plan.mode_because = request.settings.mode_because
    concurrency.add_to(plan, request.settings)
    if plan.overlap:  # ``concurrency`` asks for samples of several batches at once
        plan.most_ahead, plan.loads_on_by = None, 0
    _survive_failures(plan, request)
    _allow_resizing(plan, request)
    _warn_of_idle_workers(plan, request.settings)
    return plan


def _refuse_idle_executor(plan: Plan, request: Request) -> None:
    if request.settings.executor is None or plan.remote_calls:
        return
    reason, fix = plan.reason, "End the graph with maps, batch and collate right after one sharding_filter()"
    if not request.workers:
        reason, fix = "one of its pipes cannot be replicated", "Move that pipe to the end of the graph"
    elif plan.tail is not None and plan.tail.stateful:
        fix = "Pass mode='pooled', which does not save that state"
    raise ValueError(
        f"{executors.name_of(request.settings.executor)} needs batches that any process can load, unlike "
        f"those of a stream, but {reason}. {fix}, or leave executor out."
    )


def _survive_failures(plan: Plan, request: Request) -> None:
    if request.settings.on_error == "raise":
        return
    if (branch := plan.stream) is not None:
        branch.skips_failures, branch.max_errors = True, request.settings.max_errors
    if not plan.survived_stages:
        plan.warnings.append(
            f"on_error={request.settings.on_error!r} covers nothing here. A generator that has raised cannot "
            "go on, so in a stream it covers only the maps between the sharding point and the batch. Move "
            "the code that can fail into one, as in from_dataset(stream).map(decode)."
        )


def _allow_resizing(plan: Plan, request: Request) -> None:
    """Under ``num_workers="auto"``, let the count change, unless the batches would change with it."""
    if not request.settings.auto_workers or not plan.workers:
        return
    if plan.replica is not None and plan.num_shards is not None:
        plan.is_resized = plan.replica.may_share_a_process = True
    elif plan.interchangeable:
        plan.is_resized = True
    elif plan.workers > 1:
        fix = "Give num_shards, which makes them the same for any number, or give num_workers a number."
        if plan.sampler is not None:
            fix = (
                "Give num_workers a number, or pass mode='pooled' if any worker may load any index. "
                "Only a stream can use num_shards instead."
            )
        raise ValueError(
            "num_workers='auto' cannot be used: the batches depend on the number of workers, because "
            f"{plan.reason}. {fix}"
        )


def duplication(
    root: Pipe, divides_itself: Callable[[Pipe], bool] = lambda _: False
) -> tuple[list[str], bool]:
    """Warn of sources that every worker would read whole, and say whether one worker must do."""

    def divides(pipe: Pipe) -> bool:
        return graph.is_sharding_point(pipe) or isinstance(pipe, pipes.Junction) or divides_itself(pipe)

    if not (divided := graph.from_on(root, divides)):
        return [
            "The graph has no sharding point and cannot be pooled, so one worker runs it. "
            "Add .sharding_filter() before its expensive stages to use them all."
        ], True
    warnings, alone = [], False
    for pipe in graph.pipes(root, stop=divides):
        sources = [p for p in graph.inputs(pipe) if isinstance(p, IterDataPipe) and not divides(pipe)]
        whole = [source for source in sources if id(source) not in divided]
        if whole and len(whole) < len(sources):
            repeats = pipes_compat.kind(pipe) in ("concat", "mux")
            alone |= repeats
            outcome = "one worker runs the graph" if repeats else "every worker reads all of that input"
            warnings.append(
                f"{graph.name(pipe)} joins a sharded input with {graph.name(whole[0])}, an unsharded one, "
                f"so {outcome}. Put one .sharding_filter() after it, or one on each input."
            )
    return warnings, alone


def _warn_of_idle_workers(plan: Plan, settings: Settings) -> None:
    depth = settings.fixed_prefetch()
    if settings.mode is None and plan.tail is not None and depth is not None and depth < plan.workers:
        plan.warnings.append(
            f"prefetch_batches={depth} leaves {plan.workers - depth} of {plan.workers} workers idle, because "
            "each batch is loaded by one worker. If a sample depends only on its index and its random draws, "
            "mode='pooled' lets all of them share a batch."
        )
