"""How many workers there are under ``num_workers="auto"``. It is told the time, and reads no clock.

The *demand* is a batch's load time over the consumer's step: that many workers would be busy all the time.
It is judged once for each *window* of measurements, all of which are taken at one count.

The count grows only while the workers are busy and can hardly keep up, and it is taken back if loading does
not get faster for it. It shrinks only after several windows in a row have had workers to spare. Each change
that proves wrong makes the next of its kind wait four times as long, so the count comes to rest.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import deque
from typing import NamedTuple

from torchdata_ext._system.sizes import format_size

_FIRST_COUNT = 2
_MARGIN = 1.2  # workers for each that the demand keeps busy
_LEAST_MARGIN, _SPARE_MARGIN = 1.05, 1.45  # between these, the count of a consumer that is fed stays
_HAND_OVER_S = 0.0005  # a quicker step counts as this, since the loader's own work then sets the pace
_STEPS = 32  # that the step time is the mean of

_WINDOW_S, _WINDOW_TAKES, _WINDOW_TASKS = 0.25, 4, 3  # the least of each; tasks are for each worker
_LONG_WAIT_S = 1.0  # this stands in for the takes, which may be minutes apart
_FED_SHARE = 0.02  # of the time, which a consumer that is fed may wait
_STARVED_SHARE = 0.1
_BUSY_SHARE = 0.6  # of the workers' time, below which something else holds loading up
_COMPUTING_SHARE = 0.85  # of a load, from which all of it counts as computing
_CPU_TOLERANCE = 1.15

_CLEAR_GAIN, _LEAST_GAIN = 0.6, 0.25  # of what the added workers should have brought
_TRIAL_WINDOWS = 4  # after which a gain that is not clear is judged
_CALM_WINDOWS, _CALM_S = 4, 2.0
_CALM_STARTS = 10  # the calm also lasts this many times as long as a worker takes to start
_HOLD_S = 60.0
_BACK_OFF, _LONGEST_BACK_OFF_S = 4, 1800.0


class MemoryRoom(NamedTuple):
    """What decides how many workers fit, in bytes of this rank's share."""

    free: float
    reserve: float  # to be left free
    each: float  # that one worker does not share with other processes

    @property
    def more_workers(self) -> int:
        """How many may be added, in half of the room. It is negative if some must go."""
        room, each = self.free - self.reserve, max(1.0, self.each)
        if self.free < self.reserve / 2:
            return math.floor(room / each)
        return max(0, int(room / 2 / each))


@dataclasses.dataclass
class _Window:
    """Sums of what was measured since the last review."""

    seconds: float = 0.0
    waited_s: float = 0.0
    takes: int = 0
    tasks: int = 0
    batches: float = 0.0  # loaded, counting parts of one
    busy_s: float = 0.0
    cpu_s: float = 0.0
    blocked_s: float = 0.0  # neither on a CPU nor in line for one


class _Trial(NamedTuple):
    """A growth that has yet to show that it helps."""

    workers: int  # before it
    rate: float  # batches a second at that count


