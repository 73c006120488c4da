"""What a dataset itself costs: its records, its parts and its indices. Markdown goes to stdout. Linux only.

Targets: 500,000 dicts in a SharedList take under 100 MiB more with 4 workers, and the first batch comes
within 2 s; 60 concatenated datasets load within 5% of the speed of one; a shuffled index takes at most 8
bytes. At a larger --scale the limits grow with the data. A miss is only reported.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import allow_more_workers_than_cores
from torchdata_ext import DataLoader2, MemoryAwareReadingService, SharedList, from_dataset

MIB = 1 << 20
RECORDS, SAMPLES, INDICES = 500_000, 120_000, 20_000_000
PARTS, BATCH, READINGS = 60, 256, 10
STRETCH = 200  # batches in one turn
MOST_MIB, FIRST_BATCH_S, SLOWEST_RATIO, INDEX_BYTES = 100, 2.0, 0.95, 8
RECORD_LOADERS = {  # the name, and the bytes for each record that must be free before it is run
    "ours": ("SharedList, MemoryAwareReadingService", 500),
    "torch-shared": ("SharedList, torch's DataLoader", 500),
    "torch": ("list, torch's DataLoader", 3000),
    "stock": ("list, stock service", 8000),
}


class Tokens(torch.utils.data.Dataset):
    """Samples that cost next to nothing, so that any cost of finding them shows."""

    def __init__(self, start, count):
        self.start, self.count = start, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"index": self.start + index, "tokens": np.full(128, index)}


def make_records(count):
    for i in range(count):
        yield {"id": i, "path": f"train/n{i % 1000:08}/{i:09}.jpg", "label": i % 1000, "box": [i / 7] * 4}


def record_id(record):
    return record["id"]


def status_bytes(pid, name, key):
    lines = Path(f"/proc/{pid}/{name}").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(key))


def memory():
    """Of this process and its descendants: anonymous pages and open shared files, each counted once."""
    this, total, files = psutil.Process(), 0, {}
    for process in (this, *this.children(recursive=True)):
        with suppress(OSError):
            total += status_bytes(process.pid, "smaps_rollup", "Pss_Anon")
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(link).startswith(("/memfd:", "/dev/shm/")):
                        files[link.stat().st_ino] = link.stat().st_blocks * 512
    return total + sum(files.values())


def ours(pipe, workers):
    return DataLoader2(
        pipe.batch(BATCH).collate(), reading_service=MemoryAwareReadingService(workers, mode="pooled")
    )


def record_loader(name, records):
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


def record_ids(records):
    return torch.tensor(list(map(record_id, records)))


def check_once(seen):
    if not (seen == 1).all():
        raise SystemExit("the loader did not give every item once")


def run_records(name, count):
    seen = np.full(count, 0, np.uint8)
    empty, start = memory(), time.perf_counter()
    records = (SharedList if name in ("ours", "torch-shared") else list)(make_records(count))
    result = {"build_s": time.perf_counter() - start}
    built, readings, start = memory(), [], time.perf_counter()
    loader = record_loader(name, records)
    for number, batch in enumerate(loader):
        result.setdefault("first_s", time.perf_counter() - start)
        np.add.at(seen, batch.numpy(), 1)
        if number % max(1, count // BATCH // READINGS) == 0:
            readings.append(memory())
    result["epoch_s"] = time.perf_counter() - start
    more = max(*readings, memory()) - built
    check_once(seen)
    if hasattr(loader, "shutdown"):
        loader.shutdown()
    return {**result, "records_mib": (built - empty) / MIB, "more_mib": more / MIB}


def stretch_rate(loader, count):
    """Samples a second over the start of an epoch, after its first batch."""
    batches = iter(loader)
    indices, start = [next(batches)["index"].numpy().copy()], time.perf_counter()
    indices += [batch["index"].numpy().copy() for batch in itertools.islice(batches, STRETCH)]
    rate = sum(map(len, indices[1:])) / (time.perf_counter() - start)
    check_once(np.unique(np.concatenate(indices), return_counts=True)[1])
    if sum(map(len, indices)) != min(count, (STRETCH + 1) * BATCH):
        raise SystemExit("the loader ended its epoch early")
    return rate


def run_parts(_, count):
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
    ratios = {name: statistics.median(turn[name] / turn["one"] for turn in turns) for name in datasets}
    return {**ratios, "rate": statistics.median(turn["one"] for turn in turns)}


def run_indices(name, count):
    """The peak of the calling process, where the indices are shuffled, up to batch 100."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status_bytes("self", "status", "VmRSS"), time.perf_counter()
    if name == "ours":
        loader = ours(from_dataset(range(count)).shuffle().sharding_filter(), 2)
    else:
        loader = torch.utils.data.DataLoader(range(count), BATCH, shuffle=True, num_workers=2)
    times = [time.perf_counter() - start for _ in itertools.islice(loader, 100)]
    peak = status_bytes("self", "status", "VmHWM") - before
    if name == "ours":
        loader.shutdown()
    return {"first_s": times[0], "peak_mib": peak / MIB}


