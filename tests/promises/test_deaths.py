"""In every set-up, a worker's death changes no batch, or ends in an error that says why."""

import multiprocessing
import re

import pytest
from mishaps import At, die, kill, notices, until_error
from setups import COUNT, EACH_PLAN_WITH_WORKERS, ONE_OF_EACH_PLAN, WITH_WORKERS, content, each_setup, items
from support import DieOnce

from torchdata_ext import WorkerError
from torchdata_ext._engine.coordinator import supervisor

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")


class Deaths:
    """Kills the first process that meets each item for which `arm` was called."""

    def __init__(self, folder):
        self.folder = folder

    def arm(self, *victims):
        for victim in victims:
            (self.folder / f"armed-{victim}").touch()

    def __call__(self, item):
        try:
            (self.folder / f"armed-{item}").unlink()
        except FileNotFoundError:
            return
        die()


@WITH_WORKERS
def test_a_death_in_any_epoch_changes_no_batch_and_gives_one_warning(setup, tmp_path):
    # A successor that is let go after one batch must not get as far as the second victim.
    loader = setup.loader(deaths := Deaths(tmp_path), prefetch_batches=4)
    first_and_middle = [setup.item_in(0, place=0), setup.item_in(7)]
    last = [setup.item_in(-1, epoch=1, place=-1)]
    for victims, expected in zip([first_and_middle, last, []], setup.unbroken(), strict=True):
        deaths.arm(*victims)
        with notices() as said:
            assert content(loader) == expected
        assert len(said) == loader.stats().epochs[-1].restarts == len(victims)
        for text in said:
            assert re.match(r"Worker \d \(pid \d+\) was killed by SIGKILL", text)
            assert ("starts afresh" in text) == (setup.plan != "pooled")


@EACH_PLAN_WITH_WORKERS
@pytest.mark.parametrize("steps", [0, 3], ids=["as soon as they exist", "in mid-epoch"])
def test_all_workers_may_be_killed_at_once(setup, steps):
    loader = setup.loader(prefetch_batches=2)
    batches = iter(loader)
    first = [next(batches) for _ in range(steps)]
    kill(*loader.stats().worker_pids)
    assert content([*first, *batches]) == setup.unbroken()[0]
    assert loader.stats().restarts == 2


@each_setup(lambda setup: setup.keeps_workers, [*ONE_OF_EACH_PLAN, "persistent", "shards"])
def test_a_death_between_epochs_changes_no_batch(setup):
    loader = setup.loader()
    with notices() as said:
        found = [content(loader)]
        kill(loader.stats().worker_pids[0])
        found += [content(loader), content(loader)]
    assert found == setup.unbroken() and len(said) == 1


@EACH_PLAN_WITH_WORKERS
def test_an_item_that_kills_every_worker_ends_the_epoch_after_the_batches_before_it(setup):
    before, text = until_error(setup.loader(At(setup.item_in(3), die)), WorkerError)
    assert content(before) == setup.unbroken()[0][: len(before) if "concurrency" in setup.options else 3]
    # Of samples that load at once, none can be blamed.
    assert (
        "SIGKILL" in text and ("max_restarts=3" if "concurrency" in setup.options else "killed two") in text
    )


@EACH_PLAN_WITH_WORKERS
def test_past_max_restarts_a_death_is_an_error_and_the_next_epoch_is_whole(setup, tmp_path):
    loader = setup.loader(DieOnce(tmp_path, {victim := setup.item_in(1)}), max_restarts=0)
    before, text = until_error(loader, WorkerError)
    assert "death 1 of this epoch, and max_restarts=0" in text
    assert content(before) == setup.unbroken()[0][: len(before)] and victim not in items(content(before))
    assert not setup.is_ours or sorted(items(content(loader))) == list(range(COUNT))


@each_setup(lambda setup: setup.has_workers and setup.is_ours, [*ONE_OF_EACH_PLAN, "installed"])
def test_a_death_while_holding_a_lock_is_an_error_that_shows_who_waits(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_STALL_S", 0.5)
    monkeypatch.setattr(supervisor, "_STALL_BATCHES", 1)
    lock, dies = multiprocessing.Lock(), DieOnce(tmp_path, {setup.item_in(2)})

    def hold(index):
        with lock:
            dies(index)

    loader = setup.loader(hold)
    before, text = until_error(loader, WorkerError)
    assert content(before) == setup.unbroken()[0][: len(before)]
    assert "probably held a lock" in text and "in hold" in text
    lock.release()
    assert sorted(items(content(loader))) == list(range(COUNT))
