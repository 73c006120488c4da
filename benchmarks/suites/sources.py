"""What a dataset itself costs: its records, its parts and its indices. Linux only.

Targets: 500,000 dicts in a SharedList take under 100 MiB more with 4 workers, and the first batch comes
within 2 s; 60 concatenated datasets load within 5% of the speed of one; a shuffled index takes at most 8
bytes. At a larger --scale the limits grow with the data.
"""

import itertools
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.benchmark import MIB, Benchmark, Case, Column, Figures, Scratch, Table, Verdict, bounded
from benchmarks.consumer import check_once, closing
from benchmarks.footprint import proc_bytes, processes
from benchmarks.options import SCALE, selection
from benchmarks.runner.results import Results
from benchmarks.turns import median_ratio
from torchdata_ext import DataLoader2, MemoryAwareReadingService, SharedList, from_dataset

RECORDS, SAMPLES, INDICES = 500_000, 120_000, 20_000_000
PARTS, BATCH, READINGS = 60, 256, 10
STRETCH = 200  # batches in one turn
MOST_MIB, FIRST_BATCH_S, SLOWEST_RATIO, INDEX_BYTES = 100, 2.0, 0.95, 8
# By loader, the bytes for each item that must be free before it is run.
RECORD_NEEDS = {"ours": 500, "torch-shared": 500, "torch": 3000, "stock": 8000}
INDEX_NEEDS = {"ours": 8, "torch": 60}


class Tokens(torch.utils.data.Dataset):
    """Samples that cost next to nothing, so that any cost of finding them shows."""

    def __init__(self, start: int, count: int) -> None:
        self.start, self.count = start, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"index": self.start + index, "tokens": np.full(128, index)}


def make_records(count: int) -> Iterator[dict[str, Any]]:
    for i in range(count):
        yield {"id": i, "path": f"train/n{i % 1000:08}/{i:09}.jpg", "label": i % 1000, "box": [i / 7] * 4}


def record_id(record: dict[str, Any]) -> int:
    return record["id"]


def record_ids(records: list[dict[str, Any]]) -> torch.Tensor:
    return torch.tensor(list(map(record_id, records)))


def memory() -> int:
    """Of this process and its descendants: anonymous pages and open shared files, each counted once."""
    total, files = 0, {}
    for process in processes():
        with suppress(OSError):
            total += proc_bytes(process.pid, "smaps_rollup", "Pss_Anon")
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(link).startswith(("/memfd:", "/dev/shm/")):
                        files[link.stat().st_ino] = link.stat().st_blocks * 512
    return total + sum(files.values())


def ours(pipe: Any, workers: int) -> DataLoader2:
    return DataLoader2(
        pipe.batch(BATCH).collate(), reading_service=MemoryAwareReadingService(workers, mode="pooled")
    )


def record_loader(name: str, records: Any) -> Any:
    if name == "ours":
        return ours(from_dataset(records).shuffle().sharding_filter().map(record_id), 4)
    if name != "stock":
        return torch.utils.data.DataLoader(
            records, BATCH, shuffle=True, num_workers=4, persistent_workers=True, collate_fn=record_ids
        )
    from torchdata import dataloader2
    from torchdata.datapipes.iter import IterableWrapper

    pipe = IterableWrapper(records).shuffle().sharding_filter().map(record_id).batch(BATCH).collate()
    return dataloader2.DataLoader2(pipe, reading_service=dataloader2.MultiProcessingReadingService(4))


