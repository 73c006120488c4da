"""A long run of epochs with kills, breaks and new loaders: `python -m benchmarks.soak --help`.

Every batch is compared with the batch of an undisturbed loader. A watchdog ends a run that hangs. Memory,
descriptors, threads and processes are read with a loader alive, near the start and at the end, and again
after the last shutdown. The seed decides what is done; the moment that a kill hits is up to the machine.
"""

from __future__ import annotations

import argparse
import dataclasses
import faulthandler
import gc
import itertools
import multiprocessing
import random
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata_ext import DataLoader2, MemoryAwareReadingService, WorkerError

MIB = 1 << 20
ITEMS, BATCH = 62, 4
PLANS = ("pooled", "pooled with a head", "replicas", "replicas with dispatch")
SEEDS = 4  # each graph's epochs are drawn from so many, whose right batches are worked out once
HANG_S = 120
BREAK_SHARE, NEW_LOADER_SHARE, KEEP_SHARE = 0.15, 0.04, 0.02
FUSE_EPOCHS = 1.2  # above 1, so that kills also hit a release, idle workers and a shutdown
MEMORY_SLACK_BYTES = 32 * MIB


class SoakFailed(Exception):
    pass


def same(item: Any) -> Any:
    return item


def keep(item: Any) -> bool:
    return True


def load(index: int) -> dict[str, Any]:
    time.sleep(0.001)
    noise = random.randrange(1 << 10) + np.random.randint(1 << 10) + int(torch.randint(1 << 10, ()))
    return {"index": index, "data": np.arange(8192, dtype=np.int32) * index + noise}


def add_noise(batch: dict[str, Any]) -> dict[str, Any]:
    batch["data"] += random.randrange(1 << 10)  # in place, so doing it twice would show
    return batch


class Graph(NamedTuple):
    """All that decides the batches, beside the seed."""

    plan: str
    workers: int
    batch_map: bool

    def build(self) -> Any:
        pipe = IterableWrapper(range(ITEMS)).shuffle()
        if self.plan == "replicas with dispatch":
            pipe = pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
        else:
            pipe = (pipe.map(same) if self.plan == "pooled with a head" else pipe).sharding_filter()
        pipe = pipe.filter(keep) if self.plan.startswith("replicas") else pipe
        pipe = pipe.map(load).batch(BATCH).collate()
        return pipe.map(add_noise) if self.batch_map else pipe


GRAPHS = [Graph(plan, 2 + extra, bool(extra)) for extra in (0, 1) for plan in PLANS]


def fingerprint(batch: dict[str, Any]) -> tuple[tuple[int, ...], int]:
    return tuple(batch["index"].tolist()), hash(batch["data"].numpy().tobytes())


def undisturbed(graph: Graph, seeds: int) -> list[list[Any]]:
    """The right epochs. Those of a pooled plan come from the calling process alone."""
    workers = graph.workers if graph.plan.startswith("replicas") else 0
    epochs = []
    with DataLoader2(graph.build(), reading_service=MemoryAwareReadingService(workers, "fork")) as loader:
        for seed in range(seeds):
            loader.seed(seed)
            epochs.append(list(map(fingerprint, loader)))
            if sorted(index for indices, _ in epochs[-1] for index in indices) != list(range(ITEMS)):
                raise SoakFailed(f"{graph} does not give each item once, even undisturbed")
    return epochs


_seen: set[psutil.Process] = set()  # a worker whose fork server is killed is no descendant any more


def family() -> list[psutil.Process]:
    """The loaders' living processes, without multiprocessing's own helpers."""
    caller = psutil.Process()
    _seen.update(caller.children(recursive=True))
    for process in list(_seen):
        try:
            command = " ".join(process.cmdline())
            helper = "resource_tracker" in command or "multiprocessing.forkserver" in command
            alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            if alive and not (helper and process.ppid() == caller.pid):
                continue
        except psutil.Error:
            pass
        _seen.remove(process)
    return sorted(_seen, key=lambda process: process.pid)


