"""Compare loaders on the benchmark workloads. Markdown goes to stdout, progress to stderr.

The exit status is 1 if a loader crashed, hung, or lost or repeated an item. A missed target is only reported.
"""

import argparse
import ast
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.comparison import compare
from benchmarks.loaders import LOADERS
from benchmarks.measure import MEMINFO
from benchmarks.photo import sample_photo, write_jpeg
from benchmarks.targets import TARGETS, judge
from benchmarks.workloads import WORKLOADS, Workload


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
    for flag, table in (("--workloads", WORKLOADS), ("--loaders", LOADERS)):
        names = list(table)
        add(flag, nargs="+", choices=names, default=names, metavar="NAME", help=f"default: {' '.join(names)}")
    add("--rounds", type=int, default=3, help="runs of each loader on each workload (default: 3)")
    add("--scale", type=float, default=1.0, help="multiplies the number of items; 0.1 is a quick run")
    add(
        "--service",
        type=_service_argument,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="arguments for MemoryAwareReadingService, as in between_epochs=keep prefetch_batches=4",
    )
    add("--photo", type=Path, help="a photograph for the jpeg workload (default: one from scikit-learn)")
    add("--timeout", type=float, default=600.0, help="seconds after which a run has failed (default: 600)")
    add("--json", type=Path, metavar="FILE", help="also write the figures of every round to this file")
    return parser


def _prepare(name: str, options: argparse.Namespace) -> Workload:
    workload = WORKLOADS[name].scaled(options.scale)
    if workload.needs_photo:
        source = options.photo or sample_photo()
        if source is None:
            sys.exit(
                f"{name} needs a photograph: run `pip install -r requirements-bench.txt` or pass --photo"
            )
        with tempfile.TemporaryDirectory() as folder:
            jpeg = Path(folder, "photo.jpg")
            try:
                write_jpeg(source, jpeg)
            except OSError as error:
                sys.exit(f"cannot read the photograph ({error}): pass another with --photo")
            workload = workload.with_photo(jpeg)
    return replace(workload, service_arguments=workload.service_arguments | dict(options.service))


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    for flag in ("rounds", "scale", "timeout"):
        if not 0 < getattr(options, flag) < math.inf:
            parser.error(f"--{flag} must be above 0, not {getattr(options, flag)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: the folder {options.json.parent} does not exist")
    if not MEMINFO.exists():
        parser.error(f"the benchmarks read {MEMINFO}: run them on Linux")
    workloads = {name: _prepare(name, options) for name in options.workloads}
    loaders = list(dict.fromkeys(options.loaders))

    print(report.introduction(options.rounds, options.scale), flush=True)
    comparisons = {}
    for name, workload in workloads.items():
        comparisons[name] = compare(name, workload, loaders, options.rounds, options.timeout)
        print(report.section(name, comparisons[name]), flush=True)
    verdicts = [judge(t, comparisons[t.workload].medians()) for t in TARGETS if t.workload in comparisons]
    if verdicts:
        print(report.target_lines(verdicts))
    if options.json:
        options.json.write_text(json.dumps(report.as_json(comparisons, verdicts, options.scale), indent=2))
    return int(any(comparison.failures for comparison in comparisons.values()))


if __name__ == "__main__":
    sys.exit(main())
