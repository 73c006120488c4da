"""Where one process's part of a graph spends its time, and what passes its probes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torchdata_ext._pipes.timer import Timer
from torchdata_ext._transport.measure import size_of


class ProbeStats(NamedTuple):
    """What has passed one probe. ``stats()`` hands it to the user."""

    items: int
    bytes: int
    seconds: float  # spent on making them, in the stages before the probe that run in its process


class Reading(NamedTuple):
    """A ``Meter``'s figures at one moment, which a worker sends to the loader."""

    stages: dict[str, float]  # seconds
    unsharded: tuple[str, ...]  # the stages before the sharding point
    probes: dict[str, ProbeStats]
    shuffled: tuple[int, int]  # the most bytes seen in a shuffle buffer, and in how many items


class Metered(Protocol):
    """A ``Meter``, or whatever adds up several."""

    def read(self) -> Reading: ...


class Count:
    """A probe's function, which counts the items that it passes on."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.items, self.bytes, self.seconds = 0, 0, 0.0

    def __call__(self, item: Any) -> Any:
        self.items += 1
        self.bytes += size_of(item)
        return item


class Meter:
    """The timers and probes of the stages in one process."""

    def __init__(self) -> None:
        self._timers: dict[str, Timer] = {}
        self._unsharded: list[str] = []
        self._counts: list[tuple[Count, list[Timer]]] = []
        self._shuffled = 0, 0

    def timed(self, name: str, fn: Callable[..., Any], unsharded: bool = False) -> Callable[..., Any]:
        """Call this for the stages in their order."""
        if isinstance(fn, Count):
            self._counts.append((fn, list(self._timers.values())))
            return fn
        unique, number = name, 1
        while unique in self._timers:
            unique = f"{name} #{(number := number + 1)}"
        self._timers[unique] = Timer(fn.func if isinstance(fn, Timer) else fn)
        self._unsharded += [unique] * unsharded
        return self._timers[unique]

    def watch(self, count: Count) -> None:
        """Add a probe that times its source itself."""
        self._counts.append((count, []))

    def note_shuffle(self, buffer: list[Any]) -> None:
        some = buffer[:8]
        if some:
            held = sum(map(size_of, some)) * len(buffer) // len(some)
            self._shuffled = max(self._shuffled, (held, len(buffer)))

    def reset(self) -> None:
        self._shuffled = 0, 0
        for timer in self._timers.values():
            timer.seconds = 0.0
        for count, _ in self._counts:
            count.items, count.bytes, count.seconds = 0, 0, 0.0

    def read(self) -> Reading:
        probes: dict[str, ProbeStats] = {}
        for count, before in self._counts:
            seconds = count.seconds + sum(timer.seconds for timer in before)
            add_probe(probes, count.name, ProbeStats(count.items, count.bytes, seconds))
        stages = {name: timer.seconds for name, timer in self._timers.items()}
        return Reading(stages, tuple(self._unsharded), probes, self._shuffled)


def add_probe(probes: dict[str, ProbeStats], name: str, new: ProbeStats) -> None:
    old = probes.get(name, ProbeStats(0, 0, 0.0))
    probes[name] = ProbeStats(old.items + new.items, old.bytes + new.bytes, old.seconds + new.seconds)
