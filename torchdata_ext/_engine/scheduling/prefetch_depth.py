"""The limit on the number of batches in flight. It is told the time, and reads no clock."""

import math

_SMALL_PREFETCH_BYTES = 2 << 20  # small batches are prefetched up to this, without being asked for
_REVIEW_S = 0.25  # between changes of the depth
_STALL_SHARE = 0.12  # of the time, above which a consumer that waits beside idle workers gets more
_CHEAP_BYTES = 24 << 20  # up to this, a slight stall is reason enough to prefetch more
_SLIGHT_STALL_SHARE = 0.03
_CALM_REVIEWS = 8  # in a row with batches to spare, after which the depth shrinks by one
_PATIENCE_SHARE = 0.01  # of the time, which the consumer may wait before it gets a spare batch
_PATIENCE_S = 0.005, 0.05  # at the start, and the most that can be saved up


class PrefetchDepth:
    """How many batches may be loading or waiting. The scheduler's thread keeps it from epoch to epoch.

    Unless the user has fixed it, it starts at the fewest that give every worker a task, and gets one spare
    batch for good as soon as the consumer waits. Beyond that it grows when the consumer waits although
    workers are idle, and shrinks when finished batches always lie waiting.
    """

    def __init__(
        self,
        fixed: int | None,
        workers: int,
        batches_for_all_workers: int,
        bridges: bool = False,
        cap: int | None = None,
    ) -> None:
        """With ``bridges``, the batches must last while the workers end one epoch and start the next.

        It never chooses more than ``cap``.
        """
        self._bridges, self._cap = bridges, cap or math.inf
        self._cheap = 0  # the greatest depth that takes little memory
        self._for_small = self._learned = self._calm = 0
        self._patience_s, self._taken_at = _PATIENCE_S[0], 0.0
        self.set_workers(fixed, workers, batches_for_all_workers)
        self.begin_epoch()

    def set_workers(self, fixed: int | None, workers: int, batches_for_all_workers: int) -> None:
        self._fixed, self._workers, self._least = fixed, workers, batches_for_all_workers + 1
        self._most = max(2 * workers, 2 * self._least)
        self._resize()

    def begin_epoch(self) -> None:
        self._taken = 0
        self._restart(0.0)

    def _restart(self, now: float) -> None:
        self._since, self._waited_s, self._idle_s = now, 0.0, 0.0
        self._was_full, self._least_ready = False, math.inf

    def note_batch(self, nbytes: int) -> None:
        self._cheap = min(_CHEAP_BYTES // max(1, nbytes), 32 * self._workers)
        self._for_small = min(_SMALL_PREFETCH_BYTES // max(1, nbytes), 16 * self._workers)
        self._resize()

    def note_idle(self, seconds: float) -> None:
        self._idle_s += seconds

    def note_full(self) -> None:
        self._was_full = True

    def note_taken(self, now: float, waited_s: float, still_ready: int) -> None:
        self._taken += 1
        step_s, self._taken_at = now - self._taken_at, now
        if self._taken <= self._least + 1:  # an epoch's first batches are always waited for
            self._restart(now)
            return
        if self._patience_s >= 0:
            self._patience_s = min(_PATIENCE_S[1], self._patience_s + _PATIENCE_SHARE * step_s - waited_s)
            self._resize()
        self._waited_s += waited_s
        self._least_ready = min(self._least_ready, still_ready)
        period = now - self._since
        if period < _REVIEW_S:
            return
        stalled = min(self._waited_s, self._idle_s / self._workers) / period
        self._calm = self._calm + 1 if self._least_ready >= 2 else 0
        most = max(self._cheap, self._most if stalled > _STALL_SHARE else 0)
        if self._was_full and stalled > _SLIGHT_STALL_SHARE and most > self.size:
            self._learned = min(most, math.ceil(self.size * (1 + min(1.0, 2 * stalled))))
        elif self._calm >= _CALM_REVIEWS:
            self._learned, self._calm = max(0, self._learned - 1), 0
        self._resize()
        self._restart(now)

    def _resize(self) -> None:
        least = self._least if self._patience_s < 0 else self._least - 1
        bridge = min(2 * self._learned, self._cheap) if self._bridges else 0
        self.size: int = self._fixed or int(
            min(max(least, self._for_small, self._learned, bridge), self._cap)
        )
