"""The counts in ``stats()``, and the forms that the reports take for a notebook or a logger."""

import csv
import dataclasses
import io
import json
import pickle
import sys
import time
from xml.etree import ElementTree

import numpy as np
import pytest
from support import MIB, Filled, keep_all, numbers

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService
from torchdata_ext._state.failures import SampleFailure

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
NAME = '=<script>$x$ & "y"</script>\x1b'
SHOWN = NAME.replace("\x1b", "?")


def slow(index):
    time.sleep(0.02)
    return index


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("plan", ["pooled", "head", "replicas"])
def test_probes_are_summed_over_workers(make_loader, workers, plan):
    pipe = numbers(12).filter(keep_all) if plan == "head" else numbers(12)
    pipe = pipe.probe("source").sharding_filter().map(slow).map(lambda _: np.zeros(MIB, np.uint8))
    pipe = pipe.probe("samples").batch(2).collate().probe("batches")
    loader = make_loader(pipe, num_workers=workers, mode="replicas" if plan == "replicas" else "pooled")
    assert [sum(map(len, loader)) for _ in range(2)] == [12, 12]
    for epoch in loader.reading_service.stats().epochs:
        source, samples, batches = (epoch.probes[name] for name in ("source", "samples", "batches"))
        assert source.items == 12 * (max(1, workers) if plan == "replicas" else 1)
        assert (samples.items, batches.items) == (12, 6)
        assert samples.bytes // MIB == batches.bytes // MIB == 12
        assert min(samples.seconds, batches.seconds, epoch.stage_seconds["map(slow)"]) >= 12 * 0.02
        assert 0 < epoch.worker_busy <= 1


def test_a_probe_works_without_a_service():
    probe = numbers(3).map(slow).probe("loaded")
    assert list(probe) == [0, 1, 2] and probe.stats().items == 3 and probe.stats().seconds >= 0.06
    with pytest.raises(TypeError, match="name=5"):
        numbers(3).probe(5)


@LINUX
def test_an_epoch_reports_its_memory_and_faults(make_loader):
    pipe = numbers(40).sharding_filter().map(Filled(MIB)).batch(10).collate()
    loader = make_loader(pipe, mode="replicas")
    assert sum(1 for _ in loader) == 4
    (epoch,) = loader.reading_service.stats().epochs
    assert epoch.peak_memory >= epoch.peak_bytes_in_flight + 20 * MIB and epoch.released_memory >= 20 * MIB
    assert epoch.minor_faults > 20 and epoch.longest_wait_seconds <= epoch.wait_seconds <= epoch.seconds


# ---- for a notebook and a logger


def named(index):
    return slow(index)


named.__name__ = NAME


@pytest.fixture(scope="module", params=["DataLoader", "DataLoader2"])
def used(request):
    pipe = numbers(8).sharding_filter().map(named).probe(NAME)
    service = MemoryAwareReadingService(0)
    loader = (
        DataLoader2(pipe, None, service)
        if request.param == "DataLoader2"
        else DataLoader(pipe, None, mode="auto")
    )
    assert [list(loader), list(loader)] == [list(range(8))] * 2
    return loader


def tables(shown):
    """The cells of each table. Text that had become markup would be missing, or would not parse."""
    page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    assert all("mathjax_ignore" in each.get("class") for each in page.iter() if "$" in (each.text or ""))
    return [[[cell.text or "" for cell in row] for row in table.iter("tr")] for table in page.iter("table")]


def test_the_reports_show_as_tables_in_which_a_users_text_stays_text(used):
    epochs, stages, probes = tables(used.stats())
    assert [row[:2] for row in epochs] == [["Epoch", "Batches"], ["0", "8"], ["1", "8"]]
    assert f"map({SHOWN})" in [row[0] for row in stages] and probes[1][:2] == [SHOWN, "8"]

    failed = dataclasses.replace(used.stats().epochs[0], failures=(SampleFailure(NAME, "map(f)", NAME),))
    fields, *_, failures = tables(failed)
    assert ["batches", "8"] in fields and failures[1] == [SHOWN, "map(f)", SHOWN]

    ((_, *plan),) = tables(used.explain())
    assert plan[0][0] == "Plan" and any(f"map({SHOWN})" in what.split("\n") for _, what in plan)

    finding, *_ = used.diagnose()
    assert tables(used.diagnose())[0][:2] == tables(finding)[0]
    cause, _, evidence, change = tables(finding)[0][1]
    assert (cause, change) == ("bottleneck", finding.change) and SHOWN in evidence


def test_a_long_line_of_a_plan_is_one_cell_and_a_long_history_shows_its_end(make_loader):
    loader = make_loader(numbers(2).sharding_filter(), mode="replicas", memory_budget="1MiB")
    ((_, *plan),) = tables(loader.explain())
    assert any(what.startswith("Each worker also") and what.endswith("of workers.") for _, what in plan)
    assert plan[-1] == ["Between epochs", "release."] and tables(loader.stats())[0][1:] == []
    loader = DataLoader(range(1))
    assert sum(len(list(loader)) for _ in range(25)) == 25
    assert [row[0] for row in tables(loader.stats())[0][1:]] == list(map(str, range(5, 25)))
    assert "last 20 of 25" in loader.stats()._repr_html_()
    assert "No findings." in type(loader.diagnose())()._repr_html_()


def test_the_reports_are_still_a_text_a_tuple_and_a_record(used):
    text, found, stats = used.explain(), used.diagnose(), used.stats()
    assert isinstance(text, str) and repr(text) == repr(str(text)) and json.loads(json.dumps(text)) == text
    assert b"torchdata_ext" not in pickle.dumps(text) and pickle.loads(pickle.dumps(text)) == text
    assert isinstance(found, tuple) and pickle.loads(pickle.dumps((found, stats))) == (found, stats)
    assert dataclasses.asdict(stats)["epochs"][1]["batches"] == 8


def test_a_row_gives_flat_numbers_under_the_same_keys_in_each_epoch(used):
    rows = used.stats().epochs
    first, second = (row.metrics() for row in rows)
    assert list(first) == list(second) and {type(value) for value in second.values()} == {int, float}
    assert (second["epoch"], second["complete"], second[f"probes/{SHOWN}/items"]) == (1, 1, 8)
    assert second[f"stage_seconds/map({SHOWN})"] == rows[1].stage_seconds[f"map({NAME})"]
    writer = csv.DictWriter(file := io.StringIO(), first)
    writer.writeheader()
    writer.writerows([first, second])
    header, _, last = csv.reader(file.getvalue().splitlines())
    assert all(name[0].isalpha() for name in header) and list(map(float, last)) == list(second.values())


@pytest.mark.parametrize("method", ["stats", "explain", "diagnose"])
def test_a_data_loader2_without_our_service_says_what_it_needs(method):
    with pytest.raises(TypeError, match=rf"{method}\(\) needs reading_service=MemoryAwareReadingService"):
        getattr(DataLoader2(numbers(2)), method)()
