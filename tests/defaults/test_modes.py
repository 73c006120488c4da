"""What selects a mode, and what the arguments do in each."""

import os

import pytest
import torch
from mishaps import notices
from setups import make, rows
from support import assert_same, explained, numbers
from torch.utils import data
from toys import Samples, Stream, noisy

from torchdata_ext import DataLoader

BOTH = pytest.mark.parametrize("front", ["persistent", "service"])
MODES = [None, "torch", "pooled", "auto", "replicas"]


@BOTH
@pytest.mark.parametrize(
    "argument",
    [{"concurrency": 2}, {"workers": "auto"}, {"num_shards": 2}, {"between_epochs": "prefetch"}],
    ids=str,
)
def test_an_argument_that_needs_the_declaration_selects_auto_and_torch_refuses_it(front, argument):
    dataset, (name,) = Stream(int, 40) if "num_shards" in argument else Samples(int, 40), argument
    loader = make(front, dataset, **argument)
    assert "selects mode='auto', which declares" in explained(loader)
    assert sorted(rows(loader)) == list(range(40))
    loader.shutdown()
    with pytest.raises(ValueError, match=f"{name}.* conflicts with mode='torch'"):
        make(front, dataset, mode="torch", **argument)


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    "argument",
    [
        {"on_error": "skip"},
        {"on_error": "replace"},
        {"hooks": True},
        {"device": "cpu"},
        {"exact_resume": False},
        {"memory_budget": "1MiB"},
        {"prefetch_batches": 50},
        {"worker_memory_limit": "1GiB"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [Samples, Stream])
@pytest.mark.filterwarnings("ignore:on_error=.* covers nothing")
def test_no_other_argument_changes_torchs_batches(kind, argument):
    def run(cls, **more):
        torch.manual_seed(0)
        loader = cls(kind(noisy), 2, num_workers=2, persistent_workers=True, **more)
        found = [next(iter(loader)), list(loader)]
        loader._iterator = None
        return found

    assert_same(run(DataLoader, **argument), run(data.DataLoader))


@BOTH
def test_a_prefetch_depth_that_leaves_workers_idle_names_the_pool(front):
    with notices() as said:
        loader = make(front, Samples(int, 40), workers=3, prefetch_batches=2)
        assert rows(loader) == rows(loader) == list(range(40))
    assert len(said) == 1 and "1 of 3 workers idle" in said[0] and "mode='pooled'" in said[0]
    loader.shutdown()


def pids(samples):
    return {os.getpid(), *samples}


def test_under_auto_a_batch_with_its_own_collation_is_made_whole_and_in_turn(make_loader):
    dataset = Samples(lambda _: os.getpid(), 40)
    pipe = numbers(40).sharding_filter().map(dataset.load).batch(4).collate(collate_fn=pids)
    ours = DataLoader(dataset, 4, num_workers=2, persistent_workers=True, collate_fn=pids, mode="auto")
    for loader in (ours, make_loader(pipe, mode="auto")):
        assert list(loader) == [{pid} for pid in loader.stats().worker_pids] * 5
    resized = DataLoader(dataset, 4, num_workers="auto", collate_fn=pids)
    assert {len(batch) for batch in resized} == {1}


@pytest.mark.each_value_once
@BOTH
@pytest.mark.parametrize("saved_in", MODES)
@pytest.mark.parametrize("steps", [3, None], ids=["in mid-epoch", "between epochs"])
def test_a_state_selects_its_mode_and_only_one_that_was_passed_conflicts(front, saved_in, steps):
    first, second, third = (make(front, Samples(noisy, 40), mode=mode) for mode in (saved_in, None, None))
    batches = iter(first)
    [next(batches) for _ in range(steps)] if steps else list(batches)
    state = first.state_dict()
    for passed in set(MODES) - {None, saved_in}:
        with pytest.raises(ValueError, match=f"mode={saved_in!r}.*mode={passed!r}"):
            make(front, Samples(noisy, 40), mode=passed).load_state_dict(state)
    second.load_state_dict(state)
    assert rows(second) == rows(batches if steps else first)
    third.load_state_dict(second.state_dict())
    assert rows(third) == rows(first)
    for loader in (first, second, third):
        loader.shutdown()


@pytest.mark.parametrize("persistent", [False, True])
def test_an_option_that_is_set_as_an_attribute_is_used_or_refused(persistent):
    loader = DataLoader(
        Samples(lambda index: 1 // index, 4), None, num_workers=1, persistent_workers=persistent
    )
    with pytest.raises(ZeroDivisionError):
        list(loader)
    loader.on_error = "skip"
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert list(loader) == [1, 0, 0]
    loader.on_error = "ignore"
    with pytest.raises(ValueError, match="on_error='ignore' is not valid"):
        list(loader)