class WorkerCount:
    """Chooses the count. An engine hands it to the scheduler's thread, and a copy to its next workers."""

    shards = 0  # of a stream
    _greatest_growth = 2  # times the count, in one step

    def __init__(self, most: int, cpus: int) -> None:
        self.most, self.cpus = most, cpus
        self.count = min(_FIRST_COUNT, most)
        self.reason = "nothing has been measured yet"
        self.measured = ""  # a sentence on the latest window
        self.memory: MemoryRoom | None = None
        self._window, self._steps = _Window(), deque[float](maxlen=_STEPS)
        self._ticked_at: float | None = None
        self._taken_at: float | None = None
        self._trial: _Trial | None = None
        self._rates: tuple[float, ...] = ()  # batches a second, in the latest windows at this count
        self._computing = 1.0  # the share of a load
        self._is_frozen = False
        self._short_of = 0  # the count that the last window asked for, if that was more
        self._spare: tuple[int, float, int] = 0, 0.0, 0  # windows in a row, their seconds, their highest need
        self._calm_s, self._start_s, self._has_shrunk = _CALM_S, 0.0, False
        self._hold_s, self._held_until, self._held_because = _HOLD_S, -math.inf, ""

    def copy(self) -> WorkerCount:
        twin = copy.copy(self)
        twin._window, twin._steps = copy.copy(self._window), self._steps.copy()
        return twin

    def fit(self, memory: MemoryRoom) -> None:
        """Before any worker has started, keep to as many as this memory holds."""
        most = max(1, int((memory.free - memory.reserve) / max(1.0, memory.each)))
        if most < self.count:
            self._change(most, _for_memory(memory))

    def freeze(self, because: str) -> int:
        """Keep to one worker for each CPU, since none can be added later. Return that count."""
        self._is_frozen = True
        self._change(min(self.cpus, self.most), f"{because}. The count is one for each CPU, chosen once")
        return self.count

    # ---- events

    def note_new_workers(self) -> None:
        """All workers are about to start anew, and will be ``count``."""

    def begin_epoch(self) -> None:
        self._ticked_at = self._taken_at = None

    def tick(self, now: float, is_steady: bool) -> None:
        """Call this before the events of each moment. Only a steady time, with all at work, is measured."""
        if is_steady and self._ticked_at is not None:
            self._window.seconds += now - self._ticked_at
        self._ticked_at = now if is_steady else None

    def note_task(self, batches: float, busy_s: float, cpu_s: float, blocked_s: float) -> None:
        if self._ticked_at is not None:
            window = self._window
            window.tasks += 1
            window.batches += batches
            window.busy_s += busy_s
            window.cpu_s += cpu_s
            window.blocked_s += blocked_s

    def note_taken(self, now: float, waited_s: float) -> None:
        before, self._taken_at = self._taken_at, now
        if before is None:  # an epoch's first batch is always waited for
            return
        self._steps.append(now - before - waited_s)
        if self._ticked_at is not None:
            self._window.takes += 1
            self._window.waited_s += waited_s

    def note_start(self, seconds: float) -> None:
        self._start_s = seconds

    def note_memory(self, memory: MemoryRoom) -> None:
        """A shortage takes effect at once."""
        self.memory = memory
        if memory.more_workers < 0 and self.count > 1 and not self._is_frozen:
            self._change(max(1, self.count + memory.more_workers), _for_memory(memory))

    def note_refusal(self, now: float, count: int, because: str) -> None:
        """No worker could be started beyond ``count``."""
        self._hold(now, count, because)

    # ---- decisions

    def _worth(self, count: int) -> float:
        """How many workers, each busy all the time, would load as fast as this count can."""
        return count

    def _fewest(self, worth: float) -> int:
        """The least count that is worth so many."""
        return math.ceil(worth)

    def review(self, now: float, waiting_s: float = 0.0) -> None:
        """Change the count if a full window calls for it. ``waiting_s`` is of a wait that is not over."""
        window, is_stalled = self._window, waiting_s > _LONG_WAIT_S
        if window.seconds < _WINDOW_S or not (window.takes >= _WINDOW_TAKES or is_stalled):
            return
        if window.tasks < _WINDOW_TASKS * self.count or not window.batches or self._is_frozen:
            return
        self._window = _Window()
        waits = (window.waited_s + waiting_s * is_stalled) / window.seconds
        load_s, step_s = window.busy_s / window.batches, self._step_s()
        demand, busy = load_s / max(step_s, _HAND_OVER_S), window.busy_s / window.seconds
        if measured_s := window.cpu_s + window.blocked_s:
            self._computing = window.cpu_s / measured_s
        computing = self._computing
        for_cpus = self.cpus / (1.0 if computing >= _COMPUTING_SHARE else max(computing, 1e-3))
        self.measured = f"A batch takes {_milliseconds(load_s)} to load, {computing:.0%} of it computing"
        self.measured += f", and a step takes {_milliseconds(step_s)}." if self._steps else "."
        self._rates = (*self._rates, window.batches / window.seconds)[-_TRIAL_WINDOWS:]
        rate, asked_before, self._short_of = sum(self._rates) / len(self._rates), self._short_of, 0
        worth = self._worth(self.count)
        if self._is_on_trial(now, rate, is_short=waits > _STARVED_SHARE and demand > worth):
            return
        limit, limited_by = self._limit(now, for_cpus)
        wanted, reason = self._fewest(demand * _MARGIN), "that many keep the consumer fed"
        if waits > _FED_SHARE and busy < _BUSY_SHARE * min(worth, demand):
            demand = min(demand, 2 * busy / _MARGIN)  # so that those which stay are half idle
            reason = "workers are idle while the consumer waits, so more would not help"
        elif demand * (_MARGIN if waits > _FED_SHARE else _LEAST_MARGIN) > worth:
            if limit > self.count:
                self._grow(min(wanted, limit, self._greatest_growth * self.count), rate, asked_before)
                return
            reason = limited_by
        is_over_cpus = self.count > max(1.0, for_cpus * _CPU_TOLERANCE, round(for_cpus))
        self.reason = self._for_cpus() if is_over_cpus else reason
        if is_over_cpus or self._fewest(demand * _SPARE_MARGIN) < self.count:
            self._note_spare(window.seconds, max(1, min(self._fewest(demand * _MARGIN), round(for_cpus))))
        else:
            self._spare = 0, 0.0, 0

    def _step_s(self) -> float:
        """The mean of the latest steps, without one that is a pause, such as for validation."""
        total, longest, steps = sum(self._steps), max(self._steps, default=0.0), len(self._steps)
        if steps > _WINDOW_TAKES and longest > total / 2:
            total, steps = total - longest, steps - 1
        return max(0.0, total / max(1, steps))

    def _for_cpus(self) -> str:
        return f"more would compute on more than the {self.cpus} CPU{'s' * (self.cpus > 1)} of this process"

    def _for_most(self) -> str:
        return "each has one shard" if self.most == self.shards else "that is the most that 'auto' starts"

    def _limit(self, now: float, for_cpus: float) -> tuple[int, str]:
        """The most workers that there may be now, and why."""
        limits = [(round(for_cpus), self._for_cpus()), (self.most, self._for_most())]
        if self.memory is not None:
            limits.append((self.count + self.memory.more_workers, _for_memory(self.memory)))
        if now < self._held_until:
            limits.append((self.count, self._held_because))
        count, because = min(limits, key=lambda limit: limit[0])
        return self._fewest(self._worth(max(1, count))), because

    def _grow(self, count: int, rate: float, asked_before: int) -> None:
        """A window that asks for less than twice the count may be a hiccup, so the next one must agree."""
        if not asked_before and count < max(2 * self.count, _FIRST_COUNT + 1):
            self._short_of, self._spare = count, (0, 0.0, 0)
            return
        count = min(count, asked_before or count)
        if self._has_shrunk:
            self._calm_s, self._has_shrunk = _backed_off(self._calm_s), False
        trial = _Trial(self.count, min(rate, _MARGIN * self._rates[-1]))  # the work may just have got slower
        self._change(count, f"{self.count} could not keep up with the consumer")
        self._trial = trial

    def _is_on_trial(self, now: float, rate: float, is_short: bool) -> bool:
        """Judge the last growth. A full disk or link, or a lock, gives no more to more workers."""
        trial, self._trial = self._trial, None
        if trial is None or not is_short:
            return False
        gain, is_over = rate / trial.rate, len(self._rates) == _TRIAL_WINDOWS
        expected = self._worth(self.count) / self._worth(trial.workers)
        if gain - 1 >= (_LEAST_GAIN if is_over else _CLEAR_GAIN) * (expected - 1):
            return False
        if not is_over:
            self._trial = trial
        else:
            count = max(trial.workers, self._fewest(self._worth(max(1, int(trial.workers * gain)))))
            self._hold(now, count, f"{self.count} were tried and loaded little or no faster")
        return True

    def _hold(self, now: float, count: int, because: str) -> None:
        self._held_until, self._held_because = now + self._hold_s, because
        self._hold_s = _backed_off(self._hold_s)
        self._change(count, because)

    def _note_spare(self, seconds: float, needed: int) -> None:
        windows, calm_s, highest = self._spare
        self._spare = windows + 1, calm_s + seconds, max(highest, needed)
        if self._is_calm():
            self._shrink()

    def _is_calm(self) -> bool:
        windows, calm_s, _ = self._spare
        return windows >= _CALM_WINDOWS and calm_s >= max(self._calm_s, _CALM_STARTS * self._start_s)

    def _shrink(self) -> None:
        self._has_shrunk = True
        self._change(self._spare[2], self.reason)

    def _change(self, count: int, reason: str) -> None:
        if (memory := self.memory) is not None:  # until the next reading
            self.memory = memory._replace(free=memory.free - (count - self.count) * memory.each)
        self.count, self.reason, self._short_of, self._rates = count, reason, 0, ()
        self._window, self._ticked_at, self._trial, self._spare = _Window(), None, None, (0, 0.0, 0)

    @property
    def running(self) -> int:
        return self.count

    def describe(self, keeps_workers: bool = False) -> str:
        """The sentences of ``explain()``."""
        choice = f"Workers: {self.count}, of at most {self.most}, because {self.reason}."
        return f"{choice} {self.measured}".strip()


