"""What ``stats()`` returns, and the counters behind it."""

import copy
import dataclasses
import functools
import time
from collections import Counter, deque
from typing import NamedTuple

from torchdata_ext._report import notebook, stats_tables
from torchdata_ext._report.clues import Clues
from torchdata_ext._report.decoder_use import DecoderUse
from torchdata_ext._report.stack_sampler import Profile
from torchdata_ext._report.worker_looks import Seen
from torchdata_ext._samples.meter import ProbeStats, Reading, add_probe
from torchdata_ext._state.failures import SampleFailure
from torchdata_ext._system import usage
from torchdata_ext._system.usage import ProcessCounters

_PAUSE_S, _PAUSE_STEPS = 0.25, 10  # a step that takes so long, and as long as so many, is a pause


@dataclasses.dataclass(frozen=True)
class EpochStats:
    """One epoch's row in ``stats()``, which is the user's to keep."""

    epoch: int  # from 0, as given to ``set_epoch``
    complete: bool  # False while it runs, and if it was left early
    batches: int  # handed over
    bytes: int  # of those batches, as sent by the workers
    seconds: float
    wait_seconds: float  # that the consumer spent waiting for batches
    longest_wait_seconds: float  # for one batch, the first aside
    worker_busy: float  # the share of the epoch that the average worker spent loading
    stage_seconds: dict[str, float]  # summed over processes
    probes: dict[str, ProbeStats]
    peak_bytes_in_flight: int
    peak_batches_in_flight: int
    peak_memory: int  # bytes: those in flight, and each worker's growth since its start
    released_memory: int  # bytes of buffers and of the workers' heaps, given back at the end
    minor_faults: int  # in the workers
    major_faults: int
    messages: int  # replies from workers
    restarts: int  # workers replaced, for a death or for growth
    dropped_batches: int  # of this rank, so that all ranks end together
    prefetched: bool = False  # its first batches were loaded early, under ``between_epochs="prefetch"``
    failed_samples: int = 0  # that ``on_error`` has skipped or replaced
    failures: tuple[SampleFailure, ...] = ()  # the first of those

    def metrics(self) -> dict[str, float]:
        """Return the row as a flat dictionary of numbers, for TensorBoard or a CSV logger."""
        flat = self._numbers()
        for name, seconds in self.stage_seconds.items():
            flat[f"stage_seconds/{notebook.printable(name)}"] = seconds
        for name, probe in self.probes.items():
            flat |= {f"probes/{notebook.printable(name)}/{key}": n for key, n in probe._asdict().items()}
        return flat

    def _numbers(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in _FIELDS}
        numbers = {name: value for name, value in values.items() if isinstance(value, (int, float))}
        return {name: int(value) if type(value) is bool else value for name, value in numbers.items()}

    def _repr_html_(self) -> str:
        return stats_tables.of_epoch(self, self._numbers())


@dataclasses.dataclass(frozen=True)
class Stats:
    """What ``stats()`` returns: the loader at one moment, and a row for each epoch."""

    mode: str | None = None  # "torch", "lanes", "replicas" or "pooled"; None before there is a plan
    worker_pids: tuple[int, ...] = ()
    memory_budget: int = 0  # bytes, for the latest epoch
    prefetch_batches: int = 0  # the limit now in force
    bytes_in_flight: int = 0  # loading, waiting, or free for reuse
    batches_in_flight: int = 0
    epochs: tuple[EpochStats, ...] = ()

    @property
    def restarts(self) -> int:
        return sum(epoch.restarts for epoch in self.epochs)

    @property
    def wait_seconds(self) -> float:
        return sum(epoch.wait_seconds for epoch in self.epochs)

    def _repr_html_(self) -> str:
        return stats_tables.of_loader(self)


class Usage(NamedTuple):
    """One process's part in an epoch so far, or the sum of several. ``Counters`` holds them."""

    reading: Reading
    busy_s: float = 0.0
    head_busy_s: float = 0.0
    counters: ProcessCounters = ProcessCounters()
    peak_growth: int = 0
    released: int = 0
    copied: int = 0
    ready_at: float = 0.0  # by ``perf_counter``: when a worker, or the last of several, began its first epoch
    busiest_s: float = 0.0  # the most that one worker has of ``busy_s``
    busy_squares: float = 0.0  # the sum of the squares of its tasks' times
    profile: Profile = Profile()
    first_profile: Profile = Profile()  # of a worker's set-up and first batch, which the other leaves out
    seen: Seen = Seen()
    decoders: DecoderUse = DecoderUse()


def total(parts: list[Usage]) -> Usage:
    stages: dict[str, float] = {}
    probes: dict[str, ProbeStats] = {}
    counters, unsharded = ProcessCounters(), Counter[str]()
    for part in sorted(parts, key=lambda part: not part.head_busy_s):
        counters = counters.plus(part.counters)
        unsharded.update(part.reading.unsharded)
        for name, seconds in part.reading.stages.items():
            stages[name] = stages.get(name, 0.0) + seconds
        for name, probe in part.reading.probes.items():
            add_probe(probes, name, probe)
    held = sum(p.reading.shuffled[0] for p in parts), sum(p.reading.shuffled[1] for p in parts)
    return Usage(
        Reading(stages, tuple(unsharded), probes, held),
        sum(part.busy_s for part in parts),
        sum(part.head_busy_s for part in parts),
        counters,
        sum(part.peak_growth for part in parts),
        sum(part.released for part in parts),
        sum(part.copied for part in parts),
        max((part.ready_at for part in parts), default=0.0),
        max((part.busiest_s for part in parts), default=0.0),
        sum(part.busy_squares for part in parts),
        functools.reduce(Profile.plus, (part.profile for part in parts), Profile()),
        functools.reduce(Profile.plus, (part.first_profile for part in parts), Profile()),
        functools.reduce(Seen.plus, (part.seen for part in parts), Seen()),
        functools.reduce(DecoderUse.plus, (part.decoders for part in parts), DecoderUse()),
    )


@dataclasses.dataclass
class Counters:
    """One epoch's counters, in a loader's history. Each has one writer: the consumer or the scheduler."""

    epoch: int
    workers: int = 0
    loader: int = 0  # its number in this process, from 1, in the order of the loaders' first epochs
    complete: bool = False
    batches: int = 0
    bytes: int = 0
    latest: int = -1  # the number of the batch that was handed over last
    wait_seconds: float = 0.0
    waiting_since: float | None = None  # by ``perf_counter``, during a wait that is not counted yet
    asked_since: float = 0.0  # if a pipe of the caller's reads ahead: since when the step asks, or infinity
    start_seconds: float = 0.0  # that ``iter()`` waited for the workers to start
    first_wait_seconds: float = 0.0
    first_batch_seconds: float = 0.0  # from the epoch's start, so with the workers' start-up
    last_batch_seconds: float = 0.0
    longest_wait_seconds: float = 0.0
    budget_bytes: int = 0
    peak_bytes_in_flight: int = 0
    peak_batches_in_flight: int = 0
    released_buffers: int = 0  # bytes
    refused_batches: int = 0  # that had to wait for the budget
    grown: int = 0  # the most bytes by which a worker that was replaced for it had grown
    growing: dict[int, int] = dataclasses.field(default_factory=dict)  # by slot: bytes gained lately
    messages: int = 0
    restarts: int = 0
    dropped_batches: int = 0
    prefetched: bool = False
    failed_samples: int = 0
    failures: tuple[SampleFailure, ...] = ()
    parts: dict[int, Usage] = dataclasses.field(default_factory=dict)  # by pid
    local_parts: dict[str, Usage] = dataclasses.field(default_factory=dict)  # the consumer's
    started: float = dataclasses.field(default_factory=time.perf_counter)
    ended: float | None = None
    at_start: usage.Outlook = dataclasses.field(default_factory=usage.outlook)
    at_end: usage.Outlook | None = None
    clues: Clues = dataclasses.field(default_factory=Clues)

    @property
    def seconds(self) -> float:
        return (self.ended or time.perf_counter()) - self.started

    @property
    def steady_seconds(self) -> float:
        """From the first batch to the last. A trainer that counts batches leaves an epoch open after that."""
        return (self.seconds if self.complete else self.last_batch_seconds) - self.first_batch_seconds

    @property
    def only_peeked(self) -> bool:
        """Whether the caller took at most the first batch, as in ``next(iter(loader))``."""
        return not self.complete and self.batches <= 1

    @property
    def meanwhile(self) -> usage.Outlook:
        """What the calling process and the machine have done during the epoch, for whatever purpose."""
        return (self.at_end or usage.outlook()).since(self.at_start)

    def step_waits_since(self, since: float) -> float:
        """Of a wait from then until now, the part counts in which the step has waited too."""
        return min(max(since, self.asked_since), time.perf_counter())

    def note_wait(self, seconds: float) -> None:
        self.waiting_since = None
        if self.asked_since:
            seconds = max(0.0, min(seconds, time.perf_counter() - self.asked_since))
        self.wait_seconds += seconds
        before, self.last_batch_seconds = self.last_batch_seconds, time.perf_counter() - self.started
        if not self.batches:
            self.first_wait_seconds += seconds
            self.first_batch_seconds = self.last_batch_seconds
            return
        self.clues.waits.append(seconds)
        step_s = self.last_batch_seconds - before - seconds
        if step_s > _PAUSE_S:
            self._note_long_step(step_s)
        if seconds > self.longest_wait_seconds:
            self.longest_wait_seconds = seconds

    def _note_long_step(self, step_s: float) -> None:
        stepped_s = self.last_batch_seconds - self.wait_seconds - self.clues.paused_s - step_s
        if self.batches > 1 and step_s > _PAUSE_STEPS * stepped_s / (self.batches - 1):
            self.clues.paused_s += step_s

    def _note_open_wait(self, since: float) -> None:
        since = self.step_waits_since(since)
        self.clues.open_wait_s = time.perf_counter() - since
        self.note_wait(self.clues.open_wait_s)

    def so_far(self) -> "Counters":
        """With the wait that is going on, if there is one. Any thread may ask."""
        if self.waiting_since is None:
            return self
        now = copy.copy(self)
        now.clues = dataclasses.replace(self.clues, waits=self.clues.waits.copy())
        if now.waiting_since is not None:
            now._note_open_wait(now.waiting_since)
        return now

    def note_end(self) -> None:
        if (since := self.waiting_since) is not None:  # an interrupt or an error has cut a wait short
            self._note_open_wait(since)
        if self.ended is None:
            self.ended = time.perf_counter()
            self.at_end = usage.outlook()

    def used(self) -> Usage:
        return total([*self.parts.copy().values(), *self.local_parts.copy().values()])

    def fold(self) -> None:
        """Once the workers have reported for the last time, keep only their sum."""
        self.parts = {0: total(list(self.parts.values()))}

    def forget_details(self) -> None:
        """Of an old epoch, so that a long history stays small."""
        self.clues.waits = deque(maxlen=0)
        self.clues.levels = self.clues.levels[:1] + self.clues.levels[1:][-1:]
        for parts in (self.parts, self.local_parts):
            for key, part in parts.copy().items():
                later, first = part.profile._replace(spots={}), part.first_profile._replace(spots={})
                parts[key] = part._replace(profile=later, first_profile=first)  # type: ignore[index]

    def freeze(self) -> EpochStats:
        used, seconds = self.used(), self.seconds
        derived = {
            "seconds": seconds,
            "worker_busy": min(1.0, used.busy_s / (max(1, self.workers) * seconds)),
            "stage_seconds": used.reading.stages,
            "probes": used.reading.probes,
            "peak_memory": self.peak_bytes_in_flight + used.peak_growth,
            "released_memory": self.released_buffers + used.released,
            "minor_faults": used.counters.minor_faults,
            "major_faults": used.counters.major_faults,
        }
        return EpochStats(**{name: derived.get(name, vars(self).get(name)) for name in _FIELDS})  # type: ignore[arg-type]


_FIELDS = [field.name for field in dataclasses.fields(EpochStats)]
