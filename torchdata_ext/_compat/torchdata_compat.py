"""Importing torchdata only when it is needed, and the private names of its DataLoader2.

Importing torchdata takes seconds where Hugging Face's ``datasets`` is installed, so this module does not.
"""

import copy
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from torchdata_ext._compat import frames, patches
from torchdata_ext._compat.datapipe_types import HAS_DATAPIPES

SeedGenerator = Any  # torchdata's class, which is not imported here
SeedGeneratorState = list[list[Any]]  # the shared engine and the worker's, each as the fields below

_PHILOX = ("_seed", "_ctr", "_generated_seeds", "_spawn_seed")  # the fields of a SeedGenerator's engines


# ---- importing


def has_dataloader2() -> bool:
    spec = importlib.util.find_spec("torchdata")
    folders = spec and spec.submodule_search_locations
    return HAS_DATAPIPES and any(os.path.isdir(os.path.join(one, "dataloader2")) for one in folders or ())


def require_dataloader2(name: str) -> None:
    if not HAS_DATAPIPES:
        raise ImportError(
            f"torchdata_ext.{name} needs DataPipes, which this torch no longer has. "
            "Use torchdata_ext.DataLoader, or an earlier torch."
        )
    try:
        patches.import_torchdata("dataloader2")
    except ImportError as error:
        version = getattr(sys.modules.get("torchdata"), "__version__", None)
        found = f"torchdata {version} is installed" if version else "torchdata does not import"
        raise ImportError(
            f"torchdata_ext.{name} needs DataLoader2, which torchdata ships up to 0.9.0 "
            f"({found}: {error}). Run: pip install 'torchdata>=0.6.1,<0.10'"
        ) from None


# ---- DataLoader2


def service_worker_info(num_workers: int, worker_id: int) -> Any:
    """The record that ``worker_init_fn`` and ``worker_reset_fn`` receive."""
    return importlib.import_module("torchdata.dataloader2.utils").WorkerInfo(num_workers, worker_id)


def seed_generator(seed: int, worker_id: int) -> SeedGenerator:
    return importlib.import_module("torchdata.dataloader2.random").SeedGenerator(seed).spawn(worker_id)


def generator_state(generator: SeedGenerator) -> SeedGeneratorState:
    """A ``SeedGenerator`` as plain data."""
    engines = generator._shared_rng, generator._worker_rng
    return [[copy.copy(getattr(engine, name)) for name in _PHILOX] for engine in engines]


def set_generator_state(generator: SeedGenerator, state: SeedGeneratorState) -> None:
    for engine, values in zip((generator._shared_rng, generator._worker_rng), state, strict=True):
        vars(engine).update(zip(_PHILOX, map(copy.copy, values), strict=True))


def generator_at(state: SeedGeneratorState) -> SeedGenerator:
    generator = seed_generator(0, 0)
    set_generator_state(generator, state)
    return generator


def move_to_rank(generator: SeedGenerator, rank: int) -> None:
    """Turn a generator as ``DistributedReadingService`` leaves it on any rank into that of this rank."""
    low, high = generator._shared_rng._seed
    theirs, own = generator._worker_rng, seed_generator(high << 32 | low, rank)._worker_rng
    while (own._ctr[::-1], not own._generated_seeds) < (theirs._ctr[::-1], not theirs._generated_seeds):
        own.generate()
    generator._worker_rng = own


def seed_globals_as_stock(generator: SeedGenerator, shared: bool) -> None:
    """What a process of ``MultiProcessingReadingService`` does to its global generators in each epoch."""
    importlib.import_module("torchdata.dataloader2.utils.worker")._set_global_random_state(generator, shared)


def unseeded_generator_state() -> SeedGeneratorState:
    """What an unseeded DataLoader2 would hand its service now. It draws from torch's global generator."""
    return generator_state(importlib.import_module("torchdata.dataloader2.random").SeedGenerator())


def _calling(method: str) -> Any:
    """The loader or iterator of torchdata whose ``method`` is calling a reading service, if there is one."""
    for module, function, frame in frames.callers():
        if module == "torchdata.dataloader2.dataloader2":
            return frame.f_locals["self"] if function == method else None
        if not (module.startswith("torchdata_ext.") or function.endswith("_iteration")):
            break
    return None


def loader_being_iterated() -> Any:
    return _calling("__iter__")


def called_by_unseeded_loader() -> bool:
    loader = loader_being_iterated()
    return loader is not None and loader._seed is None


def called_by_stale_iterator() -> bool:
    """Whether an invalidated iterator is the caller. It calls ``finalize_iteration`` during a newer epoch."""
    iterator = _calling("__next__")
    return iterator is not None and iterator.iterator_id != iterator.dataloader.valid_iterator_id


def after_distributed_service() -> bool:
    """Whether a ``SequentialReadingService`` that holds a ``DistributedReadingService`` is the caller."""
    for module, _, frame in frames.callers():
        if module == "torchdata.dataloader2.reading_service":
            services = getattr(frame.f_locals.get("self"), "reading_services", ())
            return any(isinstance(s, frame.f_globals["DistributedReadingService"]) for s in services)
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
