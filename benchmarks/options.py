"""Options as data, and those that several benchmarks share."""

import ast
import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class Option:
    """`details` are arguments of argparse's `add_argument`.

    An option that `changes_figures` must keep its value for as long as rounds are added to a --json file.
    """

    def __init__(
        self, flag: str, help: str, default: Any = None, changes_figures: bool = True, **details: Any
    ) -> None:
        self.flag, self.help, self.default, self.details = flag, help, default, details
        self.name = flag.lstrip("-").replace("-", "_")
        self.changes_figures = changes_figures


def selection(flag: str, help: str, choices: Iterable[Any], **details: Any) -> Option:
    """An option that picks what runs: by default all of the choices."""
    choices = list(choices)
    listed = f"{help}: {' '.join(map(str, choices))}"
    details = {"default": choices, "metavar": "NAME", **details}
    return Option(flag, listed, changes_figures=False, nargs="+", choices=choices, **details)


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise ArgumentTypeError(f"the folder {text} does not exist")
    return Path(text).resolve()


def output(text: str) -> Path:
    return folder(str(Path(text).parent)) / Path(text).name


def _holder_of_package(text: str) -> Path:
    if not Path(text, "torchdata_ext", "__init__.py").is_file():
        raise ArgumentTypeError(f"{text} holds no package torchdata_ext/")
    return folder(text)


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE, as in memory_budget=256MiB")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _of_the_runner(flag: str, help: str, default: Any = None, **details: Any) -> Option:
    return Option(flag, help, default, changes_figures=False, **details)


# Every benchmark has these.
COMMON = [
    _of_the_runner("--rounds", "fresh processes to have for each case", 1, type=at_least(0)),
    _of_the_runner("--only", "run the cases whose labels have this text", "", metavar="TEXT"),
    Option("--ours", "run no peers", False, changes_figures=False, action="store_true"),
    Option(
        "--against",
        "also run each of our cases on the torchdata_ext/ in this folder, and compare",
        type=_holder_of_package,
        metavar="PATH",
    ),
    _of_the_runner("--timeout", "seconds after which a run has failed", math.inf, type=positive),
    _of_the_runner(
        "--json", "keep every round here, and run only what it lacks", type=output, metavar="FILE"
    ),
    _of_the_runner("--discard", "first drop these cases' saved rounds", [], nargs="+", metavar="LABEL"),
    _of_the_runner("--table", "also write the figures, without targets, here", type=output, metavar="FILE"),
]

# A benchmark lists those of these that it reads.
SCALE = Option("--scale", "multiplies the size of the data; 0.1 is a quick run", 1.0, type=positive)
TURNS = Option("--turns", "timed turns of each loader within a process", 5, type=at_least(1))
EPOCHS = Option("--epochs", "epochs in each run", 10, type=at_least(2))
WORKERS = Option("--workers", "the number of workers, in place of each workload's own", type=at_least(0))
PHOTO = Option("--photo", "a photograph for the jpeg workload, in place of scikit-learn's", type=Path)
SERVICE = Option(
    "--service",
    "arguments for our DataLoader and service, as in mode=None prefetch_batches=4",
    [],
    type=_keyword,
    nargs="+",
    action="extend",
    metavar="NAME=VALUE",
)
