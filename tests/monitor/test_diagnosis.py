"""Each finding, on a pipeline that really has the fault. Its advice is then followed, and it must go."""

import functools
import random
import re
import sys
import time

import numpy as np
import pytest
import torch
from diagnosed import Items, findings, goes_with_the_advised_number
from support import MIB, READS_STACKS, Filled, numbers, same

from torchdata_ext import (
    CachedDataset,
    DataLoader,
    MemoryAwareReadingService,
    SharedList,
    from_dataset,
    install,
)
from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._report.stats import Counters, Usage
from torchdata_ext._samples.meter import Reading
from torchdata_ext._state.failures import SampleFailure
from torchdata_ext._system import resources
from torchdata_ext.monitor._diagnosis import diagnose

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def slow(index):
    time.sleep(0.02)
    return index


class Stream(torch.utils.data.IterableDataset):
    """Each worker gives the items that `share(id, count)` names."""

    def __init__(self, share):
        self.share = share

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        yield from self.share(*((info.id, info.num_workers) if info else (0, 1)))


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_a_healthy_loader_gets_no_finding(make_loader, mode):
    pipe = from_dataset(range(40)).shuffle().sharding_filter().map(Filled(100_000)).batch(4).collate()
    loader = make_loader(pipe, mode=mode)
    assert findings(loader, step_s=0.05, epochs=2) == {}
    assert str(loader.reading_service.diagnose()) == "No findings."


def test_a_service_that_has_not_run_says_where_to_ask():
    with pytest.raises(RuntimeError, match=r"loader\.reading_service"):
        MemoryAwareReadingService(1).diagnose()


# ---- the step waits


@pytest.mark.parametrize("front", ["service", "no workers", "stream"])
def test_loading_that_waits_gets_enough_workers(make_loader, front):
    def diagnosed(workers):
        if front == "service":
            loader = make_loader(numbers(24).sharding_filter().map(slow).batch(4), num_workers=workers)
        else:
            stream = Stream(lambda own, count: map(slow, range(own, 24, count)))
            loader = DataLoader(stream if front == "stream" else Items(24, slow), 4, num_workers=workers)
        return findings(loader, 0.04)

    found = diagnosed(int(front == "service"))
    finding = found["bottleneck"]
    assert "mostly waits" in finding.summary and "cache" not in finding.change
    assert (
        ("get_worker_info()" in finding.change)
        == ("concurrency" not in finding.change)
        == (front == "stream")
    )
    assert goes_with_the_advised_number(found, "bottleneck", diagnosed)


@pytest.mark.parametrize("front", ["service", "replicas", "no workers", "pipe"])
def test_loading_that_waits_gets_enough_concurrency(make_loader, front):
    def diagnosed(concurrency):
        pipe = numbers(48).sharding_filter().map(slow)
        if front in ("service", "replicas"):
            mode = "auto" if front == "service" else front
            return findings(
                make_loader(pipe.batch(4), num_workers=1, mode=mode, concurrency=concurrency), 0.04
            )
        mode = "auto" if front == "pipe" else None  # by default the caller's own pipes run, untimed
        return findings(
            DataLoader(pipe if front == "pipe" else Items(48, slow), 4, mode=mode, concurrency=concurrency),
            0.04,
        )

    found = diagnosed(None)
    assert "rng()" in found["bottleneck"].change
    assert goes_with_the_advised_number(found, "bottleneck", diagnosed, "concurrency")


def test_a_concurrency_that_is_too_low_is_raised():
    def diagnosed(concurrency):
        return findings(DataLoader(Items(96, slow), 8, concurrency=concurrency), 0.04)

    found = diagnosed(2)
    assert found["bottleneck"].change.startswith("Raise concurrency to")
    assert goes_with_the_advised_number(found, "bottleneck", diagnosed, "concurrency")


def test_a_count_that_finds_itself_is_not_told_a_number():
    assert advice_for(auto_workers=True).startswith("num_workers='auto' has used 1 ")


