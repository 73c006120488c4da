"""Chooses a plan for a graph."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe

from torchdata_ext._compat import pipes_compat
from torchdata_ext._plan import graph, indices, multiplexers, pipes, resumable, rewrite, sharding, tail
from torchdata_ext._plan.concurrent import choice
from torchdata_ext._plan.datasets import Divided
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.parts import Branch, CheapHead, HeadProcess, Policy, Rank, SamplerHead
from torchdata_ext._plan.plan import LanePlan, Plan, PooledPlan
from torchdata_ext._rng.seeding import Seeding
from torchdata_ext._state.snapshots import has_state

STOCK_PREFETCH = 10  # batches that torchdata's own service holds in each worker, and in the calling process

_OWN_COLLATION = "your own code collates or maps each batch"
_WHY_LANES = {
    None: "no argument declares that the samples are independent",
    "torch": "mode='torch' asks for the very batches of the loader that this one replaces",
    "replicas": "mode='replicas' asks for it",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """What a plan depends on besides the graph. The service makes one from its arguments."""

    workers: int
    mode: str | None
    init_fn: Callable[..., Pipe] | None = None
    reset_fn: Callable[..., Pipe] | None = None
    obstacle: str | None = None  # a reason not to pool that showed only at run time
    rank: Rank = dataclasses.field(default_factory=Rank)
    chained: bool = False  # an earlier reading service changes the graph at each epoch
    on_error: str = "raise"
    max_errors: int | None = None
    num_shards: int | None = None
    deals_shards: bool = True  # to the ranks; a ``DataLoader`` does only with ``distributed``
    auto_workers: bool = False  # then ``workers`` is the most that there can be
    concurrency: int | None = None
    budget_bytes: int = 0  # for the samples that a stream has in flight under it

    policy: Policy = dataclasses.field(default_factory=Policy)
    mode_because: str | None = None  # what has selected the mode, if it was not passed

    @property
    def is_declared(self) -> bool:
        """Whether the user has said that a sample depends only on its index and its random draws."""
        return self.mode in ("auto", "pooled")

    @property
    def resets(self) -> bool:
        return self.chained or self.reset_fn is not None


class GraphPlanner:
    """A graph and the request that its latest plan was made for. The service's epochs own it."""

    def __init__(self, root: Pipe, request: Request) -> None:
        self.root, self.request = root, request

    def replan(self, **changes: Any) -> Plan | None:
        """A plan for the request with these changes, or None if they change nothing."""
        request = dataclasses.replace(self.request, **changes)
        plan = None if request == self.request else make_plan(self.root, request)
        self.request = request
        return plan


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
    root, as_stock = graph.clone(original), not request.policy.seeding.is_ours
    if not as_stock:
        root = sharding.free_streams(root, trusted=request.init_fn is not None)
        multiplexers.take_over(root, seeded_too=request.policy.seeding is Seeding.GLOBALS)
    if request.num_shards is None:
        root = sharding.by_rank(root, request.rank)
    if not (
        request.init_fn or request.resets or as_stock
    ):  # those functions may look for the user's own pipes
        root = rewrite.simplify(root)
    rank = request.rank if request.rank.total > 1 else sharding.found_rank(root)
    points = [pipe for pipe in graph.pipes(root) if graph.is_sharding_point(pipe)]
    _refuse_double_sharding(points)
    if request.rank.total > 1:
        sharding.refuse_repeats_across_ranks(root)
    head, ending = tail.split(root)
    obstacle = _obstacle(head, ending, points, request)
    plan: Plan
    if obstacle is None:
        ending.rank = rank if sharding.filters(head) else None
        ending.spare_items = indices.all_items(head) if request.on_error == "replace" else None
        later = graph.pipes(root, stop=lambda pipe: pipe is head)
        datasets = [pipe._looked_up() for pipe in later if isinstance(pipe, pipes.Lookup)]
        stages = "every stage after the sharding point" if points else "the graph's ending"
        plan = with_tail(_head(head, ending), ending, datasets, f"{stages} is stateless", request)
    elif request.mode == "pooled":
        raise ValueError(
            f"mode='pooled' cannot run this graph, because {obstacle}. Pooling needs an ending of maps, "
            "batch and collate right after one sharding_filter(). Change the graph, or use mode='auto'."
        )
    elif request.num_shards is not None:
        plan = in_shards(Branch(root, None, request.init_fn, request.reset_fn, request.resets), request)
    else:
        plan = _replicas(root, obstacle, request)
    plan.rank, plan.renews_workers = rank, True
    plan.caches = any(pipes_compat.kind(pipe) == "cache" for pipe in graph.pipes(original))
    if not request.is_declared:
        plan.most_ahead = STOCK_PREFETCH * (plan.workers + 1)
    return completed(plan, request)


