"""Results as Markdown."""

from typing import Any

from benchmarks.benchmark import Column, Figures, Verdict, ratio
from benchmarks.runner import changes as comparison
from benchmarks.runner.results import Record, Results


def table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [headings, ["---"] * len(headings), *rows])


def figures(results: Results, introduction: str) -> str:
    about = "; ".join(f"{label}: {text}" for label, text in results.about.items())
    parts = ["# Benchmark results", f"{results.machine}." + (f"\n{about}." if about else ""), introduction]
    if (scale := results.settings.get("scale", 1)) != 1:
        parts.append(f"Run at scale {scale:g}, which multiplies the size of the data.")
    for title, record in results.records.items():
        parts += [f"## {title}", record.note, *_section(record)]
    return "\n\n".join(filter(None, parts))


def targets(verdicts: list[Verdict]) -> str:
    rows = [[target, "" if value is None else f"{value:.3f}", outcome] for target, value, outcome in verdicts]
    return f"## Targets\n\n{table(['Target', 'Measured', 'Outcome'], rows)}" if rows else ""


def changes(results: Results) -> str:
    found = list(comparison.changes(results))
    if not found:
        return ""
    headings = ["Case", "Speed before", "After", "After/before", "Peak MiB before", "After", "After/before"]
    rows = [[change.name, *_pair_cells(change.speed), *_pair_cells(change.peak_mib)] for change in found]
    losses = [f"- {change.name}: {loss}" for change in found for loss in change.losses()]
    parts = [
        f"## Against {results.settings['against']}",
        "A ratio is the median of the rounds' ratios, with their range in brackets.",
        table(headings, rows),
        f"### Losses of more than {comparison.TOLERANCE:.0%}",
        "\n".join(losses) or "None.",
    ]
    return "\n\n".join(parts)


def _section(record: Record) -> list[str]:
    """The table, without the columns that no case has. A figure named "text" is printed below it."""
    medians, parts = record.medians(), []
    columns = [column for column in record.columns if any(column.figure in row for row in medians.values())]
    rows = []
    for label, row in medians.items():
        reference = {} if label == record.reference else medians.get(record.reference, {})
        cells = [_cell(column, row, reference) for column in columns]
        rows.append([label, *cells, str(len(record.rounds[label]))])
    if columns:
        parts.append(table([record.heading, *(column.heading for column in columns), "Rounds"], rows))
    parts += [f"{label}: {row['text']}" for label, row in medians.items() if "text" in row]
    parts += [f"**{label} cannot run**: {reason}." for label, reason in record.obstacles.items()]
    return parts + [f"**{label} failed**: {reason}." for label, reason in record.failures.items()]


def _cell(column: Column, row: Figures, reference: Figures) -> str:
    value: Any = row.get(column.figure, "")
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " / ".join(format(each, column.format) for each in value)
    suffix = f" ({ratio(value, reference[column.figure]):.2f}x)" if column.figure in reference else ""
    return f"{value:{column.format}}{suffix}"


def _pair_cells(pair: comparison.Pair | None) -> list[str]:
    if pair is None:
        return ["", "", ""]
    spread = f" ({min(pair.ratios):.2f} to {max(pair.ratios):.2f})" if len(pair.ratios) > 1 else ""
    before, after = (f"{value:,.0f}" if value >= 100 else f"{value:.1f}" for value in pair[:2])
    return [before, after, f"{pair.ratio:.2f}{spread}"]
