"""Chooses a plan for a graph."""

import dataclasses
import math
from typing import Any

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe, MapDataPipe
from torchdata_ext._engine.settings import Settings
from torchdata_ext._graph import rank_shares, tails
from torchdata_ext._pipes import graph, indices, multiplexers, pipes, resumable, rewrite, sharding
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._plan import choice
from torchdata_ext._plan.choice import WHY_LANES, Request
from torchdata_ext._plan.lanes.plan import LanePlan
from torchdata_ext._plan.plan import TORCH_PREFETCH, Plan
from torchdata_ext._samples.tail import Tail
from torchdata_ext._streams.branch import Branch

STOCK_PREFETCH = 10  # batches that torchdata's own service holds in each worker, and in the calling process


class GraphPlanner:
    """A graph, its latest plan, and the request that this was made for. The service's epochs own it."""

    def __init__(self, root: Pipe, request: Request) -> None:
        self.root, self.request, self.plan = root, request, make_plan(root, request)

    def replan(self, **changes: Any) -> Plan:
        """The plan for the request with these changes. It is the latest one if they change nothing."""
        request = dataclasses.replace(self.request, **changes)
        if request != self.request:
            self.plan, self.request = make_plan(self.root, request), request
        return self.plan

    def without_tail(self, obstacle: str) -> Plan | None:
        """Replicas in the place of a head and a tail, or None if the mode or the plan rules that out."""
        if self.request.settings.mode not in (None, "auto") or self.plan.tail is None:
            return None
        return self.replan(obstacle=obstacle)


def as_iterable(root: object) -> Pipe:
    if isinstance(root, MapDataPipe):
        return pipes.Lookup(pipes.Elements(range(len(root)), False), root)  # type: ignore[arg-type]
    if not isinstance(root, IterDataPipe):
        raise TypeError(
            f"Expected a DataPipe, but got {type(root).__name__}. "
            "Wrap a dataset with torchdata_ext.from_dataset(dataset), or an iterable with IterableWrapper."
        )
    return root


def split_off_caller(root: Pipe, junction: pipes.Junction) -> tuple[Pipe, Pipe, bool]:
    """Return what stays with the caller (reading ``junction``), the rest, and whether workers can run it."""
    bound = [p for p in graph.pipes(root) if graph.has_method(p, "is_replicable") and not p.is_replicable()]
    if not bound:
        return junction, root, True

    def free(pipe: Pipe) -> bool:
        return not any(source is other for source in graph.pipes(pipe) for other in bound)

    branches = [pipe for pipe in graph.pipes(root, stop=free) if free(pipe)]
    if len(branches) != 1 or not isinstance(branches[0], IterDataPipe):
        return junction, root, False
    return graph.replace(root, branches[0], junction), branches[0], True


def make_plan(original: Pipe, request: Request) -> Plan:
    """Plan a copy of ``original``."""
    resumable.refuse_loaded_states(original)
    root, as_stock = graph.clone(original), not request.policy.seeds_globals
    if not as_stock:
        root = sharding.free_streams(root, trusted=request.settings.worker_init_fn is not None)
        multiplexers.take_over(root, seeded_too=not request.policy.seeds_owned)
    if request.settings.num_shards is None:
        root = rank_shares.by_rank(root, request.rank)
    # Those functions may look for the user's own pipes.
    if not (request.settings.worker_init_fn or request.resets or as_stock):
        root = rewrite.simplify(root)
    rank = request.rank if request.rank.total > 1 else rank_shares.found_rank(root)
    points = [pipe for pipe in graph.pipes(root) if graph.is_sharding_point(pipe)]
    _refuse_double_sharding(points)
    if request.rank.total > 1:
        rank_shares.refuse_repeats_across_ranks(root)
    head, ending = tails.split(root)
    obstacle = _obstacle(head, ending, points, request)
    plan: Plan
    if obstacle is None:
        ending.rank = rank if sharding.filters(head) else None
        ending.spare_items = indices.all_items(head) if request.settings.on_error == "replace" else None
        later = graph.pipes(root, stop=lambda pipe: pipe is head)
        datasets = [pipe._looked_up() for pipe in later if isinstance(pipe, pipes.Lookup)]
        stages = "every stage after the sharding point" if points else "the graph's ending"
        plan = choice.with_tail(ending, datasets, f"{stages} is stateless", request)
        plan.head = _head(head)
    elif request.settings.mode == "pooled":
        raise ValueError(
            f"mode='pooled' cannot run this graph, because {obstacle}. Pooling needs an ending of maps, "
            "batch and collate right after one sharding_filter(). Change the graph, or use mode='auto'."
        )
    elif request.settings.num_shards is not None:
        plan = choice.in_shards(_replica(root, request), request)
    else:
        plan = _replicas(root, obstacle, request)
    plan.rank, plan.renews_workers = rank, True
    plan.caches = any(pipes_compat.kind(pipe) == "cache" for pipe in graph.pipes(original))
    if not request.settings.is_declared:
        _limit_read_ahead(plan, request.settings)
    return choice.completed(plan, request)