class ShardWorkerCount(WorkerCount):
    """The count for a stream with ``num_shards``. A change waits for new workers, and measuring with it.

    A stream may have only one epoch, so the first count is one for each CPU, and a growth goes all the way.
    A wrong count lasts for an epoch, so shrinking needs a calm that fills the second half of one.
    """

    _greatest_growth = 1 << 16

    def __init__(self, most: int, cpus: int, shards: int) -> None:
        super().__init__(most, cpus)
        self.shards = shards
        self.count = self._fewest(self._worth(min(max(_FIRST_COUNT, cpus), most)))
        self.reason = "a stream starts with about one for each CPU" if self.count < most else self._for_most()
        self._running = self.count, self.reason
        self._measured_s = 0.0  # of this epoch
        self._hold_epochs, self._held_epochs = _BACK_OFF, 0

    @property
    def running(self) -> int:
        return self._running[0]

    def note_new_workers(self) -> None:
        if (fewer := self._fewer()) is not None:
            self._has_shrunk = True
            self._change(fewer, self.reason)
        self._running = self.count, self.reason

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._measured_s, self._held_epochs = 0.0, self._held_epochs - 1
        if self._held_epochs < 0:
            self._held_until = -math.inf

    def tick(self, now: float, is_steady: bool) -> None:
        before = self._window.seconds
        super().tick(now, is_steady)
        self._measured_s += self._window.seconds - before

    def _worth(self, count: int) -> float:
        """Shards take turns, so the worker that has the most sets the pace."""
        return self.shards / math.ceil(self.shards / count)

    def _fewest(self, worth: float) -> int:
        each = int(self.shards / max(1.0, worth) + 1e-9)
        return math.ceil(self.shards / max(1, each))

    def _hold(self, now: float, count: int, because: str) -> None:
        super()._hold(now, count, because)
        self._held_until, self._held_epochs = math.inf, self._hold_epochs
        self._hold_epochs *= _BACK_OFF

    def _shrink(self) -> None:
        """The calm must last until the workers end."""

    def _fewer(self) -> int | None:
        _, calm_s, highest = self._spare
        return highest if self._is_calm() and calm_s >= self._measured_s / 2 else None

    def describe(self, keeps_workers: bool = False) -> str:
        (count, reason), coming, when = self._running, self._fewer() or self.count, "between epochs"
        if keeps_workers:
            when = "with new workers, which between_epochs='restart' gives to each epoch"
        rule = f"A shard stays with its worker, so the count changes only {when}."
        if count == coming:
            return f"{super().describe()} {rule}"
        then = f"It will then be {coming}, because {self.reason}. {self.measured}".strip()
        return f"Workers: {count}, of at most {self.most}, because {reason}. {rule} {then}"


def _backed_off(seconds: float) -> float:
    return min(seconds * _BACK_OFF, _LONGEST_BACK_OFF_S)


def _for_memory(memory: MemoryRoom) -> str:
    return f"each takes {format_size(int(memory.each))} and only {format_size(int(memory.free))} is free"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 2}f} ms"
