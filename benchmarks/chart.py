"""Throughput against peak memory, one panel for each workload."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks.benchmark import Figures, ratio
from benchmarks.loaders import LOADERS, OURS
from benchmarks.runner.results import Results
from benchmarks.workloads import SPEED_WORKLOADS

_STYLES = {  # marker, colour: each tells the loaders apart without the other
    "ours": ("o", "#0057b8"),
    "dataloader": ("D", "#56b4e9"),
    "torchmode": ("d", "#9ad0f0"),
    "installed": ("*", "#9ad0f0"),
    "torch": ("s", "#d55e00"),
    "tuned": ("p", "#8c2d04"),
    "stock": ("X", "#222222"),
    "nodes": ("^", "#e69f00"),
    "spdl": ("v", "#009e73"),
    "grain": ("P", "#cc79a7"),
    "batchgenerators": ("<", "#888888"),
}


def draw(results: Results, path: Path) -> None:
    """Draw the speed workloads, or whatever was measured if none of them was."""
    measured = {title.strip("`"): each.medians() for title, each in results.records.items() if each.medians()}
    shown = {name: measured[name] for name in SPEED_WORKLOADS if name in measured} or measured
    columns, rows = 1 if len(shown) < 2 else 2, max(1, math.ceil(len(shown) / 2))
    figure = Figure(figsize=(9, 1.1 + 2.6 * rows), dpi=130, layout="constrained")
    handles = {}
    for number, (name, medians) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        _panel(axes, name, medians)
        handles.update({line.get_label(): line for line in axes.lines})
    names = [name for name in _STYLES if name in handles]
    titles = [LOADERS[name].title for name in names]
    figure.legend(
        map(handles.get, names), titles, loc="outside lower center", ncols=4, frameon=False, fontsize=9
    )
    scale = results.settings["scale"]
    at_scale = "" if scale == 1 else f", at scale {scale:g}"
    figure.suptitle(
        f"Throughput against peak memory: up and left is better\n{results.machine}{at_scale}", size=10
    )
    figure.savefig(path)


def _panel(axes: Axes, name: str, medians: dict[str, Figures]) -> None:
    title = name
    for loader in filter(medians.__contains__, reversed(_STYLES)):
        (marker, colour), figures = _STYLES[loader], medians[loader]
        size = {"ours": 9, "dataloader": 10}.get(loader, 8)
        style = {"color": colour, "markersize": size, "markeredgecolor": "white", "markeredgewidth": 0.6}
        axes.plot(figures["peak_mib"], figures["speed"], marker, label=loader, clip_on=False, **style)
    if OURS[0] in medians and "torch" in medians:
        ours, torch = medians[OURS[0]], medians["torch"]
        speed, memory = ratio(ours["speed"], torch["speed"]), ratio(ours["peak_mib"], torch["peak_mib"])
        title += f": {speed:.1f}x torch's speed in {memory:.2f}x its memory"
    peaks = [figures["peak_mib"] for figures in medians.values()]
    axes.set_xlim(min(0, *peaks), 1.08 * max(1, *peaks))
    axes.set_ylim(0, 1.12 * max(figures["speed"] for figures in medians.values()))
    axes.set_title(title, loc="left", size=9, weight="bold")
    axes.set_xlabel("peak memory, MiB", size=9)
    axes.set_ylabel("samples per second", size=9)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.tick_params(labelsize=8)
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
