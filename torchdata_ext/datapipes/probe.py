"""A pipe that counts what passes it."""

from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes.pipes import PerItem
from torchdata_ext._samples.meter import Count, ProbeStats


class Probe(PerItem):
    """Passes items on, and reports their number, bytes and time (functional name: ``probe``).

    Under ``MemoryAwareReadingService`` read ``stats().epochs[n].probes[name]``, which sums all workers.
    For a graph that is iterated directly, call ``stats()`` on this pipe.
    """

    _is_cheap = _passes_on = True
    _makes_samples = False
    _count: Count

    def __init__(self, source: IterDataPipe, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name={name!r} cannot name a probe. Give a text, as in .probe('decoded').")
        super().__init__(source)
        self._count = Count(name)

    def stats(self) -> ProbeStats:
        """Return the counts of this copy of the pipe, in this process."""
        return ProbeStats(self._count.items, self._count.bytes, self._count.seconds)

    def _function(self) -> Callable[[Any], Any]:
        return Count(self._count.name)

    def _over(self, items: Iterator[Any], ready: deque[Any]) -> Iterator[Any]:
        count, started = self._count, perf_counter()
        for item in items:
            count.seconds += perf_counter() - started
            yield count(item)
            del item
            started = perf_counter()

    def _describe(self) -> str:
        return f"probe({self._count.name!r})"