@pytest.mark.parametrize("front", ["DataLoader", "service"])
def test_more_workers_than_shards_come_with_more_shards(make_loader, front):
    def diagnosed(workers, shards=None):
        stream = Stream(lambda own, count: map(slow, range(own, 24, count)))
        options = {"num_workers": workers, "num_shards": shards or workers}
        if front == "service":
            return findings(make_loader(from_dataset(stream).batch(4), **options), 0.04)
        return findings(DataLoader(stream, 4, **options), 0.04)

    found = diagnosed(4, shards=1)
    change = found["bottleneck"].change
    workers = re.search(r"num_workers(?:=| to )(\d+)", change)[1]
    assert f"raise num_shards from 1 to {workers}," in change and "get_worker_info" not in change
    assert goes_with_the_advised_number(found, "bottleneck", diagnosed)


def advice_for(waited_s=6.0, **traits):
    """The advice after an epoch of 9 s, for all of which its one worker was blocked."""
    used = Usage(Reading({}, (), {}, (0, 0)), busy_s=9.0)
    counters = Counters(0, 1, batches=9, wait_seconds=waited_s, last_batch_seconds=9.0, parts={0: used})
    return diagnose([counters], LoaderTraits(mode="replicas", **traits))[0].change


def test_shards_that_suffice_are_left_alone_and_more_are_counted_for_all_ranks():
    assert "num_workers=4 " in advice_for(num_shards=4) and "num_shards" not in advice_for(num_shards=4)
    assert "num_shards from 4 to 8," in advice_for(num_shards=4, shard_ranks=2)


def test_a_loop_without_a_step_is_not_told_to_start_hundreds_of_workers(monkeypatch):
    monkeypatch.setattr(resources, "cpu_share", lambda: 16)
    assert advice_for(waited_s=8.99).startswith("Raise num_workers to 32,")


def decode(index):
    total = 0
    for number in range(500_000):
        total += number
    return index


def augment(index):
    return index + random.random()


def decode_and_augment(index):
    return augment(decode(index))


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr(resources, "cpu_share", lambda: 1)


@READS_STACKS
def test_a_plain_dataset_that_computes_is_told_to_do_that_once(one_core, tmp_path):
    finding = findings(DataLoader(Items(24, decode_and_augment), 4, num_workers=1))["bottleneck"]
    assert "the 1 core, so more workers" in finding.change and finding.summary.endswith("computes in decode.")
    assert "CachedDataset(dataset, max_bytes=..., folder=...)" in finding.change
    decoded = CachedDataset(Items(24, decode), max_bytes="1MiB", folder=tmp_path / "cache")
    loader = DataLoader(Items(24, lambda index: augment(decoded[index])), 4, num_workers=1)
    list(loader)
    assert "bottleneck" not in findings(loader, 0.03)


@pytest.mark.parametrize("front", ["DataLoader", "service"])
@READS_STACKS
def test_a_stream_that_computes_is_not_told_that_collation_is_slow(one_core, make_loader, front):
    def diagnosed(rows, step_s=0.0):
        stream = Stream(lambda own, count: rows)
        if front == "service":
            pipe = from_dataset(stream).map(same).batch(4).collate()
            return findings(make_loader(pipe, num_workers=1, mode="replicas"), step_s)
        return findings(DataLoader(stream, 4, num_workers=1), step_s)

    finding = diagnosed(map(decode, range(16)))["bottleneck"]
    assert finding.summary.endswith("computes in decode.") and "collate" not in str(finding)
    assert "once before training" in finding.change
    assert "bottleneck" not in diagnosed(list(range(16)), 0.03)


@pytest.mark.parametrize("maps", [[decode_and_augment], [augment, decode], [decode, augment]])
def test_a_cache_is_advised_for_a_first_map_and_with_what_that_declares(one_core, make_loader, maps):
    source = from_dataset(range(20)).shuffle().sharding_filter()
    pipe = functools.reduce(lambda pipe, fn: pipe.map(fn), maps, source)
    change = findings(make_loader(pipe.batch(2), num_workers=1))["bottleneck"].change
    if maps[0] is augment:
        assert "cached_map" not in change and "random must still run" in change
        return
    assert f".cached_map({maps[0].__name__}, max_bytes=...)" in change and "with no random draw" in change
    loader = make_loader(source.cached_map(decode, max_bytes="1MiB").map(augment).batch(4), num_workers=1)
    assert sorted(map(sorted, loader)) != sorted(map(sorted, loader))
    assert "bottleneck" not in findings(loader, 0.03)


