"""Which cases run, and in what order."""

import json
import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.benchmark import Benchmark, CannotRun, Case, Scratch, Table
from benchmarks.options import COMMON
from benchmarks.runner.memory import MEMINFO
from benchmarks.runner.process import ROOT, Run, RunFailed, compiled_copy
from benchmarks.runner.results import BEFORE, Record, Results, machine


class _Side(NamedTuple):
    """A case on one version of the package."""

    label: str
    case: Case
    holder: Path


def run(benchmark: Benchmark, options: Namespace) -> Results:
    """Go round by round, so that a run which is stopped early has figures for every table."""
    results = _results(benchmark, options)

    def save() -> None:
        if options.json:
            results.save(options.json, benchmark.judge(results))

    if not options.rounds and not options.discard:
        return results
    with Scratch() as scratch:
        holders = {"": ROOT}  # by the ending of the label
        if options.against:
            holders = {"": ROOT, BEFORE: options.against}
            holders = {ending: compiled_copy(path, scratch.folder()) for ending, path in holders.items()}
        tables = _chosen_tables(benchmark, options, scratch)
        for table in tables:
            _enter(table, holders, results, options)
        save()
        for number in range(options.rounds):
            for table in tables:
                record = results.records[table.title]
                due = [side for side in _order(table, holders, number) if _is_due(side, record, number)]
                try:
                    for first in range(0, len(due), table.side_by_side):
                        _play(table, due[first : first + table.side_by_side], record, options)
                finally:
                    save()
    return results


def _results(benchmark: Benchmark, options: Namespace) -> Results:
    """New results, or the saved ones if they were measured in the same way."""
    names = [option.name for option in (*benchmark.options, *COMMON) if option.changes_figures]
    settings = {name: getattr(options, name) for name in ("benchmark", *names)}
    new = Results(machine(), json.loads(json.dumps(settings, default=str)))
    if not (options.json and options.json.exists()):
        return new
    saved = Results.load(options.json)
    for name in new.settings if options.rounds else ["benchmark"]:
        _must_match(options.json, f"{name} {saved.settings.get(name)}", f"{name} {new.settings[name]}")
    if options.rounds:
        _must_match(options.json, saved.machine, new.machine)
    return saved


def _must_match(path: Path, saved: str, now: str) -> None:
    if saved != now:
        raise CannotRun(f'{path} was measured with "{saved}", not "{now}": give --json another file')


def _chosen_tables(benchmark: Benchmark, options: Namespace, scratch: Scratch) -> list[Table]:
    tables = []
    for table in benchmark.tables(options, scratch):
        cases = {case.label: case for case in table.cases if options.only in case.label}
        if chosen := [case for case in cases.values() if case.ours or not options.ours]:
            watches_memory = table.watches_memory or bool(options.against)
            tables.append(replace(table, cases=chosen, watches_memory=watches_memory))
    if not tables:
        raise CannotRun("These options leave no case to run.")
    if any(table.watches_memory for table in tables) and not MEMINFO.exists():
        raise CannotRun(f"This reads {MEMINFO}: run it on Linux.")
    return tables


def _enter(table: Table, holders: dict[str, Path], results: Results, options: Namespace) -> None:
    """Give the table its record, with a row for each case."""
    new = Record(table.note, table.heading, list(table.columns), table.reference)
    record = results.records.setdefault(table.title, new)
    for label in options.discard:
        record.discard(label)
    if not options.rounds:
        return
    _must_match(options.json, record.note, table.note)
    for label, case, _ in _order(table, holders, 0):
        record.rounds.setdefault(label, [])
        record.obstacles.pop(label, None)
        if case.obstacle and not record.rounds[label]:
            record.obstacles[label] = case.obstacle
        if case.about and not case.obstacle:
            results.about.setdefault(case.label, case.about)


def _order(table: Table, holders: dict[str, Path], number: int) -> list[_Side]:
    """So that drift favours none, the cases rotate from round to round, and a case's two versions swap."""
    first, order = number % len(table.cases), []
    for case in [*table.cases[first:], *table.cases[:first]]:
        endings = list(holders) if case.ours else [""]
        if number % 2:
            endings.reverse()
        order += [_Side(case.label + ending, case, holders[ending]) for ending in endings]
    return order


def _is_due(side: _Side, record: Record, number: int) -> bool:
    is_out = side.case.obstacle or side.label in record.failures
    return not is_out and len(record.rounds[side.label]) <= number


def _play(table: Table, sides: list[_Side], record: Record, options: Namespace) -> None:
    """The processes import side by side, which saves seconds for each, and then run one at a time."""
    with ExitStack() as stack:
        runs = {label: stack.enter_context(closing(Run(case, holder))) for label, case, holder in sides}
        for each in runs.values():
            each.await_imports()
        for label, each in runs.items():
            print(
                f"{table.title}: round {len(record.rounds[label]) + 1}, {label}", file=sys.stderr, flush=True
            )
            try:
                record.rounds[label].append(each.measure(options.timeout, table.watches_memory))
            except RunFailed as error:
                record.failures[label] = str(error)