def _limit_read_ahead(plan: Plan, settings: Settings) -> None:
    """What was read ahead of a ``break`` moves the state of the user's data. Timing must not decide that."""
    if plan.workers and not plan.num_shards and (plan.may_go_on or (plan.tail and plan.tail.stateful)):
        depth = settings.fixed_prefetch()
        plan.read_ahead_as_torch(math.ceil(depth / plan.workers) if depth else TORCH_PREFETCH)
    else:
        plan.most_ahead = STOCK_PREFETCH * (plan.workers + 1)


def _refuse_double_sharding(points: list[Pipe]) -> None:
    for point in points:
        earlier = list(filter(graph.is_sharding_point, graph.pipes(point)))
        if any(pipes_compat.kind(pipe) == "dispatch" for pipe in earlier):
            continue  # the dispatcher alone divides the items
        for other in earlier[1:]:
            raise ValueError(
                f"The graph shards twice, at {graph.name(other)} and again at {graph.name(point)}, "
                "which would lose items. Remove one of them."
            )


def _obstacle(head: Pipe, ending: Tail, points: list[Pipe], request: Request) -> str | None:
    if request.settings.num_shards is not None:
        return "num_shards asks for copies of the graph"
    if request.settings.mode in ("replicas", "torch"):
        return WHY_LANES[request.settings.mode]
    if request.chained:
        return "an earlier reading service changes the graph at each epoch"
    if request.obstacle is not None:
        return request.obstacle
    for name in ("worker_init_fn", "worker_reset_fn"):
        if getattr(request.settings, name):
            return f"{name} may change each worker's graph"
    if not points:
        useful = ending.flow() or rewrite.is_cheap(head)
        return None if useful else f"the graph ends in {graph.name(head)}, which is not known to be stateless"
    if not any(head is point for point in points):
        return f"{graph.name(head)} comes after the sharding point and is not known to be stateless"
    if pipes_compat.kind(head) not in ("sharding_filter", "dispatch"):
        return f"{graph.name(head)} does its own sharding"
    return None


def _head(root: Pipe) -> Branch:
    head = Branch(root, is_cheap=rewrite.is_cheap(root))
    if head.is_cheap:
        multiplexers.take_over(root, seeded_too=True)  # nothing else seeds a cheap head's generators
        for pipe in graph.pipes(root):
            if isinstance(pipe, pipes.Elements):
                pipe.copies = False  # nothing looks at an item before it has been copied for the tail
    return head


def _replica(root: Pipe, request: Request) -> Branch:
    init_fn, reset_fn = request.settings.worker_init_fn, request.settings.worker_reset_fn
    return Branch(root, init_fn=init_fn, reset_fn=reset_fn, keeps_pipes=request.resets)


def _replicas(root: Pipe, reason: str, request: Request) -> LanePlan:
    head, dispatched = None, _dispatched_part(root) if request.workers else None
    if dispatched is not None:
        head = Branch(dispatched, reset_fn=request.settings.worker_reset_fn, keeps_pipes=request.resets)
        head.replayed_because = "its items are dispatched to the workers"
        root = graph.replace(root, dispatched, pipes.Junction("dispatched items"))
    warnings, alone = (
        choice.duplication(root) if request.workers > 1 and request.policy.mends else ([], False)
    )
    workers = 1 if alone else request.workers
    replica = dataclasses.replace(_replica(root, request), copies=max(1, workers), rank=request.rank)
    return LanePlan(
        reason=reason, workers=workers, head=head, job=replica, mode="replicas", warnings=warnings
    )


def _dispatched_part(root: Pipe) -> Pipe | None:
    """The smallest part that holds every dispatcher and that the rest reads through one pipe alone."""
    dispatchers = {id(pipe) for pipe in graph.pipes(root) if pipes_compat.kind(pipe) == "dispatch"}
    candidates = []
    for pipe in graph.pipes(root) if dispatchers else ():
        inside = {id(p) for p in graph.pipes(pipe)}
        outside = {id(p) for p in graph.pipes(root, stop=lambda p, pipe=pipe: p is pipe)}  # type: ignore[misc]
        if dispatchers <= inside and inside & outside == {id(pipe)}:
            candidates.append((len(inside), pipe))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
