"""A worker that keeps growing is replaced, where that can change no batch."""

import functools
import os
import random
import sys

import numpy as np
import pytest
from mishaps import (
    COUNT,
    assert_whole,
    epochs,
    graph_for,
    notices,
    slowly,
)
from setups import epochs_of, make
from support import (
    MIB,
    Log,
    anonymous_bytes,
    assert_same,
    numbers,
    slow,
)
from toys import KINDS, Leaks, Samples, Stream, noisy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


# ---- worker_memory_limit


class Leak:
    """Keeps 2 MiB for each item, and logs which process holds how much."""

    def __init__(self, path):
        self.path, self.kept = path, []

    def __call__(self, item):
        self.kept.append(np.ones(2 * MIB, np.uint8))
        with self.path.open("a") as file:
            file.write(f"{os.getpid()} {anonymous_bytes(os.getpid())}\n")
        return slowly(item)

    def readings(self):
        found = {}
        for line in self.path.read_text().splitlines():
            pid, size = map(int, line.split())
            found.setdefault(pid, []).append(size)
        return found


@pytest.mark.parametrize("method", ["fork", slow("forkserver")])
def test_a_leaking_pooled_worker_is_replaced_mid_epoch(make_loader, tmp_path, method):
    leak = Leak(tmp_path / "log")
    loader = make_loader(
        graph_for("pooled", leak, count=160),
        multiprocessing_context=method,
        worker_memory_limit="24MiB",
        max_restarts=0,
        mode="pooled",
    )
    with notices() as said:
        batches = list(loader)
    assert_same(batches, list(make_loader(graph_for("pooled", count=160), mode="pooled")))
    readings = leak.readings().values()
    assert sum(map(len, readings)) == 160  # nothing was loaded twice
    assert max(sizes[-1] - sizes[0] for sizes in readings) < 64 * MIB  # of 160 MiB for each of two
    assert len([text for text in said if "worker_memory_limit of 24" in text]) == 1


def test_a_leaking_replica_is_replaced_at_the_end_of_the_epoch(make_loader, tmp_path):
    leak = Leak(tmp_path / "log")
    loader = make_loader(graph_for("replicas", leak), worker_memory_limit="24MiB", between_epochs="keep")
    with notices() as said:
        batches = epochs(loader)
    assert_same(batches, epochs(make_loader(graph_for("replicas"))))
    assert [len(sizes) for sizes in leak.readings().values()] == [COUNT // 2] * 4
    assert len(said) == 1 and "worker_memory_limit" in said[0]


@pytest.mark.filterwarnings("ignore:.*worker_memory_limit")
def test_a_limit_that_every_task_exceeds_still_lets_the_epoch_end(make_loader, tmp_path):
    loader = make_loader(graph_for("pooled", Leak(tmp_path / "log"), count=12), worker_memory_limit=1)
    assert_whole(list(loader), 12)


def test_without_a_limit_a_leaking_worker_stays(make_loader, tmp_path):
    leak = Leak(tmp_path / "log")
    epochs(make_loader(graph_for("pooled", leak, count=24), worker_memory_limit=None, between_epochs="keep"))
    assert len(leak.readings()) == 2


# ---- between epochs


STAYING = pytest.mark.parametrize("front", ["persistent", "service"])


def renewals(loader):
    with notices() as said:
        found = epochs_of(loader)
    return found, loader.stats().restarts, said


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", ["service", "service, replicas"])
@pytest.mark.parametrize("mode", [None, "torch"])
def test_the_service_replaces_a_worker_that_keeps_growing_and_loads_nothing_on_trial(tmp_path, front, mode):
    log, leaks = Log(tmp_path / "loaded"), Leaks(24)
    found, restarts, said = renewals(
        make(front, Samples(lambda index: noisy(log(leaks(index))), 80), mode=mode)
    )
    assert found == epochs_of(make(front, Samples(noisy, 80), mode=mode)) and len(log.lines()) == 240
    assert restarts >= 2 and len(said) == 1 and "keeps growing" in said[0]


@pytest.mark.parametrize("kind", ["indexed", "state"])
def test_a_data_loader_does_only_for_a_limit_that_was_passed_and_its_draws_go_on(kind):
    leaks = Leaks()
    dataset, expected = (
        KINDS[kind](lambda row: noisy(leaks(row))),
        epochs_of(make("persistent", KINDS[kind](noisy))),
    )
    assert renewals(make("persistent", dataset)) == (expected, 0, [])
    found, restarts, _ = renewals(make("persistent", dataset, worker_memory_limit="8MiB"))
    assert found == expected and restarts >= 3


@STAYING
def test_the_worker_of_a_stream_without_a_state_stays(front):
    class ByItsPasses(Stream):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(random.Random(self.passes).sample(list(super().__iter__()), 20))

    found, restarts, said = renewals(make(front, ByItsPasses(Leaks(), 40), worker_memory_limit="8MiB"))
    assert found == epochs_of(make(front, ByItsPasses(int, 40))) and not restarts
    assert len(said) == 1 and "is not replaced" in said[0]


def pids(loader):
    return loader.reading_service.stats().worker_pids


@functools.cache
def memoised(index):
    return np.full(MIB, index % 256, np.uint8)


def memoise(index):
    return {"data": memoised(index), "memory": anonymous_bytes(os.getpid()), "pid": os.getpid()}


@functools.cache
def large_state():
    return np.ones(200 * MIB, np.uint8)


def test_a_memoising_map_peaks_no_higher_in_later_epochs(make_loader):
    loader = make_loader(numbers(400).shuffle().sharding_filter().map(memoise).batch(4).collate())
    peaks = []
    with pytest.warns(UserWarning, match=r"keeps growing.*cached_map.*'keep'") as caught:
        for _ in range(6):
            latest = {}
            for batch in loader:
                latest.update(zip(batch["pid"].tolist(), batch["memory"].tolist(), strict=True))
            peaks.append(sum(latest.values()))
    assert peaks[5] < peaks[0] + 100 * MIB  # workers that stayed would hold 390 MiB more
    assert len([warning for warning in caught if "growing" in str(warning.message)]) == 1


@pytest.mark.filterwarnings("error:.*growing")
def test_workers_that_grew_once_serve_every_epoch(make_loader):
    loader = make_loader(numbers(40).sharding_filter().map(lambda i: int(large_state()[i])))
    served = {(sum(loader), pids(loader)) for _ in range(4)}
    assert served == {(40, pids(loader))}


@pytest.mark.filterwarnings("error:.*growing")
@pytest.mark.parametrize("cached", [True, False])
def test_deliberate_caches_are_kept(make_loader, cached):
    pipe = numbers(200).sharding_filter().map(memoised)
    loader = make_loader(pipe.in_memory_cache()) if cached else make_loader(pipe, between_epochs="keep")
    assert len({(sum(1 for _ in loader), pids(loader)) for _ in range(3)}) == 1
