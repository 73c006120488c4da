"""The graphs and datasets that the soak loads, and the loaders that it builds for them."""

import asyncio
import dataclasses
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset, rng

ITEMS, BATCH = 62, 4
DAMAGED = {3, 20, 21, 22, 23, 47}


def same(item: Any) -> Any:
    return item


def keep(item: Any) -> bool:
    return True


def load(index: int) -> dict[str, Any]:
    time.sleep(0.001)
    noise = random.randrange(1 << 10) + np.random.randint(1 << 10) + int(torch.randint(1 << 10, ()))
    return {"index": index, "data": np.arange(8192, dtype=np.int32) * index + noise}


def load_or_fail(index: int) -> dict[str, Any]:
    if index in DAMAGED:
        raise OSError(f"item {index} is damaged")
    return load(index)


def fetch(index: int) -> dict[str, Any]:
    """As ``load_or_fail``, for threads."""
    time.sleep(0.004 * rng().random())
    if index in DAMAGED:
        raise OSError(f"item {index} is damaged")
    return {"index": index, "data": np.arange(8192, dtype=np.int32) * index + int(rng().integers(1 << 10))}


async def fetch_async(index: int) -> dict[str, Any]:
    await asyncio.sleep(0.004 * rng().random())
    return {"index": index, "data": np.arange(8192, dtype=np.int32) * index + int(rng().integers(1 << 10))}


def add_noise(batch: dict[str, Any]) -> dict[str, Any]:
    batch["data"] += random.randrange(1 << 10)  # in place, so doing it twice would show
    return batch


class Indexed:
    def __len__(self) -> int:
        return ITEMS

    def __getitem__(self, index: int) -> dict[str, Any]:
        return load(index)


class Seekable(IterableDataset):
    """Each worker's or shard's indices, from the place in its state. The first has the most."""

    def __init__(self) -> None:
        self.place = self.loaded = 0

    def __iter__(self) -> Iterator[int]:
        info = get_worker_info()
        self.place, self.loaded = self.loaded, 0
        for index in [n for n in range(ITEMS) if n % (info.num_workers + 1) % info.num_workers == info.id][
            self.place :
        ]:
            self.place += 1
            yield index

    def state_dict(self) -> dict[str, int]:
        return {"place": self.place}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.loaded = state["place"]


class Reversing(IterDataPipe):
    """Gives its source's items backwards in threes. Like a packer's, its state is what it holds back."""

    def __init__(self, source: IterDataPipe) -> None:
        self.source, self.held, self.loaded = source, [], []

    def __iter__(self) -> Iterator[Any]:
        self.held, self.loaded, items = self.loaded, [], iter(self.source)
        while self.held or self._fill(items):
            yield self.held.pop()

    def _fill(self, items: Iterator[Any]) -> bool:
        self.held = [item for _, item in zip(range(3), items, strict=False)]
        return bool(self.held)

    def state_dict(self) -> dict[str, Any]:
        return {"held": self.held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state["held"]


def _shuffled() -> Any:
    return IterableWrapper(range(ITEMS)).shuffle()


def _dispatched() -> Any:
    return _shuffled().sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)


def _buffered(load_one: Callable[[int], Any]) -> Any:
    return Reversing(from_dataset(Seekable()).bounded_shuffle(1000).map(load_one))


@dataclasses.dataclass
class Plan:
    """A graph up to its batching, with the arguments that decide its batches."""

    samples: Callable[[], Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    by_worker: bool = False  # its batches depend on the number of workers


_SKIP, _SHARDS, _OVERLAP = {"on_error": "skip"}, {"num_shards": 5}, {"concurrency": 6}
_POOL = {"mode": "pooled"}
PLANS = {
    "lanes": Plan(lambda: _shuffled().sharding_filter().map(load), by_worker=True),
    "lanes with a head": Plan(lambda: _shuffled().map(same).sharding_filter().map(load), by_worker=True),
    "indexed": Plan(lambda: Indexed(), by_worker=True),
    "pooled": Plan(lambda: _shuffled().sharding_filter().map(load), _POOL),
    "pooled with a head": Plan(lambda: _shuffled().map(same).sharding_filter().map(load), _POOL),
    "replicas": Plan(lambda: _shuffled().sharding_filter().filter(keep).map(load), by_worker=True),
    "replicas with dispatch": Plan(lambda: _dispatched().filter(keep).map(load), by_worker=True),
    "stream with state": Plan(lambda: _buffered(load), by_worker=True),
    "shards": Plan(lambda: _shuffled().sharding_filter().filter(keep).map(load), _SHARDS),
    "shards with state, skipping": Plan(lambda: _buffered(load_or_fail), _SHARDS | _SKIP),
    "pooled, skipping": Plan(
        lambda: from_dataset(range(ITEMS)).sharding_filter().map(load_or_fail), _POOL | _SKIP
    ),
    "pooled, replacing": Plan(
        lambda: from_dataset(range(ITEMS)).shuffle().sharding_filter().map(load_or_fail),
        _POOL | {"on_error": "replace"},
    ),
    "threads, skipping": Plan(lambda: _shuffled().sharding_filter().map(fetch), _SKIP | _OVERLAP),
    "coroutines": Plan(lambda: _shuffled().sharding_filter().map(fetch_async), _OVERLAP),
    "shards with state, on threads": Plan(lambda: _buffered(fetch), _SHARDS | _SKIP | _OVERLAP),
}
# These also run under `DataLoader`, with new workers for each epoch.
OF_BOTH = ("indexed", "stream with state", "shards with state, skipping")


class Case(NamedTuple):
    """All that decides the batches, beside the seed."""

    name: str
    workers: int
    batch_map: bool = False
    front: type = DataLoader2

    @property
    def plan(self) -> Plan:
        return PLANS[self.name]

    def loader(self, workers: int | str, method: str = "fork", **arguments: Any) -> Any:
        arguments = {**self.plan.options, **arguments, "max_restarts": 8}
        if self.front is DataLoader:
            arguments.pop("between_epochs", None)
            arguments |= {
                "multiprocessing_context": method if workers else None,
                "generator": torch.Generator(),
            }
            return DataLoader(self.plan.samples(), BATCH, num_workers=workers, **arguments)
        samples = self.plan.samples()
        pipe = (from_dataset(samples) if isinstance(samples, Indexed) else samples).batch(BATCH).collate()
        service = MemoryAwareReadingService(workers, method, **arguments)
        return DataLoader2(pipe.map(add_noise) if self.batch_map else pipe, reading_service=service)

    def has_every_item(self, indices: list[int]) -> bool:
        on_error = self.plan.options.get("on_error")
        good = [index for index in range(ITEMS) if on_error is None or index not in DAMAGED]
        return (sorted(set(indices)), len(indices)) == (good, ITEMS if on_error == "replace" else len(good))


def seed(loader: Any, number: int) -> None:
    if isinstance(loader, DataLoader):
        loader.generator.manual_seed(number)
    else:
        loader.seed(number)


CASES = [Case(name, 2) for name in PLANS] + [Case(name, 2, front=DataLoader) for name in OF_BOTH]
MORE_CASES = [Case(name, 3, batch_map=True) for name in PLANS]  # for a long run