def test_workers_with_uneven_shares_are_not_told_to_be_more():
    def diagnosed(share):
        stream = Stream(lambda own, count: map(slow, share(own, count)))
        return findings(DataLoader(stream, 4, num_workers=4), 0.04)

    change = diagnosed(lambda own, count: range(0 if own else 32))["idle-workers"].change
    assert "num_workers" not in change and "share of about the same cost" in change
    assert "idle-workers" not in diagnosed(lambda own, count: range(own, 32, count))


def test_a_small_budget(make_loader):
    pipe = numbers(24).sharding_filter().map(slow).map(Filled(MIB))
    change = findings(make_loader(pipe, num_workers=4, memory_budget="1.5MiB"))["budget"].change
    budget = re.match(r"Raise memory_budget to ([\d.]+ MiB)", change)[1]
    assert "budget" not in findings(make_loader(pipe, num_workers=4, memory_budget=budget), 0.03)


def test_a_small_depth_is_named_by_the_argument_that_set_it(make_loader):
    pipe = numbers(16).sharding_filter().map(slow)
    change = findings(make_loader(pipe, num_workers=4, prefetch_batches=1))["budget"].change
    assert "Raise prefetch_batches" in change and "budget" not in findings(make_loader(pipe, num_workers=4))

    def diagnosed(factor):  # one sample in four is slow, and the others wait behind it
        dataset = Items(32, lambda index: index if index % 4 else time.sleep(0.15) or index)
        return findings(DataLoader(dataset, num_workers=4, prefetch_factor=factor))

    assert diagnosed(1)["budget"].change.startswith("Raise prefetch_factor") and "budget" not in diagnosed(
        None
    )


@pytest.mark.parametrize(("mode", "where"), [("pooled", "map"), ("replicas", "map"), ("pooled", "source")])
def test_an_expensive_step_before_the_sharding_point(make_loader, mode, where):
    def diagnosed(pipe):
        return findings(make_loader(pipe.batch(2), mode=mode, num_workers=3))

    pipe = numbers(24).map(slow) if where == "map" else numbers(24).filter(lambda index: slow(index) >= 0)
    finding = diagnosed(pipe.sharding_filter().map(same))["serial"]
    assert (
        ("map(slow)" in finding.evidence) == ("Put .sharding_filter()" in finding.change) == (where == "map")
    )
    assert "serial" not in diagnosed(numbers(24).sharding_filter().map(slow))


class Tires:
    calls = 0

    def __call__(self, index):
        self.calls += 1
        time.sleep(0.06 if self.calls <= 6 else 0.18)
        return index


@pytest.mark.parametrize("front", ["service", "torch"])
def test_a_later_epoch_that_is_slower(make_loader, front):
    def diagnosed(**options):
        if front == "service":
            loader = make_loader(numbers(6).sharding_filter().map(Tires()), num_workers=1, **options)
        else:
            loader = DataLoader(
                Items(6, Tires()), num_workers=1, mode="torch", **{"persistent_workers": True, **options}
            )
        try:
            return findings(loader, epochs=2)
        finally:
            loader.shutdown()

    finding = diagnosed()["slowdown"]
    assert finding.summary.startswith("Epoch 1 is slower than epoch 0, in ")
    assert ("map(Tires)" if front == "service" else "Items[index]") in finding.summary
    fix = {"between_epochs": "restart"} if front == "service" else {"persistent_workers": False}
    assert all(f"{name}={value!r}" in finding.change for name, value in fix.items())
    assert "slowdown" not in diagnosed(**fix)


def test_a_stream_that_is_slower_in_a_later_epoch():
    def diagnosed(persistent):
        tires = Tires()
        stream = Stream(lambda own, count: map(tires, range(6)))
        return findings(DataLoader(stream, num_workers=1, persistent_workers=persistent), epochs=2)

    finding = diagnosed(True)["slowdown"]
    assert finding.summary.endswith("in reading the stream.") and "persistent_workers" in finding.change
    assert "slowdown" not in diagnosed(False)


# ---- the first batch waits


