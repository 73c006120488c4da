"""Small datasets that many test files share. Stored checkpoints name `Samples` and `Stream`."""

import multiprocessing
import os
import random

import numpy as np
import torch
from streams.sources import Rows, own_share
from support import DieOnce
from torch.utils import data


def large(index):
    """A batch of these travels in a shared buffer."""
    return {"data": np.full(20_000, np.sum(index)), "index": index}


class Samples(data.Dataset):
    def __init__(self, load=large, length=22):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


class Stream(data.IterableDataset):
    """It divides itself among the workers."""

    def __init__(self, load=np.array, length=23):
        self.load, self.length = load, length

    def __iter__(self):
        info = data.get_worker_info()
        assert info is None or info.dataset is self
        return map(self.load, own_share(self.length))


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


class LazySplit(Samples):
    """Draws which rows are held out at its first look-up."""

    def __init__(self, held_out):
        self.rng, self.held_out, self.rows = random.Random(0), held_out, None
        self.length = 20 if held_out else 80

    def __getitem__(self, index):
        if self.rows is None:
            order = self.rng.sample(range(100), 100)
            self.rows = order[:20] if self.held_out else order[20:]
        return self.rows[index]


class Mixes(Samples):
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


class SavesItsPlace(KeepsItsPlace):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


KINDS = {
    "indexed": lambda load: Samples(load, 40),
    "stream": lambda load: Stream(load, 40),
    "state": lambda load: Rows(read=load),
}


class CountsAtItsEnd(data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        info = data.get_worker_info()
        order = random.Random(self.passes).sample(range(96), 96)
        yield from order[4:] if info.id else order[:4]
        self.passes += 1


def unreadable_eighths(index):
    if index % 8 == 7:
        raise OSError(f"cannot read {index}")
    return np.full(20_000, index)
