"""Seeds a graph as torchdata's ``MultiProcessingReadingService`` does, without its search, which pickles."""

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.torchdata_compat import SeedGenerator
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.graph import Pipe


def _filters_depth_first(pipe: Pipe, seen: set[int]) -> list[Pipe]:
    seen.add(id(pipe))
    found = [pipe] if pipes_compat.kind(pipe) == "sharding_filter" else []
    for source in graph.inputs(pipe):
        found += [] if id(source) in seen else _filters_depth_first(source, seen)
    return found


def seed_pipes(root: Pipe, generator: SeedGenerator, all_shared: bool = False) -> None:
    """Pipes up to a ``sharding_filter`` get the seeds that all workers share, and the others their own."""
    points = [root] if all_shared else _filters_depth_first(root, set())
    shared = {id(pipe): pipe for point in points for pipe in graph.pipes(point)}
    for pipe in shared.values():
        if graph.has_method(pipe, "set_seed"):
            pipe.set_seed(generator.generate_shared_seed())
    for pipe in graph.pipes(root):
        if id(pipe) not in shared and graph.has_method(pipe, "set_seed"):
            pipe.set_seed(generator.generate_seed())
