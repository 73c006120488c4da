"""Objects that the release with format version 1 pickled. ``record`` wrote the stored file under it.

The file maps each name to a pickle, and to what that release gave when it went on from the pickle. The
pickles name the classes and functions of this module, so those must keep their names.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import pickle
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import StockLoader
from torch.utils import data

from torchdata_ext import (
    DataLoader,
    DataLoader2,
    MemoryAwareReadingService,
    MemoryMonitor,
    VideoFrames,
    WorkerError,
    from_dataset,
)

STORED = Path(__file__).parents[1] / "fixtures/objects_v1.pickle"
OPTIONS = {
    "memory_budget": "3MiB",
    "prefetch_batches": 3,
    "between_epochs": "keep",
    "worker_memory_limit": "1GiB",
    "mode": "pooled",
    "max_restarts": 1,
}


class Squares(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index * index


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(12))


class Labelled(DataLoader):
    def __init__(self, label):
        super().__init__(Squares(), 4, shuffle=True, num_workers=2)
        self.label = label


class Jitters:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __call__(self, item):
        return item + int(self.rng.integers(1000))


def with_draw(item):
    return [item, random.randrange(1000)]


def slowly(item):
    time.sleep(0.2)
    return item


def with_sums(pipe, _):
    return pipe.map(sum)


def plain(value):
    """As builtins alone, so that what is expected does not depend on the classes that are tested."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        items = (value if isinstance(value, dict) else value._asdict()).items()
        return {key: plain(item) for key, item in items}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def two_epochs(batches):
    return [plain(list(batches)) for _ in range(2)]


def iterated(batches, count=None):
    list(itertools.islice(batches, count))
    return batches


# ---- pipes


def shards(dataset):
    return from_dataset(dataset).shuffle().sharding_filter()


def every_stage():
    pipe = shards(Squares()).cached_map(Jitters(), "64KiB").bounded_shuffle("1KiB")
    return pipe.map(with_draw).probe("drawn").bounded_prefetch("1KiB")


PIPES = {
    "map-style": lambda: from_dataset(Squares()),
    "list": lambda: shards(list(range(12))),
    "seeded shuffle": lambda: from_dataset(Squares()).shuffle().set_seed(5),
    "ConcatDataset": lambda: shards(data.ConcatDataset([Squares(), data.Subset(list(range(9)), [1, 7])])),
    "iterable": lambda: from_dataset(Stream()).sharding_filter(),
    "bounded_shuffle": lambda: from_dataset(Squares()).bounded_shuffle("1KiB").set_seed(5),
    "bounded_prefetch": lambda: shards(Squares()).bounded_prefetch("1KiB"),
    "cached_map": lambda: shards(Squares()).cached_map(with_draw, "64KiB", key=str),
    "probe": lambda: shards(Squares()).probe("loaded"),
    "every stage": every_stage,
}


def use_pipe(pipe):
    found = {"alone": two_epochs(pipe)}
    with contextlib.suppress(TypeError):
        found["length"] = len(pipe)
    if hasattr(pipe, "stats"):
        found["counted"] = pipe.stats().items
    if hasattr(pipe, "cache_info"):
        found["cached"] = pipe.cache_info().entries, pipe.cache_info().max_bytes
    with graph_loader(DataLoader2, pipe, workers=0) as loader:
        return {**found, "loaded": two_epochs(loader)}


# ---- loaders and services


def torch_style(dataset=None, **arguments):
    arguments = {"shuffle": dataset is None, "num_workers": 2, "collate_fn": list, **arguments}
    return DataLoader(dataset or Squares(), 4, **arguments)


def graph_loader(cls, pipe, workers=2):
    loader = cls(pipe.batch(4), reading_service=MemoryAwareReadingService(workers))
    loader.seed(7)
    return loader


def with_state(make, batches):
    """A new loader that has been given the state of one that is this far into its second epoch."""
    first, second = iterated(make()), make()
    running = iterated(iter(first), batches)  # noqa: F841  (dropping it would end the epoch)
    second.load_state_dict(first.state_dict())
    first.shutdown()
    return second


def changed():
    loader = torch_style()
    loader.memory_budget = "5MiB"
    return loader


def use_loader(loader):
    names = [*OPTIONS, "batch_size", "num_workers", "prefetch_factor", "label"]
    found = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    try:
        found.update(type=type(loader).__name__, epochs=two_epochs(loader))
        if isinstance(loader, DataLoader) and loader.memory_budget != "auto":
            found["budget"] = [loader.stats().memory_budget for _ in loader]
        loader.load_state_dict(loader.state_dict())
        return {**found, "next": plain(list(loader))}
    finally:
        loader.shutdown()


def use_stock_loader(loader):
    with loader:
        return two_epochs(loader)


def use_service(service):
    names = [*OPTIONS, "num_workers", "worker_prefetch_cnt", "timeout", "distributed", "even_ranks"]
    with DataLoader2(shards(Squares()).batch(4), reading_service=service) as loader:
        loader.seed(7)
        return {"epochs": two_epochs(loader), **{name: getattr(service, name) for name in names}}


def stock_state(pipe, batches):
    with graph_loader(StockLoader, pipe) as loader:
        running = iterated(iter(iterated(loader)), batches)  # noqa: F841
        return loader.state_dict()


