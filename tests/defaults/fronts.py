"""Loaders of both fronts, made alike, and datasets that keep something."""

import multiprocessing
import os
import random

import numpy as np
import torch
from streams.sources import own_share
from support import DieOnce, keep_all
from torch.utils import data

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

FRONTS = ["new workers", "persistent", "service", "service, replicas"]


def make(front, dataset, size=2, workers=2, **arguments):
    """A stream divides itself among the workers, unless the front has a head."""
    if not front.startswith("service"):
        persistent = {"persistent_workers": front == "persistent", "num_workers": workers}
        return DataLoader(
            dataset, size, generator=torch.Generator().manual_seed(0), **persistent, **arguments
        )
    pipe = from_dataset(dataset)
    if front == "service, head" or not isinstance(dataset, data.IterableDataset):
        pipe = pipe.sharding_filter()
    pipe = pipe.filter(keep_all) if front == "service, replicas" else pipe
    service = MemoryAwareReadingService(workers, **arguments)
    loader = DataLoader2(pipe.batch(size).collate(), reading_service=service)
    loader.seed(0)
    return loader


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


class Indexed(data.Dataset):
    def __init__(self, load=int, length=40):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


class Stream(data.IterableDataset):
    def __init__(self, load=int, length=40):
        self.load, self.length = load, length

    def __iter__(self):
        for row in own_share(self.length):
            yield self.load(row)


def noisy(index):
    return index + (random.random() + np.random.rand() + float(torch.rand(()))) / 3


class Dies:
    """Loads as `load` does, but kills the first process that meets each of `victims` while `armed` exists."""

    def __init__(self, folder, victims, load=noisy):
        self.armed, self.die, self.load = folder / "armed", DieOnce(folder, victims), load

    def __call__(self, index):
        return self.load(self.die(index) if self.armed.exists() else index)


class FromEntropy(Stream):
    def __iter__(self):
        share = list(own_share(self.length))
        for row in random.SystemRandom().sample(share, len(share)):
            yield self.load(row)


class PopsAQueue(Stream):
    """The queue is a shared number. It has no lock to lose, so only one worker may read it."""

    def __init__(self, load=int, length=40):
        super().__init__(load, length)
        self.taken = multiprocessing.RawValue("i", 0)

    def __iter__(self):
        while (row := self.taken.value) < self.length:
            self.taken.value += 1
            yield self.load(row)


class KeepsItsPlace(Stream):
    place = 0

    def __iter__(self):
        for row in own_share(self.length)[self.place :]:
            self.place += 1
            yield self.load(row)


class LazySplit(Indexed):
    """Draws which rows are held out at its first look-up."""

    def __init__(self, held_out):
        self.rng, self.held_out, self.rows = random.Random(0), held_out, None
        self.length = 20 if held_out else 80

    def __getitem__(self, index):
        if self.rows is None:
            order = self.rng.sample(range(100), 100)
            self.rows = order[:20] if self.held_out else order[20:]
        return self.rows[index]


class Mixes(Indexed):
    """Mixes each sample with three of the last twenty."""

    def __init__(self):
        self.length, self.recent = 96, []

    def __getitem__(self, index):
        self.recent = [*self.recent, index][-20:]
        return index + sum(random.choices(self.recent, k=3)) / 1000


class Leaks:
    """Keeps so many MiB at every tenth row."""

    def __init__(self, mib=12):
        self.kept, self.mib = [], mib

    def __call__(self, row):
        self.kept += [np.ones(self.mib << 17)] * (row % 10 < 2)
        return row


def pid(_):
    return os.getpid()
