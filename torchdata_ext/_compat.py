"""Every version difference and private name of torch and torchdata.

Importing this module mends torch so that torchdata 0.6.1 to 0.9.0 imports on it. Nothing here needs
DataLoader2 until it is called, so the package also imports beside torchdata 0.10 and later.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, default_collate, graph_settings
from torch.utils.data import dataloader as _loader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin
from torch.utils.data._utils import worker as _worker
from torch.utils.data.datapipes import iter as _iter_pipes
from torch.utils.data.datapipes.datapipe import DataChunk, _DataPipeSerializationWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.datapipes.utils import common as _common

__all__ = ["SHARDING_PRIORITIES", "DataChunk"]


# ---- importing torchdata


class _RoutedDecoder(IterDataPipe):
    """Stands in for the pipe that torch removed and that torchdata still imports."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"torch {torch.__version__} has no RoutedDecoder. Decode with .map(your_function) instead."
        )


def _import_dataloader2() -> str | None:
    """Import DataLoader2; return why that failed, or None."""
    if not hasattr(_iter_pipes, "RoutedDecoder"):
        vars(_iter_pipes)["RoutedDecoder"] = _RoutedDecoder
    if not hasattr(_common, "DILL_AVAILABLE"):  # read by torchdata 0.7.1 and earlier
        vars(_common)["DILL_AVAILABLE"] = importlib.util.find_spec("dill") is not None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r"(?s).*'dataloader2' modules are deprecated")
            importlib.import_module("torchdata.dataloader2")
    except ImportError as error:
        version = getattr(sys.modules.get("torchdata"), "__version__", None)
        found = f"torchdata {version} is installed" if version else "torchdata does not import"
        return f"{found}: {error}"
    return None


_NO_DATALOADER2 = _import_dataloader2()
HAS_DATALOADER2 = _NO_DATALOADER2 is None


def require_dataloader2(name: str) -> None:
    if _NO_DATALOADER2 is not None:
        raise ImportError(
            f"torchdata_ext.{name} needs DataLoader2, which torchdata ships up to 0.9.0 "
            f"({_NO_DATALOADER2}). Run: pip install 'torchdata>=0.6.1,<0.10'"
        )


# ---- DataLoader2

_PHILOX = ("_seed", "_ctr", "_generated_seeds", "_spawn_seed")


def service_worker_info(num_workers: int, worker_id: int) -> Any:
    """The record that ``worker_init_fn`` and ``worker_reset_fn`` receive."""
    return importlib.import_module("torchdata.dataloader2.utils").WorkerInfo(num_workers, worker_id)


def seed_generator(seed: int, worker_id: int) -> Any:
    return importlib.import_module("torchdata.dataloader2.random").SeedGenerator(seed).spawn(worker_id)


def generator_state(generator: Any) -> Any:
    """A ``SeedGenerator`` as plain data."""
    engines = generator._shared_rng, generator._worker_rng
    return [[copy.copy(getattr(engine, name)) for name in _PHILOX] for engine in engines]


def set_generator_state(generator: Any, state: Any) -> None:
    for engine, values in zip((generator._shared_rng, generator._worker_rng), state, strict=True):
        vars(engine).update(zip(_PHILOX, map(copy.copy, values), strict=True))


def unseeded_generator_state() -> Any:
    """What an unseeded DataLoader2 would hand its service now. Torch's generator stays where it is."""
    before = torch.get_rng_state()
    state = generator_state(importlib.import_module("torchdata.dataloader2.random").SeedGenerator())
    torch.set_rng_state(before)
    return state