def use_stock_state(state):
    found = []
    for cls in (StockLoader, DataLoader2):
        with cls.from_state(state, MemoryAwareReadingService(2)) as loader:
            found.append(two_epochs(loader))
    return found


# ---- reports


def used_service():
    with graph_loader(DataLoader2, shards(Squares()).map(slowly).probe("loaded")) as loader:
        return iterated(loader).reading_service


def findings():
    found = used_service().diagnose()
    assert found
    return found


def monitor():
    with MemoryMonitor() as watching:
        watching.mark("epoch 0")
    return watching


def location():
    return VideoFrames(STORED.with_name("clip.mp4")).locate(5)._replace(path="clip.mp4")


def use_record(record):
    return {"type": type(record).__name__, "fields": plain(record)}


def use_stats(stats):
    return {**use_record(stats), "sums": [stats.restarts, stats.wait_seconds]}


def use_text(value):
    return {"type": type(value).__name__, "text": str(value)}


def use_error(error):
    return {"ours": isinstance(error, WorkerError), **use_text(error)}


# For each name: what makes the object, and what goes on from it.
CASES = {
    **{f"pipe: {name}": (make, use_pipe) for name, make in PIPES.items()},
    **{f"iterated pipe: {name}": (lambda m=make: iterated(m()), use_pipe) for name, make in PIPES.items()},
    "pipe left early": (lambda: iterated(every_stage(), 3), use_pipe),
    "DataLoader": (torch_style, use_loader),
    "DataLoader with options": (lambda: torch_style(**OPTIONS), use_loader),
    "DataLoader with a changed option": (changed, use_loader),
    "DataLoader with a generator": (lambda: torch_style(generator=torch.Generator()), use_loader),
    "DataLoader of a pipe": (lambda: torch_style(every_stage(), shuffle=None), use_loader),
    "DataLoader after an epoch": (lambda: iterated(torch_style(persistent_workers=True)), use_loader),
    "DataLoader with a state from mid-epoch": (lambda: with_state(torch_style, 1), use_loader),
    "DataLoader with a state from an epoch's end": (lambda: with_state(torch_style, None), use_loader),
    "DataLoader subclass": (lambda: Labelled("train"), use_loader),
    # Torchdata's loaders pickle only before an epoch. With a service, ours could not be iterated afterwards.
    "stock loader": (lambda: graph_loader(StockLoader, shards(Squares())), use_stock_loader),
    "DataLoader2 without a service": (lambda: DataLoader2(shards(Squares()).batch(4)), use_loader),
    "service": (lambda: MemoryAwareReadingService(2, "fork", timeout=60, **OPTIONS), use_service),
    "service with functions": (lambda: MemoryAwareReadingService(2, None, 1, 1, with_sums), use_service),
    "service after an epoch": (used_service, use_service),
    "stock state from mid-epoch": (lambda: stock_state(every_stage(), 1), use_stock_state),
    "stock state from an epoch's end": (lambda: stock_state(every_stage(), None), use_stock_state),
    "stock state of a stream": (lambda: stock_state(PIPES["iterable"](), 1), use_stock_state),
    "stock state of a ConcatDataset": (lambda: stock_state(PIPES["ConcatDataset"](), 1), use_stock_state),
    "stats": (lambda: used_service().stats(), use_stats),
    "stats of a probe": (lambda: iterated(PIPES["probe"]()).stats(), use_record),
    "diagnosis": (findings, lambda found: {**use_record(found), **use_text(found)}),
    "cache_info": (lambda: iterated(PIPES["cached_map"]()).cache_info(), use_record),
    "location of a frame": (location, use_record),
    "WorkerError": (lambda: WorkerError("Worker 0 died."), use_error),
    "monitor's history": (lambda: monitor().history, use_record),
    "monitor's marks": (lambda: monitor().marks, use_record),
    "monitor's table": (lambda: monitor().table(), lambda t: {**use_text(t), "html": t._repr_html_()}),
}


def go_on(name, pickled):
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    return CASES[name][1](pickle.loads(pickled))


def record():
    cases = {}
    for name, (make, _) in CASES.items():
        torch.manual_seed(0)
        pickled = pickle.dumps(make(), 4)
        cases[name] = pickled, go_on(name, pickled)
    STORED.write_bytes(pickle.dumps(cases, 4))


@functools.cache
def stored():
    return pickle.loads(STORED.read_bytes())


def as_far_as(found, expected):
    """Without the keys that ``expected`` lacks, since a record may gain fields."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: as_far_as(value, expected[key]) for key, value in found.items() if key in expected}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(as_far_as, found, expected))
    return found


@pytest.mark.skipif(np.__version__ < "2", reason="they hold objects of a newer NumPy, torch and torchdata")
@pytest.mark.parametrize("name", CASES)
def test_a_version_1_pickle_loads_and_goes_on_as_it_did(name):
    if name == "DataLoader2 without a service" and importlib.metadata.version("torchdata") < "0.8":
        pytest.skip("the order is torchdata's own, which drew its seed in another way")
    pickled, expected = stored()[name]
    assert as_far_as(go_on(name, pickled), expected) == expected
