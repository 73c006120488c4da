"""The command line: `python -m benchmarks NAME [options]`."""

import ast
import importlib
import math
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

from benchmarks.benchmark import Benchmark
from benchmarks.options import COMMON, Option

SUITES = {path.stem: path for path in sorted(Path(__file__).with_name("suites").glob("[!_]*.py"))}

_DESCRIPTION = """Markdown goes to stdout, progress to stderr. `NAME --help` lists a benchmark's options.
The exit status is 1 if a loader crashed, hung, or lost or repeated an item."""


def parse(argv: list[str] | None = None) -> tuple[Benchmark, Namespace]:
    """Only the benchmark that is named gets imported, so the others' libraries need not be installed."""
    argv = sys.argv[1:] if argv is None else argv
    layout = {"formatter_class": RawDescriptionHelpFormatter}
    parser = ArgumentParser("python -m benchmarks", description=_DESCRIPTION, **layout)
    names = parser.add_subparsers(dest="benchmark", required=True, metavar="NAME")
    for name, path in SUITES.items():
        about = ast.get_docstring(ast.parse(path.read_text()))
        own = names.add_parser(name, help=about.splitlines()[0], description=about, **layout)
        if argv[:1] == [name]:
            benchmark = importlib.import_module(f"benchmarks.suites.{name}").BENCHMARK
            for option in (*benchmark.options, *COMMON):
                _add(own, option, benchmark.defaults.get(option.name, option.default))
    options = parser.parse_args(argv)
    if options.rounds == 0 and not (options.json and options.json.exists()):
        parser.error("--rounds must be above 0, or 0 with a --json file that exists")
    return benchmark, options


def _add(parser: ArgumentParser, option: Option, default: object) -> None:
    help = option.help
    if default and default not in (math.inf, option.details.get("choices")):
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        help += f" (default: {shown})"
    parser.add_argument(option.flag, help=help, default=default, **option.details)
