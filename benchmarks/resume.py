"""Time from `load_state_dict` to the first batch, at the end of a long epoch.

python -m benchmarks.resume [--items N]
"""

import argparse
import json
import statistics
import time

from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset
from torchdata_ext._state import checkpoint

_BATCH = 100
_ROUNDS = 5


def _loader(items: int) -> DataLoader2:
    pipe = from_dataset(range(items)).shuffle().sharding_filter().batch(_BATCH).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(2))


def _state_before_last_batch(items: int) -> dict:
    """A real state with its count of batches moved on, which saves minutes of loading."""
    with _loader(items) as loader:
        next(iter(loader))
        state = loader.state_dict()
        service = json.loads(state["service"])
        service["position"]["batches"] = len(loader) - 1
    service = checkpoint.encode("MemoryAwareReadingService", service)
    return checkpoint.encode("DataLoader2", {**state, "service": json.dumps(service)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=10_000_000)
    items = parser.parse_args().items
    state = _state_before_last_batch(items)
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        with _loader(items) as loader:
            loader.load_state_dict(state)
            batches = iter(loader)
            last = next(batches)
            times.append(time.perf_counter() - started)
            if list(batches) or len(last) != (items - 1) % _BATCH + 1:
                raise SystemExit("The resumed epoch did not consist of its last batch.")
    print(
        f"Last batch of {items:,} items, after a resume: {statistics.median(times):.2f} s (median of "
        f"{_ROUNDS})"
    )


if __name__ == "__main__":
    main()