def _caller(method: str) -> Any:
    """The object of DataLoader2's module whose ``method`` is calling into this package, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torchdata.dataloader2.dataloader2":
            return frame.f_locals["self"] if frame.f_code.co_name == method else None
        if not frame.f_globals.get("__name__", "").startswith(
            "torchdata_ext."
        ) and not frame.f_code.co_name.endswith("_iteration"):
            break
        frame = frame.f_back
    return None


def called_by_unseeded_loader() -> bool:
    loader = _caller("__iter__")
    return loader is not None and loader._seed is None


def called_by_stale_iterator() -> bool:
    """Whether an invalidated DataLoader2 iterator is the caller.

    Such an iterator calls ``finalize_iteration`` while a newer epoch runs, and the call has no argument
    that would tell it from a real one.
    """
    iterator = _caller("__next__")
    return iterator is not None and iterator.iterator_id != iterator.dataloader.valid_iterator_id


def after_distributed_service() -> bool:
    """Whether a ``SequentialReadingService`` that holds a ``DistributedReadingService`` is the caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torchdata.dataloader2.reading_service":
            services = getattr(frame.f_locals.get("self"), "reading_services", ())
            return any(isinstance(s, frame.f_globals["DistributedReadingService"]) for s in services)
        frame = frame.f_back
    return False


def adapt(adapter: Any, root: Any, list_pipes: Callable[[Any], list[Any]]) -> Any:
    """Apply an adapter. ``Shuffle`` is applied without its search, which pickles all of the graph's data."""
    if type(adapter) is importlib.import_module("torchdata.dataloader2.adapter").Shuffle:
        shuffles = [p for p in list_pipes(root) if hasattr(p, "set_shuffle") and hasattr(p, "set_seed")]
        if shuffles and adapter.enable is not None:
            for pipe in shuffles:
                pipe.set_shuffle(adapter.enable)
            return root
    return adapter(root)


# ---- pipes

_KINDS = {
    "iter.callable.MapperIterDataPipe": "map",
    "iter.callable.CollatorIterDataPipe": "collate",
    "iter.combinatorics.ShufflerIterDataPipe": "shuffle",
    "iter.combining._ChildDataPipe": "branch",
    "iter.combining.ConcaterIterDataPipe": "concat",
    "iter.combining.MultiplexerIterDataPipe": "mux",
    "iter.combining.ZipperIterDataPipe": "zip",
    "iter.grouping.BatcherIterDataPipe": "batch",
    "iter.sharding.ShardingFilterIterDataPipe": "sharding_filter",
    "iter.utils.IterableWrapperIterDataPipe": "wrapper",
    "map.combinatorics.ShufflerIterDataPipe": "index_shuffle",
    "iter.util.cacheholder.InMemoryCacheHolderIterDataPipe": "cache",
    "iter.util.cycler.CyclerIterDataPipe": "cycle",
    "iter.util.distributed.FullSyncIterDataPipe": "fullsync",
    "iter.util.prefetcher.PinMemoryIterDataPipe": "pin",
    "iter.util.header.HeaderIterDataPipe": "header",
    "iter.util.mux_longest.MultiplexerLongestIterDataPipe": "mux",
    "iter.util.prefetcher.PrefetcherIterDataPipe": "prefetch",
    "iter.util.samplemultiplexer.SampleMultiplexerDataPipe": "mux",
    "iter.util.sharding.ShardingRoundRobinDispatcherIterDataPipe": "dispatch",
    "map.util.cacheholder.InMemoryCacheHolderMapDataPipe": "cache",
    "map.util.converter.MapToIterConverterIterDataPipe": "index_order",
}
_KIND_BY_NAME = {
    f"{package}.datapipes.{name}": kind
    for name, kind in _KINDS.items()
    for package in ("torch.utils.data", "torchdata")
}


def kind(pipe: object) -> str | None:
    """Which well-known pipe this is. A subclass may behave differently, so it is unknown."""
    cls = type(pipe)
    return _KIND_BY_NAME.get(f"{cls.__module__}.{cls.__qualname__}")


def _reset_and_chain(shuffle: Any, following: Callable[[int], int]) -> None:
    seed = shuffle._seed
    type(shuffle).reset(shuffle)
    shuffle._seed = None if seed is None else following(seed)


def chain_seeds(shuffle: Any, following: Callable[[int], int]) -> None:
    """Have each pass of torch's shuffle seed the next, which would draw from the global generator."""
    shuffle.reset = functools.partial(_reset_and_chain, shuffle, following)


