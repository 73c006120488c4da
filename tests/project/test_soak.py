"""A very short soak passes, and the soak notices what it is meant to."""

import os
import re
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # benchmarks/ is not installed

from benchmarks.__main__ import main
from benchmarks.soak import cases, run
from benchmarks.soak.processes import Levels


@pytest.mark.filterwarnings("ignore:.*It is replaced")
def test_a_soak_of_a_few_plans(monkeypatch):
    plans = "lanes", "pooled", "replicas", "stream with state"
    monkeypatch.setattr(run, "CASES", [cases.Case(plan, 2) for plan in plans])
    soak = run.Soak(epochs=8, kills=3, seed=0, method="fork")
    assert re.match(r"\d+ epochs and 3 kills", soak.run()[0])
    assert all(soak.counts[f"epochs {plan}"] for plan in plans) and soak.counts["resumes"]


@pytest.mark.slow
def test_the_command_soaks_every_plan(capsys):
    assert main(["soak", "--epochs", str(len(cases.CASES) + 4), "--kills", "8"]) == 0
    report = capsys.readouterr().out
    assert re.search(r"\d+ epochs and 8 kills", report)
    assert all(f"epochs {plan}:" in report for plan in cases.PLANS) and "resumes:" in report


@pytest.fixture(scope="module")
def quiet():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "CASES", cases.CASES[:1])
        return run.Soak(epochs=1, kills=0, seed=0, method="fork")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batches: batches[:-1],
        lambda batches: [*batches, batches[-1]],
        lambda batches: [{**batch, "data": batch["data"] + 1} for batch in batches],
    ],
    ids=["lost", "repeated", "wrong"],
)
def test_it_notices_a_bad_batch(quiet, spoil):
    with cases.CASES[0].loader(0) as loader:
        loader.seed(0)
        batches, right = list(loader), quiet._right[cases.CASES[0]][0].batches
    quiet._check(batches, right, "as loaded")
    with pytest.raises(run.SoakFailed, match="expected"):
        quiet._check(spoil(batches), right, "spoilt")


def test_it_notices_a_descriptor_that_is_left():
    start = Levels.read()
    with open(os.devnull):
        assert Levels.read().exceeds(start)
