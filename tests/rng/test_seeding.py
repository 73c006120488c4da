"""The seed decides the output, and nothing else does."""

import random

import numpy as np
import pytest
import torch
from support import StockLoader, assert_same, draws, indices, keep_all, numbers
from torch.utils.data import IterDataPipe

from torchdata_ext import DataLoader2
from torchdata_ext._rng import seeding, twister

MODULE_GENERATOR = np.random.default_rng(5)


def draw_from_module(_):
    return MODULE_GENERATOR.random()


class Owner:
    def __init__(self, make, draw):
        self.nested, self.draw = {"generators": [make()]}, draw

    def __call__(self, _):
        return self.draw(self.nested["generators"][0])


OWNED = {
    "Generator": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox(0)), lambda g: g.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda g: g.randn()),
    "Random": (lambda: random.Random(0), lambda g: g.gauss(0, 1)),
    "torch": (
        lambda: torch.Generator().manual_seed(0),
        lambda g: torch.rand((), generator=g).double().item(),
    ),
}


class ShufflesItself(IterDataPipe):
    def __iter__(self):
        left = list(range(60))
        while left:
            pick = random.randrange(99) + int(abs(np.random.randn()) * 99) + int(torch.randint(99, ()))
            yield left.pop(pick % len(left))


def graph():
    return numbers(24).shuffle().sharding_filter().map(draws).batch(5).collate()


def global_states():
    state = np.random.get_state()
    return random.getstate(), state[1].tolist(), state[2:], torch.get_rng_state().tolist()


@pytest.mark.each_value_once
@pytest.mark.parametrize("cls", [DataLoader2, StockLoader], ids=["ours", "torchdata"])
@pytest.mark.parametrize("mode", ["pooled", "replicas"])
@pytest.mark.parametrize("seed", [None, 7])
def test_consecutive_epochs_differ(make_loader, cls, mode, seed):
    loader = make_loader(graph(), seed=seed, cls=cls, mode=mode)
    epochs = [list(loader) for _ in range(3)]
    assert len({tuple(indices(epoch)) for epoch in epochs}) == 3
    values = [
        v for epoch in epochs for b in epoch for k in ("python", "numpy", "torch") for v in b[k].tolist()
    ]
    assert len(set(values)) == 3 * 24 * 3


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_seeding_again_repeats_the_epochs(make_loader, mode):
    loader = make_loader(graph(), seed=7, mode=mode)
    first = [list(loader), list(loader)]
    loader.seed(7)
    assert_same([list(loader), list(loader)], first)


def test_torchs_global_seed_decides_an_unseeded_loader(make_loader):
    runs = []
    for _ in range(2):
        torch.manual_seed(11)
        loader = make_loader(graph(), seed=None)
        runs.append([list(loader), list(loader)])
    assert_same(*runs)


def test_a_pooled_plan_ignores_workers_budget_and_loader(make_loader):
    def epochs(**arguments):
        pipe = (
            ShufflesItself()
            .sharding_filter()
            .map(draws)
            .batch(7)
            .collate()
            .map(lambda b: (b, random.random()))
        )
        loader = make_loader(pipe, **arguments)
        return [list(loader), list(loader)]

    expected = epochs(num_workers=0)
    for arguments in (
        {"num_workers": 1},
        {"num_workers": 5, "prefetch_batches": 1},
        {"between_epochs": "restart"},
    ):
        assert_same(epochs(**arguments), expected)
    assert_same(list(make_loader(graph(), cls=StockLoader)), list(make_loader(graph())))


@pytest.mark.parametrize("kind", OWNED)
def test_a_generator_that_a_transform_owns_is_reseeded(make_loader, kind):
    def epochs(**arguments):
        loader = make_loader(
            numbers(20).sharding_filter().map(Owner(*OWNED[kind])), **{"mode": "pooled", **arguments}
        )
        return [*loader, *loader]

    expected = epochs(num_workers=3)
    assert len(set(expected)) == 40
    assert epochs(num_workers=0) == epochs(num_workers=1) == expected
    assert epochs(seed=1) != expected
    assert len(set(epochs(mode="replicas"))) == 40