def map_function(mapper: Any) -> Callable[[Any], Any]:
    """What a ``map`` or ``collate`` pipe does to one item, without a reference to its source."""
    if mapper.input_col is None:
        return mapper.fn
    detached = object.__new__(type(mapper))
    vars(detached).update(fn=mapper.fn, input_col=mapper.input_col, output_col=mapper.output_col)
    return detached._apply_fn


def shards_in_groups(pipe: Any) -> bool:
    """Whether ``apply_sharding`` takes a ``sharding_group``."""
    return len(inspect.signature(pipe.apply_sharding).parameters) >= 3


def shuffled(shuffle: Any, items: Iterator[Any]) -> Iterator[Any]:
    """What a ``shuffle`` pipe makes of ``items``, without the hooks around its ``__iter__``."""
    shuffle.reset()
    bare = SimpleNamespace(**{**vars(shuffle), "datapipe": items, "_rng": _LeanRandom(shuffle._rng)})
    return inspect.unwrap(type(shuffle).__iter__)(bare)


class _LeanRandom:
    """A generator whose ``randint`` draws the same numbers in one call instead of three."""

    def __init__(self, generator: random.Random) -> None:
        self._generator, self._bits = generator, generator.getrandbits

    def randint(self, low: int, high: int) -> int:
        count = high - low + 1
        while (drawn := self._bits(count.bit_length())) >= count:
            pass
        return low + drawn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)


def shuffle_buffer(pipe: Any) -> list[Any]:
    return pipe._buffer


def empty_pipe(pipe: Any) -> None:
    """Drop what a pipe buffers. Torch's shuffles would draw a seed and a new order in ``reset``."""
    if kind(pipe) == "shuffle":
        pipe._buffer = []
    elif kind(pipe) == "index_shuffle":
        pipe._shuffled_indices = []
    elif isinstance(pipe, IterDataPipe):
        pipe.reset()


def unwrap_pipe(dataset: Any) -> Any:
    """Torch's DataLoader wraps a pipe that it is given."""
    return vars(dataset)["_datapipe"] if isinstance(dataset, _DataPipeSerializationWrapper) else dataset


def register_functional(name: str, cls: type) -> None:
    """Make ``pipe.name(...)`` build ``cls``. Torch refuses a name twice, as after a reload."""
    IterDataPipe.functions.pop(name, None)
    IterDataPipe.register_datapipe_as_function(name, cls)


# ---- collation


def is_default_collate(fn: object) -> bool:
    """Whether ``fn`` is ``default_collate`` and still treats tensors and containers as torch does."""
    handlers = _collate.default_collate_fn_map
    return (
        fn is default_collate
        and handlers.get(torch.Tensor) in (_collate.collate_tensor_fn, _stack_tensors)
        and handlers.get(np.ndarray) is _collate.collate_numpy_array_fn
        and not any(issubclass(cls, key) for cls in (OrderedDict, list, tuple) for key in handlers)
    )


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    forward = [a.copy() if isinstance(a, np.ndarray) and _needs_copy(a) else a for a in batch]
    return _collate.collate_numpy_array_fn(forward, collate_fn_map=collate_fn_map)


def _needs_copy(array: np.ndarray) -> bool:
    return not array.flags.writeable or any(stride < 0 for stride in array.strides)


def _stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        return _collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    stacked = torch.stack(batch)
    return stacked if _worker._worker_info is None else stacked.contiguous()  # as in torch's workers


def collate(samples: Any) -> Any:
    """``default_collate``, except that it takes flipped arrays, as shared rows do, and uses no /dev/shm."""
    handlers = {**_collate.default_collate_fn_map, np.ndarray: _stack_arrays, torch.Tensor: _stack_tensors}
    return _collate.collate(samples, collate_fn_map=handlers)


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


def without_dev_shm(fn: Any) -> Any:
    return collate if is_default_collate(fn) else fn


# ---- storages


def is_shared_storage(storage: Any) -> bool:
    """Whether ``share_memory_()`` has moved it. ``is_shared()`` also holds on a GPU and for a file."""
    shared = storage.device.type == "cpu" and storage.nbytes() > 0 and storage.is_shared()
    return shared and storage_descriptor(storage) != -1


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


