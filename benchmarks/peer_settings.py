"""Find each peer's fastest setting on each speed workload, and save it for `python -m benchmarks`.

Every setting keeps the order of batches and the workload's number of workers. Markdown goes to stdout.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.loaders import LOADERS, PEERS
from benchmarks.photo import as_jpeg, sample_photo
from benchmarks.report import table
from benchmarks.workloads import SPEED_WORKLOADS, WORKLOADS, Workload

SAVED = Path(__file__).with_suffix(".json")

_CLEAR_GAIN = 1.1  # a smaller one may be noise, and other settings mostly take more memory
_TIMEOUT_S = 60.0
_SCALES = {"images": 0.25, "jpeg": 0.5, "tokens": 0.5}


def saved(workload: str) -> dict[str, str]:
    """The setting of each peer that has a better one than its first."""
    return json.loads(SAVED.read_text()).get(workload, {})


def choose(rates: dict[str, float]) -> str:
    """The fastest setting, if it clearly beats the first, whose name is empty."""
    best = max(rates, key=rates.__getitem__, default="")
    return best if best and rates[best] > _CLEAR_GAIN * rates.get("", 0) else ""


def _search(name: str, workload: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """Samples per second, by peer and setting. A setting that failed is left out."""
    settings = {peer: ("", *LOADERS[peer].settings) for peer in PEERS if LOADERS[peer].settings}
    groups = [
        {peer: each[turn] for peer, each in settings.items() if turn < len(each)}
        for turn in range(max(map(len, settings.values())))
    ]
    comparisons = [Comparison({}) for _ in groups]
    for number in range(rounds):
        for group, comparison in zip(groups, comparisons, strict=True):
            comparison.play(name, replace(workload, peer_settings=group), list(group), number, _TIMEOUT_S)
    rates: dict[str, dict[str, float]] = {peer: {} for peer in settings}
    for group, comparison in zip(groups, comparisons, strict=True):
        for peer, figures in comparison.medians().items():
            rates[peer][group[peer]] = figures.samples_per_s
        for peer, reason in (comparison.failures | comparison.obstacles).items():
            print(f"{name}: {peer} {group[peer]!r} has no figure: {reason}", file=sys.stderr)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peer_settings", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SPEED_WORKLOADS, default=SPEED_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=1, help="runs of each setting (default: 1)")
    options = parser.parse_args()
    if options.rounds < 1 or (photo := sample_photo()) is None:
        parser.error("--rounds must be at least 1, and `make bench` must have installed the peers")
    for name in options.workloads:
        workload = WORKLOADS[name].scaled(_SCALES.get(name, 1))
        if workload.needs_photo:
            workload = workload.with_photo(as_jpeg(photo))
        rates = _search(name, workload, options.rounds)
        chosen = {peer: setting for peer in rates if (setting := choose(rates[peer]))}
        SAVED.write_text(json.dumps(json.loads(SAVED.read_text()) | {name: chosen}, indent=1) + "\n")
        rows = [
            [peer, "; ".join(f"{s or 'first'}: {r:,.0f}" for s, r in each.items()), chosen.get(peer, "first")]
            for peer, each in rates.items()
        ]
        print(f"## `{name}`\n\n{table(['Peer', 'Samples/s', 'Chosen'], rows)}\n", flush=True)


if __name__ == "__main__":
    main()
