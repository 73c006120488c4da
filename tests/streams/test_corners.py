"""Where a state meets reading ahead, tight budgets, `break`, copies and other ranks."""

import random
import threading

import pytest
import torch
from mishaps import notices
from torch.utils.data import IterableDataset, get_worker_info

from streams.sources import (
    Counting,
    Heavy,
    Restarting,
    Rows,
    loader_of,
    own_share,
    plain,
    resumed,
    rows_of,
    stopped,
)
from torchdata_ext import from_dataset
from torchdata_ext._epochs import ranks
from torchdata_ext._epochs.epochs import TrainerProgress
from torchdata_ext._state.epoch import Rank

MODULES_OWN = random.Random(0)


class Jitter:
    def __init__(self):
        self.rng = random.Random(1)

    def __call__(self, row):
        return 1000 * row + self.rng.randrange(1000)


def jitter_by_module(row):
    threading.Event().wait(0.0002)  # so that the shards' threads overlap
    return 1000 * row + MODULES_OWN.randrange(1000)


def five_crops(row):
    return [1000 * row + random.randrange(1000) for _ in range(5)]


@pytest.mark.parametrize("step", [lambda rows: rows.map(Jitter()), lambda rows: rows.flatmap(five_crops)])
def test_draws_before_a_prefetch_go_on_from_the_last_item_that_was_used(step):
    def load(state=None):
        loader = loader_of(step(from_dataset(range(200)).sharding_filter()).bounded_prefetch("1MiB"), 2)
        if state:
            loader.load_state_dict(state)
        return loader

    first, state = stopped(load(), 4)
    second, state = stopped(load(state), 8)
    assert first + second + plain(load(state)) == plain(load())


def test_shards_that_share_a_generator_do_not_draw_from_it_ahead():
    pipe = from_dataset(range(200)).sharding_filter().map(jitter_by_module).bounded_prefetch("1MiB")
    none, one, two = (plain(loader_of(pipe, workers, num_shards=2)) for workers in range(3))
    assert none == one == two


class WithClosures(IterableDataset):
    def __init__(self, handle):
        def shifted(row):
            nonlocal count
            count += 1
            return 1000 * count + 100 * self.shard + row + handle.closed

        self.shard, count, self.read = 0, 0, lambda row: shifted(row)

    def __iter__(self):
        self.shard = get_worker_info().id
        yield from map(self.read, own_share(4))


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_closure_sees_its_own_shards_copy_of_the_dataset(workers):
    with open(__file__) as handle:  # it cannot be copied, and need not be
        assert rows_of(loader_of(WithClosures(handle), workers, num_shards=2)) == [1000, 2002, 1101, 2103]


@pytest.mark.parametrize(("style", "name"), [(Rows, "passes"), (Counting, "loaded")])
def test_without_workers_a_checkpoint_has_what_the_caller_changed_after_the_epoch(style, name):
    first = loader_of(style())
    list(first)
    setattr(first.dataset, name, 7)
    assert resumed(loader_of(style()), first.state_dict()) == plain(first)


@pytest.mark.parametrize("steps", [1, 2])
def test_after_a_break_even_a_copy_that_has_given_no_batch_goes_on(steps):
    first, second = (loader_of(Rows(400), 2, persistent_workers=True) for _ in range(2))
    with notices() as texts:
        before, (_, state) = stopped(first, 20)[0], stopped(first, steps)
        assert not set(rows_of(before)) & set(rows_of(resumed(second, state)))
    assert not texts


@pytest.mark.parametrize("style", [Rows, Restarting])
def test_so_does_a_shard_that_was_resumed_but_not_read_before_a_break(make_loader, style):
    first, second = (
        make_loader(from_dataset(style()).batch(3), num_workers=0, num_shards=2) for _ in range(2)
    )
    before, state = stopped(first, 4)
    second.load_state_dict(state)
    with notices() as texts:
        next(iter(second))
        rows = rows_of(second)
    assert not texts and rows
    assert sorted(rows) == list(range(40)) if style is Restarting else not set(rows) & set(rows_of(before))


@pytest.mark.parametrize("in_mid_epoch", [True, False])
def test_a_rank_that_gets_another_ranks_sampler_refuses_it(monkeypatch, in_mid_epoch):
    first, second, third = (loader_of(range(40), sampler=Rows()) for _ in range(3))
    monkeypatch.setattr(ranks, "current", lambda: Rank(0, 2))
    list(first)
    state = stopped(first, 2)[1] if in_mid_epoch else first.state_dict()
    with notices() as texts:
        resumed(second, state)
    assert not texts
    monkeypatch.setattr(ranks, "current", lambda: Rank(1, 2))
    with pytest.raises(ValueError, match=r"sampler of rank 0.*exact_resume=False"):
        resumed(third, state)


def test_shards_that_were_not_dealt_do_not_resume_on_another_world_size(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ranks, "current", lambda: Rank(0, 2))
        _, state = stopped(loader_of(Restarting(), num_shards=2), 3)
    with pytest.raises(ValueError, match="each ran all the shards"):
        loader_of(Restarting(), num_shards=2).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replay_does_not_hide_that_a_dataset_has_refused_its_state(monkeypatch, workers):
    def refuse(self, state):
        raise KeyError("other files")

    first = loader_of(Heavy(600, lambda row: row), workers)
    batches = iter(first)
    for _ in range(20):
        next(batches)
    state = first._state_at(TrainerProgress(unused_batches=1))
    monkeypatch.setattr(Heavy, "load_state_dict", refuse)
    with pytest.raises(KeyError, match="other files"):
        resumed(loader_of(Heavy(600, lambda row: row), workers), state)


def test_a_closed_group_does_not_fall_back_on_the_models(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group = ranks.Ranks()
        assert group.least(3) == 3
        group.close()
        with pytest.raises(RuntimeError, match="closed"):
            group.least(3)
    finally:
        torch.distributed.destroy_process_group()


def test_seeding_again_after_a_resume_with_shards_repeats_the_epoch():
    first, second = (loader_of(Restarting(read=lambda _: random.random()), 2, num_shards=2) for _ in range(2))
    before, state = stopped(first, 3)
    expected = before + resumed(second, state)
    second.generator.manual_seed(0)
    assert plain(second) == expected
