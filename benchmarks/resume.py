"""Time from `load_state_dict` to the first batch, at the end of a long epoch.

python -m benchmarks.resume [--items N]
"""

import argparse
import statistics
import time

from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset

_BATCH = 100
_ROUNDS = 5


def _loader(items: int) -> DataLoader2:
    pipe = from_dataset(range(items)).shuffle().sharding_filter().batch(_BATCH).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=10_000_000)
    items = parser.parse_args().items
    with _loader(items) as loader:
        batches = iter(loader)
        for _ in range(len(loader) - 1):
            next(batches)
        state, expected = loader.state_dict(), next(batches).tolist()
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        with _loader(items) as loader:
            loader.load_state_dict(state)
            last = next(iter(loader))
            times.append(time.perf_counter() - started)
        if last.tolist() != expected:
            raise SystemExit("The resumed batch differs from that of the run that never stopped.")
    print(
        f"Last batch of {items:,} items, after a resume: {statistics.median(times):.2f} s (median of "
        f"{_ROUNDS})"
    )


if __name__ == "__main__":
    main()
