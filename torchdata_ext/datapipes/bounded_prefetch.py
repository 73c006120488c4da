"""Reading ahead in a thread, limited by bytes."""

from collections.abc import Iterator
from typing import Any

from torchdata_ext._objects.object_scan import NotUserData, UserObjectScan
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.pipes import Junction
from torchdata_ext._pipes.resumable import open_source
from torchdata_ext._rng import draws
from torchdata_ext._state.sources import Keeper, SavableItems
from torchdata_ext._system import read_ahead
from torchdata_ext._transport.measure import size_of
from torchdata_ext.datapipes._ahead import Ahead
from torchdata_ext.datapipes._bounded import Bounded

_SLOT_BYTES = 64


class _Reader(read_ahead.ReadAhead, NotUserData):
    """Marked so that scans for user objects skip it."""


class BoundedPrefetch(Bounded):
    """Reads up to ``max_bytes``, plus one item, ahead in a thread (functional name: ``bounded_prefetch``).

    The thread ends, and what it read is dropped, after an epoch, a ``break`` or ``reset()``.

    Two threads that draw from one random generator get numbers that depend on timing. So under
    ``MemoryAwareReadingService`` this does not read ahead of stages that draw from the global generators
    for their first item.

    Args:
        source: The pipe to read.
        max_bytes: A number, ``"512MiB"`` or ``"10%"``. Under ``MemoryAwareReadingService`` and torch's
            ``DataLoader``, the workers that each run a copy share it evenly.
    """

    _name = "bounded_prefetch"
    _prefetches = True
    _passes_on = True
    _swapped: tuple[Any, ...] = ()

    def _takes_turns_with(self, shared: list[Any]) -> None:
        self._swapped = tuple(shared)

    def reset(self) -> None:
        if (reader := self._holder) is not None:
            reader.stop()
            if not reader.running:  # a thread that still runs is kept, so that the next iteration joins it
                self._holder = None

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        # Start no thread if the source reads the service's channels, which read ahead anyway, or is one
        # branch of a fork(). Only one thread may use either.
        upstream = graph.pipes(self.source)
        if graph.shares_a_source(self.source) or any(isinstance(pipe, Junction) for pipe in upstream):
            return open_source(self.source, saved, keeper)
        ahead = Ahead(self.source, saved, keeper)
        return SavableItems(self._read(ahead), ahead.save)

    def _read(self, ahead: Ahead) -> Iterator[Any]:
        watched = self._watched_generators()
        watch = None if watched is None else draws.DrawWatch(watched)
        self._holder = reader = _Reader(ahead, lambda entry: size_of(entry.item) + entry.nbytes + _SLOT_BYTES)
        wait_s = None
        try:
            entry = reader.take()
            ahead.may_read_ahead &= watch is None or not watch.moved()
            if ahead.may_read_ahead:
                ahead.in_lockstep = False
                reader.allow(self._limit())
            while entry is not read_ahead.END:
                if ahead.arrive(entry):
                    yield entry.item
                del entry
                entry = reader.take()
            if reader.stopped:
                raise self._interrupted()
        except KeyboardInterrupt:
            wait_s = 0.0  # the item may never come; the next iteration waits for it
            raise
        finally:
            reader.stop(wait_s)

    def _watched_generators(self) -> list[Any] | None:
        """Return the user's generators that, like the global ones, rule out reading ahead if drawn from.

        None means that there is no service, and so no check. A single copy may run in the calling process,
        where the service swaps the states of the user's generators around each step.
        """
        if self._copies != 1:
            return None if self._copies is None else list(self._swapped)
        seeded = [pipe for pipe in graph.pipes(self.source) if graph.has_method(pipe, "set_seed")]
        theirs = {id(value) for pipe in seeded for value in vars(pipe).values()}
        found = UserObjectScan([self.source]).generators
        return [generator for generator in found if id(generator) not in theirs]
