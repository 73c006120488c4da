"""A worker that pauses in its first batch still gives the unpaced batches, whatever happens meanwhile."""

import os
import signal
import time
from itertools import islice

import numpy as np
import pytest
import torch
from mishaps import notices
from support import assert_same, seeded

from torchdata_ext import DataLoader
from torchdata_ext._plan.lanes import pacer

BATCH, LENGTH = 4, 4 * 36


class Rows:
    def __init__(self, fails=(), dies_at=None, mark=None):
        self.fails, self.dies_at, self.mark = fails, dies_at, mark

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        time.sleep(0.0005)
        if index in self.fails:
            raise KeyError(index)
        if index == self.dies_at and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(4096, index), torch.rand(())


@pytest.fixture
def paced(monkeypatch):
    """Call a function without pacing and with it, and check that it gives the same."""

    def paced(run):
        trials, note_trial = [], pacer.LanePacer.note_trial
        with monkeypatch.context() as patch:
            patch.setattr(pacer, "_LEAST_LOAD_S", float("inf"))
            patch.setattr(pacer, "_LEAST_ROUNDS", float("inf"))
            expected = run()
        monkeypatch.setattr(pacer, "_LEAST_LOAD_S", 0.0005)
        monkeypatch.setattr(pacer, "_CHEAP_BYTES", 0)
        monkeypatch.setattr(pacer.LanePacer, "note_trial", lambda *told: trials.append(note_trial(*told)))
        assert_same(run(), expected)
        assert trials

    return paced


def loader_of(dataset, **arguments):
    return DataLoader(dataset, BATCH, num_workers=2, generator=seeded(), timeout=30, **arguments)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("fails", [(0, 5), (0, 1, 2), (4, 5, 6, 7)])
def test_samples_that_fail_around_the_pause(paced, on_error, fails):
    def run():
        with notices():
            return list(loader_of(Rows(fails), on_error=on_error))

    paced(run)


@pytest.mark.parametrize("dies_at", [5, 6, 9])
def test_a_death_before_or_after_the_pause(paced, tmp_path, dies_at):
    def run():
        (mark := tmp_path / "died").unlink(missing_ok=True)
        with notices():
            batches = list(loader_of(Rows(dies_at=dies_at, mark=mark)))
        assert mark.exists()
        return batches

    paced(run)


@pytest.mark.parametrize("taken", [0, 1])
def test_workers_that_stay_after_a_break_in_the_first_round(paced, taken):
    def run():
        loader = loader_of(Rows(), persistent_workers=True)
        return [*islice(loader, taken), *loader]

    paced(run)


def test_a_resume_from_the_first_round(paced):
    def run():
        first, second = loader_of(Rows(), shuffle=True), loader_of(Rows(), shuffle=True)
        head = next(batches := iter(first))
        second.load_state_dict(first.state_dict())
        del batches
        return [head, *second]

    paced(run)
