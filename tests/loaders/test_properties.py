"""Random graphs, samples and settings give what torchdata gives in one process.

A seed decides a case. `PROPERTY_SEEDS=500 pytest tests/loaders/test_properties.py` tries more of them.
"""

import dataclasses
import functools
import itertools
import os
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from support import IterableWrapper, StockLoader, assert_same, seeds, twice
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph_settings import apply_sharding
from torchdata.dataloader2 import ReadingServiceInterface
from torchdata.dataloader2.graph import set_graph_random_seed
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext import DataLoader2

QUICK = int(os.environ.get("PROPERTY_SEEDS", 8))
SEEDS = seeds(QUICK, max(QUICK, 30))
WORKERS = SHARDING_PRIORITIES.MULTIPROCESSING
Pair = namedtuple("Pair", ["data", "label"])

pytestmark = pytest.mark.filterwarnings(
    "ignore:One batch takes",
    "ignore:.*one worker runs it",
    "ignore:Some child DataPipes are not exhausted",
    "ignore:The length of this HeaderIterDataPipe",
)


def scramble(x):
    return (x * 7 + 3) % 1009


def not_a_third(x):
    return x % 3 != 0


def up_to_two(x):
    return [x + 100 * n for n in range(x % 3)]


def ramp(x, *shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) + x).astype(dtype)


def sample(kind, width, x):
    """Arrays of `width` elements: on either side of the size at which they leave the message."""
    if kind == "array":
        return ramp(x, width)
    if kind == "nested":
        return {"a": [ramp(x, width), torch.tensor(x)], "b": (f"n{x}", x / 2, ramp(x, 2, 0))}
    if kind == "named":
        return Pair(torch.from_numpy(ramp(x, 2, width, dtype=np.int16)).T, x)
    if kind == "retyped":  # default_collate promotes these
        return {"data": ramp(x, width, dtype=np.float64 if x % 5 == 0 else np.float32), "index": x}
    if kind == "ragged":
        return {"data": ramp(x, width * (x % 4) + 1), "raw": bytes([x % 256]) * (x % 3 * width)}
    return x


def reverse(samples):
    return list(reversed(samples))


def wrap(batch):
    return {"batch": batch}


def source(rng):
    count = rng.choice([0, 1, 2, 5, *[rng.randrange(15, 90)] * 20])
    values = [scramble(n + rng.randrange(1000) * 13) for n in range(count)]
    return rng.choice(
        [
            lambda: IterableWrapper(range(count)),
            lambda: IterableWrapper(values),
            lambda: SequenceWrapper(values).to_iter_datapipe(),
            lambda: SequenceWrapper(values).map(scramble).shuffle(),
            lambda: SequenceWrapper(values).concat(SequenceWrapper([5, 6])).shuffle(),
        ]
    )()


def forked(join, pipe):
    left, right = pipe.fork(2)
    return join(left.map(scramble), right)


def zipped(one, other):
    return one.zip(other).map(sum)


JOINS = [zipped, lambda one, other: one.concat(other), lambda one, other: one.mux(other)]


@dataclasses.dataclass
class Graph:
    pipe: object
    sharded: bool
    pools: bool  # it is sharded, and only stateless stages follow
    shuffled_last: bool