def with_tail(
    head: SamplerHead | CheapHead | HeadProcess,
    ending: tail.Tail,
    datasets: list[Any],
    why_pooled: str,
    request: Request,
) -> Plan:
    """A pool where the user's declaration covers all that ``ending`` does, and lanes otherwise."""
    ending.on_error, mode = request.on_error, request.mode
    ending.stateful = [] if mode == "pooled" else list(filter(has_state, datasets))
    if not request.is_declared:
        reason = _WHY_LANES[mode]
    elif ending.stateful:
        reason = f"{type(ending.stateful[0]).__name__} has a state_dict()"
    elif mode == "auto" and ending.collates_itself and not request.auto_workers:
        reason = _OWN_COLLATION
    else:
        ending.is_pooled = True
        ending.whole_because = _OWN_COLLATION if mode == "auto" and ending.collates_itself else None
        return PooledPlan(reason=why_pooled, workers=request.workers, head=head, job=ending)
    name = "replicas" if mode == "replicas" else "lanes"
    return LanePlan(reason=reason, workers=request.workers, head=head, job=ending, mode=name)


def completed(plan: Plan, request: Request) -> Plan:
    """Add to a plan of either front what the other arguments ask for."""
    for part in plan.parts:
        part.policy = request.policy
    if not request.policy.seeding.is_ours:
        plan.mode = "torch"
    plan.mode_because = request.mode_because
    choice.add_to(plan, request.concurrency, request.budget_bytes)
    if plan.concurrency or plan.stream_concurrency:  # it asks for samples of several batches at once
        plan.most_ahead, plan.loads_on_by = None, 0
    _survive_failures(plan, request)
    _allow_resizing(plan, request)
    return plan


def _allow_resizing(plan: Plan, request: Request) -> None:
    """Under ``num_workers="auto"``, let the count change, unless the batches would change with it."""
    if not request.auto_workers or not plan.workers:
        return
    if plan.replica is not None and plan.num_shards is not None:
        plan.is_resized = plan.replica.may_share_a_process = True
    elif plan.interchangeable:
        plan.is_resized = True
    elif plan.workers > 1:
        fix = "Give num_shards, which makes them the same for any number, or give num_workers a number."
        if isinstance(plan.head, SamplerHead):
            fix = (
                "Give num_workers a number, or pass mode='pooled' if any worker may load any index. "
                "Only a stream can use num_shards instead."
            )
        raise ValueError(
            "num_workers='auto' cannot be used: the batches depend on the number of workers, because "
            f"{plan.reason}. {fix}"
        )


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


def _obstacle(head: Pipe, ending: tail.Tail, points: list[Pipe], request: Request) -> str | None:
    if request.num_shards is not None:
        return "num_shards asks for copies of the graph"
    if request.mode in ("replicas", "torch"):
        return _WHY_LANES[request.mode]
    if request.chained:
        return "an earlier reading service changes the graph at each epoch"
    if request.obstacle is not None:
        return request.obstacle
    if request.init_fn or request.reset_fn:
        return f"{'worker_init_fn' if request.init_fn else 'worker_reset_fn'} may change each worker's graph"
    if not points:
        useful = ending.flow() or rewrite.is_cheap(head)
        return None if useful else f"the graph ends in {graph.name(head)}, which is not known to be stateless"
    if not any(head is point for point in points):
        return f"{graph.name(head)} comes after the sharding point and is not known to be stateless"
    if pipes_compat.kind(head) not in ("sharding_filter", "dispatch"):
        return f"{graph.name(head)} does its own sharding"
    return None


