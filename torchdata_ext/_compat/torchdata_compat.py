"""Importing torchdata only when it is needed, and the private names of its DataLoader2.

Importing torchdata takes seconds where Hugging Face's ``datasets`` is installed, so this module does not.
"""

import contextlib
import copy
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes import iter as torch_pipes
from torch.utils.data.datapipes.utils import common as torch_pipe_utils

from torchdata_ext._compat import frames

SeedGenerator = Any  # torchdata's class, which is not imported here
SeedGeneratorState = list[list[Any]]

_PHILOX = ("_seed", "_ctr", "_generated_seeds", "_spawn_seed")  # the fields of a SeedGenerator's engines

# The methods that importing torchdata adds to every pipe.
FUNCTIONAL_FORMS = frozenset(
    re.findall(
        r"\w+",
        """add_index async_map_batches bucketbatch check_hash cycle dataframe decompress drop end_caching
        enumerate extract flatmap flatten fullsync header in_batch_shuffle in_memory_cache lines_to_paragraphs
        list_files_by_ais list_files_by_fsspec list_files_by_iopath list_files_by_s3 load_files_by_ais
        load_files_by_s3 load_from_bz2 load_from_rar load_from_tar load_from_tfrecord load_from_xz
        load_from_zip load_parquet_as_df map_batches max_token_bucketize memory_cell mux_longest on_disk_cache
        open_files_by_fsspec open_files_by_iopath parse_csv parse_csv_as_dict parse_json_files pin_memory
        prefetch random_split read_from_gdrive read_from_http read_from_remote readlines repeat
        round_robin_demux rows2columnar save_by_fsspec save_by_iopath save_to_disk set_length shard_expand
        sharding_round_robin_dispatch shuffled_flatmap slice threadpool_map to_iter_datapipe to_map_datapipe
        unzip webdataset zip_longest zip_with_iter zip_with_map""",
    )
)

# ---- importing


class _RoutedDecoder(IterDataPipe):
    """Stands in for the pipe that torch removed and that torchdata still imports."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"torch {torch.__version__} has no RoutedDecoder. Decode with .map(your_function) instead."
        )


class _LazyForms(dict[str, Any]):
    """A pipe class's table of functional forms, which imports torchdata when one of its forms is asked for.

    Torchdata asks too, before it registers a form. So a program's own import of it is also kept quiet.
    """

    def __contains__(self, name: object) -> bool:
        if name in FUNCTIONAL_FORMS and not super().__contains__(name):
            with contextlib.suppress(ImportError):
                _import("torchdata.datapipes")
        return super().__contains__(name)


def prepare_torch() -> None:
    """Add to torch what torchdata 0.6.1 to 0.9.0 needs to import on it, and what imports it on demand."""
    vars(torch_pipes).setdefault("RoutedDecoder", _RoutedDecoder)
    vars(torch_pipe_utils).setdefault("DILL_AVAILABLE", importlib.util.find_spec("dill") is not None)
    IterDataPipe.functions = _LazyForms(IterDataPipe.functions)
    MapDataPipe.functions = _LazyForms(MapDataPipe.functions)


def _import(module: str) -> Any:
    warnings.filterwarnings("ignore", message=r"(?s).*'dataloader2' modules are deprecated")
    return importlib.import_module(module)


def has_dataloader2() -> bool:
    spec = importlib.util.find_spec("torchdata")
    folders = spec and spec.submodule_search_locations
    return any(os.path.isdir(os.path.join(folder, "dataloader2")) for folder in folders or ())


def require_dataloader2(name: str) -> None:
    try:
        _import("torchdata.dataloader2")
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


def called_by_unseeded_loader() -> bool:
    loader = _calling("__iter__")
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
