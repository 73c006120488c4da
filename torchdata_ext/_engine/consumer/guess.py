"""An epoch that is started before the caller asks for it, under ``between_epochs="prefetch"``.

It is an ordinary epoch, run from a guess at its seeds and at its sampler's first entries. When the real ones
are known, it is either taken over or dropped. So it is started only where dropping it leaves no trace in the
workers, and where the caller cannot change what they read without that being seen.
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

from torchdata_ext._engine.coordinator.shared_epoch import EpochStart
from torchdata_ext._engine.ledger import Ledger
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._plan import graph, user_streams
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.object_scan import UserObjectScan, is_shared_memory
from torchdata_ext._plan.parts import CheapHead, HeadProcess
from torchdata_ext._plan.pipes import Elements
from torchdata_ext._plan.plan import Plan
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._transport.attributes import attributes

_INTEGERS = torch.int32, torch.int64
_USED_UP_BY_READING = Iterator, queue.Queue, queue.SimpleQueue, Connection, socket.socket


class Guess:
    """What an early epoch was started with. The engine owns it until the next epoch begins."""

    def __init__(self, plan: Plan, epoch: Epoch, sampler: SamplerFeed | None) -> None:
        self.start = EpochStart(epoch, EpochCounters(epoch.number, plan.workers), Ledger(), sampler)
        self._groups = sampler and list(sampler.groups)
        scan = UserObjectScan(plan.roots())
        # A ``set_epoch`` may keep its number in shared memory, where a call of the caller's shows.
        named = (value for obj in scan.with_epochs for value in attributes(obj).values())
        self._watched = [value for value in named if isinstance(value, torch.Tensor) and value.numel() == 1]
        self.obstacle = _obstacle(plan, scan, set(map(id, self._watched)))
        if isinstance(plan.head, CheapHead):  # it runs in this process, on the caller's own containers
            pipes = graph.pipes(plan.head.branch.root)
            self._watched += [pipe.container for pipe in pipes if isinstance(pipe, Elements)]
        self._seen = list(map(_look_at, self._watched))

    def is_right(self, epoch: Epoch, ledger: Ledger, sampler: SamplerFeed | None) -> bool:
        same_start = epoch == self.start.epoch and not (ledger.skipped or ledger.is_resumed)
        same_items = (sampler and list(sampler.groups)) == self._groups
        if not (same_start and same_items):
            return False
        pairs = zip(self._seen, map(_look_at, self._watched), strict=True)
        return all(old[0] == new[0] and all(map(operator.is_, old[1], new[1])) for old, new in pairs)


def _look_at(value: Any) -> tuple[int, list[Any]]:
    """A checksum of an array, or of a sample of a container; and all of that container's elements."""
    array = value.numpy(force=True) if type(value) is torch.Tensor and value.dtype in _INTEGERS else value
    if type(array) is np.ndarray and not array.dtype.hasobject:
        return zlib.crc32(array.tobytes()), []
    return digest(value), list(value) if type(value) in (list, set, dict) else []


def _obstacle(plan: Plan, scan: UserObjectScan, watched: set[int]) -> str | None:
    """Why the epoch must not start early, if there is a reason."""
    streams = [user_streams.summary(branch.root) for branch in plan.branches]
    if any(one.may_go_on for one in streams) or (plan.tail and plan.tail.stateful):
        return "a wrong guess would change a state that is carried from one epoch into the next"
    has_stream = plan.replica is not None or isinstance(plan.head, HeadProcess)
    for key, obj in scan.objects.items():
        if key not in watched and _is_writable_by_all(obj):
            return f"a {type(obj).__name__} in shared memory may change unnoticed"
        is_log = issubclass(type(obj), io.IOBase) and (obj.closed or not obj.readable())
        if has_stream and issubclass(type(obj), _USED_UP_BY_READING) and not is_log:
            return f"what is read from a {type(obj).__name__} cannot be put back"
    return None


def _is_writable_by_all(obj: Any) -> bool:
    if not issubclass(type(obj), np.ndarray):
        return is_shared_memory(obj)
    if not obj.flags.writeable or getattr(obj, "mode", None) == "c":
        return False
    while isinstance(obj, (np.ndarray, memoryview)):
        obj = obj.base if isinstance(obj, np.ndarray) else obj.obj
    return isinstance(obj, mmap.mmap) or is_shared_memory(obj)
