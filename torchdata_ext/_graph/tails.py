"""Finds the tail of a graph: the longest ending of maps, one batch and more maps."""

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._compat.datapipe_types import DataChunk
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import PerItem
from torchdata_ext._pipes.traits import traits
from torchdata_ext._samples.stages import Stage
from torchdata_ext._samples.tail import Tail


def split(root: Pipe) -> tuple[Pipe, Tail]:
    """Cut the longest stateless ending off ``root``. Return what is left, and the ending."""
    after: list[Stage] = []
    before: list[Stage] = []
    batcher = None
    while True:
        kind = pipes_compat.kind(root)
        stages = after if batcher is None else before
        if kind in ("map", "collate"):
            stages.insert(0, Stage(graph.name(root), pipes_compat.map_function(root)))
            root = root.datapipe
        elif isinstance(root, PerItem):
            stages.insert(0, Stage(graph.name(root), root._function(), root._many()))
            root = root.source
        elif kind == "batch" and batcher is None:
            batcher, root = root, root.datapipe
        elif kind == "prefetch" or traits(root)._prefetches:
            (root,) = graph.inputs(root)  # the service prefetches, within its budget
        else:
            break
    if batcher is None:
        return root, Tail(after)
    size, wrapper = batcher.batch_size, batcher.wrapper_class
    stacks = bool(after) and torch_compat.is_default_collate(after[0].fn) and wrapper is DataChunk
    return root, Tail(before, graph.name(batcher), size, batcher.drop_last, wrapper, stacks, after[stacks:])
