"""Memory over time as a figure. Importing this needs matplotlib; it leaves pyplot and its backend alone."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence

from torchdata_ext._report.notebook import printable
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._records import Mark, MemorySnapshot, column_sum, footprint, titles

try:
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("a plot needs matplotlib: run `pip install 'torchdata-ext[plot]'`") from error

_MIB = 2**20
_LAYERS = {
    "anonymous (heap)": "#0072b2",
    "shared, mapped": "#e69f00",
    "shared, not mapped": "#d55e00",
    "file-backed": "#c8ccd0",
}
_NAMED_PROCESSES = 7
_MAX_PROCESSES = 200
_MAX_MARK_LINES = 100
_LABELS_ACROSS = 40
_MAX_DOTTED_SAMPLES = 100
_LIMIT_IN_VIEW = 2  # a limit more than this many times the peak would flatten the curve


class _NotebookFigure(Figure):
    """A notebook can show it without pyplot."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def file_types() -> list[str]:
    return sorted(FigureCanvasBase.get_supported_filetypes())


def draw(snapshots: Sequence[MemorySnapshot], marks: Sequence[Mark]) -> Figure:
    figure = _NotebookFigure(figsize=(9, 6), layout="constrained")
    if not snapshots:
        figure.text(0.5, 0.5, "The process ended before its memory could be read.", ha="center")
        return figure
    whole = figure.add_subplot(2, 1, 1)
    each = figure.add_subplot(2, 1, 2, sharex=whole)
    measure = "pss" if any(snapshot.total_pss for snapshot in snapshots) else "rss"
    dot = "." if len(snapshots) <= _MAX_DOTTED_SAMPLES else ""
    _draw_whole(whole, snapshots, measure, dot)
    _draw_each(each, snapshots, measure, dot)
    _draw_marks(whole, each, marks)
    each.set_xlabel("seconds")
    whole.tick_params(labelbottom=False)
    for axes in (whole, each):
        axes.set_ylabel("MiB")
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        handles, labels = axes.get_legend_handles_labels()
        if handles:
            order = -1 if axes is whole else 1  # list the layers from the top, as they are stacked
            legend = axes.legend(
                handles[::order], labels[::order], loc="upper left", bbox_to_anchor=(1, 1), frameon=False
            )
            for text in legend.get_texts():
                text.set_parse_math(False)
    return figure


def _draw_whole(axes: Axes, snapshots: Sequence[MemorySnapshot], measure: str, dot: str) -> None:
    def series(field: str) -> list[float]:
        return [(column_sum(snapshot.processes, field) or 0) / _MIB for snapshot in snapshots]

    times = [snapshot.time for snapshot in snapshots]
    peak = max(map(footprint, snapshots))
    if measure == "pss":
        unmapped = [(snapshot.unmapped or 0) / _MIB for snapshot in snapshots]
        layers = (series("anonymous"), series("shared"), unmapped, series("file"))
        axes.stackplot(times, *layers, labels=list(_LAYERS), colors=list(_LAYERS.values()), linewidth=0)
    totals = [footprint(snapshot) / _MIB for snapshot in snapshots]
    label = "in RAM" if measure == "pss" else "summed RSS"
    axes.plot(times, totals, color="black", linewidth=1, marker=dot, label=label)
    if any(swap := series("swap")):
        axes.plot(times, swap, color="#cc79a7", marker=dot, label="in swap")
    title = f"All processes: peak {format_size(peak)}"
    if limit := next((each.cgroup_limit for each in reversed(snapshots) if each.cgroup_limit), None):
        title += f", cgroup limit {format_size(limit)}"
        if limit <= _LIMIT_IN_VIEW * peak:
            axes.axhline(limit / _MIB, color="red", linestyle="--", linewidth=1, label="cgroup limit")
    axes.set_title(title, loc="left")


def _draw_each(axes: Axes, snapshots: Sequence[MemorySnapshot], measure: str, dot: str) -> None:
    curves: dict[int, dict[float, float]] = defaultdict(dict)
    names = titles([process for snapshot in snapshots for process in snapshot.processes])
    for snapshot in snapshots:
        for process in snapshot.processes:
            if (size := getattr(process, measure)) is not None:
                curves[process.pid][snapshot.time] = size / _MIB
    largest = sorted(curves, key=lambda pid: -max(curves[pid].values()))[:_MAX_PROCESSES]
    for rank, pid in enumerate(largest):
        named = rank < _NAMED_PROCESSES
        others = f"{len(largest) - rank} more" if rank == _NAMED_PROCESSES else None
        axes.plot(
            list(curves[pid]),
            list(curves[pid].values()),
            color=f"C{rank}" if named else "#b8b8b8",
            linewidth=1.2,
            marker=dot if len(curves[pid]) > 1 else ".",
            zorder=3 if named else 2,
            label=f"{pid} {printable(names[pid])[:24]}" if named else others,
        )
    axes.set_title(f"{measure.upper()} of each process", loc="left")


def _draw_marks(whole: Axes, each: Axes, marks: Sequence[Mark]) -> None:
    shown = marks[:: math.ceil(len(marks) / _MAX_MARK_LINES) or 1]
    for mark in shown:
        for axes in (whole, each):
            axes.axvline(mark.time, color="#555555", linestyle=":", linewidth=0.8)
    if shown:
        whole.set_ylim(top=whole.get_ylim()[1] * 1.3)  # room for the labels
    left, right = whole.get_xlim()
    free_from = -math.inf
    for mark in shown:
        if mark.time >= free_from:
            free_from = mark.time + (right - left) / _LABELS_ACROSS
            whole.annotate(
                printable(mark.label)[:30],
                (mark.time, 1),
                xycoords=whole.get_xaxis_transform(),
                xytext=(2, 0),
                textcoords="offset points",
                rotation=90,
                verticalalignment="top",
                fontsize="small",
                parse_math=False,
            )