def memory_of(process: psutil.Process) -> int:
    """Its share of anonymous and shared memory. Its share of libraries depends on what else runs."""
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        lines = []
    kib = sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return 1024 * kib or process.memory_full_info().uss


class Levels(NamedTuple):
    memory: int  # of this process and the loader's
    descriptors: int
    threads: int
    processes: int

    @staticmethod
    def read() -> Levels:
        gc.collect()
        processes = [psutil.Process(), *family()]
        return Levels(
            sum(map(memory_of, processes)),
            sum(process.num_fds() for process in processes),
            threading.active_count(),
            len(processes) - 1,
        )

    def exceeds(self, start: Levels) -> bool:
        counts = any(now > then for now, then in zip(self[1:], start[1:], strict=True))
        return counts or self.memory > start.memory + MEMORY_SLACK_BYTES

    def __str__(self) -> str:
        return (
            f"{self.memory / MIB:6.1f} MiB, {self.descriptors} descriptors, {self.threads} threads, "
            f"{self.processes} child processes"
        )


class Killer:
    """Kills one of the loaders' processes after each fuse, from a thread of its own."""

    def __init__(self, seed: int) -> None:
        self.kills = 0
        self._random = random.Random(seed)
        self._thread: threading.Thread | None = None

    def light(self, count: int, within_s: float) -> None:
        self.join()
        self._thread = threading.Thread(target=self._kill, args=(count, within_s), name="killer")
        self._thread.start()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _kill(self, count: int, within_s: float) -> None:
        lit = time.monotonic()
        for fuse_s in sorted(self._random.uniform(0, within_s) for _ in range(count)):
            time.sleep(max(0.0, lit + fuse_s - time.monotonic()))
            choice, living = self._random.random(), family()
            try:
                living[int(choice * len(living))].kill()
            except (IndexError, psutil.NoSuchProcess):
                continue  # it is owed, and made up for in a later epoch
            self.kills += 1


