"""The ways to run a loader: each front, and the table of set-ups that every promise is tested on."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable

import numpy as np
import pytest
import torch
from streams.sources import Restarting
from support import StockLoader, keep_all, numbers, same, slow
from torch.utils import data
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from toys import (
    Samples,
    Stream,
)

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset, install, rng

FRONTS = ["new workers", "persistent", "service", "service, replicas"]
COUNT, BATCH = 48, 4


class Installed:
    """Torch's own loader, whose epochs begin under `install()`. Its figures are the last epoch's."""

    def __init__(self, dataset, size, num_workers, shuffle=None, timeout=0, **options):
        seed = torch.Generator().manual_seed(0)
        self.loader = data.DataLoader(dataset, size, shuffle, None, None, num_workers, generator=seed)
        self.loader.timeout, self.options = timeout, options

    def __iter__(self):
        with install(**self.options) as self.installation:
            return iter(self.loader)

    def stats(self):
        return self.installation.stats()[0]


class TorchdatasOwn(StockLoader):
    def stats(self):
        return self.reading_service.stats()


def make(front, dataset, size=2, workers=2, **arguments):
    """A seeded loader. A stream divides itself among the workers, unless the front has a head."""
    if front == "installed":
        return Installed(dataset, size, workers, **arguments)
    if front in ("new workers", "persistent"):
        persistent = {"persistent_workers": front == "persistent" and workers != 0, "num_workers": workers}
        return DataLoader(
            dataset, size, generator=torch.Generator().manual_seed(0), **persistent, **arguments
        )
    pipe = dataset if isinstance(dataset, data.IterDataPipe) else from_dataset(dataset)
    if front == "service, head" or not isinstance(dataset, data.IterableDataset):
        pipe = pipe.sharding_filter()
    pipe = pipe.filter(keep_all) if front == "service, replicas" else pipe
    cls = TorchdatasOwn if front == "torchdata's loader" else DataLoader2
    loader = cls(pipe.batch(size).collate(), reading_service=MemoryAwareReadingService(workers, **arguments))
    loader.seed(0)
    return loader


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


# ---- what is loaded


@dataclasses.dataclass(eq=False)
class Load:
    """Passes an index through `stage`, and makes a sample of `size` bytes that shows it, and its draws."""

    stage: Callable
    size: int
    draws_globally: bool

    def __call__(self, index):
        self.stage(index)
        noise = rng().random()
        if self.draws_globally:
            noise += random.random() + np.random.rand() + float(torch.rand(()))
        return {"index": index, "noise": noise, "data": np.full(self.size // 4, index, np.int32)}


def stream_with_a_state(load, count):
    return Restarting(count, load)


def indexed(load, count):
    return from_dataset(Samples(load, count)).shuffle().sharding_filter()


def after_a_head(load, count):
    return numbers(count).map(same).shuffle().sharding_filter().map(load)


def filtered(load, count):
    return numbers(count).shuffle().sharding_filter().filter(keep_all).map(load)


def dispatched(load, count):
    pipe = numbers(count).shuffle().sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    return pipe.filter(keep_all).map(load)


def content(batches):
    """Each batch's indices and draws, as plain lists. Its data must be whole."""
    found = []
    for batch in batches:
        assert (batch["data"].numpy() == batch["index"].numpy()[:, None]).all()
        found.append((batch["index"].tolist(), batch["noise"].tolist()))
    return found


def items(contents):
    return [index for indices, _ in contents for index in indices]


# ---- the table


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    name: str
    front: str
    source: Callable
    plan: str  # as `stats()` names it
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def has_workers(self):
        return self.options.get("workers") != 0

    @property
    def keeps_workers(self):
        return self.has_workers and self.front not in ("new workers", "installed")

    @property
    def has_state(self):
        return self.front != "installed"

    @property
    def is_ours(self):
        """Torchdata's loader pickles its graph, shuts down at an error, and does not tell of a `break`."""
        return self.front != "torchdata's loader"

    @property
    def is_indexed(self):
        """One order of items is cut into batches, whatever the number of workers."""
        if self.plan == "torch":
            return self.source is Samples
        return self.source in (Samples, indexed, after_a_head)

    @property
    def is_a_generator(self):
        return self.source in (Stream, stream_with_a_state)

    def loader(self, stage=same, count=COUNT, batch=BATCH, size=32 << 10, **options):
        """With these defaults a batch is large enough to travel in a shared buffer."""
        # Without workers the global generators are the caller's, and threads would share them.
        load = Load(stage, size, self.has_workers and "concurrency" not in self.options)
        shuffle = {"shuffle": True} if self.source is Samples else {}
        return make(self.front, self.source(load, count), batch, **{**shuffle, **self.options, **options})

    @functools.cache  # noqa: B019  (the table lives as long as the process)
    def unbroken(self):
        """The content of three epochs in which nothing goes wrong."""
        loader = self.loader()
        epochs = [content(loader) for _ in range(3)]
        assert [sorted(items(epoch)) for epoch in epochs] == [list(range(COUNT))] * 3
        assert loader.stats().mode == self.plan
        return epochs

    def item_in(self, batch, epoch=0, place=1):
        return self.unbroken()[epoch][batch][0][place]


SETUPS = [
    Setup("new workers", "new workers", Samples, "torch"),
    Setup("persistent", "persistent", Samples, "torch"),
    Setup("no workers", "new workers", Samples, "torch", {"workers": 0}),
    Setup("pooled", "persistent", Samples, "pooled", {"mode": "pooled"}),
    Setup("concurrency", "persistent", Samples, "pooled", {"concurrency": 3}),
    Setup("stream", "new workers", Stream, "torch"),
    Setup("stream with a state", "persistent", stream_with_a_state, "torch", {"mode": "torch"}),
    Setup("shards", "persistent", stream_with_a_state, "replicas", {"num_shards": 3}),
    Setup("installed", "installed", Samples, "torch"),
    Setup("torchdata's loader", "torchdata's loader", indexed, "lanes"),
    Setup("service, no workers", "service", indexed, "lanes", {"workers": 0}),
    Setup("service, head", "service", after_a_head, "lanes"),
    Setup("service, pooled", "service", after_a_head, "pooled", {"mode": "pooled"}),
    Setup("service, replicas", "service", filtered, "replicas"),
    Setup("service, dispatch", "service", dispatched, "replicas"),
    Setup("service, stream", "service", stream_with_a_state, "replicas"),
    Setup("service, torch", "service", indexed, "torch", {"mode": "torch"}),
]


ONE_OF_EACH_PLAN = ["new workers", "pooled", "stream with a state", "service, head", "service, replicas"]


def each_setup(where=lambda setup: True, quick=None):
    """Runs a test in the set-ups that `where` accepts. Given `quick`, `make test` takes only those names."""
    cases = [one if quick is None or one.name in quick else slow(one) for one in SETUPS if where(one)]
    return pytest.mark.parametrize("setup", cases, ids=lambda setup: setup.name)


EVERY_SETUP = each_setup()
WITH_WORKERS = each_setup(lambda setup: setup.has_workers)
EACH_PLAN_WITH_WORKERS = each_setup(lambda setup: setup.has_workers, ONE_OF_EACH_PLAN)


def take(batches, steps):
    return rows(itertools.islice(batches, steps))


def epochs_of(loader, count=3, before=lambda epoch: None):
    try:
        return [(before(epoch), rows(loader))[1] for epoch in range(count)]
    finally:
        loader.shutdown()
