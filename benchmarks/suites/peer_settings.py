"""Find each peer's fastest setting on each speed workload, and save it for `synthetic`.

Every setting keeps the order of batches and the workload's number of workers. Only a run at scale 1 that
tries every setting is saved.
"""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.benchmark import Benchmark, Column, Scratch, Table
from benchmarks.consumer import loader_case
from benchmarks.loaders import LOADERS, PEERS
from benchmarks.options import PHOTO, SCALE, selection
from benchmarks.photo import photograph
from benchmarks.runner.results import Results
from benchmarks.workloads import SPEED_WORKLOADS, WORKLOADS

SAVED = Path(__file__).parents[1] / "peer_settings.json"

_CLEAR_GAIN = 1.1  # a smaller one may be noise, and other settings mostly take more memory
_SCALES = {"images": 0.25, "jpeg": 0.5, "tokens": 0.5}
_SETTINGS = {peer: ("", *LOADERS[peer].settings) for peer in PEERS if LOADERS[peer].settings}


def saved(workload: str) -> dict[str, str]:
    """The setting of each peer that has a better one than its first."""
    return json.loads(SAVED.read_text()).get(workload, {})


def choose(rates: dict[str, float]) -> str:
    """The fastest setting, if it clearly beats the first, whose name is empty."""
    best = max(rates, key=rates.__getitem__, default="")
    return best if best and rates[best] > _CLEAR_GAIN * rates.get("", 0) else ""


def _label(peer: str, setting: str) -> str:
    return f"{peer}: {setting or 'first'}"


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    for name in options.workloads:
        workload = WORKLOADS[name].scaled(_SCALES.get(name, 1) * options.scale)
        if workload.needs_photo:
            workload = workload.with_photo(photograph(options.photo))
        cases = [
            loader_case(peer, replace(workload, peer_settings={peer: setting}), _label(peer, setting))
            for peer, settings in _SETTINGS.items()
            for setting in settings
        ]
        yield Table(name, cases, [Column("Samples/s", "speed")], heading="Setting", watches_memory=True)


def _save(results: Results, options: Namespace) -> None:
    """A peer that has no figures, as one that is not installed, keeps its saved setting."""
    for name, record in results.records.items():
        speeds, chosen = {label: each["speed"] for label, each in record.medians().items()}, saved(name)
        for peer, settings in _SETTINGS.items():
            if rates := {
                each: speeds[_label(peer, each)] for each in settings if _label(peer, each) in speeds
            }:
                chosen[peer] = choose(rates)
        chosen = {peer: setting for peer, setting in chosen.items() if setting}
        print(f"\nChosen for {name}: {chosen}")
        if results.settings["scale"] == 1 and not options.only:
            SAVED.write_text(json.dumps(json.loads(SAVED.read_text()) | {name: chosen}, indent=1) + "\n")


BENCHMARK = Benchmark(
    _tables,
    [selection("--workloads", "any of", SPEED_WORKLOADS), SCALE, PHOTO],
    defaults={"timeout": 60},
    finish=_save,
)
