"""Turns a loader's counters into findings in words. docs/troubleshooting.md lists the thresholds."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Sequence

from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size

_MIB = 1 << 20
_STALL_SHARE, _STALL_S = 0.1, 0.1
_BUSY_SHARE = 0.7
_LARGE_BYTES = 32 * _MIB
_DECODED_BYTES = 16 << 10
_SLOWDOWN_RATIO = 1.5


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that ``diagnose()`` found, with its evidence and the change that should fix it."""

    cause: str  # a stable name that programs can test for
    summary: str
    evidence: str
    change: str

    def __str__(self) -> str:
        details = (f"Evidence: {self.evidence}", f"Change: {self.change}")
        indented = (textwrap.fill(t, 100, initial_indent="  ", subsequent_indent="    ") for t in details)
        return "\n".join((self.summary, *indented))


class Diagnosis(tuple[Finding, ...]):
    """The findings that ``diagnose()`` returns, which print as text; a healthy loader has none."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "No findings."


def diagnose(history: Sequence[EpochCounters], fixed_depth: int | None) -> Diagnosis:
    epochs = [_Epoch(counters) for counters in history if counters.batches]
    if not epochs:
        raise RuntimeError(
            "There is nothing to diagnose yet. Iterate the loader first, and for a DataLoader2 call "
            "diagnose() on the loader or on loader.reading_service, which is a copy of your service."
        )
    # Prefer an epoch of several batches: one that only peeked at a batch says little.
    latest = next((epoch for epoch in reversed(epochs) if epoch.counters.batches > 1), epochs[-1])
    earlier = epochs[: epochs.index(latest)]
    stall = []
    if latest.stalled:  # only the most specific cause of the consumer's waits is reported
        cause = _serial(latest) or _limits(latest, fixed_depth) or _storage(latest, earlier)
        stall.append(cause or _bottleneck(latest))
    return Diagnosis((*stall, *_slowdown(latest, earlier), *_memory(epochs)))


class _Epoch:
    """The figures that ``diagnose`` derives from one epoch's counters; "steady" omits the first batch."""

    def __init__(self, counters: EpochCounters) -> None:
        self.counters, self.used = counters, counters.used()
        self.stages = self.used.reading.stages
        self.waited_s = counters.wait_seconds - counters.first_wait_seconds
        self.steady_s = max(1e-9, counters.steady_seconds)
        self.busy = self.used.busy_s / (max(1, counters.workers) * self.steady_s)
        self.stalled = self.waited_s > max(_STALL_S, _STALL_SHARE * self.steady_s)

    def waits(self) -> str:
        return f"The consumer waited for {self.waited_s / self.steady_s:.0%} of epoch {self.counters.epoch}"

    def slowest(self, names: Sequence[str] | None = None) -> str:
        name = max(self.stages if names is None else names, key=self.stages.__getitem__, default=None)
        return "" if name is None else f" The slowest stage is {name}, with {self.stages[name]:.2f} s."


def _serial(epoch: _Epoch) -> Finding | None:
    used, unsharded = epoch.used, epoch.used.reading.unsharded
    head = used.head_busy_s / epoch.steady_s
    repeated = sum(epoch.stages[name] for name in unsharded) / max(1e-9, used.busy_s)
    if head > _BUSY_SHARE > epoch.busy:
        where = (
            f"The one process that runs it was busy {min(1, head):.0%} of the time, and the workers "
            f"{epoch.busy:.0%}."
        )
    elif not head and epoch.counters.workers > 1 and repeated > 0.5:
        where = f"Every worker repeats it for every item, which took {repeated:.0%} of their time."
    else:
        return None
    return Finding(
        "serial",
        "The expensive step comes before the sharding point, so it runs serially.",
        f"{epoch.waits()}. {where}{epoch.slowest(unsharded)}",
        "Put .sharding_filter() before that step, on indices or paths, and keep only maps after it.",
    )


def _limits(epoch: _Epoch, fixed_depth: int | None) -> Finding | None:
    counters = epoch.counters
    idle = f"{epoch.waits()} while the workers were busy only {epoch.busy:.0%} of the time."
    size = counters.bytes // counters.batches
    if epoch.busy >= _BUSY_SHARE or not counters.workers:
        return None
    if counters.refused_batches > counters.batches / 4:
        wanted = size * max(4, 2 * counters.peak_batches_in_flight + 2)
        return Finding(
            "budget",
            "The memory budget is too small to keep the workers busy.",
            f"{idle} {counters.refused_batches} batches of about {format_size(size)} had to wait for room in "
            f"{format_size(counters.budget_bytes)}.",
            f"Raise memory_budget to {format_size(wanted)} or more, or make batches smaller, for example "
            "by sending uint8 and converting on the device.",
        )
    loading_s = epoch.used.busy_s / counters.batches
    if fixed_depth is not None and counters.peak_batches_in_flight >= fixed_depth and loading_s > 0.002:
        return Finding(
            "budget",
            "Too few batches may load at once to keep the workers busy.",
            f"{idle} The limit of {fixed_depth} batches in flight was reached.",
            "Raise prefetch_batches, or leave it at 'auto'.",
        )
    return None


