"""Each finding, on a pipeline that really has the fault; and the counts behind them."""

import mmap
import os
import resource
import sys
import time

import numpy as np
import pytest
from support import MIB, Filled, keep_all, numbers, same

from torchdata_ext import DataLoader, MemoryAwareReadingService, SharedList, from_dataset
from torchdata_ext._system import resources

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LEAKED = []


def slow(index):
    time.sleep(0.02)
    return index


def spin(index):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    return index


def leak(index):
    LEAKED.append(np.ones(4 * MIB, np.uint8))
    return index


class Tires:
    delay = 0.0

    def set_epoch(self, epoch):
        self.delay = 0.04 * epoch

    def __call__(self, index):
        time.sleep(self.delay)
        return index


def findings(loader, step_s=0.0, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_s)
    return {finding.cause: finding for finding in loader.diagnose()}


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_a_healthy_loader_gets_no_finding(make_loader, mode):
    pipe = from_dataset(range(40)).shuffle().sharding_filter().map(Filled(100_000)).batch(4).collate()
    loader = make_loader(pipe, mode=mode)
    assert findings(loader, step_s=0.05, epochs=2) == {}
    assert str(loader.reading_service.diagnose()) == "No findings."


def test_slow_loading_says_how_many_workers_would_suffice(make_loader):
    def diagnosed(workers):
        return findings(
            make_loader(numbers(80).sharding_filter().map(slow).batch(8), num_workers=workers), 0.04
        )

    (finding,) = diagnosed(1).values()
    assert finding.cause == "bottleneck" and "map(slow)" in str(finding)
    enough = int(finding.change.removeprefix("num_workers=").split()[0])
    assert 2 <= enough <= 10 and "bottleneck" not in diagnosed(2 * enough)


def test_busy_cores_are_named_for_the_drop_in_loader_too(monkeypatch):
    class Spins:
        def __len__(self):
            return 80

        def __getitem__(self, index):
            return spin(index)

    monkeypatch.setattr(resources, "cpu_share", lambda: 2)
    (finding,) = findings(DataLoader(Spins(), 8, num_workers=3)).values()
    assert "2 cores are used up" in finding.change and "Spins[index]" in finding.evidence


@pytest.mark.parametrize(
    ("limit", "change"),
    [({"memory_budget": "1.5MiB"}, "memory_budget"), ({"prefetch_batches": 1}, "prefetch_batches")],
)
def test_a_small_budget(make_loader, limit, change):
    pipe = numbers(24).sharding_filter().map(slow).map(Filled(MIB))
    (finding,) = findings(make_loader(pipe, num_workers=6, **limit)).values()
    assert finding.cause == "budget" and f"Raise {change}" in finding.change


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_an_expensive_step_before_the_sharding_point(make_loader, mode):
    pipe = numbers(36).map(slow).sharding_filter().map(same).batch(2)
    (finding,) = findings(make_loader(pipe, mode=mode, num_workers=3)).values()
    assert finding.cause == "serial" and "map(slow)" in finding.evidence


def test_a_later_epoch_that_is_slower(make_loader):
    found = findings(make_loader(numbers(40).sharding_filter().map(same).map(Tires()).batch(2)), epochs=2)
    assert found["slowdown"].summary == "Epoch 1 is slower than epoch 0, in map(Tires)."


@pytest.mark.filterwarnings("ignore:.*growing")
def test_a_worker_that_grows(make_loader):
    found = findings(make_loader(numbers(40).sharding_filter().map(leak), num_workers=1))
    assert "growth" in found and "copy-on-read" not in found


@LINUX
@pytest.mark.parametrize("container", [list, SharedList])
def test_metadata_that_is_copied_on_read(make_loader, container):
    records = container(f"{index:02000}" for index in range(40_000))
    pipe = from_dataset(records).shuffle().map(len).batch(1000)
    found = findings(make_loader(pipe, num_workers=1, multiprocessing_context="fork"))
    assert ("copy-on-read" in found) == (container is list) and "growth" not in found


@pytest.mark.parametrize("sharded_first", [True, False])
def test_a_shuffle_buffer_of_decoded_samples(make_loader, sharded_first):
    pipe = numbers(160)
    pipe = (pipe.sharding_filter() if sharded_first else pipe).map(Filled(MIB // 2)).shuffle(buffer_size=100)
    pipe = pipe if sharded_first else pipe.sharding_filter()
    assert "bounded_shuffle" in findings(make_loader(pipe.batch(4)))["shuffle-buffer"].change


@LINUX
def test_storage_and_the_page_cache(make_loader, tmp_path):
    path = tmp_path / "rows"
    with path.open("wb") as file:
        file.write(os.urandom(16 * MIB))
        file.flush()
        os.fsync(file.fileno())

    def read_cold(index):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with mmap.mmap(file.fileno(), MIB, access=mmap.ACCESS_READ, offset=index * MIB) as pages:
                pages.madvise(mmap.MADV_RANDOM)
                total = sum(pages[::4096])
        time.sleep(0.03)  # this machine's disk may be as quick as memory
        return total

    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    read_cold(0)
    if resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before < MIB // 1024:
        pytest.skip("the temporary folder is not on a disk")
    loader = make_loader(numbers(16).sharding_filter().map(read_cold), num_workers=1)
    assert findings(loader)["storage"].summary == "Storage is slow."
    assert "page cache" in findings(loader)["storage"].summary
    assert loader.reading_service.stats().epochs[1].major_faults > 1000


def test_swapping_from_recorded_readings(make_loader, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROC", tmp_path)
    loader = make_loader(numbers(4), num_workers=0)
    for pages, swapping in ((1_000_010, False), (1_090_000, True)):
        (tmp_path / "vmstat").write_text("pgpgout 7\npswpin 1000000\npswpout 3\n")
        for _ in loader:
            (tmp_path / "vmstat").write_text(f"pgpgout 9\npswpin {pages}\npswpout 3\n")
        assert any(finding.cause == "swap" for finding in loader.diagnose()) == swapping


def test_a_service_that_has_not_run_says_where_to_ask():
    with pytest.raises(RuntimeError, match=r"loader\.reading_service"):
        MemoryAwareReadingService(1).diagnose()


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