def many_draws(_):
    return [*(random.random() for _ in range(4)), *np.random.rand(4), random.gauss(0, 1), np.random.randn()]


def test_draws_are_uniform_and_unrelated_between_samples_and_generators(make_loader):
    values = np.concatenate(list(make_loader(numbers(4000).map(many_draws).batch(500))))
    assert len(np.unique(values)) == values.size
    for column in values[:, :8].T:
        assert np.abs(np.sort(column) - np.linspace(0, 1, 4000)).max() < 0.035
    assert np.abs(np.corrcoef(np.hstack([values[1:], values[:-1]]).T) - np.eye(20)).max() < 0.07


@pytest.mark.parametrize("unknown", ["PYTHON_STATE", "HAS_GAUSS"])
def test_generators_of_another_layout_get_the_same_draws(make_loader, monkeypatch, unknown):
    assert getattr(twister, unknown) is not None
    pipe = numbers(80).map(many_draws).batch(40)  # each sample leaves spare normals behind
    expected = list(make_loader(pipe, num_workers=0))
    monkeypatch.setattr(twister, unknown, None)
    assert_same(list(make_loader(pipe, num_workers=0)), expected)


def test_numpy_is_seeded_with_another_bit_generator_too(make_loader):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        pipe = numbers(40).map(lambda _: np.random.randn())
        one, three = (list(make_loader(pipe, num_workers=n, multiprocessing_context="fork")) for n in (1, 3))
    finally:
        np.random.set_bit_generator(before)
    assert one == three and len(set(one)) == 40


def test_seeds_are_the_same_made_together_or_alone():
    positions = [0, 1, 77, 1 << 28, (1 << 63) + 5]
    for stream in (0, 12345, (1 << 64) - 1):
        together = seeding.mix_all(stream, np.array(positions, np.uint64))
        assert together.tolist() == [seeding.mix(stream, position) for position in positions]


def test_each_generator_draws_what_version_1_states_rely_on(make_loader):
    last = list(make_loader(numbers(3).map(draws), num_workers=0, seed=7, mode="auto"))[-1]
    assert [float(last[name]) for name in ("python", "numpy", "torch")] == [
        0.9997680351603869,
        0.5998276370284212,
        0.8186836838722229,
    ]


def test_two_owned_generators_do_not_draw_alike(make_loader):
    one, other = random.Random(1), random.Random(2)
    pairs = list(make_loader(numbers(10).map(lambda _: (one.random(), other.random())), mode="pooled"))
    assert len({value for pair in pairs for value in pair}) == 20


@pytest.mark.parametrize("workers", [0, 3])
def test_a_modules_generator_is_reseeded_but_not_in_the_caller(make_loader, workers):
    before = MODULE_GENERATOR.bit_generator.state
    assert len(set(make_loader(numbers(30).map(draw_from_module), num_workers=workers, mode="pooled"))) == 30
    assert MODULE_GENERATOR.bit_generator.state == before


def test_replicas_agree_on_random_draws_before_the_sharding_point(make_loader):
    loader = make_loader(ShufflesItself().sharding_filter().filter(keep_all).map(draws), num_workers=3)
    samples = list(loader)
    assert sorted(sample["index"] for sample in samples) == list(range(60))
    assert len({sample["numpy"] for sample in samples}) == 60


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_an_epoch_takes_one_draw_from_the_callers_generators(make_loader, workers, mode):
    loader = make_loader(
        ShufflesItself().shuffle().sharding_filter().map(draws), num_workers=workers, mode=mode
    )
    np.random.randn()  # leaves a spare normal in NumPy's state
    torch.manual_seed(0)
    torch.empty((), dtype=torch.int64).random_()
    expected = global_states()
    torch.manual_seed(0)
    assert len(list(loader)) == 60
    assert global_states() == expected
