"""Divide a graph's items among ranks and among workers."""

import contextlib
from collections.abc import Container

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.pipes_compat import SHARDING_PRIORITIES
from torchdata_ext._plan import graph, rewrite, tail
from torchdata_ext._plan.datasets import Divided, SelfSharded, Streamed
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.parts import Rank
from torchdata_ext._plan.pipes import Junction, PerItem

_GROUPS = SHARDING_PRIORITIES


def filters(root: Pipe) -> list[Pipe]:
    return [pipe for pipe in graph.pipes(root) if pipes_compat.kind(pipe) == "sharding_filter"]


def own_sharders(root: Pipe) -> list[Pipe]:
    """The pipes that divide their items in a way of their own."""
    pipes = graph.pipes(root)
    return [p for p in pipes if pipes_compat.kind(p) is None and graph.has_method(p, "apply_sharding")]


def dispatched(pipe: Pipe) -> bool:
    return any(isinstance(source, Junction) for source in graph.pipes(pipe))


def found_rank(root: Pipe) -> Rank:
    """The share that the user, or an earlier service, has given the graph already."""
    ranks = (Rank(pipe.instance_id, pipe.num_of_instances) for pipe in filters(root))
    return next((rank for rank in ranks if rank.total > 1), Rank())


def free_streams(root: Pipe, trusted: bool) -> Pipe:
    """Let each ``IterableDataset`` that no sharding point follows divide itself."""
    for stream in _streams_outside(root, graph.up_to(root, graph.shards)):
        needy = [p for p in graph.pipes(root) if _needs_items(p) and any(s is stream for s in graph.pipes(p))]
        needed_by = graph.name(needy[0]) if needy else None
        root = graph.replace(root, stream, SelfSharded(stream.held.dataset, trusted, needed_by))
    return root


def free_streams_as_torch(root: Pipe) -> Pipe:
    """The same under a DataLoader, which gives a dataset the real worker and checks nothing."""
    for stream in _streams_outside(root, graph.up_to(root, graph.shards_by_itself)):
        root = graph.replace(root, stream, Divided(stream.held.dataset))
    return root


def _streams_outside(root: Pipe, covered: dict[int, Pipe]) -> list[Streamed]:
    return [pipe for pipe in graph.pipes(root) if type(pipe) is Streamed and id(pipe) not in covered]


def _needs_items(pipe: Pipe) -> bool:
    """Whether an empty input would cut the pipe's other inputs short, or keep it spinning."""
    kind = pipes_compat.kind(pipe)
    return kind == "cycle" or (kind != "concat" and len(graph.inputs(pipe)) > 1)


def end_empty_cycles(root: Pipe) -> None:
    """A worker whose share is empty would spin for ever in ``cycle()``, and the others would wait for it."""
    for cycle in graph.pipes(root):
        if pipes_compat.kind(cycle) != "cycle":
            continue
        pipe = cycle
        while pipes_compat.kind(pipe) != "sharding_filter" and len(sources := graph.inputs(pipe)) == 1:
            (pipe,) = sources
        divides = pipes_compat.kind(pipe) == "sharding_filter" and pipe.num_of_instances > 1
        if divides and rewrite.is_cheap(pipe):
            with contextlib.suppress(TypeError, NotImplementedError):  # it has no length
                cycle.count = cycle.count if len(pipe) else 0


def droppable(root: Pipe) -> list[Pipe]:
    """The maps of samples that can drop one without shifting the shards, or the pairs of a ``zip``."""

    def pairs(pipe: Pipe) -> bool:
        return len(graph.inputs(pipe)) > 1 and pipes_compat.kind(pipe) not in ("concat", "mux")

    return maps_of_samples(root, graph.up_to(root, lambda pipe: graph.shards_by_itself(pipe) or pairs(pipe)))


def maps_of_samples(root: Pipe, fixed: Container[int]) -> list[Pipe]:
    """The maps, flatmaps and look-ups that come before any batch, except those with these ids."""

    maps = (
        p for p in graph.pipes(root) if isinstance(p, PerItem) or pipes_compat.kind(p) in ("map", "flatmap")
    )
    found = (p for p in maps if id(p) not in fixed and not getattr(type(p), "_makes_no_samples", False))
    return [pipe for pipe in found if not any(map(pipes_compat.makes_batches, graph.pipes(pipe)[1:]))]


def by_rank(root: Pipe, rank: Rank) -> Pipe:
    """Give the graph one rank's share, adding a filter where it has none that divides among ranks."""
    if rank.total == 1 or found_rank(root).total > 1:
        return root
    if not any(map(_divides_ranks, graph.pipes(root))):
        points = [pipe for pipe in graph.pipes(root) if graph.is_sharding_point(pipe)]
        for point in points:
            source = point.source_datapipe
            point.source_datapipe = source.sharding_filter(_GROUPS.DISTRIBUTED)
        if not points:
            head, _ = tail.split(root)
            root = graph.replace(root, head, head.sharding_filter())
    for pipe in filter(_divides_ranks, graph.pipes(root)):
        if pipes_compat.shards_in_groups(pipe):  # the others are told of rank and worker at once
            pipe.apply_sharding(rank.total, rank.number, sharding_group=_GROUPS.DISTRIBUTED)
    return root


def refuse_repeats_across_ranks(root: Pipe) -> None:
    for pipe in graph.pipes(root, stop=_divides_ranks):
        for source in graph.inputs(pipe) if pipes_compat.kind(pipe) in ("concat", "mux") else ():
            if not any(map(_divides_ranks, graph.pipes(source))):
                raise ValueError(
                    f"{graph.name(pipe)} reads {graph.name(source)}, which is not sharded, so every rank "
                    "would repeat its items. Put one .sharding_filter() after it, or one on each input."
                )


def _divides_ranks(pipe: Pipe) -> bool:
    if pipes_compat.kind(pipe) == "sharding_filter":
        return pipe.sharding_group_filter in (None, _GROUPS.DISTRIBUTED)
    return graph.has_method(pipe, "apply_sharding")


def by_worker(root: Pipe, count: int, index: int, rank: Rank) -> None:
    for pipe in graph.pipes(root):
        if not graph.has_method(pipe, "apply_sharding") or dispatched(pipe):
            continue
        if not pipes_compat.shards_in_groups(pipe):
            pipe.apply_sharding(count * rank.total, index * rank.total + rank.number)
            continue
        # A filter that the user has sharded by hand takes no second group beside the default one.
        if pipes_compat.kind(pipe) == "sharding_filter" and _GROUPS.DEFAULT in pipe.groups:
            if pipe.sharding_group_filter is not None:
                continue
            pipe.groups = {_GROUPS.DISTRIBUTED: pipe.groups[_GROUPS.DEFAULT]}
        pipe.apply_sharding(count, index, sharding_group=_GROUPS.MULTIPROCESSING)
