"""When each batch of a lane starts. It is told the time, and reads no clock.

Workers that start together finish together. The loop then stalls once in each round, and a whole round of
batches is in memory at once. So a pacer may hold a batch back, for one of two reasons:

- to *spread* the workers' starts evenly over one load time;
- so that a large batch is *just in time*: it starts one load time before the loop will want it.

A hold changes no batch and always ends by the clock. The loop's waits for batches that were held are added
up, and once they exceed a small share of the epoch, nothing is held until that share has caught up.
"""

import dataclasses
import math
from collections import deque
from statistics import median

_MOST_COST = 0.03  # of an epoch's time
_LEAST_LOAD_S = 0.05  # a stall that is shorter than this is not worth a hold
_LEAST_ROUNDS = 0.5 / _MOST_COST  # in an epoch, below which not even half a spread is affordable
_CHEAP_BYTES = 24 << 20  # so much may lie waiting before a batch is held to save memory
_LARGE_ROUND_BYTES = 256 << 20  # of one batch for each worker, from which half a spread is worth its cost
_HEAP_BATCHES = 3  # what a worker's heap holds of samples and collation, with the buffer
_FRESH_PAGES_RATE = 64 << 20  # bytes a second in one worker, up to which new pages cost it little
_SPARE_STEPS = 0.5  # by which a batch that is as slow as the slowest of late is still early
_RECENT_STEPS, _RECENT_LOADS = 9, 32


@dataclasses.dataclass
class Pace:
    """What a loader's last epoch has shown. It outlives the workers."""

    keeps_queue_full: bool = False  # the caller has asked for so many batches in flight
    step_s: float = 0.0
    load_s: float = 0.0
    batches: int = 0


