"""A history that each version saved in both formats. A later release may add fields, and change none."""

import csv
import json
from pathlib import Path

import pytest

from torchdata_ext.monitor import _formats
from torchdata_ext.monitor._history import History
from torchdata_ext.monitor._records import Mark, MemorySnapshot, ProcessMemory

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def fields_of(old, new):
    """`new` without the fields that `old` lacks, all the way down."""
    if isinstance(old, dict):
        return {name: fields_of(old[name], new[name]) for name in old}
    if isinstance(old, list):
        return [fields_of(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.fixture(params=[1, 2])
def stored(request):
    return FIXTURES / f"history_v{request.param}.json"


@pytest.fixture
def history(stored):
    document = read_json(stored)
    history = History(document["pid"])
    history.started = document["started"]
    for fields in document["snapshots"]:
        processes = tuple(ProcessMemory(**process) for process in fields.pop("processes"))
        history.add(MemorySnapshot(processes=processes, **fields))
    history.marks.extend(Mark(**fields) for fields in document["marks"])
    return history


def test_a_stored_history_opens_and_is_saved_as_the_same_json(stored, history, tmp_path):
    _formats.write_json(history, tmp_path / "history.json")
    old = read_json(stored)
    assert len(old["snapshots"]) >= 3 and len(old["marks"]) == 2
    assert fields_of(old, read_json(tmp_path / "history.json")) == {**old, "version": 2}


def test_a_stored_history_is_saved_with_the_same_csv_columns_first(stored, history, tmp_path):
    _formats.write_csv(history, tmp_path / "history.csv")
    old = read_csv(stored.with_suffix(".csv"))
    assert [row[: len(old[0])] for row in read_csv(tmp_path / "history.csv")] == old
