"""Random numbers while several samples are in flight."""

import asyncio
import random

import numpy as np
import pytest
import torch
from mishaps import notices
from support import numbers

from torchdata_ext import DataLoader, rng

from .stores import Store, either_store, here_or_in_a_worker, loader_of
from .test_batches import collate_with_a_draw, double

DRAWS = {"Python's": random.random, "NumPy's": np.random.rand, "torch's": lambda: torch.rand(())}


class Augmented:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.generator.random()


@here_or_in_a_worker
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_from_a_global_generator_gets_one_warning(name, workers):
    loader = loader_of(Store(before=lambda _: DRAWS[name]()), workers, concurrency=4)
    with notices() as texts:
        list(loader), list(loader)
    assert len(texts) == 1 and f"{name} global generator" in texts[0] and "torchdata_ext.rng()" in texts[0]


def test_a_generator_of_the_datasets_is_warned_of_and_repeats_in_no_worker_or_epoch():
    loader = DataLoader(Augmented(), 4, num_workers=2, concurrency=3)
    with notices() as texts:
        drawn = torch.cat([*loader, *loader]).tolist()
    assert len(set(drawn)) == 48
    assert len(texts) == 1 and "a Generator that it keeps" in texts[0]


def draw_once(index):
    return rng().random()


@either_store
def test_the_callers_draws_are_those_of_a_program_without_the_loader(store):
    def callers(steps):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [[float(draw()) for draw in DRAWS.values() for _ in range(50)] for _ in steps]

    loader = loader_of(store(200), collate_fn=collate_with_a_draw, concurrency=8)
    with notices() as texts:
        assert callers(loader) == callers(range(50))
    assert not texts
    with pytest.raises(RuntimeError, match="outside a sample"):
        rng()


def test_a_cached_map_draws_by_its_key_and_leaves_the_caller_alone(make_loader):
    def load(**options):
        pipe = numbers(64).sharding_filter().cached_map(draw_once, "1MiB").map(lambda x: (x, rng().random()))
        batches = iter(make_loader(pipe, num_workers=0, **options))
        random.seed(1)
        return [(batch, [random.random() for _ in range(200)]) for batch in batches]

    with notices() as texts:
        assert load(concurrency=8) == load()
    assert not texts


def test_the_tasks_and_threads_of_a_sample_share_its_generator(make_loader):
    async def draw_in_a_task():
        return rng().random()

    async def three(index):
        return (
            rng().random(),
            await asyncio.create_task(draw_in_a_task()),
            await asyncio.to_thread(draw_once, 0),
        )

    expected = list(
        make_loader(numbers(12).map(lambda _: tuple(rng().random(3))), num_workers=0, mode="auto")
    )
    assert list(make_loader(numbers(12).map(three), num_workers=0)) == expected


@pytest.mark.parametrize("mode", ["auto", "replicas"])
def test_a_cached_map_awaits_its_function_only_with_threads(make_loader, mode):
    pipe = numbers(6).sharding_filter().cached_map(double, "1MiB")
    with pytest.raises(TypeError, match="can await double only on threads"):
        list(make_loader(pipe, num_workers=0, mode=mode))
    assert list(make_loader(pipe, num_workers=0, mode=mode, concurrency=3)) == [0, 2, 4, 6, 8, 10]