RUNS = {"records": run_records, "parts": run_parts, "indices": run_indices}


def measure(case, needs, count, rounds):
    """Each loader that fits in memory, in fresh processes and alternating rounds; the medians."""
    free = psutil.virtual_memory().available
    runs = {name: [] for name, bytes_each in needs.items() if bytes_each * count < free}
    for name in needs.keys() - runs.keys():
        print(f"Left out: {name}, which may need {needs[name] * count / MIB:,.0f} MiB.\n")
    for _, name in itertools.product(range(rounds), runs):
        print(f"{case}: {name}", file=sys.stderr)
        command = [sys.executable, "-m", "benchmarks.sources", "--run", case, name, str(count)]
        runs[name].append(json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent)))
    return {
        name: {key: statistics.median(result[key] for result in results) for key in results[0]}
        for name, results in runs.items()
    }


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def verdict(met, text):
    print(f"- {'Met' if met else 'MISSED'}: {text}")


def report_records(options):
    count, growth = max(1, round(RECORDS * options.scale)), max(1, options.scale)
    print(f"\n## {count:,} small dicts, shuffled, 4 workers\n")
    results = measure(
        "records", {name: RECORD_LOADERS[name][1] for name in options.loaders}, count, options.rounds
    )
    formats = {
        "records_mib": ",.0f",
        "build_s": ".2f",
        "more_mib": ",.0f",
        "first_s": ".2f",
        "epoch_s": ".1f",
    }
    table(
        [
            "Loader",
            "Records, MiB",
            "Building them, s",
            "More while loading, MiB",
            "First batch, s",
            "Epoch, s",
        ],
        [[RECORD_LOADERS[n][0], *(format(r[k], f) for k, f in formats.items())] for n, r in results.items()],
    )
    if result := results.get("ours"):
        verdict(result["more_mib"] < MOST_MIB * growth, f"{result['more_mib']:.0f} MiB more while loading")
        verdict(result["first_s"] <= FIRST_BATCH_S * growth, f"first batch after {result['first_s']:.2f} s")


def report_parts(options):
    count = max(PARTS * BATCH, round(SAMPLES * options.scale))
    print(f"\n## {count:,} samples of 1 KiB in one dataset and in {PARTS}, shuffled, 2 workers\n")
    result = measure("parts", {"ours": 0}, count, options.rounds)["ours"]
    ratio = result["many"]
    table(
        ["One dataset, samples/s", f"{PARTS} datasets / one", "A copy of the one / one"],
        [[f"{result['rate']:,.0f}", f"{ratio:.3f}", f"{result['copy']:.3f}"]],
    )
    verdict(ratio >= SLOWEST_RATIO, f"{PARTS} datasets load at {ratio:.2f} times the speed of one")


def report_indices(options):
    count = max(1, round(INDICES * options.scale))
    print(f"\n## {count:,} indices, shuffled, 2 workers\n")
    names = {"ours": "from_dataset, MemoryAwareReadingService", "torch": "torch's DataLoader"}
    needs = {name: each for name, each in {"ours": 8, "torch": 60}.items() if name in options.loaders}
    results = measure("indices", needs, count, options.rounds)
    each = {name: result["peak_mib"] * MIB / count for name, result in results.items()}
    table(
        ["Loader", "Peak growth, MiB", "Bytes for each index", "First batch, s"],
        [
            [names[n], f"{r['peak_mib']:,.0f}", f"{each[n]:.1f}", f"{r['first_s']:.2f}"]
            for n, r in results.items()
        ],
    )
    if "ours" in each:
        verdict(each["ours"] <= INDEX_BYTES, f"{each['ours']:.1f} bytes for each index, the loader included")


def main():
    reports = {"records": report_records, "parts": report_parts, "indices": report_indices}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sources", description=__doc__)
    add = parser.add_argument
    add("--scale", type=float, default=1.0, help="multiplies the number of items; 10 is ten times the size")
    add("--cases", nargs="+", choices=list(reports), default=list(reports))
    add("--loaders", nargs="+", choices=list(RECORD_LOADERS), default=list(RECORD_LOADERS))
    add("--rounds", type=int, default=3, help="runs of each loader (default: 3)")
    add("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds must be at least 1, and --scale positive")
    if options.run:
        case, name, count = options.run
        allow_more_workers_than_cores()
        torch.manual_seed(0)
        print(json.dumps(RUNS[case](name, int(count))))
        return
    print(f"Batches of {BATCH}; torch {torch.__version__}; {len(os.sched_getaffinity(0))} CPUs")
    for case in options.cases:
        reports[case](options)


if __name__ == "__main__":
    main()