def _storage(epoch: _Epoch, earlier: list[_Epoch]) -> Finding | None:
    counters, busy_s = epoch.used.counters, epoch.used.busy_s
    blocked = (busy_s - counters.cpu_s - counters.queued_s) / max(1e-9, busy_s - counters.queued_s)
    if counters.read_bytes < _LARGE_BYTES / 4 or blocked < 0.2:
        return None
    again = any(other.counters.complete for other in earlier)
    return Finding(
        "storage",
        "The data does not stay in the page cache, and storage is slow." if again else "Storage is slow.",
        f"{epoch.waits()}. The workers read {format_size(counters.read_bytes)} from storage, with "
        f"{counters.major_faults:,} major page faults, and were blocked for {blocked:.0%} of their loading "
        "time.",
        "Use more workers, so that more reads overlap, or faster storage. Free memory for the page cache by "
        "lowering memory_budget. For random rows of large files use MemmapArray(..., advice='random').",
    )


def _bottleneck(epoch: _Epoch) -> Finding:
    counters, workers, cpus = epoch.used.counters, epoch.counters.workers, resources.cpu_share()
    work_s = max(1e-9, epoch.used.busy_s - counters.queued_s)
    stepping_s = max(epoch.steady_s - epoch.waited_s, 1e-9)
    on_cpu = min(1.0, counters.cpu_s / work_s)
    needed = max(workers + 1, math.ceil(1.1 * work_s / stepping_s))
    most = max(1, int(cpus / max(on_cpu, 0.01) + 0.5))
    if workers >= most:
        change = (
            f"The {cpus} cores are used up, so more workers will not help. Make that stage cheaper, keep its "
            "results with .cached_map(), or move it to the device."
        )
    elif workers and epoch.busy < _BUSY_SHARE / 2:
        change = "The workers are mostly idle, so the cost lies in handing batches over. Make them larger."
    elif needed <= most:
        change = f"num_workers={needed} would suffice."
    else:
        change = f"Raise num_workers to {most}, which uses up the {cpus} cores. Then make that stage cheaper."
    return Finding(
        "bottleneck",
        "Loading is the bottleneck.",
        f"{epoch.waits()}. With num_workers={workers}, loading went on for {min(1, epoch.busy):.0%} of the "
        f"time, {on_cpu:.0%} of that on a CPU.{epoch.slowest()}",
        change,
    )


def _slowdown(epoch: _Epoch, earlier: list[_Epoch]) -> Iterator[Finding]:
    def pace(other: _Epoch) -> float:
        return other.steady_s / other.counters.batches

    comparable = (other for other in earlier if other.counters.batches >= epoch.counters.batches / 2)
    best = min(comparable, key=pace, default=None)
    if best is None or not epoch.stalled or not epoch.stages or pace(epoch) < _SLOWDOWN_RATIO * pace(best):
        return
    now = {name: seconds / epoch.counters.batches for name, seconds in epoch.stages.items()}
    then = {name: best.stages.get(name, 0.0) / best.counters.batches for name in now}
    name = max(now, key=lambda name: now[name] - then[name])
    replaced = sum(other.counters.restarts for other in earlier[earlier.index(best) :])
    if now[name] > _SLOWDOWN_RATIO * then[name]:
        yield Finding(
            "slowdown",
            f"Epoch {epoch.counters.epoch} is slower than epoch {best.counters.epoch}, in {name}.",
            f"A batch came every {1000 * pace(epoch):.1f} ms instead of {1000 * pace(best):.1f}, and that "
            f"stage took {1000 * now[name]:.1f} ms for each instead of {1000 * then[name]:.1f}. Major page "
            f"faults: {epoch.used.counters.major_faults:,} against {best.used.counters.major_faults:,}. "
            f"Workers replaced in between: {replaced}.",
            "Look in that stage for state that grows. If between_epochs='restart' cures it, that is the "
            "cause; if major faults rose, its files have left the page cache.",
        )


def _memory(epochs: list[_Epoch]) -> Iterator[Finding]:
    latest = epochs[-1].counters
    grown = max(epochs, key=lambda epoch: epoch.counters.grown).counters
    if grown.grown:
        yield Finding(
            "growth",
            "A worker grows.",
            f"In epoch {grown.epoch} one gained {format_size(grown.grown)} that trimming its heap did not "
            "return.",
            "Look for a leak or a cache in the graph. .cached_map(fn, max_bytes=...) keeps one bounded copy "
            "for all workers.",
        )
    copied = max(epoch.used.copied for epoch in epochs)
    if copied > _LARGE_BYTES * max(1, latest.workers):
        yield Finding(
            "copy-on-read",
            "The dataset's metadata is being copied into each worker as it is read.",
            f"The workers have made private copies of {format_size(copied)} that they inherited. Reading a "
            "Python object changes its reference count, which copies its page.",
            "Keep records in a torchdata_ext.SharedList, or in NumPy arrays, instead of lists and dicts.",
        )
    held, items = max(epoch.used.reading.shuffled for epoch in epochs)
    if held > _LARGE_BYTES and held > items * _DECODED_BYTES:
        yield Finding(
            "shuffle-buffer",
            "A shuffle buffer holds decoded samples.",
            f"It held {items:,} items of about {format_size(held / items)}, {format_size(held)} in all.",
            "Shuffle indices or paths before loading. For a stream, use .bounded_shuffle(max_bytes=...).",
        )
    swapped = latest.swapped_in_bytes
    if swapped > _LARGE_BYTES:
        yield Finding(
            "swap",
            "The machine is swapping.",
            f"It read {format_size(swapped)} back from swap during epoch {latest.epoch}.",
            "Lower num_workers or memory_budget, or find what else holds memory with MemoryMonitor.",
        )
