"""The ways in which a program can load one dataset: torch's DataLoader, and this package's three fronts."""

from collections.abc import Callable
from typing import Any

import torch

import torchdata_ext

OUR_FRONTS = ("DataLoader", "install()", "service")


def build(
    front: str,
    dataset: Any,
    batch_size: int,
    workers: int,
    shuffle: bool = False,
    collate: Callable[[list[Any]], Any] | None = None,
    **arguments: Any,
) -> Any:
    """Only `DataLoader` and the service get the `arguments`. For "install()", iterate under `install()`."""
    shared = {"batch_size": batch_size, "shuffle": shuffle, "num_workers": workers, "collate_fn": collate}
    if front in ("torch", "install()"):
        return torch.utils.data.DataLoader(dataset, **shared)
    if front == "DataLoader":
        return torchdata_ext.DataLoader(dataset, **shared, **arguments)
    pipe = torchdata_ext.from_dataset(dataset)
    if shuffle:
        pipe = pipe.shuffle()
    if not isinstance(dataset, torch.utils.data.IterableDataset):  # a stream shards itself
        pipe = pipe.sharding_filter()
    pipe = pipe.batch(batch_size).collate(collate or torch.utils.data.default_collate)
    service = torchdata_ext.MemoryAwareReadingService(workers, **arguments)
    return torchdata_ext.DataLoader2(pipe, reading_service=service)
