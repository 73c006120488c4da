"""Divides a graph's items among workers, and says what lies before and after that point."""

import contextlib
from collections.abc import Container

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.datapipe_types import SHARDING_PRIORITIES
from torchdata_ext._pipes import graph, rewrite
from torchdata_ext._pipes.datasets import Divided, SelfSharded, Streamed
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import Junction, PerItem
from torchdata_ext._pipes.traits import traits
from torchdata_ext._state.epoch import Rank

_GROUPS = SHARDING_PRIORITIES


def filters(root: Pipe) -> list[Pipe]:
    return [pipe for pipe in graph.pipes(root) if pipes_compat.kind(pipe) == "sharding_filter"]


def own_sharders(root: Pipe) -> list[Pipe]:
    """The pipes that divide their items in a way of their own."""
    pipes = graph.pipes(root)
    return [p for p in pipes if pipes_compat.kind(p) is None and graph.has_method(p, "apply_sharding")]


def dispatched(pipe: Pipe) -> bool:
    return any(isinstance(source, Junction) for source in graph.pipes(pipe))


def free_streams(root: Pipe, trusted: bool) -> Pipe:
    """Let each ``IterableDataset`` that no sharding point follows divide itself."""
    streams = _streams_outside(root, graph.up_to(root, graph.shards))
    needed_by: dict[int, str] = {}  # the first such pipe after each, from the output on
    for needy in filter(_needs_items, graph.pipes(root)) if streams else ():
        if id(needy) not in needed_by:
            needed_by = dict.fromkeys(map(id, graph.pipes(needy)), graph.name(needy)) | needed_by
    new_for = {id(one): SelfSharded(one.held.dataset, trusted, needed_by.get(id(one))) for one in streams}
    return graph.replace_all(root, new_for)


def free_streams_as_torch(root: Pipe) -> Pipe:
    """The same under a DataLoader, which gives a dataset the real worker and checks nothing."""
    streams = _streams_outside(root, graph.up_to(root, graph.shards_by_itself))
    return graph.replace_all(root, {id(stream): Divided(stream.held.dataset) for stream in streams})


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
    found = (p for p in maps if id(p) not in fixed and traits(p)._makes_samples)
    return [pipe for pipe in found if not any(map(pipes_compat.makes_batches, graph.pipes(pipe)[1:]))]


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