def run_records(name: str, count: int) -> Figures:
    seen = np.full(count, 0, np.uint8)
    empty, start = memory(), time.perf_counter()
    records = (SharedList if name in ("ours", "torch-shared") else list)(make_records(count))
    figures = {"build_s": time.perf_counter() - start}
    built, readings, start = memory(), [], time.perf_counter()
    with closing(record_loader(name, records)) as loader:
        for number, batch in enumerate(loader):
            figures.setdefault("first_s", time.perf_counter() - start)
            np.add.at(seen, batch.numpy(), 1)
            if number % max(1, count // BATCH // READINGS) == 0:
                readings.append(memory())
        epoch_s = time.perf_counter() - start
        more = max(*readings, memory()) - built
    check_once(seen)
    figures |= {"epoch_s": epoch_s, "speed": count / epoch_s}
    return figures | {"records_mib": (built - empty) / MIB, "peak_mib": more / MIB}


def stretch_rate(loader: DataLoader2, count: int) -> float:
    """Samples a second over the start of an epoch, after its first batch."""
    batches = iter(loader)
    indices, start = [next(batches)["index"].numpy().copy()], time.perf_counter()
    indices += [batch["index"].numpy().copy() for batch in itertools.islice(batches, STRETCH)]
    rate = sum(map(len, indices[1:])) / (time.perf_counter() - start)
    check_once(np.unique(np.concatenate(indices), return_counts=True)[1])
    if sum(map(len, indices)) != min(count, (STRETCH + 1) * BATCH):
        raise RuntimeError("the loader ended its epoch early")
    return rate


def run_parts(_: str, count: int) -> Figures:
    """One dataset, many, and a copy of the one, which shows what noise alone does to a ratio.

    The machine's speed drifts within seconds, so the loaders take short turns, and each turn gives a ratio.
    Two sets of workers also differ by some percent for as long as they live, so several sets are used.
    """
    size = count // PARTS
    parts = torch.utils.data.ConcatDataset([Tokens(part * size, size) for part in range(PARTS)])
    datasets = {"one": Tokens(0, len(parts)), "many": parts, "copy": Tokens(0, len(parts))}
    orders, turns = list(itertools.permutations(datasets)), []
    for order in orders:
        loaders = {name: ours(from_dataset(datasets[name]).shuffle().sharding_filter(), 2) for name in order}
        rates = [
            {name: stretch_rate(loaders[name], len(parts)) for name in names} for names in (order, *orders)
        ]
        turns += rates[1:]  # the first starts the workers
        for loader in loaders.values():
            loader.shutdown()
    one, many, copy = ([turn[name] for turn in turns] for name in datasets)
    return {"speed": median(one), "many": median_ratio(many, one), "copy": median_ratio(copy, one)}


def run_indices(name: str, count: int) -> Figures:
    """The peak of the calling process, where the indices are shuffled, up to batch 100."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = proc_bytes("self", "status", "VmRSS"), time.perf_counter()
    if name == "ours":
        loader = ours(from_dataset(range(count)).shuffle().sharding_filter(), 2)
    else:
        loader = torch.utils.data.DataLoader(range(count), BATCH, shuffle=True, num_workers=2)
    with closing(loader):
        times = [time.perf_counter() - start for _ in itertools.islice(loader, 100)]
        peak = proc_bytes("self", "status", "VmHWM") - before
    return {"first_s": times[0], "peak_mib": peak / MIB, "index_bytes": peak / count}


def _seeded(run: Callable[[str, int], Figures], name: str, count: int) -> Figures:
    torch.manual_seed(0)
    return run(name, count)


def _cases(
    run: Callable[[str, int], Figures], needs: dict[str, int], count: int, chosen: list[str]
) -> list[Case]:
    cases, free = [], psutil.virtual_memory().available
    for name in filter(needs.__contains__, chosen):
        need = needs[name] * count
        obstacle = f"it may need {need / MIB:,.0f} MiB" if need >= free else None
        cases.append(Case(name, partial(_seeded, run, name, count), name == "ours", obstacle=obstacle))
    return cases


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    first_batch = Column("First batch, s", "first_s", ".2f")
    if "records" in options.cases:
        count = max(1, round(RECORDS * options.scale))
        columns = [
            Column("Records, MiB", "records_mib"),
            Column("Building them, s", "build_s", ".2f"),
            Column("More while loading, MiB", "peak_mib"),
            first_batch,
            Column("Epoch, s", "epoch_s", ".1f"),
        ]
        note = f"{count:,} small dicts, 4 workers. `torch` and `stock` read a list, the others a SharedList."
        yield Table("Records", _cases(run_records, RECORD_NEEDS, count, options.loaders), columns, note)
    if "parts" in options.cases:
        count = max(PARTS * BATCH, round(SAMPLES * options.scale))
        columns = [
            Column("One dataset, samples/s", "speed"),
            Column(f"{PARTS} datasets / one", "many", ".3f"),
            Column("A copy of the one / one", "copy", ".3f"),
        ]
        note = f"{count:,} samples of 1 KiB in one dataset and in {PARTS}, 2 workers."
        yield Table("Parts", _cases(run_parts, {"ours": 0}, count, ["ours"]), columns, note)
    if "indices" in options.cases:
        count = max(1, round(INDICES * options.scale))
        columns = [
            Column("Peak growth, MiB", "peak_mib"),
            Column("Bytes for each index", "index_bytes", ".1f"),
            first_batch,
        ]
        note = f"{count:,} indices, 2 workers."
        yield Table("Indices", _cases(run_indices, INDEX_NEEDS, count, options.loaders), columns, note)


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> Iterator[Verdict]:
    figures, growth = medians.get("ours", {}), max(1, results.settings["scale"])
    if title == "Records":
        yield bounded("Records: MiB more while loading", figures.get("peak_mib"), at_most=MOST_MIB * growth)
        yield bounded(
            "Records: seconds to the first batch", figures.get("first_s"), at_most=FIRST_BATCH_S * growth
        )
    elif title == "Parts":
        yield bounded(f"Parts: speed, {PARTS} datasets / one", figures.get("many"), at_least=SLOWEST_RATIO)
    else:
        yield bounded(
            "Indices: bytes for each, with the loader", figures.get("index_bytes"), at_most=INDEX_BYTES
        )


BENCHMARK = Benchmark(
    _tables,
    [
        selection("--cases", "any of", ["records", "parts", "indices"]),
        selection("--loaders", "any of", RECORD_NEEDS),
        SCALE,
    ],
    defaults={"rounds": 3},
    verdicts=_verdicts,
    introduction=f"Shuffled, in batches of {BATCH}. `ours` is the service, pooled.",
)