def start_slowly(first, *_):
    time.sleep(0.6)
    return first


@pytest.mark.parametrize("how", ["by default", "told to restart", "service"])
def test_workers_that_start_slowly_should_stay(make_loader, how):
    def diagnosed(epochs, **options):
        if how == "service":
            loader = make_loader(numbers(8).sharding_filter(), worker_init_fn=start_slowly, **options)
        else:
            loader = DataLoader(range(8), num_workers=2, worker_init_fn=start_slowly, **options)
        return findings(loader, 0.01, epochs)

    finding = diagnosed(1, **{} if how == "by default" else {"between_epochs": "restart"})["slow-start"]
    assert "persistent_workers" in finding.change and "If the wait stays" not in finding.change
    assert ("leave out between_epochs" in finding.change) == (how == "told to restart")
    fix = {"between_epochs": "release"} if how == "service" else {"persistent_workers": True}
    assert all(f"Pass {name}={value!r}" in finding.change for name, value in fix.items())
    assert "slow-start" not in diagnosed(2, **fix)


def test_the_report_tells_a_program_to_make_its_loader_once():
    def make(**options):
        opened = functools.cache(lambda: start_slowly(0))  # as a dataset that opens its file on first use
        return torch.utils.data.DataLoader(Items(4, lambda n: n + opened()), num_workers=1, **options)

    with install() as installed:
        for epoch in range(2):
            list(make())
            assert epoch or "new workers" not in installed.report()  # one epoch has nothing to gain
    report = " ".join(installed.report().split())
    assert (
        "persistent_workers=True" in report
        and "make one and use it again" in report
        and "on first use" in report
    )
    with install() as installed:
        loader = make(persistent_workers=True)
        assert len([*loader, *loader]) == 8
    assert "first batch" not in installed.report()


def test_work_at_the_start_of_each_epoch_is_not_blamed_on_the_workers():
    def diagnosed(listing):
        stream = Stream(lambda own, count: listing(range(8)))
        return findings(DataLoader(stream, num_workers=1, persistent_workers=True), 0.01, epochs=2)

    change = diagnosed(start_slowly)["slow-start"].change
    assert "__iter__" in change and "persistent_workers" not in change
    assert "slow-start" not in diagnosed(functools.cache(start_slowly))


def test_a_first_batch_that_is_as_slow_as_the_others_is_no_slow_start():
    def causes(first_s):  # two workers make four batches of 0.6 s each
        used = Usage(Reading({}, (), {}, (0, 0)), busy_s=2.4)
        first = {"first_wait_seconds": first_s, "first_batch_seconds": first_s}
        last = {"wait_seconds": first_s + 0.6, "last_batch_seconds": first_s + 0.6}
        counters = Counters(0, 2, batches=4, parts={0: used}, **first, **last)
        return {finding.cause for finding in diagnose([counters], LoaderTraits(keeps_workers=False))}

    assert causes(0.6) == {"bottleneck"} and causes(1.6) == {"bottleneck", "slow-start"}


# ---- memory


@pytest.mark.filterwarnings("ignore:.*growing")
def test_a_worker_that_grows():
    def diagnosed(most):
        keep = functools.lru_cache(most)(lambda index: np.ones(4 * MIB, np.uint8))
        return findings(DataLoader(Items(40, lambda index: len(keep(index))), num_workers=1))

    found = diagnosed(None)
    assert "lru_cache(maxsize=" in found["growth"].change and "cached_map" not in found["growth"].change
    assert "copy-on-read" not in found and "growth" not in diagnosed(2)


@LINUX
@pytest.mark.parametrize("container", [list, SharedList])
def test_metadata_that_is_copied_on_read(make_loader, container):
    records = container(f"{index:02000}" for index in range(40_000))
    pipe = from_dataset(records).shuffle().map(len).batch(1000)
    found = findings(make_loader(pipe, num_workers=1, multiprocessing_context="fork"))
    assert ("copy-on-read" in found) == (container is list) and "growth" not in found
    assert container is SharedList or "SharedList" in found["copy-on-read"].change


