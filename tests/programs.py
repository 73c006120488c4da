"""Small training programs, made from a seed, that run alike on torch's DataLoader and on ours."""

import dataclasses
import itertools
import random
import traceback

import numpy as np
import torch
from support import IterableWrapper
from torch.utils import data
from torch.utils.data.datapipes.map import SequenceWrapper

MAP_KINDS = ["map", "getitems", "concat", "subset", "map pipe"]
STREAM_KINDS = ["generator", "iterator", "pipe"]
SAMPLERS = ["sequential", "shuffle", "weighted", "distributed", "buckets", "uneven", "unbatched"]
GLOBAL_DRAWS = {"python", "numpy", "torch"}


@dataclasses.dataclass
class Epoch:
    before: str  # what the caller does first
    steps: int | None  # after which it breaks
    stage: int  # what it gives to set_epoch, if the program does that


@dataclasses.dataclass
class Program:
    kind: str
    size: int
    width: int  # of a sample's array; the larger one travels in shared buffers
    draws: set
    bad: set
    sampler: str
    batch_size: int
    drop_last: bool
    collate: str
    generator: bool
    init: str
    workers: int
    persistent: bool
    prefetch_factor: int | None
    method: str
    sets_epoch: bool
    training_draws: bool
    epochs: list
    ours: dict  # the arguments that torch's loader lacks

    @property
    def is_stream(self):
        return self.kind in STREAM_KINDS


def make_program(seed, methods=("fork",)):
    rng = random.Random(seed)
    kind, workers = rng.choice(MAP_KINDS + STREAM_KINDS), rng.choice([0, 1, 2, 2, 3])
    befores = ["nothing", "nothing", "manual_seed", "draw", "look"]
    program = Program(
        kind=kind,
        size=rng.choice([1, 7, 24, 37]),
        width=rng.choice([3, 20_000]),
        draws={name for name in (*sorted(GLOBAL_DRAWS), "owned", "worker") if rng.random() < 0.5},
        bad=set(rng.sample(range(37), rng.choice([0, 0, 1, 4]))),
        sampler=rng.choice(["sequential", "unbatched"] if kind in STREAM_KINDS else SAMPLERS),
        batch_size=rng.randint(1, 5),
        drop_last=rng.random() < 0.3,
        collate=rng.choice(["default", "default", "function", "method"]),
        generator=rng.random() < 0.5,
        init=rng.choice(["none", "globals", "owned"]),
        workers=workers,
        persistent=bool(workers) and rng.random() < 0.5,
        prefetch_factor=rng.choice([None, None, 1, 3]) if workers else None,
        method=rng.choice(methods),
        sets_epoch=rng.random() < 0.5,
        training_draws=rng.random() < 0.5,
        epochs=[
            Epoch(rng.choice(befores), rng.choice([None, None, 0, 2]), rng.randrange(4)) for _ in range(3)
        ],
        ours=rng.choice([{}, {}, {"memory_budget": "300KiB"}]),
    )
    leaves_early = any(epoch.before == "look" or epoch.steps is not None for epoch in program.epochs)
    if program.is_stream and program.persistent and leaves_early:
        # How far torch's workers get after a break depends on timing once one of them has run out.
        program.size, program.width, program.bad = 120, 3, program.bad if kind == "iterator" else set()
    return program


class Loads:
    """What all kinds of dataset share."""

    def __init__(self, program, start=0, size=None):
        self.program, self.start, self.size = program, start, program.size if size is None else size
        self.rng, self.scale = np.random.default_rng(start), 1

    def load(self, index):
        program, index, info = self.program, index + self.start, data.get_worker_info()
        noise = [
            random.random() if "python" in program.draws else 0,
            np.random.randn() if "numpy" in program.draws else 0,
            float(torch.rand(())) if "torch" in program.draws else 0,
            self.rng.random() if "owned" in program.draws else 0,
            info.seed % 1000 + info.id if info and "worker" in program.draws else 0,
        ]
        if index in program.bad:
            raise OSError(f"cannot read {index}")
        array = np.full(program.width, sum(noise) * self.scale, np.float32)
        return {"index": index, "stage": getattr(self, "_stage", 0), "data": array}

    def collate(self, samples):
        self.scale = random.randint(1, 9)
        return collate(samples)


class Staged:
    _stage = 0

    def set_epoch(self, epoch):
        self._stage = epoch


class Map(Loads, data.Dataset):
    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(index)


class GetItems(Map):
    def __getitems__(self, indices):
        return list(map(self.load, indices))


