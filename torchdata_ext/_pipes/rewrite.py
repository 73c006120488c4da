"""Changes to a graph that keep its output and make it cheaper to run in several processes."""

import numpy as np
import torch

from torchdata_ext._compat import pipes_compat
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import Elements, Keys, Lookup
from torchdata_ext._pipes.traits import traits

_CONTAINERS = (list, tuple, range, dict, set, frozenset, str, np.ndarray, np.memmap, torch.Tensor)
_BLIND = ("shuffle", "header", "cycle", "sharding_filter")  # they move items without looking at them
_OF_INDICES = ("index_shuffle", "index_order")
_CHEAP = {"shuffle", "header", "sharding_filter", "dispatch", "concat", "zip", "mux", *_OF_INDICES}


def simplify(root: Pipe) -> Pipe:
    new_for: dict[int, Pipe] = {}
    for pipe in graph.pipes(root):
        kind = pipes_compat.kind(pipe)
        if kind == "wrapper" and (type(pipe.iterable) in _CONTAINERS or traits(pipe.iterable)._is_cheap):
            copies = pipe.deepcopy and not traits(pipe.iterable)._is_cheap
            new_for[id(pipe)] = Elements(pipe.iterable, copies)
        elif kind in _OF_INDICES and not isinstance(pipe.datapipe, Keys):
            new_for[id(pipe)] = Lookup(pipe, pipe.datapipe)
            pipe.datapipe = Keys(pipe.datapipe, pipe.indices)
    root = graph.replace_all(root, new_for)
    readers_of = graph.readers(root)
    for pipe in graph.pipes(root):
        if isinstance(pipe, Lookup):
            root = _look_up_late(root, pipe, readers_of)
    return root


def _look_up_late(root: Pipe, lookup: Lookup, readers_of: dict[int, list[Pipe]]) -> Pipe:
    """Move a look-up towards the sharding point, so that keys are shuffled and dropped, not items."""
    while not any(map(graph.is_sharding_point, graph.pipes(lookup.source))):
        readers = readers_of[id(lookup)]
        if len(readers) != 1 or pipes_compat.kind(readers[0]) not in _BLIND:
            break
        passed, source = readers[0], lookup.source
        graph.replace_input(passed, lookup, source)
        for reader in readers_of[id(passed)]:
            graph.replace_input(reader, passed, lookup)
        lookup.source, root = passed, lookup if root is passed else root
        readers_of[id(source)] = [passed if one is lookup else one for one in readers_of[id(source)]]
        readers_of[id(lookup)], readers_of[id(passed)] = readers_of[id(passed)], [lookup]
    return root


def is_cheap(root: Pipe) -> bool:
    """Whether a graph only orders what it already holds: it runs no user code and never waits."""
    return all(pipes_compat.kind(pipe) in _CHEAP or traits(pipe)._is_cheap for pipe in graph.pipes(root))
