"""Seeding many generators at once."""

import random

import numpy as np
import pytest
import torch

from torchdata_ext._compat import random_compat
from torchdata_ext._rng import generators, seeding
from torchdata_ext._rng.owned import OwnedGenerators


class OwnRandom(random.Random):
    pass


DIRECT = {
    "Random": random.Random,
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "PCG64": np.random.default_rng,
    "PCG64DXSM": lambda seed: np.random.Generator(np.random.PCG64DXSM(seed)),
    "MT19937": lambda seed: np.random.Generator(np.random.MT19937(seed)),
}
KINDS = {
    **DIRECT,
    "subclass": OwnRandom,
    "Philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
FIRST_DRAWS = {
    "Random": 0.770963154,
    "RandomState": 0.181660394,
    "RandomState on PCG64": 0.003423492,
    "PCG64": 0.003423492,
    "PCG64DXSM": 0.19049986,
    "MT19937": 0.181660394,
    "subclass": 0.812016231,
    "Philox": 0.694708523,
    "torch": 0.3109532,
}
EACH_KIND = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def draw(generator):
    """These draws leave a spare normal and spare bits behind."""
    if isinstance(generator, torch.Generator):
        return torch.rand(3, generator=generator).tolist()
    if isinstance(generator, random.Random):
        return [generator.random(), generator.gauss(0, 1), generator.getrandbits(1)]
    integers = getattr(generator, "integers", None) or generator.randint
    return [generator.random(), generator.normal(), int(integers(2, dtype=np.uint32))]


def state(generator):
    return generators.plain(generators.get_state(generator))


def test_a_random_of_another_layout_gets_the_same_draws(monkeypatch):
    written, through_setstate = random.Random(1), random.Random(2)
    assert random_compat.python_state(written) is not None
    draw(written)
    OwnedGenerators([(written, 4)]).seed(seeding.mix(0, 0))
    monkeypatch.setattr(random_compat, "python_state", lambda _: None)
    OwnedGenerators([(through_setstate, 4)]).seed(seeding.mix(0, 0))
    assert written.getstate() == through_setstate.getstate()


@EACH_KIND
def test_draws_follow_from_the_seed_and_the_salt_alone(make):
    used, fresh, other = make(1), make(2), make(1)
    draw(used)
    group, found = OwnedGenerators([(used, 4), (fresh, 4), (other, 9)]), []
    for seed in (2**64 - 1, seeding.mix(0, 0), 2**64 - 1):
        group.seed(seed)
        found.append(draw(used))
        assert found[-1] == draw(fresh) != draw(other)
    assert found[0] == found[2] != found[1]


@EACH_KIND
def test_the_states_are_those_of_format_version_2(make, request):
    generator = make(1)
    OwnedGenerators([(make(2), 3), (generator, 5)]).seed(seeding.mix(1, 2))
    assert draw(generator)[0] == pytest.approx(FIRST_DRAWS[request.node.callspec.id])


@EACH_KIND
def test_saving_puts_everything_back(make):
    generator = make(1)
    draw(generator)
    before, group = state(generator), OwnedGenerators([(generator, 0)])
    restore = group.save()
    group.seed(5)
    draw(generator), draw(generator)
    restore()
    assert state(generator) == before


@pytest.mark.parametrize("make", DIRECT.values(), ids=DIRECT)
def test_draws_are_uniform_and_unrelated_across_samples_and_generators(make):
    pair, count, rows = [make(1), make(2)], 4000, []
    group = OwnedGenerators(list(zip(pair, range(2), strict=True)))
    for position in range(count):
        group.seed(seeding.mix(7, position))
        floats = [generator.random() for generator in pair for _ in range(4)]
        rows.append([*floats, *(draw(generator)[2] for generator in pair)])
    values = np.array(rows)
    limit = 4.5 / count**0.5
    assert np.abs(values.mean(0) - 0.5).max() < limit / 2
    assert np.abs(np.corrcoef(np.hstack([values[1:], values[:-1]]).T) - np.eye(20)).max() < limit
    assert len(np.unique(values[:, :8])) == 8 * count
