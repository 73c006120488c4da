"""What each rank runs for test_distributed.py. A scenario returns what it saw; the tests judge it."""

import contextlib
import datetime
import itertools
import os
import pickle
import random
import signal
import traceback
import warnings
from functools import partial
from pathlib import Path

import forks
import numpy as np
import torch
import torch.distributed as dist
from support import StockLoader, draws, keep_all, numbers, same, tree
from torch.utils import data
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torchdata.dataloader2 import DistributedReadingService, SequentialReadingService

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

COUNT = 29  # a prime, so no division of it is even
KEPT = []  # loaders that are still running when the program ends


def dealt_at_random(index):
    return random.random() + np.random.rand() + float(torch.rand(())), index


class SortedByDraw(data.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from (index for _, index in sorted(self.source))


def random_order():
    """An order that comes from all three global generators."""
    return SortedByDraw(numbers(COUNT).map(dealt_at_random))


class OwnShards(data.IterDataPipe):
    """Is told of rank and worker at once."""

    def __init__(self, source):
        self.source, self.count, self.index = source, 1, 0

    def apply_sharding(self, count, index):
        self.count, self.index = count, index

    def __iter__(self):
        yield from itertools.islice(self.source, self.index, None, self.count)


class OwnGroups(data.IterDataPipe):
    """Is told of rank and worker separately."""

    def __init__(self, source):
        self.source, self.groups = source, {}

    def apply_sharding(self, count, index, sharding_group):
        self.groups[sharding_group] = count, index

    def __iter__(self):
        items = self.source
        for _, (count, index) in sorted(self.groups.items()):
            items = itertools.islice(items, index, None, count)
        yield from items


class Files(OwnGroups):
    """Gives each rank a file: 28 items for one, and 36 for the other."""

    def __init__(self, sizes):
        self.sizes, self.groups = sizes, {}

    def _items(self):
        _, rank = self.groups[SHARDING_PRIORITIES.DISTRIBUTED]
        workers, worker = self.groups.get(SHARDING_PRIORITIES.MULTIPROCESSING, (1, 0))
        return [100 * rank + i for i in range(self.sizes[rank]) if i // 4 % workers == worker]

    def __iter__(self):
        yield from self._items()

    def __len__(self):
        return len(self._items())


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(COUNT))


class DividedStream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, COUNT, info.num_workers))


class Samples(data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return draws(index)


SOURCES = {
    "indices": lambda: from_dataset(range(COUNT)).shuffle().sharding_filter(),
    "indices, no sharding pipe": lambda: from_dataset(range(COUNT)).shuffle(),
    "two shuffles, no sharding pipe": lambda: numbers(COUNT).shuffle().filter(keep_all).shuffle(),
    "shuffle on both sides": lambda: numbers(COUNT).shuffle().sharding_filter().shuffle(),
    "random head": lambda: random_order().sharding_filter(),
    "random head, no sharding pipe": random_order,
    "dispatch": lambda: random_order().sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING),
    "dispatch after a filter": lambda: (
        numbers(COUNT)
        .shuffle()
        .sharding_filter()
        .sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    ),
    "a filter for workers alone": lambda: (
        numbers(COUNT).shuffle().sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING)
    ),
    "own apply_sharding": lambda: OwnShards(numbers(COUNT).shuffle()),
    "own apply_sharding with groups": lambda: OwnGroups(numbers(COUNT).shuffle()),
    "own apply_sharding of a random head": lambda: OwnGroups(random_order()),
    "IterableDataset": lambda: from_dataset(Stream()).shuffle().sharding_filter(),
    "IterableDataset that divides itself": lambda: from_dataset(DividedStream()),
}
PLANS = {"auto": {}, "replicas": {"mode": "replicas"}, "no workers": {"num_workers": 0}}
SHARES = [
    (name, plan)
    for name, plan in itertools.product(SOURCES, PLANS)
    if plan != "auto" or not name.startswith(("own", "shuffle on both"))  # those cannot be pooled
    if plan != "no workers" or "random" in name or name in ("indices", "dispatch")
]


def graph(name, size=3):
    return SOURCES[name]().map(draws).batch(size).collate()


