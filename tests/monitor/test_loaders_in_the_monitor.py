"""What the monitor makes of this package's own buffers and processes."""

import json
import random
from pathlib import Path

import pytest
import torch
from support import MIB, Filled, in_forked_child
from toys import Samples

from torchdata_ext import DataLoader, MemoryMonitor
from torchdata_ext._engine import process_names
from torchdata_ext._system import shm

SAMPLE = MIB // 2


def in_buffers(monitor):
    snapshot = monitor.snapshot()
    return sum(process.shared for process in snapshot.processes) + snapshot.unmapped


def settles_at(monitor, expected):
    """A page walk is off if workers unmap buffers during it, as they do just after an epoch."""
    assert any(abs(found := in_buffers(monitor) - expected) < 2 * MIB for _ in range(50)), found


def loader_of(load, size=88, **arguments):
    return DataLoader(Samples(load, size), 4, num_workers=2, **arguments)


@pytest.mark.parametrize("old_kernel", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_batches_that_are_kept_and_never_read_are_counted(persistent, old_kernel, monkeypatch):
    if old_kernel:
        monkeypatch.setattr(shm, "_MADV_POPULATE_READ", -1)
    monitor, loader, kept = MemoryMonitor(), loader_of(Filled(SAMPLE), persistent_workers=persistent), []
    before = in_buffers(monitor)
    for epoch in (1, 2):
        kept += loader
        settles_at(monitor, before + epoch * 88 * SAMPLE)
    kept.clear()
    settles_at(monitor, before)


def test_only_the_fields_that_are_kept_are_counted():
    monitor, loader = MemoryMonitor(), loader_of(lambda _: (torch.ones(SAMPLE), torch.ones(SAMPLE // 4)), 24)
    before = in_buffers(monitor)
    kept = [small for _, small in loader]
    settles_at(monitor, before + 24 * SAMPLE)
    del kept


def test_batches_that_only_another_loaders_workers_still_hold_are_counted():
    monitor = MemoryMonitor()
    before, kept = in_buffers(monitor), list(loader_of(Filled(SAMPLE), 40))
    later = iter(DataLoader(range(100), num_workers=2))
    next(later), next(later)
    for _ in range(2):
        settles_at(monitor, before + 40 * SAMPLE)
        kept.clear()
    del later
    settles_at(monitor, before)


def test_each_loaders_workers_have_its_number_in_tables_plots_and_files(tmp_path):
    datasets = range(4), torch.utils.data.TensorDataset(torch.ones(4)), Samples()
    loaders = [DataLoader(dataset, num_workers=1, persistent_workers=True) for dataset in datasets]
    for loader in loaders:
        list(loader)
    with MemoryMonitor() as monitor:
        table = monitor.table()
    by_pid = {process.pid: process for process in monitor.history[-1].processes}
    workers = [by_pid[loader.stats().worker_pids[0]] for loader in loaders]
    assert [(one.job, one.loader - workers[0].loader) for one in workers] == [
        ("worker 0", n) for n in range(3)
    ]
    for one, dataset in zip(workers, datasets, strict=True):
        legend = f"Loader {one.loader}: {type(dataset).__name__}, first read at {__file__}:"
        assert all(
            f"loader {one.loader} worker 0" in text and legend in text
            for text in (table, table._repr_html_())
        )
    monitor.save(tmp_path / "m.json")
    saved = json.loads((tmp_path / "m.json").read_text())["snapshots"][-1]["processes"]
    assert {one["pid"]: one["loader"] for one in saved} == {pid: one.loader for pid, one in by_pid.items()}
    pytest.importorskip("matplotlib")
    labels = [text.get_text() for text in monitor.plot().axes[1].get_legend().get_texts()]
    assert len({label.partition(" ")[2] for label in labels}) == len(labels)


def test_any_job_and_number_fit_into_a_process_name():
    def check():
        rng = random.Random(0)
        for _ in range(200):
            job = rng.choice(["head", "fork server", f"worker {rng.randrange(4096) >> rng.randrange(12)}"])
            process_names.take(job, loader := rng.choice([1, 2, 10, 999, 99_999, 10**9]))
            found = process_names.duty_in(Path("/proc/self/comm").read_text().strip())
            assert found == (job, loader if loader < 10**9 else None)

    in_forked_child(check)
