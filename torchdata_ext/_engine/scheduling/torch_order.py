"""The plan of ``mode="torch"``: the sampler's entry n goes to worker n modulo their count.

A worker's generators run on, so it must make exactly the batches that torch's would, in the same order:
all that the consumer has read from the sampler, even after a ``break``, and no others.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CANNOT_REBUILD
from torchdata_ext._engine.scheduling.budget import Budget
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.scheduling.replicas import ReplicaScheduler, Turn
from torchdata_ext._engine.scheduling.scheduler import Context, Link
from torchdata_ext._transport import rows
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice, RowBuffer

_MOST_LOGGED_BYTES = 8 << 20


class TorchScheduler(ReplicaScheduler):
    """Serves one epoch. The scheduler's thread owns it."""

    def __init__(
        self,
        context: Context,
        budget: Budget,
        publish: Callable[[Any], None],
        supply: SamplerFeed,
        first: bool,
    ) -> None:
        """``first`` says that the workers are new, so that a replay of this epoch can rebuild one."""
        super().__init__(context, budget, publish, None)
        self._supply = supply
        self._spare: list[Any] = []  # entries that a stream which has ended did not use
        self._fed_out = self.draining = False
        self._log: list[list[Any]] | None = [[] for _ in range(context.workers)] if first else None
        self._logged_bytes = 0

    def begin(self, link: Link) -> int | None:
        return None if link.slot in self._lost_for_good else self._received[link.slot]

    def replay(self, link: Link) -> m.Replay:
        return m.Replay(self._digests[link.slot], entries=self._log[link.slot] if self._log else ())

    def cannot_replace(self, link: Link) -> str | None:
        return CANNOT_REBUILD if self._log is None else None

    def drain(self) -> None:
        """The consumer has left. Load what it had asked for, and drop it."""
        self.draining, self._publish = True, lambda _: None

    def advance(self, now: float) -> None:
        super().advance(now)
        while self.draining and self._published:
            self.budget.charged -= self._published.popleft()
            super().advance(now)

    def _exhausted(self) -> bool:
        """A replacement must join this epoch even if nothing is left, since no later one can rebuild it."""
        links = (link for link in self.context.links if link.slot not in self._lost_for_good)
        return self._all_dealt() and not any(link.lacks_state for link in links)

    def _all_dealt(self) -> bool:
        used_up = self.draining and not (self._spare or self._supply.groups)
        return self._fed_out or used_up or not self._rotation

    def _open_one(self) -> Turn | None:
        if self._all_dealt():
            return None
        group = m.Group([self._spare.pop()], 0) if self._spare else self._supply.take()
        if not isinstance(group, m.Group):
            self._fed_out = group is not None
            return None
        unit = super()._open_one()
        assert unit is not None
        (unit.entry,) = group.items
        return unit

    def _may_start_unsized(self, unit: Turn, link: Link) -> bool:
        return not link.tasks

    def _accept(self, unit: Turn, reply: m.Reply, files: Files) -> None:
        self._remember(unit)
        piece = reply.result
        if not isinstance(piece, BatchSlice):
            super()._accept(unit, reply, files)
            return
        assert reply.layout is not None
        payload = self._receive(unit, piece.payload, files)
        self.context.output.observe(reply.sample_bytes)
        row_bytes = rows.layout(reply.layout).row_bytes * piece.length
        self._complete(
            unit, [piece._replace(payload=payload)], RowBuffer(reply.layout, payload.buffer), row_bytes
        )

    def _remember(self, unit: Turn) -> None:
        self._logged_bytes += len(unit.entry)
        if self._log is not None and self._logged_bytes <= _MOST_LOGGED_BYTES:
            self._log[unit.slot].append(unit.entry)
        else:
            self._log = None

    def _drop(self, slot: int) -> None:
        unused = [unit for unit in self._open if unit.slot == slot and unit.outcome is None]
        if unused:  # a replay must run the stream to its end too
            self._remember(unused[0])
        self._spare += [unit.entry for unit in unused]
        super()._drop(slot)

    def doing(self, link: Link, position: int) -> str:
        return f"making its batch {position}"
