"""Streams with state, in each of the styles that people write them."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from torchdata_ext import DataLoader


def own_share(count):
    info = get_worker_info()
    return range(info.id, count, info.num_workers) if info else range(count)


class Rows(IterableDataset):
    """It keeps its place in an attribute, and sets that back at its end. Each pass has another order."""

    def __init__(self, count=40, read=int):
        self.count, self.read, self.place, self.passes = count, read, 0, 0

    def order(self):
        rows = list(own_share(self.count))
        return random.Random(self.passes).sample(rows, len(rows))

    def __iter__(self):
        for row in self.order()[self.place :]:
            self.place += 1
            yield self.read(row)
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Restarting(Rows):
    """Each pass starts at 0, unless a state was loaded for it."""

    loaded = 0

    def __iter__(self):
        self.place, self.loaded = self.loaded, 0
        for row in own_share(self.count)[self.place :]:
            self.place += 1
            yield self.read(row)

    def load_state_dict(self, state):
        self.loaded = state["place"]


class OwnIterator(Rows):
    def __iter__(self):
        self.rows, self.place = own_share(self.count), 0
        return self

    def __next__(self):
        if self.place == len(self.rows):
            raise StopIteration
        self.place += 1
        return self.read(self.rows[self.place - 1])


class InIterator(IterableDataset):
    """Only its iterator has the protocol."""

    def __init__(self, count=40, read=int):
        self.count, self.read = count, read

    def __iter__(self):
        return iter(OwnIterator(self.count, self.read))


class ShuffledAtStart(Restarting):
    """Its order comes from a global generator, and is not in its state."""

    def __iter__(self):
        self.place, self.loaded = self.loaded, 0
        for row in np.random.permutation(own_share(self.count)).tolist()[self.place :]:
            self.place += 1
            yield self.read(row)


STYLES = [Rows, Restarting, OwnIterator, InIterator]


class Packer(IterDataPipe):
    """Cuts its source's lists into blocks. Its state is only what is left over."""

    def __init__(self, source, size):
        self.source, self.size, self.rest, self.loaded = source, size, [], []

    def __iter__(self):
        self.rest, self.loaded, lists = self.loaded, [], iter(self.source)
        while True:
            while len(self.rest) < self.size:
                if (more := next(lists, None)) is None:
                    self.rest = []
                    return
                self.rest = self.rest + more
            block, self.rest = self.rest[: self.size], self.rest[self.size :]
            yield block

    def state_dict(self):
        return {"rest": self.rest}

    def load_state_dict(self, state):
        self.loaded = state["rest"]


def loader_of(dataset, workers=0, batch=3, **options):
    return DataLoader(
        dataset, batch, num_workers=workers, generator=torch.Generator().manual_seed(0), **options
    )


def plain(batches):
    return [batch.tolist() if isinstance(batch, torch.Tensor) else list(batch) for batch in batches]


def rows_of(batches):
    return [row for batch in plain(batches) for row in batch]


def stopped(loader, steps):
    """The first batches of an epoch, and the state after them."""
    batches = iter(loader)
    return plain(next(batches) for _ in range(steps)), loader.state_dict()


def resumed(loader, state):
    loader.load_state_dict(state)
    return plain(loader)


class Heavy(Restarting):
    def state_dict(self):
        self.read("state")
        return {"place": self.place, "table": bytes(8 << 20)}


class Counting:
    """Map-style. Each sample says how many this copy has loaded."""

    def __init__(self, before=int):
        self.loaded, self.before = 0, before

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.loaded += 1
        return 1000 * self.loaded + self.before(index)

    def state_dict(self):
        return {"loaded": self.loaded}

    def load_state_dict(self, state):
        self.loaded = state["loaded"]
