"""The DataPipe classes of torch, imported only here, so that the package works on a torch without them.

A ``DataLoader`` runs a stream as a small graph of our own pipes. Without torch's, they get plain bases.
"""

import enum
from typing import TYPE_CHECKING

from torch.utils import data

__all__ = [
    "HAS_DATAPIPES",
    "SHARDING_PRIORITIES",
    "Batcher",
    "DataChunk",
    "IterDataPipe",
    "IterWrapper",
    "MapDataPipe",
    "MapWrapper",
    "StreamWrapper",
]

HAS_DATAPIPES = hasattr(data, "IterDataPipe")

if TYPE_CHECKING or HAS_DATAPIPES:
    from torch.utils.data import DataChunk, IterDataPipe, MapDataPipe
    from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper as IterWrapper
    from torch.utils.data.datapipes.datapipe import _MapDataPipeSerializationWrapper as MapWrapper
    from torch.utils.data.datapipes.iter import Batcher
    from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
    from torch.utils.data.datapipes.utils.common import StreamWrapper
else:

    class IterDataPipe(data.IterableDataset):
        getstate_hook, functions = None, ()

        def reset(self) -> None:
            pass

    class DataChunk(list):
        pass

    class MapDataPipe(data.Dataset):
        pass

    SHARDING_PRIORITIES = enum.IntEnum("SHARDING_PRIORITIES", "DEFAULT DISTRIBUTED MULTIPROCESSING")
    Batcher = IterWrapper = MapWrapper = StreamWrapper = type("NothingIsOne", (), {})
