"""A memory-aware reading service and DataPipes for torchdata's DataLoader2."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchdata_ext import _compat
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._plan.seeding import rng
from torchdata_ext.dataloader import DataLoader
from torchdata_ext.datapipes import bounded_prefetch, bounded_shuffle, cached_map, probe  # noqa: F401  (they register)
from torchdata_ext.datapipes.from_dataset import from_dataset
from torchdata_ext.datapipes.handle_cache import HandleCache
from torchdata_ext.datapipes.memmap_array import MemmapArray
from torchdata_ext.datapipes.shared_list import SharedList
from torchdata_ext.datapipes.video_frames import VideoFrames
from torchdata_ext.monitor.memory_monitor import MemoryMonitor

__all__ = [
    "DataLoader",
    "HandleCache",
    "MemmapArray",
    "MemoryMonitor",
    "SharedList",
    "VideoFrames",
    "WorkerError",
    "from_dataset",
    "rng",
]
_NEED_DATALOADER2 = ("DataLoader2", "MemoryAwareReadingService")

if TYPE_CHECKING or _compat.HAS_DATALOADER2:
    from torchdata_ext.dataloader2 import DataLoader2
    from torchdata_ext.reading_service import MemoryAwareReadingService

    __all__ += ["DataLoader2", "MemoryAwareReadingService"]
else:

    def __getattr__(name: str) -> Any:
        if name in _NEED_DATALOADER2:
            _compat.require_dataloader2(name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
