"""Objects through which processes share memory, on their way to a spawned worker.

These are tensors after ``share_memory_()``, and multiprocessing's values, arrays, locks, queues and pipes.
They can be pickled only while a process starts, and a job is pickled once for all workers. So the job's
pickle refers to them by number, and they travel apart, among the arguments of each process.

Torch also moves every other tensor of a dataset into shared memory, and fails if that takes more
descriptors than the process may have. Here all are then copied instead.
"""

import atexit
import ctypes
from multiprocessing import connection, heap, queues, sharedctypes, synchronize
from typing import Any

import psutil
import torch
from torch.multiprocessing import reductions

from torchdata_ext._compat import torch_compat
from torchdata_ext._system import resources, segments

_ALWAYS_SHARED = (connection.Connection, heap.Arena, queues.Queue, queues.SimpleQueue)
_LOCKED = (sharedctypes.SynchronizedBase, synchronize.Condition, synchronize.SemLock)
_C_DATA: Any = ctypes.Array.__base__  # the base of every ctypes type, which has no public name
_CANDIDATES = (*_ALWAYS_SHARED, *_LOCKED, _C_DATA, torch.TypedStorage, torch.UntypedStorage)

_SPARE_DESCRIPTORS = 64  # for the workers and their buffers
_MOST_MOVED = 60_000  # each is a mapping, of which Linux allows 65,530 by default
_COPIED = (
    "Each worker gets a copy of the dataset's tensors, and will not see later changes to them, because {}. "
    "{}, or pass multiprocessing_context='fork'."
)

_received: dict[int, Any] = {}  # in a worker, for its whole life


class SharedObjects:
    """The shared objects of one pickle. It keeps them alive for the workers that start later."""

    def __init__(self, moves_tensors: bool) -> None:
        self._objects: dict[int, Any] = {}
        self._moves_tensors = moves_tensors
        self._to_move: dict[int, torch.UntypedStorage] = {}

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
        number = torch_compat.storage_identity(storage)  # one entry, however many views it has
        if (
            self._moves_tensors
            and storage.nbytes()
            and storage.device.type == "cpu"
            and not storage.is_shared()
        ):
            self._to_move[number] = storage
        elif not torch_compat.is_shared_storage(storage):
            return NotImplemented
        self._objects[number] = _Storage(storage)
        return _typed_storage, (number, dtype)

    def move_tensors(self) -> str | None:
        """Call this once the pickle is made. If it returns a warning, make another that moves none."""
        count, most = len(self._to_move), _MOST_MOVED
        if count and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
            free = resources.descriptor_limit() - psutil.Process().num_fds()
            most = min(most, max(0, free - _SPARE_DESCRIPTORS))
        if count > most:
            fix = "Join them into fewer" + ", raise ulimit -n" * (count <= _MOST_MOVED)
            return _COPIED.format(f"it has {count:,} and this process can share only {most:,}", fix)
        try:
            while self._to_move:
                self._to_move.popitem()[1].share_memory_()
        except RuntimeError as error:
            return _COPIED.format(f"shared memory has refused them ({error})", "Make /dev/shm larger")
        return None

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
