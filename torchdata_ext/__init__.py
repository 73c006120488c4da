"""A memory-aware reading service and DataPipes for torchdata's DataLoader2."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("torchdata_ext supports Linux and macOS. On Windows, use it inside WSL 2.")

# Under OMP_PROC_BIND, importing torch binds this thread to one CPU. ``torchdata-ext run`` undoes that.
_CPUS_BEFORE_TORCH = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None

# ruff: noqa: E402
from torchdata_ext import _moved
from torchdata_ext._compat import datapipe_types, patches, torchdata_compat
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._rng.generators import rng
from torchdata_ext.dataloader import DataLoader
from torchdata_ext.datapipes import block_shuffle, bounded_prefetch, bounded_shuffle, cached_map, probe
from torchdata_ext.datapipes.block_shuffle import BlockShuffleSampler
from torchdata_ext.datapipes.cached_dataset import CachedDataset
from torchdata_ext.datapipes.from_dataset import from_dataset
from torchdata_ext.datapipes.handle_cache import HandleCache
from torchdata_ext.datapipes.memmap_array import MemmapArray
from torchdata_ext.datapipes.shared_list import SharedList
from torchdata_ext.datapipes.video_frames import VideoFrames
from torchdata_ext.installation import install
from torchdata_ext.monitor.memory_monitor import MemoryMonitor

if TYPE_CHECKING:
    from torchdata_ext.dataloader2 import DataLoader2
    from torchdata_ext.reading_service import MemoryAwareReadingService

__all__ = [
    "BlockShuffleSampler",
    "CachedDataset",
    "DataLoader",
    "HandleCache",
    "MemmapArray",
    "MemoryMonitor",
    "SharedList",
    "VideoFrames",
    "WorkerError",
    "from_dataset",
    "install",
    "rng",
]
if torchdata_compat.has_dataloader2():
    __all__ += ["DataLoader2", "MemoryAwareReadingService"]

# These need torchdata, so each is imported on first use.
_LAZY_MODULES = {"DataLoader2": "dataloader2", "MemoryAwareReadingService": "reading_service"}

if datapipe_types.HAS_DATAPIPES:
    patches.TORCHDATA_IMPORTS.apply()
    patches.OUR_FUNCTIONAL_FORMS.apply(
        block_shuffle=block_shuffle.BlockShuffle,
        bounded_prefetch=bounded_prefetch.BoundedPrefetch,
        bounded_shuffle=bounded_shuffle.BoundedShuffle,
        cached_map=cached_map.CachedMap,
        probe=probe.Probe,
    )
_moved.register()


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(__getattr__(_LAZY_MODULES[name]), name)
    if name in _LAZY_MODULES.values():
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
