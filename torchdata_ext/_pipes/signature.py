"""A short description of a graph, by which a checkpoint recognises it.

Checkpoints store it, so what it says of a graph must never change.
"""

import zlib
from collections.abc import Sized

from torchdata_ext._compat import pipes_compat
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.traits import traits

_MOST_PIPES = 32
_PASS_ON = ("prefetch", "fullsync", "pin")
_NUMBERS = ("batch_size", "drop_last", "buffer_size", "limit", "length", "max_bytes", "_enabled")
_OF_BLOCKS = ("block_size", "window", "ordered", "_parts")


def signature(root: Pipe) -> list[str]:
    entries = [_entry(pipe) for pipe in reversed(graph.pipes(root)) if not passes_on(pipe)]
    if len(entries) > _MOST_PIPES:
        rest = entries[_MOST_PIPES:]
        entries[_MOST_PIPES:] = [f"{len(rest)} more ({zlib.crc32(' '.join(rest).encode()):08x})"]
    return entries


def passes_on(pipe: Pipe) -> bool:
    """Whether the pipe gives its source's items, in their order."""
    return pipes_compat.kind(pipe) in _PASS_ON or traits(pipe)._passes_on


def _entry(pipe: Pipe) -> str:
    state, kind = vars(pipe), pipes_compat.kind(pipe)
    keys = _NUMBERS + _OF_BLOCKS if kind is None else _NUMBERS
    details = [f"{key.strip('_')}={state[key]}" for key in keys if type(state.get(key)) in (int, bool)]
    if kind in ("map", "collate"):
        details = [graph.function_name(pipe.fn)]
    elif kind == "wrapper":
        details = [f"length={len(pipe.iterable)}"] if isinstance(pipe.iterable, Sized) else []
    elif kind in ("index_shuffle", "index_order") and isinstance(pipe.indices, Sized):
        details = [f"length={len(pipe.indices)}"]
    elif kind is None and not traits(pipe)._is_cheap:
        details = []  # its attributes may be anything
    name = type(pipe).__name__.removesuffix("IterDataPipe")
    return f"{name}({', '.join(details)})" if details else name