def service(**arguments):
    return MemoryAwareReadingService(**{"num_workers": 2, "multiprocessing_context": "fork", **arguments})


def make(pipe, cls=DataLoader2, **arguments):
    return cls(pipe, reading_service=service(**{"distributed": True, **arguments}))


def chained(pipe, cls=DataLoader2, **arguments):
    services = SequentialReadingService(DistributedReadingService(), service(**arguments))
    return cls(pipe, reading_service=services)


def rows(batches):
    """For each batch, each item's index and its three draws."""
    return [list(zip(*(column.tolist() for column in batch.values()), strict=True)) for batch in batches]


def from_rank(rank, value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values[rank]


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


class Training:
    def __init__(self):
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        torch.nn.init.zeros_(self.model.module.weight), torch.nn.init.zeros_(self.model.module.bias)

    def step(self, batch):
        """The backward pass is an all-reduce."""
        self.model.zero_grad()
        (self.model(batch["torch"][:, None]) - batch["index"][:, None]).square().mean().backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 0.1 * parameter.grad
        return batch

    def weights(self):
        return [parameter.item() for parameter in self.model.parameters()]


# ---- scenarios for two ranks


def shares(name, plan):
    with make(graph(name), even_ranks=False, **PLANS[plan]) as loader:
        return [rows(loader), rows(loader)]


def uneven(sizes, known, **arguments):
    pipe = Files(sizes) if known else Files(sizes).filter(keep_all)
    with make(pipe.map(draws).batch(4).collate(), **arguments) as loader:
        training = Training()
        step = training.step if arguments.get("even_ranks", True) else same
        length = len(loader) if known else error_of(partial(len, loader))
        steps = [len(list(map(step, loader))) for _ in range(2)]
        return {
            "length": length,
            "steps": steps,
            "epochs": loader.reading_service.stats().epochs,
            "weights": training.weights(),
        }


def lengths():
    seen = []
    for mode, even, count in itertools.product(("pooled", "replicas"), (True, False), (1, 13)):
        pipe = from_dataset(range(count)).sharding_filter().batch(3)
        with make(pipe, mode=mode, even_ranks=even, num_workers=2 * (mode == "replicas")) as loader:
            seen.append((mode, even, count, len(loader), sum(1 for _ in loader)))
    return seen


def counted_steps():
    """A trainer takes len(loader) batches and never asks for one more."""
    with make(from_dataset(range(13)).sharding_filter().batch(3)) as loader:
        for _ in range(2):
            list(itertools.islice(loader, len(loader)))
        return loader.reading_service.stats().epochs[0]


def one_rank_at_a_time():
    with make(graph("indices")) as loader:
        batches = iter(loader)
        for rank in range(2):
            if rank == dist.get_rank():
                seen = rows(batches)
            dist.barrier()
        return seen


def explanations():
    with make(graph("indices"), distributed=False) as whole, make(graph("indices")) as sharded:
        return whole.reading_service.explain(), sharded.reading_service.explain(), rows(whole)


def resources():
    def share():
        with make(graph("indices"), num_workers=None) as loader:
            list(loader)
            return loader.reading_service.num_workers, loader.reading_service.stats().memory_budget

    split, ranks = share(), os.environ["LOCAL_WORLD_SIZE"]
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    try:
        return split, share()
    finally:
        os.environ["LOCAL_WORLD_SIZE"] = ranks


def resumed(build, name, seeded=False, saver=0, **arguments):
    """For each place in an epoch: what followed it, and what follows when all ranks load one's state."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*DistributedReadingService.* doesn't support")
        with build(graph(name, 6), **arguments) as loader:
            if seeded:
                loader.seed(dist.get_rank())
            states, first = [loader.state_dict()], []
            for batch in loader:
                first += rows([batch])
                states.append(loader.state_dict())
            states.append(loader.state_dict())
            later = [rows(loader), rows(loader)]
        expected = [[first[step:], later[0]] for step in range(len(first) + 1)] + [later]
        if saver and seeded:  # before the first epoch a rank knows only its own seed
            del states[0], expected[0]
        actual = []
        for state in from_rank(saver, states):
            torch.rand(())
            with build(graph(name, 6), **arguments) as loader:
                loader.load_state_dict(state)
                actual.append([rows(loader), rows(loader)])
    return actual, expected


def chained_shares(name, **arguments):
    with chained(graph(name, 1), **arguments) as loader:
        return [rows(loader), rows(loader)]


def sampled(keep):
    def build():
        sampler = data.DistributedSampler(Samples(), seed=3)
        arguments = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": keep}
        return DataLoader(Samples(), 4, sampler=sampler, mode="pooled", **arguments)

    def epoch(loader, number):
        loader.sampler.set_epoch(number)
        return loader

    torch.manual_seed(0)  # alike on all ranks, so only the rank can make their draws differ
    loader, states, middle = build(), [], []
    first = rows(epoch(loader, 0))
    for batch in epoch(loader, 1):
        middle += rows([batch])
        states.append(loader.state_dict())
    last = rows(epoch(loader, 2))
    loader.shutdown()
    actual = []
    for state in from_rank(0, states):
        loader = build()
        loader.load_state_dict(state)
        actual.append([rows(loader), rows(epoch(loader, 2))])
        loader.shutdown()
    torch.manual_seed(dist.get_rank())
    return {
        "epochs": [first, middle, last],
        "resumed": (actual, [[middle[step:], last] for step in range(1, len(middle) + 1)]),
        "state": states[0],
    }


def refuse_7(index):
    if index == 7:
        raise KeyError(index)
    return index


def errors():
    seen = {}
    with make(numbers(COUNT).sharding_filter().filter(keep_all).map(refuse_7), num_workers=0) as loader:
        seen["one rank fails"] = error_of(partial(list, loader))
    with make(from_dataset(Stream()).batch(2)) as loader:
        seen["undivided stream"] = error_of(partial(list, loader))
    with make(graph("indices"), num_workers=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with make(graph("indices"), num_workers=0) as loader:
        if dist.get_rank() == 0:
            loader.load_state_dict(state)
        seen["one rank resumes"] = error_of(partial(list, loader))
    return seen


RESIZED = (
    "indices",
    "indices, no sharding pipe",
    "two shuffles, no sharding pipe",
    "random head",
    "random head, no sharding pipe",
)


def before_resizing(name, **arguments):
    with make(graph(name, 2), **arguments) as loader:
        batches = iter(loader)
        used = rows(itertools.islice(batches, 3))
        return {"used": used, "state": loader.state_dict(), "rest": rows(batches), "next": rows(loader)}


def grown(name):
    """One process's state, resumed by two ranks."""
    with make(graph(name, 2), distributed=False, num_workers=0) as loader:
        used, state = from_rank(0, (rows(itertools.islice(loader, 3)), loader.state_dict()))
    with make(graph(name, 2), even_ranks=False, num_workers=0) as loader:
        loader.load_state_dict(state)
        return used, rows(loader)


def train(name, death=None):
    """Three epochs from the checkpoint of that name, if there is one, which is saved at every step."""
    path, training, seen = Path(f"{name}.pt"), Training(), []
    with make(graph("indices")) as loader:
        loader.seed(5)
        first = 0
        if path.exists():
            saved = torch.load(path, weights_only=True)
            first = saved["epoch"]
            training.model.load_state_dict(saved["model"])
            loader.load_state_dict(saved["loader"])
        dist.barrier()
        for epoch in range(first, 3):
            for batch in loader:
                seen += rows([training.step(batch)])
                if dist.get_rank() == 0:
                    model, place = training.model.state_dict(), loader.state_dict()
                    torch.save({"epoch": epoch, "model": model, "loader": place}, path)
                if len(seen) == death:
                    return None
    return seen, training.weights()


def left_running():
    KEPT.extend([iter(make(graph("indices"))), iter(make(graph("random head")))])
    KEPT.append(iter(DataLoader(Samples(), num_workers=1)))
    for batches in KEPT:
        next(batches)
    return tree()


def two_ranks():
    for name, plan in SHARES:
        yield ("shares", name, plan), partial(shares, name, plan)
    for sizes, known in itertools.product([(28, 36), (36, 28)], (True, False)):
        yield ("uneven", sizes, known), partial(uneven, sizes, known)
    for known in (True, False):
        yield ("uneven, all kept", known), partial(uneven, (28, 36), known, even_ranks=False)
    yield from RESUMED.items()
    for name, plan in CHAINED:
        yield ("chained", name, plan), partial(chained_shares, name, **PLANS[plan])
    yield "chained and distributed", partial(chained_shares, "indices", distributed=True)
    yield "chained in torchdata's loader", partial(chained_shares, "indices", cls=StockLoader)
    for keep in (False, True):
        yield ("sampled", keep), partial(sampled, keep)
    for name in RESIZED:
        yield ("before resizing", name), partial(before_resizing, name, num_workers=1)
        yield ("grown", name), partial(grown, name)
    yield ("before resizing", "replicas"), partial(before_resizing, "indices", mode="replicas")
    yield "restarted", partial(train, "interrupted")
    yield "never stopped", partial(train, "whole")
    for scenario in (lengths, counted_steps, explanations, resources, errors, one_rank_at_a_time):
        yield scenario.__name__, scenario
    yield "left running", left_running


RESUMED = {
    "pooled": partial(resumed, make, "indices", num_workers=1),
    "pooled, unknown length": partial(resumed, make, "random head", num_workers=0),
    "replicas": partial(resumed, make, "shuffle on both sides"),
    "torchdata's loader": partial(resumed, make, "indices", cls=StockLoader, num_workers=0),
    "seeded apart": partial(resumed, make, "indices", seeded=True, num_workers=0),
    "seeded apart, saved by rank 1": partial(resumed, make, "indices", seeded=True, saver=1, num_workers=0),
    "chained": partial(resumed, chained, "indices", num_workers=0),
    "chained and seeded": partial(resumed, chained, "shuffle on both sides", seeded=True, num_workers=0),
    "chained, own apply_sharding": partial(resumed, chained, "own apply_sharding with groups", num_workers=0),
}
CHAINED = [
    ("indices", "auto"),
    ("random head", "auto"),
    ("random head", "replicas"),
    ("shuffle on both sides", "auto"),
    ("dispatch after a filter", "replicas"),
    ("own apply_sharding", "auto"),
    ("own apply_sharding with groups", "auto"),
]


# ---- the other launches


def after_resizing(name, saved, **arguments):
    with make(graph(name, 2), **arguments) as loader:
        loader.load_state_dict(saved)
        batches = iter(loader)
        used = rows(itertools.islice(batches, 1))
        return {"used": used, "state": loader.state_dict(), "rest": rows(batches), "next": rows(loader)}


def three_ranks():
    earlier = read("two_ranks", 0)
    for name in RESIZED:
        state = earlier["before resizing", name]["state"]
        yield name, partial(after_resizing, name, state, even_ranks=False, num_workers=int(name == "indices"))
    yield (
        "even",
        partial(after_resizing, "indices", earlier["before resizing", "indices"]["state"], num_workers=0),
    )
    state = earlier["before resizing", "replicas"]["state"]
    yield "replicas", partial(error_of, partial(after_resizing, "indices", state, mode="replicas"))


def a_death():
    yield "trained", partial(train, "interrupted", death=7)
    loader = make(graph("random head"))
    batches = iter(loader)
    next(batches)
    yield "processes", tree
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    yield "survivor", partial(error_of, partial(list, batches))


class Failed(str):
    """A scenario's traceback."""


def read(launch, rank, folder="."):
    results = {}
    with Path(folder, f"{launch}-{rank}.pickle").open("rb") as file, contextlib.suppress(EOFError):
        while True:
            results.update(pickle.load(file))
    return results


def main(launch, scenarios):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.0 warns of its own torch.load
    forks.make_cheap()
    rank = dist.get_rank()
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    with open(f"{launch}-{rank}.pickle", "wb", buffering=0) as file:
        for key, scenario in scenarios():
            try:
                result = scenario()
            except Exception:
                result = Failed(traceback.format_exc())
            file.write(pickle.dumps({key: result}))
    if launch != "a_death":
        dist.barrier()
    dist.destroy_process_group()