class Iterator(Loads, data.IterableDataset):
    """It goes on after an item's exception."""

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.load, range(info.id, self.size, info.num_workers) if info else range(self.size))


class Generator(Iterator):
    def __iter__(self):
        yield from super().__iter__()


class StagedMap(Staged, Map): ...


class StagedGetItems(Staged, GetItems): ...


class StagedIterator(Staged, Iterator): ...


class StagedGenerator(Staged, Generator): ...


class Buckets:
    """Draws from torch's global generator for each bucket, when it gets there."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        for start in range(0, self.size, 8):
            yield from (start + torch.randperm(min(8, self.size - start))).tolist()


class Uneven:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        order = iter(random.sample(range(self.size), self.size))
        sizes = itertools.cycle([3, 1, 6])
        return iter(lambda: list(itertools.islice(order, next(sizes))), [])


def collate(samples):
    batch = data.default_collate(samples) if isinstance(samples, list) else samples
    return {**batch, "drawn": torch.rand(())}


def seed_globals(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(worker)


def seed_owned(worker):
    info = data.get_worker_info()
    if isinstance(info.dataset, Loads):
        info.dataset.rng = np.random.default_rng(info.seed)


def make_dataset(program):
    """Return the dataset, and the objects in it that load."""
    classes = {"getitems": GetItems, "generator": Generator, "iterator": Iterator}
    cls = classes.get(program.kind, Map)
    cls = globals()[f"Staged{cls.__name__}"] if program.sets_epoch else cls
    if program.kind == "concat":
        parts = [cls(program, start, min(5, program.size - start)) for start in range(0, program.size, 5)]
        return data.ConcatDataset(parts), parts
    part = cls(program)
    if program.kind == "subset":
        return data.Subset(part, range(program.size)[::-1]), [part]
    if program.kind == "pipe":
        return IterableWrapper(range(program.size)).shuffle().sharding_filter().map(part.load), [part]
    if program.kind == "map pipe":
        return SequenceWrapper(range(program.size)).map(part.load), [part]
    return part, [part]


def make_loader(program, cls, **more):
    dataset, parts = make_dataset(program)
    generator, size = torch.Generator().manual_seed(5) if program.generator else None, program.size
    batching = {"batch_size": program.batch_size, "drop_last": program.drop_last}
    sampling = {
        "sequential": lambda: batching,
        "shuffle": lambda: {**batching, "shuffle": True},
        "weighted": lambda: {
            **batching,
            "sampler": data.WeightedRandomSampler([1] * size, size, False, generator),
        },
        "distributed": lambda: {**batching, "sampler": data.DistributedSampler(range(size), 1, 0)},
        "buckets": lambda: {**batching, "sampler": Buckets(size)},
        "uneven": lambda: {"batch_sampler": Uneven(size)},
        "unbatched": lambda: {"batch_size": None},
    }[program.sampler]()
    loader = cls(
        dataset,
        **sampling,
        generator=generator,
        collate_fn={"default": None, "function": collate, "method": parts[0].collate}[program.collate],
        worker_init_fn={"none": None, "globals": seed_globals, "owned": seed_owned}[program.init],
        num_workers=program.workers,
        persistent_workers=program.persistent,
        prefetch_factor=program.prefetch_factor,
        multiprocessing_context=program.method if program.workers else None,
        **more,
    )
    return loader, parts


def outcomes(batches, steps, step):
    """The batches, with the class of each exception in its place."""
    found = []
    while len(found) != steps:
        try:
            found.append(next(batches))
        except StopIteration:
            break
        except OSError as error:
            found.append(type(error))
            # They hold torch's iterator in a cycle, and when the collector frees that, it waits for 10 s.
            traceback.clear_frames(error.__traceback__)
        step()
    return found


def run(program, cls, **more):
    """Return each epoch's outcomes, and a draw from each of the caller's generators after each epoch."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1)
    loader, parts = make_loader(program, cls, **more)
    epochs, draws = [], []
    for epoch in program.epochs:
        if epoch.before == "look":
            outcomes(iter(loader), 1, list)
        elif epoch.before == "manual_seed":
            torch.manual_seed(epoch.stage)
        elif epoch.before == "draw":
            torch.rand(3), random.random()
        for owner in [*parts, loader.sampler] if program.sets_epoch else ():
            getattr(owner, "set_epoch", int)(epoch.stage)
        epochs.append(outcomes(iter(loader), epoch.steps, lambda: program.training_draws and torch.rand(())))
        own = torch.rand((), generator=loader.generator)
        draws.append([random.random(), np.random.rand(), torch.rand(()), own, parts[0].rng.random()])
    loader._iterator = None
    return epochs, draws
