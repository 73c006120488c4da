"""Copies of a branch for the shards that share a process. Each is what a worker of its own would have.

A fork would share code, immutable data and shared memory, and would copy an array only where it is written.
So do these.
"""

import contextlib
import io
import pickle
import threading
import types
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._objects.object_scan import is_shared_memory
from torchdata_ext._rng.generators import GLOBALS
from torchdata_ext._streams.branch import Branch
from torchdata_ext._system import shm

_LARGE_BYTES = 64 << 10
_SHARED_TYPES = (str, bytes, type, types.FunctionType, types.ModuleType, np.memmap, type(threading.Lock()))
_SHARED_TYPES += (type(threading.RLock()), threading.Event, threading.Condition, threading.Semaphore)  # type: ignore[assignment]
_SHARED_MODULES = (
    "multiprocessing.",
    "pyarrow.",
    "torchdata_ext.datapipes.",
    "torchdata_ext._loader.torch_loader",
)
_PLAIN = frozenset({int, float, bool, type(None), list, tuple, dict})


class _Template(pickle.Pickler):
    """Pickles a branch once for all of its copies, without what they share."""

    def __init__(self, stream: io.BytesIO, arrays: io.FileIO) -> None:
        super().__init__(stream, 4)
        self.shared: list[Any] = []
        # By the id of each large array: its offset in the file, the array, and whether it was a tensor.
        self.large: dict[int, tuple[int, np.ndarray, bool]] = {}
        self.closures: dict[int, types.FunctionType] = {}  # each copy gets its own variables for these
        self._arrays, self._end = arrays, 0

    def persistent_id(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in _PLAIN:
            return None
        if _is_closure(obj):
            self.closures[id(obj)] = obj
            return (id(obj),)
        if self._is_shared(obj, cls):
            self.shared.append(obj)
            return len(self.shared) - 1
        if id(obj) not in self.large and (array := _large_array(obj)) is not None:
            shm.write(self._arrays, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, self._end)
            self.large[id(obj)] = self._end, array, cls is torch.Tensor
            self._end += shm.whole_pages(array.nbytes)
        return (id(obj),) if id(obj) in self.large else None

    def dump_cells(self) -> None:
        """What closures hold of the objects that are copied, such as ``self``. They share all else."""
        copied = {*self.memo.copy(), *self.large} if self.closures else set()
        cells, todo = {}, list(self.closures.values())
        for function in todo:
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    if _is_closure(value := cell.cell_contents) and id(value) not in self.closures:
                        todo.append(self.closures.setdefault(id(value), value))
                    if id(value) in copied or id(value) in self.closures:
                        cells[id(cell)] = value
        self.dump(cells)

    @staticmethod
    def _is_shared(obj: Any, cls: type) -> bool:
        if issubclass(cls, _SHARED_TYPES) or any(obj is generator for generator in GLOBALS):
            return True
        if cls is np.ndarray:
            return not obj.flags.writeable
        return is_shared_memory(obj) or (cls.__module__.startswith(_SHARED_MODULES) and not is_pipe(obj))


def _is_closure(obj: Any) -> bool:
    return type(obj) is types.FunctionType and bool(obj.__closure__) and "<locals>" in obj.__qualname__


def _large_array(obj: Any) -> np.ndarray | None:
    if type(obj) is torch.Tensor:
        try:
            obj = obj.numpy()
        except (TypeError, RuntimeError):
            return None
    return obj if type(obj) is np.ndarray and obj.nbytes >= _LARGE_BYTES and not obj.dtype.hasobject else None


class _TemplateReader(pickle.Unpickler):
    def __init__(self, data: bytes, template: _Template, arrays: io.FileIO) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = template.shared
        self._own: dict[int, Any] = {}
        memory = shm.map_private(arrays) if template.large else np.empty(0)
        for key, (offset, like, is_tensor) in template.large.items():
            array = memory[offset : offset + like.nbytes].view(like.dtype).reshape(like.shape)
            self._own[key] = torch.from_numpy(array) if is_tensor else array
        self._cells: dict[int, types.CellType] = {}
        self._own.update({key: self._with_own_cells(one) for key, one in template.closures.items()})

    def _with_own_cells(self, function: types.FunctionType) -> types.FunctionType:
        for cell in function.__closure__ or ():
            own = self._cells.setdefault(id(cell), types.CellType())
            with contextlib.suppress(ValueError):
                own.cell_contents = cell.cell_contents
        cells = tuple(self._cells[id(cell)] for cell in function.__closure__ or ())
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        twin.__kwdefaults__, twin.__name__ = function.__kwdefaults__, function.__name__
        vars(twin).update(vars(function))
        return twin

    def load_cells(self) -> None:
        for key, value in self.load().items():
            self._cells[key].cell_contents = value

    def persistent_load(self, key: Any) -> Any:
        return self._shared[key] if type(key) is int else self._own[key[0]]


def copies(branch: Branch, count: int) -> list[Branch]:
    with shm.create(0) as arrays:
        template = _Template(stream := io.BytesIO(), arrays)
        try:
            template.dump(branch)
            template.dump_cells()
        except Exception as error:
            raise TypeError(
                f"num_shards needs a copy of the dataset for each shard, but it cannot be copied ({error}). "
                "Open files and connections in __iter__ instead of in __init__."
            ) from error
        found = []
        for _ in range(count):
            copy = _TemplateReader(stream.getvalue(), template, arrays)
            found.append(copy.load())
            copy.load_cells()
        return found
