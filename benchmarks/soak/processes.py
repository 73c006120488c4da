"""What the loaders' processes hold, and the thread that kills them."""

from __future__ import annotations

import gc
import random
import threading
import time
from typing import NamedTuple

import psutil

from benchmarks.benchmark import MIB
from benchmarks.footprint import own_bytes

MEMORY_SLACK_BYTES = 32 * MIB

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
            sum(map(own_bytes, processes)),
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
