"""Ranks, under a real torchrun or forked, on gloo over loopback. The programs are in rank_programs.py."""

import signal
from importlib import metadata

import pytest
import rank_programs as programs
import torch
from launches import Forked, Torchrun
from rank_programs import COUNT, graph, rows
from support import is_gone, wait_until

from torchdata_ext import DataLoader

pytestmark = [
    pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed"),
    pytest.mark.timeout(900),  # a launch serves many tests, and counts for the first
]
EVERYTHING = list(range(COUNT))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def death(folder):
    return Forked(folder, programs.a_death, 2)


@pytest.fixture(scope="module")
def two(folder, death):
    return Torchrun(folder, "two_ranks", 2)


@pytest.fixture(scope="module")
def three(folder, two):
    return Forked(folder, programs.three_ranks, 3)


def items(*shares):
    return [row for batches in shares for batch in batches for row in batch]


def indices(*shares):
    return [row[0] for row in items(*shares)]


def assert_no_draw_repeats(*shares):
    _, *columns = zip(*items(*shares), strict=True)
    *doubles, singles = columns
    assert all(len(set(column)) == len(column) for column in doubles)
    assert len(set(singles)) >= len(singles) - 1  # of 24 bits, so two may meet by chance


# ---- shares


@pytest.mark.parametrize(("name", "plan"), programs.SHARES)
def test_ranks_that_seed_differently_get_every_item_once(two, name, plan):
    first, second = zip(*two["shares", name, plan], strict=True)
    assert sorted(indices(*first)) == sorted(indices(*second)) == EVERYTHING
    assert sorted(len(items(share)) for share in first) == [14, 15]
    assert_no_draw_repeats(*first, *second)
    if name != "IterableDataset that divides itself":
        assert set(indices(first[0])) != set(indices(second[0]))


def test_two_ranks_load_the_samples_that_one_process_would(two, make_loader):
    seen = two["before resizing", "indices"]
    loader = make_loader(graph("indices", 2), seed=None)
    loader.load_state_dict(seen[0]["state"])
    for part in ("rest", "next"):
        assert set(items(rows(loader))) >= set(items(*(rank[part] for rank in seen))) != set()


def test_explain_says_when_nothing_shards_by_rank(two):
    for rank, (whole, sharded, batches) in enumerate(two["explanations"]):
        assert "2 ranks is up, but nothing shards by rank" in whole
        assert sorted(indices(batches)) == EVERYTHING
        assert f"share {rank} of 2" in sharded
        assert "nothing shards" not in sharded