@pytest.mark.parametrize("sharded_first", [True, False])
def test_a_shuffle_buffer_of_decoded_samples(make_loader, sharded_first):
    def diagnosed(shuffle):
        pipe = numbers(160)
        pipe = shuffle((pipe.sharding_filter() if sharded_first else pipe).map(Filled(MIB // 2)))
        return findings(make_loader((pipe if sharded_first else pipe.sharding_filter()).batch(4)))

    assert "bounded_shuffle" in diagnosed(lambda pipe: pipe.shuffle(buffer_size=100))["shuffle-buffer"].change
    if sharded_first:
        assert "shuffle-buffer" not in diagnosed(lambda pipe: pipe.bounded_shuffle(max_bytes="8MiB"))


def test_swapping_on_a_made_up_machine_with_room_for_one_worker(make_loader, tmp_path, monkeypatch):
    def diagnosed(workers):
        (tmp_path / "vmstat").write_text("pgpgout 7\npswpin 1000000\npswpout 3\n")
        for _ in (loader := make_loader(numbers(4).sharding_filter(), num_workers=workers)):
            pages = 90_000 if len(loader.stats().worker_pids) > 1 else 10
            (tmp_path / "vmstat").write_text(f"pgpgout 9\npswpin {1_000_000 + pages}\npswpout 3\n")
        return findings(loader, epochs=0)

    monkeypatch.setattr(resources, "PROC", tmp_path)
    change = diagnosed(2)["swap"].change
    assert "lower num_workers" in change and "memory_budget" not in change and "swap" not in diagnosed(1)


# ---- failed samples


@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize(
    ("front", "workers", "on_error"),
    [
        *((front, workers, "skip") for front in ("DataLoader", "DataLoader2") for workers in (0, 2)),
        ("DataLoader", 2, "replace"),
        ("stream", 2, "skip"),
    ],
)
def test_damaged_files_are_named_until_they_are_repaired(make_loader, tmp_path, front, workers, on_error):
    def read(index):
        return int((tmp_path / str(index)).read_text())

    def make(on_error):
        options = {"num_workers": workers, "on_error": on_error}
        if front == "DataLoader":
            return DataLoader(Items(12, read), 4, **options)
        mode = "replicas" if front == "stream" else "auto"
        return make_loader(numbers(12).sharding_filter().map(read).batch(4), mode=mode, **options)

    for index in range(12):
        (tmp_path / str(index)).write_text("damaged" if index in (2, 9) else str(index))
    finding = findings(loader := make(on_error))["failed-samples"]
    stage = "Items[index]" if front == "DataLoader" else "map(read)"
    assert finding.evidence.startswith("2 samples raised an error in epoch 0.")
    assert all(f"item {index} in {stage} (ValueError: invalid" in finding.evidence for index in (2, 9))
    assert "lists them under failures" in finding.change and "on_error='raise'" in finding.change
    with pytest.raises(ValueError, match="damaged"):
        list(make("raise"))
    row = loader.stats().epochs[-1]
    assert row.metrics()["failed_samples"] == 2
    for failure in row.failures:
        (tmp_path / failure.item).write_text(failure.item)
    assert sorted(int(sample) for batch in loader for sample in batch) == list(range(12))
    assert "failed-samples" not in findings(loader, epochs=0)


def test_failed_samples_are_named_until_a_whole_epoch_has_none():
    def diagnosed(*history):
        return {finding.cause: finding for finding in diagnose(history, LoaderTraits())}

    failures = tuple(
        SampleFailure(str(n), "map(decode)", f"OSError: cut\nshort {'x ' * 500}") for n in range(9)
    )
    failed = Counters(0, complete=True, batches=5, failed_samples=12, failures=failures)
    finding = diagnosed(failed)["failed-samples"]
    assert "12 samples" in finding.evidence and "2 in map(decode) (OSError: cut short" in finding.evidence
    assert "lists the first 9 under failures" in finding.change
    assert len(finding.evidence) < 1000 and "on_error='raise'" in finding.change
    assert "failed-samples" in diagnosed(failed, Counters(1, batches=2))
    assert "failed-samples" not in diagnosed(failed, Counters(1, complete=True, batches=5))
    assert "1 sample raised" in diagnosed(Counters(0, failed_samples=1))["failed-samples"].evidence
