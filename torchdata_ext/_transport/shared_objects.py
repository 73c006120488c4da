"""Objects through which processes share memory, on their way to a spawned worker.

These are tensors after ``share_memory_()``, and multiprocessing's values, arrays, locks, queues and pipes.
They can be pickled only while a process starts, and a job is pickled once for all workers. So the job's
pickle refers to them by number, and they travel apart, among the arguments of each process.

Torch also moves every other tensor of a dataset into shared memory. Each takes a descriptor, so here only
so many are moved, and the rest are copied.
"""

import atexit
import contextlib
import ctypes
from multiprocessing import connection, heap, queues, sharedctypes, synchronize
from typing import Any

import torch
from torch.multiprocessing import reductions

from torchdata_ext._compat import torch_compat
from torchdata_ext._system import segments

_ALWAYS_SHARED = (connection.Connection, heap.Arena, queues.Queue, queues.SimpleQueue)
_LOCKED = (sharedctypes.SynchronizedBase, synchronize.Condition, synchronize.SemLock)
_C_DATA: Any = ctypes.Array.__base__  # the base of every ctypes type, which has no public name
_CANDIDATES = (*_ALWAYS_SHARED, *_LOCKED, _C_DATA, torch.TypedStorage, torch.UntypedStorage)

_MOST_MOVED, _MOST_MOVED_IF_SMALL = 160, 64  # a fork server passes at most 256 descriptors
_SMALL_BYTES = 1 << 20

_received: dict[int, Any] = {}  # in a worker, for its whole life


class SharedObjects:
    """The shared objects of one pickle. It keeps them alive for the workers that start later."""

    def __init__(self, moves_tensors: bool) -> None:
        self._objects: dict[int, Any] = {}
        self._moves_tensors = moves_tensors

    def reduce(self, obj: Any) -> Any:
        """A value for ``reducer_override``. It is NotImplemented for what has to be copied."""
        if not issubclass(type(obj), _CANDIDATES):
            return NotImplemented
        if isinstance(obj, torch.TypedStorage):
            return self._reduce_storage(*reductions.reduce_typed_storage(obj)[1])
        if isinstance(obj, torch.UntypedStorage):  # torch's pickles expect a typed one in its place
            return self._reduce_storage(obj, torch.uint8)
        if isinstance(obj, _C_DATA) and "_wrapper" not in getattr(obj, "__dict__", ()):
            return NotImplemented  # it was not made by RawValue or RawArray
        self._objects[id(obj)] = obj
        return _look_up, (id(obj),)

    def _reduce_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
        most = _MOST_MOVED_IF_SMALL if storage.nbytes() < _SMALL_BYTES else _MOST_MOVED
        if self._moves_tensors and storage.device.type == "cpu" and len(self._objects) < most:
            with contextlib.suppress(RuntimeError):  # /dev/shm is full
                storage.share_memory_()
        if not torch_compat.is_shared_storage(storage):
            return NotImplemented
        self._objects[storage.data_ptr()] = _Storage(storage)  # one entry, however many views it has
        return _typed_storage, (storage.data_ptr(), dtype)

    def __reduce__(self) -> Any:
        """Valid only while a process starts."""
        return _receive, (self._objects, torch.multiprocessing.get_sharing_strategy())


class _Storage:
    """Unpickles as the same memory. Unlike torch's own reducer, it moves no tensor."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> Any:
        descriptor = torch_compat.storage_descriptor(self._storage)
        if descriptor is None:
            return _open_by_name, torch_compat.storage_name(self._storage)
        handle = segments.handle_for_child(descriptor)
        return reductions.rebuild_storage_fd, (torch.UntypedStorage, handle, self._storage.nbytes())


def _open_by_name(manager: bytes, name: bytes, size: int) -> torch.UntypedStorage:
    """Open a storage of the ``file_system`` strategy, whose file is deleted when its count of users is 0.

    A worker ends without running destructors, so it must not be counted; the loader holds the file for it.
    Torch's function takes one off the count, which is put back if the destructors run after all.
    """
    storage = reductions.rebuild_storage_filename(torch.UntypedStorage, manager, name, size)
    atexit.register(torch_compat.count_storage_user, storage)
    return storage


def _receive(objects: dict[int, Any], strategy: str) -> None:
    # Under another strategy, a dataset that calls share_memory_() again would get a private copy.
    torch.multiprocessing.set_sharing_strategy(strategy)
    _received.update(objects)


def _look_up(number: int) -> Any:
    return _received[number]


def _typed_storage(number: int, dtype: torch.dtype) -> torch.TypedStorage:
    return reductions.rebuild_typed_storage(_received[number], dtype)
