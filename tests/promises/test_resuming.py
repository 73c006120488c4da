"""In every set-up, a run that is saved and resumed equals the run that never stopped."""

import itertools
import json
import pickle

import pytest
import torch
from mishaps import notices
from setups import COUNT, ONE_OF_EACH_PLAN, content, each_setup, items
from support import Log, slow, stored


@pytest.fixture(autouse=True)
def no_warning():
    with notices() as said:
        yield
    assert not said


def first_of(batches, steps):
    return content(itertools.islice(batches, steps))


def resumed(setup, state, **options):
    """A new loader, with a state that has been through a file. Only torchdata's loader needs a pickle."""
    loader = setup.loader(**options)
    loader.load_state_dict(
        stored(json.loads(json.dumps(state))) if setup.is_ours else pickle.loads(pickle.dumps(state))
    )
    return loader


@each_setup(
    lambda setup: setup.has_state, [*ONE_OF_EACH_PLAN, "persistent", "no workers", "stream", "shards"]
)
@pytest.mark.parametrize("stride", [None, slow(1)], ids=["in and between epochs", "at every step"])
def test_items_and_draws_go_on_as_in_the_unbroken_run(setup, stride):
    epochs, loader = setup.unbroken(), setup.loader()
    steps = len(epochs[0])
    places = {(0, 5), (1, 1)} if stride is None else None
    cases = []
    for epoch in range(2):
        batches = iter(loader)
        for step in range(steps + 1):
            if places is None or (epoch, step) in places:
                cases.append((loader.state_dict(), [epochs[epoch][step:], epochs[epoch + 1]]))
            assert first_of(batches, 1) == epochs[epoch][step : step + 1]
            torch.rand(())  # as training does
        if epoch == 0:
            cases.append((loader.state_dict(), epochs[1:]))
    for state, future in cases:
        second = resumed(setup, state)
        assert [content(second), content(second)] == future


@each_setup(lambda setup: setup.has_state, ONE_OF_EACH_PLAN)
def test_a_state_from_after_a_break_goes_on_and_can_be_saved_again(setup):
    first = setup.loader()
    first_of(first, 3)
    first_of(batches := iter(first), 1)
    second = resumed(setup, first.state_dict())
    rest = content(batches)
    batches = iter(second)
    assert first_of(batches, 2) == rest[:2]
    third = resumed(setup, second.state_dict())
    assert [content(third), content(third)] == [rest[2:], content(first)]


@each_setup(lambda setup: setup.has_state and setup.is_indexed and setup.is_ours)
def test_indexed_data_loads_no_earlier_batch(setup, tmp_path):
    first, log = setup.loader(), Log(tmp_path / "loaded")
    content(first)
    first_of(batches := iter(first), 7)
    rest = content(resumed(setup, first.state_dict(), stage=log))
    assert rest == content(batches) != [] and sorted(map(int, log.lines())) == sorted(items(rest))


def is_free_of_the_count(setup):
    return setup.is_indexed or "num_shards" in setup.options


@each_setup(lambda setup: setup.has_state and is_free_of_the_count(setup))
def test_on_another_number_of_workers_the_items_go_on(setup):
    first_of(batches := iter(first := setup.loader()), 5)
    state, rest = first.state_dict(), content(batches)
    for workers in (0, 3) if setup.has_workers else (1,):
        found = content(resumed(setup, state, workers=workers))
        assert items(found) == items(rest)
        assert found == rest or setup.plan == "torch"  # under torch's seeding the draws start anew


@each_setup(lambda setup: not is_free_of_the_count(setup))
def test_where_the_batches_depend_on_that_number_another_is_refused_and_the_loader_goes_on_as_before(setup):
    first_of(first := setup.loader(), 1)
    other = setup.loader(workers=3)
    with pytest.raises(ValueError, match=r"num_workers=2.*num_workers=3"):
        other.load_state_dict(first.state_dict())
    assert sorted(items(content(other))) == list(range(COUNT))
