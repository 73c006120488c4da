"""Whether a plan's next epoch may start from a guess, under ``between_epochs="prefetch"``.

It may where dropping it leaves no trace in the workers, and where the caller cannot change what they read
without that being seen.
"""

import io
import mmap
import operator
import queue
import socket
import zlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from torchdata_ext._engine.plan_interface import GuessCheck
from torchdata_ext._objects.digest import digest
from torchdata_ext._objects.object_scan import UserObjectScan, is_shared_memory
from torchdata_ext._pipes import graph, user_streams
from torchdata_ext._pipes.pipes import Elements
from torchdata_ext._samples.tail import Tail
from torchdata_ext._streams.branch import Branch
from torchdata_ext._transport.attributes import attributes

_INTEGERS = torch.int32, torch.int64
_USED_UP_BY_READING = Iterator, queue.Queue, queue.SimpleQueue, Connection, socket.socket


def check(scan: UserObjectScan, branches: list[Branch], tail: Tail | None) -> GuessCheck:
    # A ``set_epoch`` may keep its number in shared memory, where a call of the caller's shows.
    named = (value for obj in scan.with_epochs for value in attributes(obj).values())
    watched = [value for value in named if isinstance(value, torch.Tensor) and value.numel() == 1]
    obstacle = _obstacle(scan, branches, tail, set(map(id, watched)))
    for branch in branches:
        if branch.is_cheap:  # it runs in this process, on the caller's own containers
            watched += [pipe.container for pipe in graph.pipes(branch.root) if isinstance(pipe, Elements)]
    seen = list(map(_look_at, watched))

    def is_unchanged() -> bool:
        pairs = zip(seen, map(_look_at, watched), strict=True)
        return all(old[0] == new[0] and all(map(operator.is_, old[1], new[1])) for old, new in pairs)

    return GuessCheck(obstacle, is_unchanged)


def _look_at(value: Any) -> tuple[int, list[Any]]:
    """A checksum of an array, or of a sample of a container; and all of that container's elements."""
    array = value.numpy(force=True) if type(value) is torch.Tensor and value.dtype in _INTEGERS else value
    if type(array) is np.ndarray and not array.dtype.hasobject:
        return zlib.crc32(array.tobytes()), []
    return digest(value), list(value) if type(value) in (list, set, dict) else []


def _obstacle(
    scan: UserObjectScan, branches: list[Branch], tail: Tail | None, watched: set[int]
) -> str | None:
    """Why the epoch must not start early, if there is a reason."""
    streams = [user_streams.summary(branch.root) for branch in branches]
    if any(one.may_go_on for one in streams) or (tail and tail.stateful):
        return "a wrong guess would change a state that is carried from one epoch into the next"
    has_stream = not all(branch.is_cheap for branch in branches)
    for key, obj in scan.objects.items():
        if key not in watched and is_writable_by_all(obj):
            return f"a {type(obj).__name__} in shared memory may change unnoticed"
        is_log = issubclass(type(obj), io.IOBase) and (obj.closed or not obj.readable())
        if has_stream and issubclass(type(obj), _USED_UP_BY_READING) and not is_log:
            return f"what is read from a {type(obj).__name__} cannot be put back"
    return None


def is_writable_by_all(obj: Any) -> bool:
    if not issubclass(type(obj), np.ndarray):
        return is_shared_memory(obj)
    if not obj.flags.writeable or getattr(obj, "mode", None) == "c":
        return False
    while isinstance(obj, (np.ndarray, memoryview)):
        obj = obj.base if isinstance(obj, np.ndarray) else obj.obj
    return isinstance(obj, mmap.mmap) or is_shared_memory(obj)
