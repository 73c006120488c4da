"""When each batch of a lane starts. It is told the time, and reads no clock.

Workers that start together finish together. The loop then stalls once in each round, and a whole round of
batches is in memory at once. So a pacer may hold a batch back, for one of two reasons:

- to *spread* the workers' starts evenly over one load time;
- so that a large batch is *just in time*: it starts one load time before the loop will want it.

A hold changes no batch, and ends by the clock unless the loop has finished batches to take. Nothing is held
while the delay that holds have caused is near a small share of the epoch.
"""

import dataclasses
import math
from collections import deque
from statistics import median

from torchdata_ext._plan.lanes.delay import Delays, FinishTime

_MOST_COST = 0.03  # of an epoch's time
_LEAST_LOAD_S = 0.05  # a stall that is shorter than this is not worth a hold
_LEAST_ROUNDS = 0.5 / _MOST_COST  # in an epoch, below which not even half a spread is affordable
_CHEAP_BYTES = 24 << 20  # so much may be in flight before anything is done to save memory
_LARGE_ROUND_BYTES = 256 << 20  # of one batch for each worker, from which half a spread is worth its cost
_FRESH_PAGES_RATE = 64 << 20  # bytes a second in one worker, up to which new pages cost it little
_HEAP_BATCHES = 3  # the pages of a batch's samples, of their collation and of its buffer
_SPARE_STEPS = 0.5  # by which a batch that is as slow as the slowest of late is still early
_RECENT_STEPS, _RECENT_LOADS = 9, 32


@dataclasses.dataclass
class Pace:
    """What a loader's last epoch has shown. It outlives the workers."""

    keeps_queue_full: bool = False  # the caller has asked for so many batches in flight
    step_s: float = 0.0
    load_s: float = 0.0
    batches: int = 0


@dataclasses.dataclass(slots=True)
class _LaneTimes:
    answered_at: float = 0.0  # or when it was first there to be asked
    free_at: float = 0.0  # when it is expected to be ready for another task


