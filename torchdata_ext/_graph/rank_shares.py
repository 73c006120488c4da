"""Divides a graph's items among the ranks."""

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.datapipe_types import SHARDING_PRIORITIES
from torchdata_ext._graph import tails
from torchdata_ext._pipes import graph, sharding
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._state.epoch import Rank

_GROUPS = SHARDING_PRIORITIES


def found_rank(root: Pipe) -> Rank:
    """The share that the user, or an earlier service, has given the graph already."""
    ranks = (Rank(pipe.instance_id, pipe.num_of_instances) for pipe in sharding.filters(root))
    return next((rank for rank in ranks if rank.total > 1), Rank())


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
            head, _ = tails.split(root)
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
