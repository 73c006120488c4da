"""Streams without a state, and the fronts that read them, for the tests of replays."""

import random

from setups import make
from support import keep_all, same
from torch.utils import data

from torchdata_ext import DataLoader, from_dataset


class Shuffled(data.IterableDataset):
    def __init__(self, seed, stage=same):
        self.seed, self.stage = seed, stage

    def __iter__(self):
        info = data.get_worker_info()
        own = range(info.id, 96, info.num_workers) if info else range(96)
        return map(self.stage, random.Random(self.seed).sample(own, len(own)))


class StaysWithTheCaller(data.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source

    def is_replicable(self):
        return False


def reader_of(dataset, front, **more):
    workers = 0 if front.endswith("no workers") else 2
    if front in ("DataLoader", "no workers"):
        return DataLoader(dataset, 4, num_workers=workers, **more)
    pipe = from_dataset(dataset)
    pipe = pipe.filter(keep_all) if front == "replicas" else pipe.sharding_filter()
    return make("service", StaysWithTheCaller(pipe) if front == "in the caller" else pipe, 4, workers, **more)


def of_losses(said):
    return [text for text in said if "lost or repeated" in text]
