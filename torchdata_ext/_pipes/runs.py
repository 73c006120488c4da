"""Finds the maps of a stream that can work on several items at once."""

from collections.abc import Callable
from typing import Any

from torchdata_ext._compat import pipes_compat
from torchdata_ext._pipes import coroutines, graph, sharding
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import PerItem

Run = list[Pipe]  # maps of which each reads the one before it


def function_of(pipe: Pipe) -> Callable[[Any], Any] | None:
    """What a map or a look-up calls. Any other pipe has nothing."""
    if isinstance(pipe, PerItem):
        return pipe._many() or pipe._function()
    return pipes_compat.map_function(pipe) if pipes_compat.kind(pipe) in ("map", "collate") else None


def source_of(pipe: Pipe) -> Pipe:
    return pipe.source if isinstance(pipe, PerItem) else pipe.datapipe


def only_watches(pipe: Pipe) -> bool:
    return isinstance(pipe, PerItem) and pipe._passes_on


def find(root: Pipe, asked: bool) -> list[Run]:
    """The runs after the sharding point and before the batches. Unless ``asked``, those that await.

    What comes before a sharding point must see the same random numbers in every worker.
    """
    early = graph.up_to(root, graph.shards)
    maps = [p for p in sharding.maps_of_samples(root, early) if pipes_compat.kind(p) != "flatmap"]
    ids, found = set(map(id, maps)), []
    inner = {id(_below(pipe)) for pipe in maps if not in_bulk(pipe)}
    for last in (pipe for pipe in reversed(maps) if id(pipe) not in inner):
        run = [last]
        while not in_bulk(run[0]) and id(earlier := _below(run[0])) in ids:
            while run[0] is not earlier:
                run.insert(0, source_of(run[0]))
        found.append(run)
    return [run for run in found if asked or any(coroutines.is_async(function_of(pipe)) for pipe in run)]


def any_awaits(root: Pipe) -> bool:
    """Whether a map or a look-up of the graph is an ``async def``."""
    return any(coroutines.is_async(function_of(pipe)) for pipe in graph.pipes(root))


def in_bulk(pipe: Pipe) -> bool:
    return isinstance(pipe, PerItem) and pipe._many() is not None


def _below(pipe: Pipe) -> Pipe:
    """The source of a map, past any probes."""
    while only_watches(pipe := source_of(pipe)):
        pass
    return pipe