# ---- workers and devices


def worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> Any:
    return _worker.WorkerInfo(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)


def set_worker_info(info: Any) -> None:
    """Set what ``torch.utils.data.get_worker_info()`` returns in this process."""
    _worker._worker_info = info


def seed_as_torch(base_seed: int, worker_id: int) -> None:
    """Seed the global generators as torch does in a worker that starts."""
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(_worker._generate_state(base_seed, worker_id))


def seed_pipes_as_torch(dataset: Any, shared_seed: int) -> None:
    if isinstance(dataset, IterDataPipe):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def with_pipe_sharding(dataset: Any, init_fn: Any, world_size: int, rank: int) -> Any:
    """The function that torch calls in a worker that starts. For a pipe, it applies the sharding first."""
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        return functools.partial(_loader._sharding_worker_init_fn, init_fn, world_size, rank)
    return init_fn


def fetcher(dataset: Any, batches: bool, collate_fn: Any, drop_last: bool) -> Any:
    kinds = _loader._DatasetKind
    kind = kinds.Iterable if isinstance(dataset, IterableDataset) else kinds.Map
    return kinds.create_fetcher(kind, dataset, batches, collate_fn, drop_last)


class TorchIterator:
    """Torch's own iterator without its workers, so that seeds and samplers are drawn exactly as there.

    For a loader with no workers it can also load.
    """

    def __init__(self, loader: Any) -> None:
        cls = _loader._BaseDataLoaderIter if loader.num_workers else _loader._SingleProcessDataLoaderIter
        self._inner: Any = cls(loader)

    @property
    def base_seed(self) -> int:
        return self._inner._base_seed

    @property
    def shared_seed(self) -> int:
        return self._inner._shared_seed or 0

    @property
    def entries(self) -> Iterator[Any]:
        return self._inner._sampler_iter

    def reset(self, loader: Any) -> None:
        self._inner._reset(loader)

    def close(self) -> None:
        """Drop the iterators of the sampler and of the dataset."""
        self._inner._sampler_iter = self._inner._dataset_fetcher = None

    def load(self, entry: Any) -> Any:
        inner = self._inner
        entries, inner._sampler_iter = inner._sampler_iter, iter([entry])
        try:
            return inner._next_data()
        finally:
            inner._sampler_iter = entries


def profiled(workers: bool) -> contextlib.AbstractContextManager[Any]:
    """A span under the name that torch gives each ``next``, if a profiler is running."""
    if not torch._C._autograd._profiler_enabled():
        return contextlib.nullcontext()
    name = "_MultiProcessingDataLoaderIter" if workers else "_SingleProcessDataLoaderIter"
    return torch.autograd.profiler.record_function(f"enumerate(DataLoader)#{name}.__next__")


def _routed_worker_info(*, answer: Callable[[Any], Any]) -> Any:
    return answer(globals()["_worker_info"])  # as the body of torch's function, it has torch's globals


def route_worker_info(answer: Callable[[Any], Any]) -> None:
    """Have ``get_worker_info()`` return ``answer(what it would have returned)``.

    The function is changed in place, since datasets import it by name.
    """
    _worker.get_worker_info.__kwdefaults__ = {"answer": answer}
    _worker.get_worker_info.__code__ = _routed_worker_info.__code__


def collate_privately() -> None:
    """Keep ``default_collate`` from stacking into /dev/shm, as it does wherever a worker's info is set."""
    if _collate.default_collate_fn_map.get(torch.Tensor) is _collate.collate_tensor_fn:
        _collate.default_collate_fn_map[torch.Tensor] = _stack_tensors


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """The calling thread's current device, for a thread that pins on its behalf."""

    index: int

    @staticmethod
    def current() -> Accelerator | None:
        if torch.cuda.is_available():
            return Accelerator(torch.cuda.current_device())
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
        empty = getattr(torch._C, "_host_emptyCache", None)
        if empty is not None and torch.cuda.is_available():
            empty()