def test_ranks_on_one_machine_split_its_cpus_and_memory(two):
    for (workers, budget), (all_workers, whole_budget) in two["resources"]:
        assert workers == max(1, all_workers // 2)
        assert 0.35 < budget / whole_budget < 0.7


def test_distributed_needs_a_process_group(make_loader):
    with pytest.raises(RuntimeError, match=r"init_process_group\(\)"):
        iter(make_loader(graph("indices"), distributed=True))


def test_a_stream_that_all_ranks_would_repeat_is_refused(two):
    for seen in two["errors"]:
        assert "all ranks would repeat them. Add .sharding_filter()" in seen["undivided stream"]


# ---- ending together


@pytest.mark.parametrize("known", [True, False], ids=["known length", "unknown length"])
@pytest.mark.parametrize("sizes", [(28, 36), (36, 28)], ids=["7 and 9", "9 and 7"])
def test_ranks_with_7_and_9_batches_stop_together(two, sizes, known):
    seen = two["uneven", sizes, known]
    assert seen[0]["weights"] == seen[1]["weights"] != [0, 0]
    for size, rank in zip(sizes, seen, strict=True):
        assert rank["steps"] == [7, 7]
        reports = [(epoch.complete, epoch.batches, epoch.dropped_batches) for epoch in rank["epochs"]]
        assert reports == [(True, 7, size // 4 - 7)] * 2


@pytest.mark.parametrize("sizes", [(28, 36), (36, 28)], ids=["7 and 9", "9 and 7"])
def test_len_is_the_shortest_ranks(two, sizes):
    assert [rank["length"] for rank in two["uneven", sizes, True]] == [7, 7]
    assert all(rank["length"].startswith("TypeError") for rank in two["uneven", sizes, False])


@pytest.mark.parametrize("known", [True, False], ids=["known length", "unknown length"])
def test_without_even_ranks_nothing_is_dropped(two, known):
    for steps, rank in zip((7, 9), two["uneven, all kept", known], strict=True):
        assert rank["steps"] == [steps, steps]
        assert [epoch.dropped_batches for epoch in rank["epochs"]] == [0, 0]
        assert rank["length"] == steps or not known


def test_len_is_the_number_of_batches_that_come(two):
    for first, second in zip(*two["lengths"], strict=True):
        assert (first[3], second[3]) == (first[4], second[4]), first[:3]
        assert first[3] == second[3] or not first[1]


def test_what_is_dropped_is_reported_to_a_loop_that_counts_its_steps(two):
    assert [(epoch.batches, epoch.dropped_batches) for epoch in two["counted_steps"]] == [(2, 1), (2, 0)]


def test_with_a_known_length_no_batch_waits_for_another_rank(two):
    assert sorted(indices(*two["one_rank_at_a_time"])) == EVERYTHING


def test_with_an_unknown_length_one_ranks_error_reaches_all(two):
    first, second = (seen["one rank fails"] for seen in two["errors"])
    assert "failed on another rank" in first
    assert second.startswith("KeyError")


# ---- after torchdata's DistributedReadingService


@pytest.mark.parametrize(
    "key",
    [
        *(("chained", *case) for case in programs.CHAINED),
        "chained and distributed",
        "chained in torchdata's loader",
    ],
    ids=str,
)
def test_after_the_distributed_service_nothing_is_sharded_twice(two, key):
    first, second = zip(*two[key], strict=True)
    for shares in (first, second):
        assert [len(share) for share in shares] == [COUNT // 2] * 2
        assert len(set(indices(*shares))) == COUNT - 1
    assert set(indices(first[0])) != set(indices(second[0]))
    assert_no_draw_repeats(*first, *second)


# ---- resuming


@pytest.mark.parametrize("name", programs.RESUMED)
def test_one_ranks_state_resumes_all_at_every_step(two, name):
    if name.startswith("chained") and metadata.version("torchdata").startswith("0.6."):
        pytest.skip("this SequentialReadingService does not start a DistributedReadingService on restore")
    for actual, expected in two[name]:
        assert len(actual) >= 4
        assert actual == expected
    first, second = (expected[-1] for _, expected in two[name])
    for shares in zip(first, second, strict=True):
        assert len(set(indices(*shares))) == len(indices(*shares)) > 20


def test_a_state_that_one_rank_alone_has_loaded_is_refused(two):
    for seen in two["errors"]:
        assert "(rank 0: epoch 0, batch 1; rank 1: epoch 0, batch 0)" in seen["one rank resumes"]


def test_the_survivor_of_a_death_is_told_and_no_worker_stays(death):
    assert death.codes[1] == -signal.SIGKILL
    assert "lost contact with another rank" in death.results[0]["survivor"]
    for pids in death["processes"]:
        assert len(pids) > 3
        wait_until(lambda pids=pids: all(map(is_gone, pids)))


def test_a_restart_after_a_death_trains_the_same_model(two):
    for (rest, weights), (whole, expected) in zip(two["restarted"], two["never stopped"], strict=True):
        assert (len(whole), rest) == (15, whole[7:])
        assert weights == expected


@pytest.mark.parametrize("name", programs.RESIZED)
def test_two_ranks_resume_as_three_and_those_as_one(two, three, make_loader, name):
    used = [rank["used"] for rank in two["before resizing", name] + three[name]]
    assert sorted(indices(*used, *(rank["rest"] for rank in three[name]))) == EVERYTHING
    assert sorted(indices(*(rank["next"] for rank in three[name]))) == EVERYTHING
    loader = make_loader(graph(name, 2), seed=None)
    loader.load_state_dict(three[name][0]["state"])
    assert sorted(indices(*used, rows(loader))) == EVERYTHING


@pytest.mark.parametrize("saver", [0, 1])
@pytest.mark.parametrize("name", programs.RESIZED)
def test_two_ranks_resume_as_one(two, make_loader, name, saver):
    seen = two["before resizing", name]
    loader = make_loader(graph(name, 2), seed=None)
    loader.load_state_dict(seen[saver]["state"])
    assert sorted(indices(*(rank["used"] for rank in seen), rows(loader))) == EVERYTHING
    assert sorted(indices(rows(loader))) == EVERYTHING


@pytest.mark.parametrize("name", programs.RESIZED)
def test_one_process_resumes_as_two_ranks(two, name):
    (used, first), (_, second) = two["grown", name]
    assert sorted(indices(used, first, second)) == EVERYTHING


def test_three_ranks_end_a_resumed_epoch_together(three):
    assert [len(rank["used"] + rank["rest"]) for rank in three["even"]] == [3, 3, 3]


def test_replicas_refuse_another_world_size_in_mid_epoch(three):
    for error in three["replicas"]:
        assert "world size=2, and this loader has world size=3" in error


# ---- torchdata_ext.DataLoader


@pytest.mark.parametrize("persistent", [False, True])
def test_a_distributed_sampler_divides_the_items_and_rank_0s_state_resumes_all(two, persistent):
    seen = two["sampled", persistent]
    for rank, results in enumerate(seen):
        sampler = torch.utils.data.DistributedSampler(programs.Samples(), 2, rank, seed=3)
        for number, batches in enumerate(results["epochs"]):
            sampler.set_epoch(number)
            assert indices(batches) == list(sampler)
        actual, expected = results["resumed"]
        assert actual == expected
    assert_no_draw_repeats(*seen[0]["epochs"], *seen[1]["epochs"])


def test_a_sampler_refuses_another_world_size_in_mid_epoch(two):
    loader = DataLoader(programs.Samples(), 4)
    loader.load_state_dict(two["sampled", False][0]["state"])
    with pytest.raises(ValueError, match=r"world size=2.*world size=1"):
        list(loader)


# ---- exit


def test_ranks_exit_cleanly_with_loaders_still_running(two, three):
    assert three.codes == [0, 0, 0]
    assert two.code == 0, two.log
    assert len(two.errors) == len(two.results)
    # Torch's C++ code logs with a prefix such as "[W1225 06:00:00.000 socket.cpp:200]".
    lines = [line for text in two.errors for line in text.splitlines()]
    assert [line for line in lines if not line.startswith("[W") or "socket.cpp" not in line] == []
    for pids in two["left running"]:
        wait_until(lambda pids=pids: all(map(is_gone, pids)))