def _head(head: Pipe, ending: tail.Tail) -> CheapHead | HeadProcess:
    branch, cheap = Branch(head), rewrite.is_cheap(head)
    if not cheap:
        return HeadProcess(branch, ending.batch_size, ending.drop_last)
    multiplexers.take_over(head, seeded_too=True)  # nothing else seeds a cheap head's generators
    for pipe in graph.pipes(head):
        if isinstance(pipe, pipes.Elements):
            pipe.copies = False  # nothing looks at an item before it has been copied for the tail
    return CheapHead(branch)


def _replicas(root: Pipe, reason: str, request: Request) -> LanePlan:
    head, dispatched = None, _dispatched_part(root) if request.workers else None
    if dispatched is not None:
        head = HeadProcess(Branch(dispatched, reset_fn=request.reset_fn, keeps_pipes=request.resets))
        head.branch.replayed_because = "its items are dispatched to replicas"
        root = graph.replace(root, dispatched, pipes.Junction("dispatched items"))
    warnings, alone = _duplication(root) if request.workers > 1 and request.policy.mends else ([], False)
    workers = 1 if alone else request.workers
    replica = Branch(root, max(1, workers), request.init_fn, request.reset_fn, request.resets, request.rank)
    return LanePlan(
        reason=reason, workers=workers, head=head, job=replica, mode="replicas", warnings=warnings
    )


def in_shards(replica: Branch, request: Request) -> LanePlan:
    """``num_shards`` copies of a branch, of which each rank gets every nth."""
    count, (rank, ranks) = request.num_shards or 1, request.rank
    if count % ranks:
        raise ValueError(
            f"num_shards={count} cannot be dealt evenly to {ranks} ranks. Give a multiple of the world size."
        )
    if any(pipes_compat.kind(pipe) == "dispatch" for pipe in graph.pipes(replica.root)):
        raise ValueError(
            "num_shards conflicts with sharding_round_robin_dispatch(), which deals items to workers. "
            "Use sharding_filter() instead."
        )
    warnings, alone = (
        _duplication(replica.root, lambda pipe: isinstance(pipe, Divided)) if count > 1 else ([], False)
    )
    if alone:
        raise ValueError(
            f"With num_shards={count}, each shard would repeat items, because some of them pass no sharding "
            "point. Add .sharding_filter() after each source."
        )
    replica.copies, replica.shards = count, range(rank, count, ranks)
    workers, reason = (
        min(request.workers, count // ranks),
        f"num_shards={count} asks for copies of the stream",
    )
    return LanePlan(reason=reason, workers=workers, job=replica, mode="replicas", warnings=warnings)


def _survive_failures(plan: Plan, request: Request) -> None:
    branch = plan.replica or plan.head_branch
    if request.on_error == "raise":
        return
    if branch is not None and not isinstance(plan.head, CheapHead):
        branch.skips_failures, branch.max_errors = True, request.max_errors
    if not plan.survived_stages:
        plan.warnings.append(
            f"on_error={request.on_error!r} covers nothing here. A generator that has raised cannot go on, "
            "so in a stream it covers only the maps between the sharding point and the batch. Move the code "
            "that can fail into one, as in from_dataset(stream).map(decode)."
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


def _duplication(
    root: Pipe, divides_itself: Callable[[Pipe], bool] = lambda _: False
) -> tuple[list[str], bool]:
    """Warn of sources that every worker would read whole, and say whether one worker must do."""

    def divides(pipe: Pipe) -> bool:
        return graph.is_sharding_point(pipe) or isinstance(pipe, pipes.Junction) or divides_itself(pipe)

    if not any(map(divides, graph.pipes(root))):
        return [
            "The graph has no sharding point and cannot be pooled, so one worker runs it. "
            "Add .sharding_filter() before its expensive stages to use them all."
        ], True
    warnings, alone = [], False
    for pipe in graph.pipes(root, stop=divides):
        sources = [p for p in graph.inputs(pipe) if isinstance(p, IterDataPipe) and not divides(pipe)]
        whole = [source for source in sources if not any(map(divides, graph.pipes(source)))]
        if whole and len(whole) < len(sources):
            repeats = pipes_compat.kind(pipe) in ("concat", "mux")
            alone |= repeats
            outcome = "one worker runs the graph" if repeats else "every worker reads all of that input"
            warnings.append(
                f"{graph.name(pipe)} joins a sharded input with {graph.name(whole[0])}, an unsharded one, "
                f"so {outcome}. Put one .sharding_filter() after it, or one on each input."
            )
    return warnings, alone
