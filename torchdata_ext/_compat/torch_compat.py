"""Private names and version differences of torch: collation, storages, its DataLoader, and devices."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data import dataloader as _loader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin
from torch.utils.data._utils import worker as _worker

from torchdata_ext._compat.datapipe_types import IterDataPipe, MapDataPipe

# ---- collation

# Torch makes a tensor of each array or NumPy number before it joins them, which for small ones is most work.
_SMALL_BYTES = 16 << 10
_ARRAYS, _SCALARS = {np.ndarray, np.memmap}, (np.bool_, np.number, np.object_)
_COMMON_DTYPES = set(map(np.dtype, "?bBhiqefd"))
_dtype_and_shape = operator.attrgetter("dtype", "shape")


def is_default_collate(fn: object) -> bool:
    """Whether ``fn`` is ``default_collate`` and still treats tensors and containers as torch does."""
    handlers = _collate.default_collate_fn_map
    return (
        fn is _collate.default_collate
        and handlers.get(torch.Tensor) in (_collate.collate_tensor_fn, stack_tensors)
        and handlers.get(np.ndarray) is _collate.collate_numpy_array_fn
        and not any(issubclass(cls, key) for cls in (OrderedDict, list, tuple) for key in handlers)
    )


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    is_simple = first.nbytes <= _SMALL_BYTES and first.flags.c_contiguous and first.dtype in _COMMON_DTYPES
    if is_simple and set(map(type, batch)) <= _ARRAYS and len(set(map(_dtype_and_shape, batch))) == 1:
        return torch.from_numpy(np.array(batch, order="C")).clone()  # a clone's storage can be resized
    forward = [a.copy() if isinstance(a, np.ndarray) and _needs_copy(a) else a for a in batch]
    return _collate.collate_numpy_array_fn(forward, collate_fn_map=collate_fn_map)


def _join_scalars(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if getattr(batch[0], "dtype", None) in _COMMON_DTYPES and len(set(map(type, batch))) == 1:
        return torch.from_numpy(np.array(batch, batch[0].dtype)).clone()
    return _collate.collate_numpy_scalar_fn(batch, collate_fn_map=collate_fn_map)


def _needs_copy(array: np.ndarray) -> bool:
    return not array.flags.writeable or any(stride < 0 for stride in array.strides)


def stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        return _collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    stacked = torch.stack(batch)
    return stacked if _worker._worker_info is None else stacked.contiguous()  # as in torch's workers


def collate(samples: Any) -> Any:
    """``default_collate``, except that it takes flipped arrays, as shared rows do, and uses no /dev/shm."""
    handlers = {**_collate.default_collate_fn_map, np.ndarray: _stack_arrays, torch.Tensor: stack_tensors}
    if handlers.get(_SCALARS) is _collate.collate_numpy_scalar_fn:
        handlers[_SCALARS] = _join_scalars
    return _collate.collate(samples, collate_fn_map=handlers)


def without_dev_shm(fn: Any) -> Any:
    return collate if is_default_collate(fn) else fn


# ---- storages


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The values and indices of a sparse tensor, and nothing for any other."""
    if tensor.layout is torch.sparse_coo:  # the public methods refuse one that is not coalesced
        return tensor._values(), tensor._indices()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.values(), tensor.ccol_indices(), tensor.row_indices()
    return ()


def _storage_users(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) if storage.resizable() else -1


@functools.cache
def _one_storage_user() -> int:
    return _storage_users(torch.empty(1, device="cpu"))


def owns_its_storage(tensor: torch.Tensor) -> bool:
    """Whether no other tensor or array is known to share its memory. Torch 2.0 cannot tell."""
    can_tell = hasattr(torch._C, "_storage_Use_Count") and tensor.layout is torch.strided
    return can_tell and _storage_users(tensor) == _one_storage_user()


def is_shared_storage(storage: Any) -> bool:
    """Whether ``share_memory_()`` has moved it. ``is_shared()`` also holds on a GPU and for a file."""
    shared = storage.device.type == "cpu" and storage.nbytes() > 0 and storage.is_shared()
    return shared and storage_descriptor(storage) != -1


def storage_identity(storage: Any) -> int:
    """It outlasts a move of the memory. Torch 2.0 makes a new Python object for each use of a storage."""
    return storage._cdata


def storage_descriptor(storage: Any) -> int | None:
    """None for a storage that is shared by name, and -1 for a mapped file, which torch has closed."""
    try:
        return storage._get_shared_fd()
    except RuntimeError:
        return None


def storage_name(storage: Any) -> tuple[bytes, bytes, int]:
    """The manager, the name and the size of a storage that is shared by name."""
    return storage._share_filename_cpu_()


def count_storage_user(storage: Any) -> None:
    storage._shared_incref()


# ---- the DataLoader and its workers


def index_sampler(loader: DataLoader) -> Any:
    """The sampler that a loader reads: its batch sampler if it has one."""
    return loader._index_sampler


def makes_batches(loader: DataLoader) -> bool:
    """Whether the sampler's entries are lists of indices."""
    return loader._auto_collation


def reported_length(loader: DataLoader) -> int | None:
    """What an ``IterableDataset`` answered when ``len(loader)`` was called, if it was."""
    return loader._IterableDataset_len_called


def make_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> Any:
    return _worker.WorkerInfo(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)


def set_worker_info(info: Any) -> None:
    """Set what ``torch.utils.data.get_worker_info()`` returns in this process."""
    _worker._worker_info = info


