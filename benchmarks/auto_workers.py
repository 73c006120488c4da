"""Where `num_workers="auto"` settles, and how long the consumer then waits.

python -m benchmarks.auto_workers

It exits with status 1 if a case misses its target.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset
from torchdata_ext._system import resources

_BATCH = 32
_SETTLING, _SETTLED = 150, 75  # batches


class Samples:
    """Each sample waits and computes for these times."""

    def __init__(self, wait_s: float, compute_s: float) -> None:
        self.wait_s, self.compute_s = wait_s, compute_s

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> int:
        if self.wait_s:
            time.sleep(self.wait_s)
        if self.compute_s:
            until = time.thread_time() + self.compute_s
            while time.thread_time() < until:
                pass
        return index


class Case(NamedTuple):
    """A workload, with the counts that it may settle at and the longest mean wait."""

    name: str
    make: Callable[[Samples], Any]
    samples: Samples
    step_s: float
    counts: range
    wait_s: float = float("inf")


def _loader(samples: Samples) -> Any:
    return DataLoader(samples, _BATCH, num_workers="auto")


def _service(samples: Samples) -> Any:
    pipe = from_dataset(samples).sharding_filter().batch(_BATCH).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService("auto"))


def _cases() -> Iterator[Case]:
    yield Case("waits 10 ms, DataLoader", _loader, Samples(0.01, 0), 0.04, range(6, 17), 0.004)
    yield Case("waits 10 ms, service", _service, Samples(0.01, 0), 0.04, range(6, 17), 0.004)
    yield Case("free", _loader, Samples(0, 0), 0.02, range(1, 3), 0.004)
    yield Case("computes 0.4 ms", _loader, Samples(0, 0.0004), 0.002, range(1, resources.cpu_share() + 1))


def _run(case: Case) -> bool:
    loader, counts, waits = case.make(case.samples), [], []
    batches = iter(loader)
    for _ in range(_SETTLING + _SETTLED):
        started = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - started)
        counts.append(len(loader.stats().worker_pids))
        time.sleep(case.step_s)
    loader.shutdown()
    wait_s, settled = statistics.mean(waits[_SETTLING:]), set(counts[_SETTLING:])
    last_change = max((n for n in range(1, len(counts)) if counts[n] != counts[n - 1]), default=0)
    is_met = len(settled) == 1 and settled <= set(case.counts) and wait_s < case.wait_s
    path = " ".join(str(count) for count, _ in itertools.groupby(counts))
    print(
        f"{case.name:24} step {case.step_s * 1000:2.0f} ms: {counts[-1]:2} workers "
        f"from batch {last_change:3}, mean wait {wait_s * 1000:5.2f} ms, "
        f"{'met' if is_met else 'MISSED'} (counts: {path})"
    )
    return is_met


def main() -> None:
    print(f"{resources.cpu_share()} CPUs, batches of {_BATCH}, mean of {_SETTLED} waits after {_SETTLING}")
    raise SystemExit(not all(list(map(_run, _cases()))))


if __name__ == "__main__":
    main()