def random_graph(seed, dispatch):
    """Without `dispatch`, a sharding filter stands for the dispatcher, which one process cannot run."""
    rng = random.Random(seed)
    sharding = rng.choice([None, "filter", "filter", "filter", "dispatch"])
    sharded = False

    def joined(pipe):
        if not sharded:
            return rng.choice(JOINS)(pipe, source(rng))
        return rng.choice(JOINS)(pipe, IterableWrapper(range(rng.randrange(30))).sharding_filter())

    # (whether a pooled plan takes it after the sharding point, the stage)
    middle = [
        (True, lambda p: p.map(scramble)),
        (False, lambda p: p.map(twice).unbatch() if sharded else p.shuffle(buffer_size=rng.choice([3, 99]))),
        (False, lambda p: p.filter(not_a_third)),
        (False, lambda p: p.flatmap(up_to_two)),
        (False, lambda p: p.header(rng.randrange(1, 40))),
        (False, lambda p: p.batch(rng.randrange(1, 6), drop_last=rng.random() < 0.5).unbatch()),
        (False, lambda p: forked(rng.choice(JOINS), p)),
        (False, joined),
    ]
    stages = rng.choices(middle, k=rng.randrange(1, 5))
    natural = len(stages)
    kind = rng.choice(["number", "array", "nested", "named", "retyped", "ragged"])
    stages.append((True, lambda p: p.map(functools.partial(sample, kind, rng.choice([3, 2_000, 20_000])))))
    if rng.random() < 0.85:
        stages.append(
            (True, lambda p: p.batch(rng.choice([1, 2, 3, 5, 8, 20]), drop_last=rng.random() < 0.3))
        )
        stacked = [] if kind == "ragged" else [lambda p: p.collate()] * 3
        stages.append((True, rng.choice([*stacked, lambda p: p.collate(reverse), lambda p: p])))
        stages += [(True, lambda p: p.map(wrap))] * (rng.random() < 0.3)
    cut = rng.choice([natural, rng.randrange(natural), rng.randrange(natural + 2)]) if sharding else None
    pipe, pools = source(rng), bool(sharding)
    for position, (stateless, stage) in enumerate(stages):
        if position == cut or (position == len(stages) - 1 and sharding and not sharded):
            dealt = dispatch and sharding == "dispatch"
            pipe = pipe.sharding_round_robin_dispatch(WORKERS) if dealt else pipe.sharding_filter()
            sharded = True
        pipe, pools = stage(pipe), pools and (stateless or not sharded)
        cut = None if sharded else cut
    shuffled_last = rng.random() < 0.1
    return Graph(
        pipe.shuffle() if shuffled_last else pipe, sharded, pools and not shuffled_last, shuffled_last
    )


def random_settings(rng):
    return {
        "num_workers": rng.choice([0, 1, 2, 2, 3, 3, 5]),
        "memory_budget": rng.choice(["auto", 1, "100KiB", "1MiB", "4MiB"]),
        "prefetch_batches": rng.choice(["auto", 1, 2, 7]),
        "between_epochs": rng.choice(["release", "release", "keep", "restart"]),
        "mode": rng.choice(["auto", "auto", "auto", "replicas"]),
    }


@dataclasses.dataclass
class OneShard(ReadingServiceInterface):
    """Runs a shard in this process, sharded by torch and seeded by torchdata."""

    count: int
    index: int

    def initialize(self, datapipe):
        self.pipe = apply_sharding(datapipe, self.count, self.index, WORKERS)
        return self.pipe

    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        set_graph_random_seed(self.pipe, seed_generator)


def shard_loader(pipe, seed, count, index):
    loader = StockLoader(pipe, reading_service=OneShard(count, index))
    loader.seed(seed)
    return loader


def in_turn(streams):
    turns = itertools.zip_longest(*streams, fillvalue=in_turn)
    return [batch for turn in turns for batch in turn if batch is not in_turn]


def length(parts):
    try:
        return sum(map(len, parts))
    except TypeError:
        return None


def assert_same_in_any_order(actual, expected):
    def is_same(one, other):
        try:
            assert_same(one, other)
        except AssertionError:
            return False
        return True

    assert len(actual) == len(expected)
    for batch in actual:
        matches = [position for position, other in enumerate(expected) if is_same(batch, other)]
        assert matches
        del expected[matches[0]]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_the_single_process_result(make_loader, seed):
    rng = random.Random(f"settings {seed}")
    graph, settings = random_graph(seed, dispatch=True), random_settings(rng)
    loader = make_loader(graph.pipe, seed, rng.choice([DataLoader2, StockLoader]), **settings)
    pooled = graph.pools and settings["mode"] == "auto"
    count = max(1, settings["num_workers"]) if graph.sharded and not pooled else 1
    shards = [shard_loader(random_graph(seed, dispatch=False).pipe, seed, count, n) for n in range(count)]
    # Each replica shuffles its own shard by a seed of its own.
    compare = assert_same_in_any_order if graph.shuffled_last and count > 1 else assert_same

    epochs = []
    for stop in (None, rng.choice([None, 1, 3]), None):
        epochs.append((list(itertools.islice(loader, stop)), in_turn(shards), stop))
    print(settings, loader.reading_service.explain(), sep="\n")
    if graph.sharded:
        assert loader.reading_service.stats().mode in (("pooled", "lanes") if pooled else ["replicas"])
    if isinstance(loader, DataLoader2):
        assert length([loader]) == length(shard.datapipe for shard in shards)
    for actual, expected, stop in epochs:  # only now, to show that later epochs leave kept batches alone
        if stop is None or compare is assert_same:
            compare(actual, expected[:stop])
