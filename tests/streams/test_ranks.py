"""`num_shards` with `distributed=True`, on several ranks over gloo. The programs are in on_ranks.py."""

import pickle

import pytest
import torch
from launches import Forked

from streams.on_ranks import CASES, SHARDS, four_ranks, interrupted, load, two_epochs, two_ranks

pytestmark = [
    pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed"),
    pytest.mark.timeout(900),  # a launch serves many tests, and counts for the first
]


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "alone.pickle").write_bytes(pickle.dumps({case: interrupted(load(*case), 7) for case in CASES}))
    return {4: Forked(folder, four_ranks, 4), 2: Forked(folder, two_ranks, 2)}


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def case(request):
    return request.param


@pytest.fixture
def alone(case):
    return two_epochs(load(*case))


def together(shares):
    return sorted(batch for batches in shares for batch in batches)


def failed(*runs):
    return sum(run["rows"][0].failed_samples for run in runs)


@pytest.mark.parametrize("world", [2, 4])
def test_the_ranks_batches_together_are_those_of_one_process(launches, case, alone, world):
    runs = launches[world]["all", case]
    for number, expected in enumerate(alone["epochs"]):
        shares = [run["epochs"][number] for run in runs]
        assert together(shares) == sorted(expected)
        in_turn = [batch for step in zip(*shares, strict=False) for batch in step]
        assert in_turn[: 2 * SHARDS] == expected[: 2 * SHARDS]  # until a shard ends, so is their order
    assert failed(*runs) == failed(alone) == (21 if "packed" in case else 0)


@pytest.mark.parametrize("world", [2, 4])
def test_even_ranks_end_together_and_say_what_they_leave(launches, case, world):
    runs, full = launches[world]["even", case], launches[world]["all", case]
    steps = min(len(run["epochs"][0]) for run in full)
    for run, whole in zip(runs, full, strict=True):
        left = len(whole["epochs"][0]) - steps
        assert run["epochs"][0] == whole["epochs"][0][:steps] and run["rows"][0].dropped_batches == left
        assert any("Epoch 0 ends" in text and "even_ranks=False" in text for text in run["texts"]) == (
            left > 0
        )


@pytest.mark.parametrize("name", ["stopped", "stopped apart"])
def test_a_run_saved_on_four_ranks_resumes_on_two(launches, case, alone, name):
    before, runs = [run["before"] for run in launches[4][name, case]], launches[2][name, case]
    assert together(before + [run["epochs"][0] for run in runs]) == sorted(alone["epochs"][0])
    assert together(run["epochs"][1] for run in runs) == sorted(alone["epochs"][1])
    assert failed(*runs) == failed(alone)


def test_even_ranks_resume_and_end_together(launches, case):
    runs, full = launches[2]["stopped, even", case], launches[2]["stopped", case]
    steps = min(len(run["epochs"][0]) for run in full)
    assert [run["epochs"][0] for run in runs] == [run["epochs"][0][:steps] for run in full]


def test_a_run_saved_by_one_process_resumes_on_two_ranks(launches, case, alone):
    (before, first), (_, second) = launches[2]["grown", case]
    assert together([before, first["epochs"][0], second["epochs"][0]]) == sorted(alone["epochs"][0])


@pytest.mark.parametrize("name", ["one of four", "three of four"])
def test_some_of_the_ranks_states_are_refused(launches, case, name):
    assert all(
        "ValueError" in text and "the list of all ranks' states" in text for text in launches[2][name, case]
    )


def test_every_rank_refuses_a_state_of_ranks_that_each_ran_all_shards(launches):
    assert all("without distributed=True" in text for text in launches[2]["saved without distributed"])


def test_a_world_size_that_does_not_divide_the_shards_is_refused(launches):
    assert all("ValueError" in text and "num_shards=3" in text for text in launches[2]["does not divide"])