class LanePacer:
    """Paces one epoch. Its ``LaneScheduler`` owns it."""

    def __init__(self, pace: Pace, workers: int, looks_ahead: bool) -> None:
        """If the workers look ahead, a task hands over a batch that is made, and starts the next one."""
        self._pace, self._workers, self._looks_ahead = pace, workers, looks_ahead
        self.expected = pace.batches  # in this epoch
        self.is_active = False  # batches take so long that any may be held
        self.delays = Delays(workers)
        self._lanes = [_LaneTimes() for _ in range(workers)]
        self._guesses = [pace.load_s] if pace.load_s else []  # of the load time, until a batch shows it
        self._is_first = not self._guesses
        self._loads: deque[float] = deque(maxlen=max(_RECENT_LOADS, workers))
        self._quick_s = self._longest_s = 0.0  # of those
        self._is_even = True  # they differ by less than the gap between two starts
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._takes: deque[float] = deque(maxlen=2 * workers + 1)
        self._latest: tuple[int, float] | None = None  # a batch's number and its start
        self._latest_lane: _LaneTimes | None = None  # the one that was sent it
        self._began_at, self._taken = 0.0, 0
        self._review()

    # ---- what it is told

    def note_trial(self, first: int, load_s: float, now: float) -> None:
        """``first`` is the number of the batch that the loop will get next."""
        self._guesses.append(load_s)
        self._latest = self._latest or (first, now)
        self._review()

    def note_sent(self, number: int, slot: int, now: float) -> None:
        lane, self._began_at = self._lanes[slot], self._began_at or now
        start, lane.answered_at = max(now, lane.free_at), lane.answered_at or now
        lane.free_at = start + self._pace.load_s
        if self._latest is None or number >= self._latest[0]:
            self._latest, self._latest_lane = (number, start), lane

    def note_loaded(self, slot: int, load_s: float, room_at: float, sent_at: float, now: float) -> FinishTime:
        self._loads.append(load_s)
        if self.is_active or load_s >= _LEAST_LOAD_S or len(self._loads) < _RECENT_LOADS:
            self._review()
        free_at = self._lanes[slot].answered_at + load_s * self._looks_ahead
        return self.delays.note_finished(slot, free_at, room_at, sent_at, now)

    def note_answered(self, slot: int, queued: int, now: float) -> None:
        lane = self._lanes[slot]
        lane.answered_at, lane.free_at = now, now + self._pace.load_s * (queued + self._looks_ahead)
        if self._latest is not None and lane is self._latest_lane:  # its start was only an estimate
            self._latest = self._latest[0], min(self._latest[1], lane.free_at - self._pace.load_s)

    def note_taken(self, batch: FinishTime, waited_s: float, now: float) -> None:
        self._pace.batches = self._taken = self._taken + 1
        if self.is_active and self._takes:
            self._steps.append(max(0.0, now - self._takes[-1] - waited_s))
            self._pace.step_s = median(self._steps)
        self._takes.append(now)
        self.delays.note_taken(batch, now - waited_s, now)

    def _review(self) -> None:
        if times := sorted(self._loads or self._guesses):
            quarter = len(times) // 4
            self._quick_s, self._longest_s = times[quarter], times[-1]
            self._pace.load_s = times[(len(times) - 1) // 2]
            scatter_s = times[-1 - quarter] - self._quick_s
            is_outdated = bool(self._loads) and self._loads[-1] < self._quick_s / 2
            self._is_even = not self._loads or (scatter_s < self._quick_s / self._workers and not is_outdated)
            self.is_active = self._pace.load_s >= _LEAST_LOAD_S

    # ---- what it decides

    @property
    def wants_trial(self) -> bool:
        """Whether a worker should pause after its first samples, to tell how long a batch will take."""
        is_long = self._workers > 1 and self.expected >= _LEAST_ROUNDS * self._workers
        return is_long and self._is_first and not self._loads

    def wants_fresh_pages(self, nbytes: int, copies: int = 1) -> bool:
        """Whether each batch should get a new buffer, which takes memory only as it is written."""
        if not self.is_active or nbytes * self._workers <= _CHEAP_BYTES:
            return False
        takes = self._takes or [0.0]
        round_s = self._workers * (takes[-1] - takes[0]) / max(self._workers, len(takes) - 1)
        return copies * nbytes <= _FRESH_PAGES_RATE * max(self._pace.load_s, round_s)

    def wants_trim(self, nbytes: int) -> bool:
        """Whether a worker also has the time to give its heap back after each batch."""
        return self.wants_fresh_pages(nbytes, _HEAP_BATCHES)

    def started_at(self, slot: int, sent_at: float) -> float:
        """Of the task that a worker is on."""
        return max(sent_at, self._lanes[slot].answered_at)

    def held_s(self, slot: int, room_at: float, sent_at: float) -> float:
        """By how much that task has started later than it would have without pacing."""
        return self.delays.of_task_s(slot, self._lanes[slot].answered_at, room_at, sent_at)

    def _allowed_s(self, now: float) -> float:
        interval_s = max(self._pace.step_s, self._quick_s / self._workers)
        return _MOST_COST * max(self.expected * interval_s, now - (self._began_at or now))

    def spread(self, number: int, slot: int, nbytes: int, room_at: float, now: float) -> float:
        """Until when to hold a batch, so that the starts are even."""
        lane, allowed_s = self._lanes[slot], self._allowed_s(now)
        lane.answered_at = lane.answered_at or now
        if self._latest is None or self._workers < 2 or not self._is_even:
            return 0.0
        # Spreading a round delays its last batch, but by then the loop has done the other batches' steps.
        even_s, steps_s = self._quick_s / self._workers, self._pace.step_s * (self._workers - 1)
        gap_s = min(even_s, (allowed_s + steps_s) / (self._workers - 1))
        if gap_s < (even_s / 2 if nbytes * self._workers >= _LARGE_ROUND_BYTES else even_s):
            return 0.0
        free_at = max(lane.free_at, lane.answered_at)
        latest = self.delays.unpaced_start(slot, free_at, room_at) + allowed_s
        if self._taken < self._workers:
            latest += steps_s
        start = min(latest, self._latest[1] + gap_s * (number - self._latest[0]))
        return start if max(now, free_at) < start - gap_s / 4 else 0.0

    def just_in_time(self, ahead: int, nbytes: int, oldest: float | None, now: float) -> float:
        """Until when to hold a batch that has so many before it. Infinity is until the loop takes another.

        ``oldest`` is the start of the first of those that are still loading.
        """
        if ahead * nbytes <= _CHEAP_BYTES or self._looks_ahead or self._pace.keeps_queue_full:
            return 0.0
        if self.delays.of_loop_s + self._longest_s / 2 > self._allowed_s(now):
            return 0.0
        left_s = (ahead - _SPARE_STEPS) * self._pace.step_s  # once the loop has taken its next batch
        if left_s <= self._longest_s:
            return self._takes[-1] + self._pace.step_s + left_s - self._longest_s if self._takes else 0.0
        # A batch that is overdue shows that loading has become slower, or waits for a later one.
        return math.inf if oldest is None else oldest + left_s
