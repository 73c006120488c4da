"""What the findings need to know of an epoch, derived from its counters."""

from collections.abc import Sequence

from torchdata_ext._report.stats import Counters

_STALL_SHARE, _STALL_S = 0.1, 0.1
_NOTABLE_READ_BYTES = 8 << 20
_TINY_S = 1e-9
_STREAM = "reading the stream"


class EpochFigures:
    """One epoch's figures, for one call of ``diagnose``. "Steady" leaves out the first batch."""

    def __init__(self, counters: Counters, reads_a_stream: bool) -> None:
        self.counters, self.used, self.meanwhile = counters, counters.used(), counters.meanwhile
        self.stages, self.batches = self.used.reading.stages, max(1, counters.batches)
        if reads_a_stream:  # ``__iter__`` is not timed, and a quick map must not get the blame for it
            self.stages = {**self.stages, _STREAM: max(0.0, self.used.busy_s - sum(self.stages.values()))}
        self.waited_s = counters.wait_seconds - counters.first_wait_seconds
        self.steady_s = max(_TINY_S, counters.steady_seconds)
        self.stepping_s = max(_TINY_S, self.steady_s - self.waited_s)
        self.pace_s = self.steady_s / self.batches
        self.busy = self.used.busy_s / (max(1, counters.workers) * self.steady_s)
        self.stalled = self.waited_s > max(_STALL_S, _STALL_SHARE * self.steady_s)
        # Without workers, only the CPU time is that of loading alone. The rest is the whole process's.
        self.kernel = self.used.counters
        if not counters.workers:
            self.kernel = self.meanwhile.own._replace(cpu_s=self.kernel.cpu_s)
        # The time that loading would take with a CPU always free, and the share of it that needs none.
        self.work_s = max(
            _TINY_S, self.used.busy_s - self.kernel.queued_s, min(self.kernel.cpu_s, self.used.busy_s)
        )
        self.blocked = max(0.0, 1 - self.kernel.cpu_s / self.work_s)
        self.reads_storage = self.kernel.read_bytes >= _NOTABLE_READ_BYTES

    def waits(self) -> str:
        share = min(1.0, self.waited_s / self.steady_s)
        return f"The consumer waited for {share:.0%} of epoch {self.counters.epoch}"

    def slowest_stage(self, names: Sequence[str] | None = None) -> str | None:
        return max(self.stages if names is None else names, key=self.stages.__getitem__, default=None)

    def slowest(self, names: Sequence[str] | None = None) -> str:
        name = self.slowest_stage(names)
        return "" if name is None else f" The slowest stage is {name}, with {self.stages[name]:.2f} s."
