"""Tell a worker that keeps growing from one that grew early and levelled off."""

_ABOVE_MID_EPOCH_BYTES = 32 << 20
_ABOVE_FIRST_EPOCH_BYTES = 64 << 20
_MOST_READINGS = 256


class MemoryGrowth:
    """One worker's anonymous memory, as it reports it with each reply."""

    def __init__(self) -> None:
        self.at_start = self.latest = 0
        self._after_first_epoch: int | None = None
        self._readings: list[int] = []
        self._count, self._every = 0, 1

    def started(self, memory: int) -> None:
        self.at_start = self.latest = memory

    def note(self, memory: int, has_loaded: bool = True) -> None:
        """Replies after a stream's end must not move the middle of its epoch."""
        self.latest = memory
        if not has_loaded:
            return
        self._count += 1
        if self._count % self._every == 0:
            self._readings.append(memory)
            if len(self._readings) == _MOST_READINGS:
                self._readings, self._every = self._readings[1::2], self._every * 2

    def lately(self, memory: int) -> int:
        """What it has gained in the second half of the epoch so far."""
        return memory - self._readings[(len(self._readings) - 1) // 2] if self._readings else 0

    def end_epoch(self, memory: int) -> int:
        """Given the memory after the trim, return by how much the worker keeps growing, or 0."""
        recent, readings, self._readings = self.lately(memory), self._readings, []
        self.latest, self._count, self._every = memory, 0, 1
        if not readings:
            return 0
        if self._after_first_epoch is None:
            self._after_first_epoch = memory
        slow = memory - self._after_first_epoch
        growing = recent > _ABOVE_MID_EPOCH_BYTES or slow > _ABOVE_FIRST_EPOCH_BYTES
        return max(recent, slow) if growing else 0
