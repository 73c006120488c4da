"""What a benchmark declares: tables of cases, the columns that show their figures, and targets."""

from __future__ import annotations

import math
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from benchmarks.options import Option
    from benchmarks.runner.results import Results

MIB = 2**20

# By name: a number, a `Rise`, a list of either, or a text. `--against` compares "speed" and "peak_mib". A
# case that measures several loaders has such a pair for each, as in "service.speed" and "service.peak_mib".
Figures = dict[str, Any]


class CannotRun(Exception):
    """The benchmark lacks something. The message says what to do."""


class Rise(NamedTuple):
    """For the runner to fill in: the machine's highest memory in these spans, in MiB above a baseline.

    The times are those of `time.monotonic`, which all processes share.
    """

    baseline_at: float
    spans: Sequence[tuple[float, float]]  # start, end


class MedianRise(NamedTuple):
    """For the runner to fill in: the median of these."""

    rises: Sequence[Rise]


@dataclass(frozen=True)
class Case:
    """A row of a table. In each round, `measure` is pickled and called in a fresh process."""

    label: str
    measure: Callable[[], Figures]
    ours: bool = True  # False for a peer
    imports: Sequence[str] = ()  # modules to import before the process has its turn
    folder: Path | None = None  # goes in front of the process's import path
    obstacle: str | None = None  # why it cannot run here
    about: str = ""  # what the label stands for


class Column(NamedTuple):
    heading: str
    figure: str
    format: str = ",.0f"


@dataclass(frozen=True)
class Table:
    title: str
    cases: Sequence[Case]
    columns: Sequence[Column]
    note: str = ""  # the settings, in words
    heading: str = "Loader"  # of the labels' column
    reference: str | None = None  # the label of the case to which the others' figures get a ratio
    watches_memory: bool = False  # otherwise a `Rise` is filled in only under --against
    side_by_side: int = 12  # so many processes do their imports at once, and then wait for their turns


class Verdict(NamedTuple):
    target: str
    value: float | None
    outcome: str  # "pass", "miss" or "not measured"


class Scratch(ExitStack):
    """Holds the files and servers that the cases need, until the last round has ended."""

    def folder(self, within: Path | None = None) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(dir=within)))


@dataclass(frozen=True)
class Benchmark:
    tables: Callable[[Namespace, Scratch], Iterable[Table]]
    options: Sequence[Option] = ()  # beside `options.COMMON`
    defaults: dict[str, Any] = field(default_factory=dict)  # of options, where it wants others
    # The verdicts on one table, from its title and the medians by label.
    verdicts: Callable[[str, dict[str, Figures], Results], Iterable[Verdict]] | None = None
    strict: bool = False  # a missed target makes the exit status 1
    introduction: str = ""
    finish: Callable[[Results, Namespace], None] | None = None  # writes files of its own

    def judge(self, results: Results) -> list[Verdict]:
        if self.verdicts is None:
            return []
        records = results.records.items()
        return [each for title, record in records for each in self.verdicts(title, record.medians(), results)]


def bounded(
    what: str, value: float | None, at_least: float | None = None, at_most: float | None = None
) -> Verdict:
    """Hold a value against one bound. None is a value that was not measured."""
    if at_most is None:
        target, is_met = f"{what}, at least {at_least:.3g}", value is not None and value >= at_least
    else:
        target, is_met = f"{what}, at most {at_most:.3g}", value is not None and value <= at_most
    if value is None:
        return Verdict(target, None, "not measured")
    return Verdict(target, value, "pass" if is_met else "miss")


def ratio(value: float, reference: float) -> float:
    """NaN, which meets no bound, when other programs have pushed the reference to zero or below."""
    return value / reference if reference > 0 else math.nan
