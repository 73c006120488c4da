"""Results as Markdown."""

from benchmarks.comparison import Comparison
from benchmarks.loaders import LOADERS, OURS
from benchmarks.records import Figures
from benchmarks.results import Results
from benchmarks.targets import ratio

_REFERENCE = "torch"
_COLUMNS = [  # heading, figure, format
    ("Samples/s", "samples_per_s", ",.0f"),
    ("Peak MiB", "peak_mib", ",.0f"),
    ("Idle MiB", "idle_mib", ",.0f"),
    ("Step waits", "wait_share", ".1%"),
    ("p95 wait, ms", "wait_p95_ms", ",.1f"),
]


def table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [headings, ["---"] * len(headings), *rows])


def markdown(results: Results) -> str:
    parts = ["# Benchmark results", *_introduction(results)]
    for name, comparison in results.comparisons.items():
        parts += _section(name, comparison)
    return "\n\n".join(parts) + "\n"


def targets(results: Results) -> str:
    rows = [[v.target, "" if v.value is None else f"{v.value:.3f}", v.outcome] for v in results.verdicts()]
    return f"\n## Targets\n\n{table(['Target', 'Measured', 'Outcome'], rows)}\n" if rows else ""


def _introduction(results: Results) -> list[str]:
    versions = results.versions
    loaders = [
        f"{name}: {entry.title} {versions[name]}" for name, entry in LOADERS.items() if name in versions
    ]
    parts = [
        f"{results.machine}.\n{'; '.join(loaders)}.",
        f"Medians, with the ratio to {_REFERENCE} in brackets. Times leave out the first epoch. Memory is "
        "the machine's\nrise in AnonPages + Shmem, which other programs disturb. Each loader that has "
        "figures delivered every item\nexactly once in every epoch.",
    ]
    if results.scale != 1:
        parts.append(f"Run at scale {results.scale:g}, which multiplies the number of items.")
    return parts


def _section(name: str, comparison: Comparison) -> list[str]:
    settings, medians = comparison.settings, comparison.medians()
    step = f"a step of {settings['step_s'] * 1000:g} ms" if settings["step_s"] else "no step"
    text = "{items:,} items, batches of {batch_size}, {workers} workers, {step}, {epochs} epochs."
    text = text.format(step=step, **settings)
    if settings["service_arguments"] and any(loader in medians for loader in OURS):
        arguments = ", ".join(f"{key}={value!r}" for key, value in settings["service_arguments"].items())
        text += f" `ours` and `dataloader` have `{arguments}`."
    if chosen := [
        f"{peer}: {setting}" for peer, setting in settings["peer_settings"].items() if peer in medians
    ]:
        text += f"\nPeers' settings: {'; '.join(chosen)}."
    parts, rows = [f"## `{name}`", text], []
    for loader in filter(medians.__contains__, LOADERS):
        cells = _cells(medians[loader], None if loader == _REFERENCE else medians.get(_REFERENCE))
        rows.append([loader, *cells, str(len(comparison.rounds[loader]))])
    if rows:
        parts.append(
            table(["Loader", *(column[0] for column in _COLUMNS), "Peak MiB by epoch", "Rounds"], rows)
        )
    parts += [f"**{loader} cannot run**: {reason}." for loader, reason in comparison.obstacles.items()]
    return parts + [f"**{loader} failed**: {reason}." for loader, reason in comparison.failures.items()]


def _cells(figures: Figures, reference: Figures | None) -> list[str]:
    cells = []
    for _, name, spec in _COLUMNS:
        value = getattr(figures, name)
        suffix = f" ({ratio(value, getattr(reference, name)):.2f}x)" if reference else ""
        cells.append(f"{value:{spec}}{suffix}")
    return [*cells, " / ".join(f"{peak:,.0f}" for peak in figures.epoch_peaks_mib)]
