"""What this package sets out to reach, and whether a run did."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.records import Figures


@dataclass(frozen=True)
class Target:
    """A bound on a figure of ours: on its ratio to a peer's, when there is a peer."""

    workload: str
    label: str
    figure: Callable[[Figures], float]
    peer: str | None = None
    at_most: float | None = None
    at_least: float | None = None


@dataclass(frozen=True)
class Verdict:
    outcome: str  # "pass", "miss" or "not measured"
    target: str
    value: float | None


def _growth(figures: Figures) -> float:
    return ratio(max(figures.epoch_peaks_mib[-2:]), figures.epoch_peaks_mib[0])


TARGETS = [
    Target("segmentation", "peak of the last two epochs / the first's", _growth, at_most=1.05),
    Target("segmentation", "peak", lambda f: f.peak_mib, "torch", at_most=1 / 3),
    Target("segmentation", "idle memory", lambda f: f.idle_mib, "torch", at_most=1 / 4),
    Target("segmentation", "throughput", lambda f: f.samples_per_s, "torch", at_least=1),
    Target("segmentation", "throughput", lambda f: f.samples_per_s, "stock", at_least=1),
    Target("clips", "peak", lambda f: f.peak_mib, "torch", at_most=0.16),
    Target("clips", "share of time the step waits", lambda f: f.wait_share, at_most=0.06),
    Target("lidar", "95th-percentile wait", lambda f: f.wait_p95_ms, "torch", at_most=1 / 5),
    Target("lidar", "throughput", lambda f: f.samples_per_s, "torch", at_least=1),
    Target("images", "throughput", lambda f: f.samples_per_s, "torch", at_least=3),
]


def ratio(value: float, reference: float) -> float:
    """NaN, which meets no bound, when other programs have pushed the reference to zero or below."""
    return value / reference if reference > 0 else float("nan")


def judge(target: Target, medians: dict[str, Figures]) -> Verdict:
    label = f"{target.label} / {target.peer}'s" if target.peer else target.label
    bound = f"at least {target.at_least:.3g}" if target.at_most is None else f"at most {target.at_most:.3g}"
    text = f"`{target.workload}`: {label}, {bound}"
    if "ours" not in medians or (target.peer and target.peer not in medians):
        return Verdict("not measured", text, None)
    value = target.figure(medians["ours"])
    if target.peer:
        value = ratio(value, target.figure(medians[target.peer]))
    met = (target.at_most is None or value <= target.at_most) and (
        target.at_least is None or value >= target.at_least
    )
    return Verdict("pass" if met else "miss", text, value)