@dataclasses.dataclass
class Soak:
    epochs: int
    kills: int
    seed: int
    method: str

    def __post_init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._random = random.Random(self.seed)
        self._killer = Killer(self.seed)
        self._seeds = min(SEEDS, 1 + self.epochs // 50)
        self._right = {graph: undisturbed(graph, self._seeds) for graph in GRAPHS[: max(4, self.epochs // 8)]}
        self._kept: list[tuple[Any, Any]] = []
        self._epoch_s = 0.05  # a running mean

    def _loader(self, graph: Graph, **arguments: Any) -> DataLoader2:
        service = MemoryAwareReadingService(graph.workers, self.method, max_restarts=8, **arguments)
        return DataLoader2(graph.build(), reading_service=service)

    def _graphs(self) -> Iterator[Graph]:
        while True:
            yield from self._random.sample(list(self._right), len(self._right))

    def _arguments(self) -> dict[str, Any]:
        pick = self._random.choice
        return {
            "between_epochs": pick(["release", "release", "keep", "restart"]),
            "prefetch_batches": pick(["auto", 1, 3, 16]),
            "memory_budget": pick(["auto", "300KiB", "2MiB"]),
        }

    def _check(self, batches: Iterable[Any], right: list[Any], what: str) -> None:
        for step, (batch, expected) in enumerate(itertools.zip_longest(batches, right)):
            found = batch and fingerprint(batch)
            if found != expected:
                raise SoakFailed(f"{what}, batch {step}: expected {expected}, got {found}")
            self.counts["batches checked"] += 1
            if hash(found) % 1000 < 1000 * KEEP_SHARE:
                self._kept = [*self._kept[-7:], (batch, expected)]
        if any(fingerprint(batch) != expected for batch, expected in self._kept):
            raise SoakFailed(f"{what}: a batch that was kept has changed")

    def _epoch(self, loader: DataLoader2, graph: Graph, number: int) -> None:
        seed = self._random.randrange(self._seeds)
        right = self._right[graph][seed]
        steps = self._random.randrange(1, len(right)) if self._random.random() < BREAK_SHARE else None
        self.counts["breaks"] += steps is not None
        self.counts[f"epochs {graph.plan}"] += 1
        loader.seed(seed)
        try:
            self._check(itertools.islice(loader, steps), right[:steps], f"Epoch {number}, {graph}")
        except WorkerError as error:
            if "killed two workers" not in str(error):
                raise
            self.counts["epochs given up, as two kills hit one item"] += 1

    def _levels_with_a_loader(self) -> Levels:
        self._kept = []
        graph = GRAPHS[0]
        with self._loader(graph) as loader:
            loader.seed(0)
            self._check(loader, self._right[graph][0], "A quiet epoch")
            self._kept = []
            return Levels.read()

    def _stretch(self, number: int, graph: Graph) -> int:
        """Run one loader from epoch ``number``. Return the number of the next epoch."""
        longest = max(1, self.epochs // len(self._right))
        with self._loader(graph, **self._arguments()) as loader:
            self.counts["loaders"] += 1
            for _ in range(longest):
                faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.__stderr__)
                self._killer.join()
                owed, left = self.kills - self._killer.kills, max(1, self.epochs - number)
                count = sum(self._random.random() < owed / left / 3 for _ in range(3))
                self._killer.light(min(owed, count), FUSE_EPOCHS * self._epoch_s)
                started = time.monotonic()
                self._epoch(loader, graph, number)
                self._epoch_s += (time.monotonic() - started - self._epoch_s) / 4
                number += 1
                if self._random.random() < NEW_LOADER_SHARE or self._finished(number):
                    break
            self.counts["workers replaced during an epoch"] += loader.reading_service.stats().restarts
        return number

    def _finished(self, number: int) -> bool:
        return number >= self.epochs and self._killer.kills >= self.kills

    def run(self) -> list[str]:
        """Return the report, or raise."""
        started, number, graphs = time.monotonic(), 0, self._graphs()
        levels = {"start, with a loader": self._levels_with_a_loader(), "start, without": Levels.read()}
        while not self._finished(number):
            number = self._stretch(number, next(graphs))
        self._killer.join()
        levels |= {"end, with a loader": self._levels_with_a_loader(), "end, without": Levels.read()}
        report = [
            f"{number} epochs and {self._killer.kills} kills in {time.monotonic() - started:.0f} s "
            f"(seed {self.seed}, {self.method}): no wrong, lost or repeated batch, and no hang",
            *(f"  {name}: {count}" for name, count in sorted(self.counts.items())),
            *(
                f"{name + ':':22}{levels[name]}"
                for name in sorted(levels, key=lambda name: "without" in name)
            ),
        ]
        if any(
            levels[f"end, {how}"].exceeds(levels[f"start, {how}"]) for how in ("with a loader", "without")
        ):
            raise SoakFailed("\n".join(["Something has grown.", *report]))
        return report


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.soak", description=__doc__.partition("\n\n")[2]
    )
    parser.add_argument("--epochs", type=int, default=1000, help="at least so many (default: %(default)s)")
    parser.add_argument("--kills", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", choices=multiprocessing.get_all_start_methods(), default="fork")
    options = parser.parse_args(arguments)
    if options.epochs < 1 or options.kills < 0:
        parser.error("--epochs must be 1 or more, and --kills 0 or more")
    multiprocessing.set_forkserver_preload(["torchdata_ext"])
    faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.__stderr__)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*It is replaced")
            print("\n".join(Soak(**vars(options)).run()))
    except SoakFailed as failure:
        print(f"FAILED: {failure}", file=sys.stderr)
        return 1
    finally:
        faulthandler.cancel_dump_traceback_later()
    return 0


if __name__ == "__main__":
    sys.exit(main())
