"""A very short soak passes, and the soak notices what it is meant to."""

import os
import re
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # benchmarks/ is not installed

from benchmarks import soak


def test_a_short_soak(capsys):
    assert soak.main(["--epochs", "12", "--kills", "8"]) == 0
    report = capsys.readouterr().out
    assert re.match(r"\d+ epochs and 8 kills", report)
    assert all(f"epochs {plan}:" in report for plan in soak.PLANS)


@pytest.fixture(scope="module")
def quiet():
    return soak.Soak(epochs=1, kills=0, seed=0, method="fork")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batches: batches[:-1],
        lambda batches: [*batches, batches[-1]],
        lambda batches: [{**batch, "data": batch["data"] + 1} for batch in batches],
    ],
    ids=["lost", "repeated", "wrong"],
)
def test_it_notices_a_bad_batch(quiet, make_loader, spoil):
    graph = soak.GRAPHS[0]
    batches, right = list(make_loader(graph.build(), num_workers=0)), quiet._right[graph][0]
    quiet._check(batches, right, "as loaded")
    with pytest.raises(soak.SoakFailed, match="expected"):
        quiet._check(spoil(batches), right, "spoilt")


def test_it_notices_a_descriptor_that_is_left():
    start = soak.Levels.read()
    with open(os.devnull):
        assert soak.Levels.read().exceeds(start)
