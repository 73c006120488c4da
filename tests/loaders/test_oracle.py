"""Random programs, on torch's DataLoader and on ours. `ORACLE_PROGRAMS=1000 pytest` tries more of them."""

import os

import programs
import pytest
import torch
from mishaps import notices
from support import assert_same, seeds

from torchdata_ext import DataLoader

COUNT = int(os.environ.get("ORACLE_PROGRAMS", 10))
pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.parametrize("seed", seeds(COUNT, max(COUNT, 40))),
]


def program_for(seed):
    """A spawned worker takes seconds to import torch, so only a long run has any."""
    method = "spawn" if seed % 100 == 99 else "forkserver" if seed % 10 == 9 else "fork"
    return programs.make_program(seed, [method])


def test_mode_torch_equals_torch(seed):
    program = program_for(seed)
    expected = programs.run(program, torch.utils.data.DataLoader)
    assert_same(programs.run(program, DataLoader, mode="torch", **program.ours), expected)


def without_stages(epochs):
    return [[one if one is OSError else {**one, "stage": None} for one in outcomes] for outcomes in epochs]


def test_so_does_the_default_but_that_persistent_workers_see_set_epoch(seed):
    program = program_for(seed)
    expected, draws = programs.run(program, torch.utils.data.DataLoader)
    with notices() as said:
        found, our_draws = programs.run(program, DataLoader, **program.ours)
    assert [text for text in said if "memory_budget" not in text] == []
    assert_same([without_stages(found), our_draws], [without_stages(expected), draws])
    for epoch, outcomes in zip(program.epochs, found, strict=True):
        stages = {stage for one in column(outcomes, "stage") if one is not OSError for stage in one}
        assert stages <= {epoch.stage if program.sets_epoch else 0}


def column(outcomes, name):
    return [one if one is OSError else torch.as_tensor(one[name]).reshape(-1).tolist() for one in outcomes]


def has_torchs_order(program):
    """The exceptions are the points on the order and on the sampler's reach in docs/modes.md."""
    if program.kind == "pipe":
        return False
    if program.sampler in ("sequential", "unbatched", "distributed"):
        return True
    if not program.workers:  # torch's samples and collate function draw from the sampler's generators
        untouched = not program.draws & programs.GLOBAL_DRAWS and program.collate == "default"
        return untouched and all(epoch.steps != 0 for epoch in program.epochs)
    return program.persistent and (program.sampler != "buckets" or program.prefetch_factor is not None)


def test_mode_auto_gives_torchs_items_in_the_callers_epochs(seed):
    program = program_for(seed)
    expected, _ = programs.run(program, torch.utils.data.DataLoader)
    with notices() as said:
        found, _ = programs.run(program, DataLoader, mode="auto", **program.ours)
    assert [text for text in said if "memory_budget" not in text] == []
    for epoch, ours, torchs in zip(program.epochs, found, expected, strict=True):
        indices = column(ours, "index")
        if has_torchs_order(program):
            assert indices == column(torchs, "index")
        items = sorted(index for one in indices if one is not OSError for index in one)
        assert len(set(items)) == len(items) and not program.bad & set(items)
        if not program.bad:
            assert list(map(len, indices)) == list(map(len, column(torchs, "index")))
        elif not program.is_stream:
            assert len(ours) == len(torchs)
        if epoch.steps is None and not (program.bad or program.drop_last):
            assert items == list(range(program.size))
        stages = {stage for one in column(ours, "stage") if one is not OSError for stage in one}
        assert stages <= {epoch.stage if program.sets_epoch else 0}