def numpy_seed(base_seed: int, worker_id: int) -> list[int]:
    """What torch seeds NumPy with in a worker that starts."""
    return _worker._generate_state(base_seed, worker_id)


def _graph_settings() -> Any:
    return importlib.import_module("torch.utils.data.graph_settings")  # it is part of the DataPipes


def seed_pipes_as_torch(dataset: Any, shared_seed: int) -> None:
    if isinstance(dataset, IterDataPipe):
        _graph_settings().apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def with_pipe_sharding(dataset: Any, init_fn: Any, world_size: int, rank: int) -> Any:
    """The function that torch calls in a worker that starts. For a pipe, it applies the sharding first."""
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        return functools.partial(_loader._sharding_worker_init_fn, init_fn, world_size, rank)
    return init_fn


class _WithoutWorkers(_loader._BaseDataLoaderIter):
    """Torch's base iterator, under a name that says that it is ours."""


def is_ours(iterator: object) -> bool:
    return type(iterator) is _WithoutWorkers


BASE_ITERATOR = _loader._BaseDataLoaderIter


def replaced_internals(get_iterator: Any) -> list[str]:
    """The parts of torch's loader that this engine would bypass, and that another library has replaced."""
    parts = {
        "_get_iterator": get_iterator,
        "_MultiProcessingDataLoaderIter": _loader._MultiProcessingDataLoaderIter,
        "_worker_loop": _worker._worker_loop,
    }
    modules = _loader.__name__, _worker.__name__
    return [
        name
        for name, part in parts.items()
        if getattr(part, "__module__", None) not in modules or hasattr(part, "__wrapped__")
    ]


@dataclasses.dataclass
class _Iterates:
    iterate: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()


class _WithSampler:
    """Shows a loader's attributes, with another sampler."""

    def __init__(self, loader: DataLoader, sampler: _Iterates) -> None:
        self._loader, self._index_sampler = loader, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class TorchIterator:
    """Torch's own iterator without its workers, so that seeds and samplers are drawn exactly as there.

    It calls ``iterate`` wherever torch calls ``iter(sampler)``.
    """

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self._inner: Any = _WithoutWorkers(_WithSampler(loader, _Iterates(iterate)))  # type: ignore[arg-type]
        self.fields: dict[str, Any] = vars(self._inner)
        # These may hold the loader.
        self.fields.update(_collate_fn=None, _index_sampler=None, _sampler_iter=None)
        self.base_seed = int(self._inner._base_seed)
        if not loader.num_workers and isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
            _graph_settings().apply_sharding(loader.dataset, self._inner._world_size, self._inner._rank)

    @property
    def pipe_seed(self) -> int:
        """What this epoch seeds a pipe's shuffles with, alike on all ranks."""
        return self._inner._shared_seed or 0

    def reset(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self.fields["_index_sampler"] = _Iterates(iterate)
        try:
            self._inner._reset(loader)
        finally:
            self.fields.update(_index_sampler=None, _sampler_iter=None)


def group_timeout() -> dict[str, Any]:
    """The argument that gives a new process group the default group's timeout, if its backend tells that."""
    world: Any = torch.distributed.group.WORLD
    for device in ("cpu", *(device.type for device in getattr(world, "_device_types", ()))):
        with contextlib.suppress(RuntimeError, AttributeError):
            return {"timeout": world._get_backend(torch.device(device)).options._timeout}
    return {}


is_profiling = torch._C._autograd._profiler_enabled


def profiled(workers: bool) -> contextlib.AbstractContextManager[Any]:
    """A span under the name that torch gives each ``next``."""
    name = "_MultiProcessingDataLoaderIter" if workers else "_SingleProcessDataLoaderIter"
    return torch.autograd.profiler.record_function(f"enumerate(DataLoader)#{name}.__next__")


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """The calling thread's current device, for a thread that pins on its behalf."""

    index: int

    @staticmethod
    def current(wanted: torch.device | None = None) -> Accelerator | None:
        if torch.cuda.is_available():
            index = wanted.index if wanted is not None and wanted.type == "cuda" else None
            return Accelerator(torch.cuda.current_device() if index is None else index)
        generic = getattr(torch, "accelerator", None)
        if generic is not None and generic.is_available() and generic.current_accelerator().type != "mps":
            return Accelerator(generic.current_device_index())
        return None

    def enter_thread(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(self.index)
        else:
            torch.accelerator.set_device_index(self.index)

    def pin(self, batch: Any) -> Any:
        return _pin.pin_memory(batch)

    def release(self) -> None:
        """Give unused pinned blocks back to the system, where this torch can."""
        name = "_host_emptyCache" if torch.cuda.is_available() else "_accelerator_emptyHostCache"
        if (empty := getattr(torch._C, name, None)) is not None:
            empty()


def when_a_device_starts(call: Callable[[Sequence[torch.Generator]], None]) -> None:
    """Give ``call`` the generators of CUDA or XPU, if this process comes to use it, in place of a seed."""
    for backend in (torch.cuda, getattr(torch, "xpu", None)):
        is_built = backend is not None and hasattr(backend, "_lazy_call") and backend._is_compiled()
        if backend is not None and is_built and not backend._is_in_bad_fork():
            with empty_stacks():
                backend._lazy_call(lambda backend=backend: call(backend.default_generators), seed_all=True)


@contextlib.contextmanager
def empty_stacks() -> Iterator[None]:
    """Torch formats the stack of a deferred call, which costs a worker 1 MiB for the source files."""
    limit = vars(sys).get("tracebacklimit")
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit
