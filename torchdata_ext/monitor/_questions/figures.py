"""What the questions need to know of an epoch, derived from its counters."""

from collections.abc import Sequence
from typing import NamedTuple

from torchdata_ext._report.code_lines import Spot
from torchdata_ext._report.stack_sampler import Profile
from torchdata_ext._report.stats import Counters
from torchdata_ext.monitor._questions.answers import Harm

_STALL_SHARE, _STALL_S = 0.1, 0.1
_NOTABLE_READ_BYTES = 8 << 20
_CROWDED_SHARE = 0.3
_TINY_S = 1e-9
_STREAM = "reading the stream"
_LEAST_SAMPLES = 5


def shares_in(profile: Profile) -> list[tuple[Spot, float]]:
    """The largest first. Too few samples say nothing."""
    shares = ((spot, seconds / profile.seconds) for spot, seconds in profile.spots.items())
    return sorted(shares, key=lambda pair: -pair[1]) if profile.samples >= _LEAST_SAMPLES else []


class TimeSplit(NamedTuple):
    """Shares of the time that loading took."""

    computing: float
    in_line: float  # for a core
    on_storage: float
    on_others: float

    @property
    def mostly_waits(self) -> bool:
        """Time in line counts against it, since more at once would then only lengthen the line."""
        return self.on_storage + self.on_others >= self.computing + self.in_line

    @property
    def lacks_cores(self) -> bool:
        return self.in_line >= _CROWDED_SHARE and not self.mostly_waits

    def __str__(self) -> str:
        return (
            f"it computed for {self.computing:.0%}, was in line for a core for {self.in_line:.0%}, waited on "
            f"storage for {self.on_storage:.0%} and on something else for {self.on_others:.0%}"
        )


class EpochFigures:
    """One epoch's figures, for one call of ``diagnose``. "Steady" leaves out the first batch."""

    def __init__(self, counters: Counters, reads_a_stream: bool) -> None:
        self.counters, self.clues, self.meanwhile = counters, counters.clues, counters.meanwhile
        self.used = used = counters.used()
        self.stages, self.batches = used.reading.stages, max(1, counters.batches)
        if reads_a_stream:  # ``__iter__`` is not timed, and a quick map must not get the blame for it
            self.stages = {**self.stages, _STREAM: max(0.0, used.busy_s - sum(self.stages.values()))}
        self.waited_s = counters.wait_seconds - counters.first_wait_seconds
        self.steady_s = max(_TINY_S, counters.steady_seconds)
        self.stepping_s = max(_TINY_S, self.steady_s - self.waited_s - self.clues.paused_s)
        self.pace_s = self.steady_s / self.batches
        self.busy = used.busy_s / (max(1, counters.workers) * (self.stepping_s + self.waited_s))
        self.stalled = self.waited_s > max(_STALL_S, _STALL_SHARE * self.steady_s)
        self.wait_cost = Harm.TIME, min(1.0, self.waited_s / self.steady_s)
        # A first batch may open files or fill a buffer, so it counts only where little else is known.
        is_enough = used.profile.samples >= 2 * _LEAST_SAMPLES
        self.profile = used.profile if is_enough else used.profile.plus(used.first_profile)
        self.kernel = used.counters
        if not counters.workers:  # only the CPU time is that of loading alone
            whole, cpu_s = self.meanwhile.own, used.counters.cpu_s
            share = min(1.0, cpu_s / max(_TINY_S, whole.cpu_s))
            self.kernel = whole._replace(cpu_s=cpu_s, queued_s=share * whole.queued_s, children_s=0.0)
        self.split = self._split()
        # The time that loading would take with a CPU always free, and the share of it that needs none.
        self.work_s = max(_TINY_S, used.busy_s * (1 - self.split.in_line))
        self.blocked = (self.split.on_storage + self.split.on_others) / max(_TINY_S, 1 - self.split.in_line)
        self.reads_storage = self.kernel.read_bytes >= _NOTABLE_READ_BYTES

    def _split(self) -> TimeSplit:
        """The kernel counts the CPU time of all threads, but forgets how long an ended one was in line."""
        kernel, profile = self.kernel, self.profile
        busy_s, sampled_s = (
            max(_TINY_S, self.used.busy_s + self.used.head_busy_s),
            max(_TINY_S, profile.seconds),
        )
        computing = min(1.0, (kernel.cpu_s + kernel.children_s) / busy_s)
        running = min(1.0, computing + kernel.queued_s / busy_s)
        if profile.helped_s and profile.samples >= _LEAST_SAMPLES:
            running = max(running, profile.running_s / sampled_s)
        on_storage = min(1 - running, profile.storage_s / sampled_s)
        return TimeSplit(computing, running - computing, on_storage, max(0.0, 1 - running - on_storage))

    def waits(self) -> str:
        return f"The step waited for {self.wait_cost[1]:.0%} of epoch {self.counters.epoch}"

    def spots(self) -> list[tuple[Spot, float]]:
        return shares_in(self.profile)

    def slowest_stage(self, names: Sequence[str] | None = None) -> str | None:
        return max(self.stages if names is None else names, key=self.stages.__getitem__, default=None)

    def slowest(self, names: Sequence[str] | None = None) -> str:
        name = self.slowest_stage(names)
        return "" if name is None else f" The slowest stage is {name}, with {self.stages[name]:.2f} s."
