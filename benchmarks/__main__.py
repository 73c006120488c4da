"""Compare loaders on the benchmark workloads. Markdown goes to stdout, progress to stderr.

With --json, the figures are saved as they come, and a later command with the same file runs only what is
missing: more rounds, other workloads or loaders, or with --rounds 0 nothing but the table and the chart.

The exit status is 1 if a loader crashed, hung, or lost or repeated an item. A missed target is only reported.
"""

import argparse
import ast
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import peer_settings, report
from benchmarks.comparison import Comparison
from benchmarks.loaders import LOADERS
from benchmarks.measure import MEMINFO
from benchmarks.photo import as_jpeg, sample_photo
from benchmarks.results import Results, machine
from benchmarks.targets import UNDER_INSTALL
from benchmarks.workloads import SPEED_WORKLOADS, WORKLOADS, Workload

_WITH_PEERS = [name for name in LOADERS if name != "installed"]
_WITHOUT_PEERS = ["torch", "stock", "ours", "dataloader", "torchmode"]


def _service_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, as in memory_budget=256MiB")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    workloads = {"nargs": "+", "choices": list(WORKLOADS), "metavar": "NAME"}
    loaders = {**workloads, "choices": list(LOADERS)}
    add("--workloads", **workloads, default=list(WORKLOADS), help=f"default: {' '.join(WORKLOADS)}")
    add(
        "--loaders",
        **loaders,
        help=f"default: {' '.join(_WITH_PEERS)} on {' '.join(SPEED_WORKLOADS)}; "
        f"{' '.join(_WITHOUT_PEERS)} on the other workloads; also installed on {' '.join(UNDER_INSTALL)}",
    )
    add("--rounds", type=int, default=3, help="runs to have of each loader on each workload (default: 3)")
    add("--scale", type=float, help="multiplies the number of items; 0.1 is a quick run (default: 1)")
    add(
        "--service",
        type=_service_argument,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="arguments for this package's loaders, as in between_epochs=keep prefetch_batches=4",
    )
    add("--photo", type=Path, help="a photograph for the jpeg workload (default: one from scikit-learn)")
    add("--timeout", type=float, default=120.0, help="seconds after which a run has failed (default: 120)")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="keep the figures of every round here, adding to what it has",
    )
    add(
        "--discard",
        **loaders,
        default=[],
        help="first drop these loaders' saved rounds and failures, on the chosen workloads",
    )
    add("--table", type=Path, metavar="FILE", help="also write the figures, without targets, to this file")
    add("--chart", type=Path, metavar="FILE", help="draw throughput against peak memory, as .png or .svg")
    return parser


def _options(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(argv)
    for flag in ("scale", "timeout"):
        if (value := getattr(options, flag)) is not None and not 0 < value < math.inf:
            parser.error(f"--{flag} must be above 0, not {value}")
    if options.rounds < (0 if options.json and options.json.exists() else 1):
        parser.error(f"--rounds must be above 0, or 0 with a --json file that exists, not {options.rounds}")
    for flag in ("json", "table", "chart"):
        if (path := getattr(options, flag)) and not path.parent.is_dir():
            parser.error(f"--{flag}: the folder {path.parent} does not exist")
    if options.chart and options.chart.suffix not in (".png", ".svg"):
        parser.error(f"--chart: {options.chart} must end in .png or .svg")
    if not MEMINFO.exists():
        parser.error(f"the benchmarks read {MEMINFO}: run them on Linux")
    return options


def _results(options: argparse.Namespace) -> Results:
    if not (options.json and options.json.exists()):
        return Results(machine(), options.scale or 1.0)
    try:
        results = Results.load(options.json)
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"{options.json} holds no results of this benchmark ({error!r}): give --json another file")
    if options.rounds:
        _must_match(options.json, results.machine, machine())
        _must_match(options.json, f"scale {results.scale}", f"scale {options.scale or results.scale}")
    for name in filter(results.comparisons.__contains__, options.workloads):
        for loader in options.discard:
            results.comparisons[name].discard(loader)
    return results


def _must_match(path: Path, saved: object, now: object) -> None:
    if saved != now:
        sys.exit(f"{path} was measured with {saved}, not {now}: give --json another file")


def _prepare(name: str, scale: float, options: argparse.Namespace, folder: Path) -> Workload:
    workload = WORKLOADS[name].scaled(scale)
    if workload.shards:
        workload = workload.with_shards(folder)
    if workload.needs_photo:
        source = options.photo or sample_photo()
        if source is None:
            sys.exit(f"{name} needs a photograph: run `make bench`, which installs one, or pass --photo")
        try:
            workload = workload.with_photo(as_jpeg(source))
        except OSError as error:
            sys.exit(f"cannot read the photograph ({error}): pass another with --photo")
    arguments = workload.service_arguments | dict(options.service)
    return replace(workload, service_arguments=arguments, peer_settings=peer_settings.saved(name))


def _measure(results: Results, options: argparse.Namespace, folder: Path) -> None:
    """Go round by round, so that a run which is stopped early has figures for every workload."""
    workloads = {name: _prepare(name, results.scale, options, folder) for name in options.workloads}
    for name, workload in workloads.items():
        comparison = results.comparisons.setdefault(name, Comparison(workload.settings()))
        _must_match(options.json, comparison.settings, workload.settings())
    for number in range(options.rounds):
        for name, workload in workloads.items():
            default = _WITH_PEERS if name in SPEED_WORKLOADS else _WITHOUT_PEERS
            comparison, default = results.comparisons[name], default + ["installed"] * (name in UNDER_INSTALL)
            loaders = list(dict.fromkeys(options.loaders or default))
            try:
                comparison.play(name, workload, loaders, number, options.timeout)
            finally:
                for loader in comparison.rounds:
                    results.versions.setdefault(loader, LOADERS[loader].version() or "")
                if options.json:
                    results.save(options.json)


def main(argv: list[str] | None = None) -> int:
    options = _options(argv)
    results = _results(options)
    if options.rounds:
        with tempfile.TemporaryDirectory() as folder:
            _measure(results, options, Path(folder))
    elif options.discard:
        results.save(options.json)
    text = report.markdown(results)
    print(text + report.targets(results), end="")
    if options.table:
        options.table.write_text(text)
    if options.chart:
        from benchmarks import chart  # matplotlib is slow to import

        chart.draw(results, options.chart)
    return int(any(comparison.failures for comparison in results.comparisons.values()))


if __name__ == "__main__":
    sys.exit(main())