class Pacer:
    """Paces one epoch. Its ``LaneScheduler`` owns it."""

    def __init__(self, pace: Pace, workers: int, looks_ahead: bool) -> None:
        """If the workers look ahead, a task hands over a batch that is made, and starts the next one."""
        self._pace, self._workers, self._looks_ahead = pace, workers, looks_ahead
        self.expected = pace.batches  # batches in this epoch
        self.is_active = False  # whether batches take so long that any may be held
        self._guesses = [pace.load_s] if pace.load_s else []  # of the load time, until a batch shows it
        self._is_first = not self._guesses
        self._loads: deque[float] = deque(maxlen=max(_RECENT_LOADS, workers))
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._quick_s = self._longest_s = 0.0  # load times
        self._is_even = True  # they differ by less than the gap between two starts
        self._free_at = [0.0] * workers  # when each worker could start another batch
        self._latest: tuple[int, float] | None = None  # a batch's number and its start
        self._began_at = self._taken_at = self._cost_s = 0.0
        self._taken, self._taken_in_s = 0, 0.0
        self._takes: deque[float] = deque(maxlen=2 * workers + 1)
        self._review()

    # ---- what it is told

    @property
    def wants_trial(self) -> bool:
        """Whether a worker should pause after its first samples, to tell how long a batch will take."""
        is_long = self._workers > 1 and self.expected >= _LEAST_ROUNDS * self._workers
        return is_long and self._is_first and not self._loads

    def note_trial(self, first: int, load_s: float, now: float) -> None:
        """``first`` is the number of the batch that the loop will get next."""
        self._guesses.append(load_s)
        self._latest = self._latest or (first, now)
        self._review()

    def note_sent(self, number: int, slot: int, now: float) -> None:
        start, self._began_at = max(now, self._free_at[slot]), self._began_at or now
        self._free_at[slot] = start + self._pace.load_s
        if self._latest is None or number >= self._latest[0]:
            self._latest = number, start

    def note_answered(self, slot: int, queued: int, now: float) -> None:
        self._free_at[slot] = now + self._pace.load_s * (queued + self._looks_ahead)

    def note_loaded(self, load_s: float) -> None:
        self._loads.append(load_s)
        if self.is_active or load_s >= _LEAST_LOAD_S or len(self._loads) < _RECENT_LOADS:
            self._review()

    def note_taken(self, now: float, waited_s: float, held_s: float) -> None:
        if self._taken_at and self.is_active:
            self._steps.append(max(0.0, now - self._taken_at - waited_s))
            self._pace.step_s = median(self._steps)
            self._takes.append(now)
            self._taken_in_s = (
                self._workers * (now - self._takes[0]) / max(self._workers, len(self._takes) - 1)
            )
        self._taken_at, self._taken = now, self._taken + 1
        self._pace.batches = self._taken
        self._cost_s += min(waited_s, held_s)

    def _review(self) -> None:
        if times := sorted(self._loads or self._guesses):
            quarter = len(times) // 4
            self._quick_s, self._longest_s = times[quarter], times[-1]
            self._pace.load_s = times[(len(times) - 1) // 2]
            scatter_s = times[-1 - quarter] - self._quick_s
            self._is_even = not self._loads or scatter_s < self._quick_s / self._workers
            self.is_active = self._pace.load_s >= _LEAST_LOAD_S

    # ---- what it decides

    def idle_since(self, slot: int) -> float:
        return self._free_at[slot]

    def wants_fresh_pages(self, nbytes: int) -> bool:
        """Whether each batch should get a new buffer, which takes memory only as its rows are written."""
        return nbytes * self._workers > _CHEAP_BYTES and nbytes <= _FRESH_PAGES_RATE * self._round_s

    def wants_trim(self, nbytes: int) -> bool:
        """Whether a worker also has the time to give its heap back after each batch."""
        return self.wants_fresh_pages(nbytes) and _HEAP_BATCHES * nbytes <= _FRESH_PAGES_RATE * self._round_s

    @property
    def _round_s(self) -> float:
        """The time in which each worker makes one batch, with its idle time."""
        return max(self._pace.load_s, self._taken_in_s) if self.is_active else 0.0

    def hold(
        self, number: int, slot: int, ahead: int, nbytes: int, oldest: float | None, now: float
    ) -> float:
        """Until when to hold a batch: 0 for not at all, or infinity for until the loop takes another.

        The loop has ``ahead`` batches to take before it. ``oldest`` is when the first of those that are still
        loading was sent.
        """
        interval_s = max(self._pace.step_s, self._quick_s / self._workers)
        allowed_s = _MOST_COST * max(self.expected * interval_s, now - (self._began_at or now))
        if self._cost_s > allowed_s:
            return 0.0
        until = self._spread(number, slot, nbytes, allowed_s, now)
        if ahead * nbytes > _CHEAP_BYTES and not (self._looks_ahead or self._pace.keeps_queue_full):
            until = max(until, self._just_in_time(ahead, oldest, now))
        return until if until > now else 0.0

    def _spread(self, number: int, slot: int, nbytes: int, allowed_s: float, now: float) -> float:
        if self._latest is None or self._workers < 2 or not self._is_even:
            return 0.0
        # Spreading a round delays its last batch, but by then the loop has done the other batches' steps.
        even_s = self._quick_s / self._workers
        gap_s = min(even_s, self._pace.step_s + allowed_s / (self._workers - 1))
        if gap_s < (even_s / 2 if nbytes * self._workers >= _LARGE_ROUND_BYTES else even_s):
            return 0.0
        start = self._latest[1] + gap_s * (number - self._latest[0])
        return start if max(now, self._free_at[slot]) < start - gap_s / 4 else 0.0

    def _just_in_time(self, ahead: int, oldest: float | None, now: float) -> float:
        step_s = self._pace.step_s
        left_s = (ahead - _SPARE_STEPS) * step_s  # after the loop has taken its next batch
        early_s = left_s - self._longest_s
        if early_s <= 0:
            return self._taken_at + step_s + early_s
        # A batch that is overdue shows that loading has become slower, or waits for a later one.
        return math.inf if oldest is None else oldest + left_s
