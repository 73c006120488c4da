"""What this package sets out to reach, and whether a run did."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

from benchmarks.benchmark import Figures, Verdict, bounded, ratio
from benchmarks.loaders import PEERS
from benchmarks.workloads import SPEED_WORKLOADS, WORKLOADS

BEST_PEER = "the best peer"
UNDER_INSTALL = "segmentation", "clips"


@dataclass(frozen=True)
class Target:
    """A bound on a figure of `loader`: on its ratio to that of `peer`, when there is one."""

    workload: str
    label: str
    figure: Callable[[Figures], float]
    peer: str | None = None
    at_most: float | None = None
    at_least: float | None = None
    loader: str = "ours"


def _growth(figures: Figures) -> float:
    return ratio(max(figures["epoch_peaks_mib"][-2:]), figures["epoch_peaks_mib"][0])


_speed, _peak = itemgetter("speed"), itemgetter("peak_mib")
_SPEED_UPS = {"images": (6, 1.5), "jpeg": (1.3, 1.05), "tokens": (5, 1), "skewed": (1.35, 1)}

TARGETS = [
    *(
        Target(name, "throughput", _speed, peer, at_least=least)
        for name, bounds in _SPEED_UPS.items()
        for peer, least in zip(("torch", BEST_PEER), bounds, strict=True)
    ),
    *(Target(name, "peak", _peak, "torch", at_most=1) for name in SPEED_WORKLOADS),
    Target("segmentation", "peak of the last two epochs / the first's", _growth, at_most=1.05),
    Target("segmentation", "peak", _peak, "torch", at_most=1 / 3),
    Target("segmentation", "idle memory", itemgetter("idle_mib"), "torch", at_most=1 / 4),
    Target("segmentation", "throughput", _speed, "torch", at_least=1),
    Target("segmentation", "throughput", _speed, "stock", at_least=1),
    Target("clips", "peak", _peak, "torch", at_most=0.16),
    Target("clips", "share of time the step waits", itemgetter("wait_share"), at_most=0.06),
    Target("lidar", "95th-percentile wait", itemgetter("wait_p95_ms"), "torch", at_most=1 / 5),
    *(Target(name, "throughput", _speed, "torch", at_least=1) for name in ("lidar", "text", "shards")),
    *(Target(name, "throughput", _speed, "ours", at_least=0.9, loader="dataloader") for name in WORKLOADS),
    *(Target(name, "peak", _peak, "ours", at_most=1.1, loader="dataloader") for name in WORKLOADS),
    *(Target(name, "throughput", _speed, "torch", at_least=0.95, loader="torchmode") for name in WORKLOADS),
    *(Target(name, "peak", _peak, "torch", at_most=1, loader="torchmode") for name in WORKLOADS),
    *(Target(name, "peak", _peak, "torch", at_most=0.75, loader="installed") for name in UNDER_INSTALL),
]


def judge(target: Target, medians: dict[str, Figures]) -> Verdict:
    peer = named = target.peer
    if peer == BEST_PEER and (ran := [name for name in PEERS if name in medians]):
        peer = max(ran, key=lambda name: target.figure(medians[name]))
        missing = [name for name in PEERS if name not in ran]
        named = f"{BEST_PEER} ({peer}{'; without ' + ', '.join(missing) if missing else ''})"
    what = f"`{target.workload}`: {target.label}, {target.loader}{f' / {named}' if named else ''}"
    value = None
    if target.loader in medians and (peer is None or peer in medians):
        value = target.figure(medians[target.loader])
        if peer:
            value = ratio(value, target.figure(medians[peer]))
    return bounded(what, value, target.at_least, target.at_most)
