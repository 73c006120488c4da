"""Graphs of torchdata's own pipes, made from a seed, that run alike under its service and under ours.

An item is a pair of a number, which says which it is, and of whatever the maps have added to it.
"""

import dataclasses
import itertools
import random

import numpy as np
import torch
from support import IterableWrapper, StockLoader
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torchdata.datapipes.iter import SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper


def from_globals(item):
    return item[0], item[1] + random.random() + np.random.rand() + float(torch.rand(()))


class Counts:
    calls = 0

    def __call__(self, item):
        self.calls += 1
        return item[0], item[1] + self.calls


class OwnsAGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, item):
        return item[0], item[1] + self.rng.random()


def is_kept(item):
    return item[0] % 7 != 3


def with_a_twin(item):
    return [item, (-item[0] - 1, item[1])]


def parity(item):
    return item[0] % 2


def first(pair):
    return pair[0]


def each_from_globals(batch):
    return list(map(from_globals, batch))


def add_a_reset(pipe, info, generator):
    random.seed(generator.generate_seed() + info.worker_id)
    return pipe


def items(numbers):
    return [(number, 0.0) for number in numbers]


def halves(size):
    return IterableWrapper(items(range(0, size, 2))), IterableWrapper(items(range(1, size, 2)))


def demuxed(pipe):
    even, odd = pipe.demux(2, parity)
    return even.map(from_globals).concat(odd)


def forked(pipe):
    one, other = pipe.fork(2)
    return one.zip(other).map(first)


SOURCES = {
    "list": lambda size: IterableWrapper(items(range(size))),
    "map pipe": lambda size: SequenceWrapper(items(range(size))).shuffle(),
    "concat": lambda size: halves(size)[0].shuffle().concat(halves(size)[1].shuffle()),
    "mux": lambda size: halves(size)[0].mux_longest(halves(size)[1].shuffle()),
    "weighted": lambda size: SampleMultiplexer(dict(zip(halves(size), (1, 2), strict=True)), seed=3),
}
MAPS = {
    "globals": lambda pipe: pipe.map(from_globals),
    "counts": lambda pipe: pipe.map(Counts()),
    "owned": lambda pipe: pipe.map(OwnsAGenerator()),
}
STEPS = {
    **MAPS,
    "shuffle": lambda pipe: pipe.shuffle(buffer_size=6),
    "filter": lambda pipe: pipe.filter(is_kept),
    "in batches": lambda pipe: pipe.batch(5).in_batch_shuffle().unbatch(),
    "demux": demuxed,
    "fork": forked,
}
SHARDINGS = {
    "filter": lambda pipe: pipe.sharding_filter(),
    "dispatch": lambda pipe: pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING),
    "none": lambda pipe: pipe,
}
ENDINGS = {
    "items": lambda pipe: pipe,
    "lists": lambda pipe: pipe.batch(3),
    "collated": lambda pipe: pipe.batch(4).collate(),
    "batch map": lambda pipe: pipe.batch(3).map(each_from_globals),
    "buckets": lambda pipe: pipe.bucketbatch(2, batch_num=2),
    "flatmap": lambda pipe: pipe.flatmap(with_a_twin).batch(3),
    "cycle": lambda pipe: pipe.cycle(2).batch(3),
}


@dataclasses.dataclass
class Graph:
    source: str
    size: int
    before: list[str]
    sharding: str
    after: list[str]
    ending: str
    workers: int
    seed: int | None  # for ``loader.seed``
    resets: bool

    def pipe(self):
        pipe = SOURCES[self.source](self.size)
        for step in (*map(STEPS.get, self.before), SHARDINGS[self.sharding], *map(STEPS.get, self.after)):
            pipe = step(pipe)
        return ENDINGS[self.ending](pipe)

    def run(self, service, **arguments):
        """Three epochs, and a draw from each of the caller's generators."""
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        service = service and service(
            self.workers, worker_reset_fn=add_a_reset if self.resets else None, **arguments
        )
        with StockLoader(self.pipe(), reading_service=service) as loader:
            if self.seed is not None:
                loader.seed(self.seed)
            epochs = [(torch.rand(()), list(loader))[1] for _ in range(3)]
        return epochs, [random.random(), np.random.rand(), torch.rand(())]

    def numbers(self, batches):
        if self.ending == "collated":
            return sorted(number for batch in batches for number in batch[0].tolist())
        return sorted(map(first, batches if self.ending == "items" else itertools.chain(*batches)))

    def each_once(self):
        """The numbers of one epoch, as the graph gives them without a loader."""
        return self.numbers(self.pipe())


def make_graph(seed):
    rng = random.Random(seed)
    sharding = rng.choice(["filter"] * 4 + ["dispatch", "none"])
    return Graph(
        source=rng.choice(list(SOURCES)),
        size=rng.choice([1, 8, 23, 40]),
        before=rng.choices(list(STEPS), k=rng.randrange(3)),
        sharding=sharding,
        after=rng.choices(list(rng.choice([MAPS, STEPS])), k=rng.randrange(4)),
        ending=rng.choice([name for name in ENDINGS if (name, sharding) != ("cycle", "dispatch")]),
        workers=rng.choice([0, 1, 2, 2, 3]),
        seed=rng.choice([None, 7]),
        resets=sharding != "dispatch" and rng.random() < 0.15,  # stock cannot start with both
    )
