"""The scheduler of ``mode="torch"``: the sampler's entry n goes to worker n modulo their count.

A worker's generators run on, so it must make exactly the batches that torch's would, in the same order:
all that the consumer has read from the sampler, even after a ``break``, and no others.
"""

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CANNOT_REBUILD
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext, Worker
from torchdata_ext._engine.scheduling.replicas import ReplicaScheduler, ShardBatch
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.payloads import BufferRange

_MOST_LOGGED_BYTES = 8 << 20


class TorchScheduler(ReplicaScheduler):
    """Gives the sampler's entries to the workers in turn, and logs them while a replay could rebuild one."""

    def __init__(self, context: SchedulerContext, feed: SamplerFeed) -> None:
        super().__init__(context, None)
        self._feed, self._fed_out, self.draining = feed, False, False
        self._entries: dict[int, bytes] = {}  # of the batches that have not come, by index
        self._spare: list[bytes] = []  # entries that a stream which has ended did not use
        # Only in the workers' first epoch do this epoch's entries decide their whole state.
        self.cannot_replace = None if context.serial == 1 else CANNOT_REBUILD
        self._log: list[list[bytes]] = [[] for _ in self._tasks]
        self._logged_bytes = 0

    def join(self, worker: Worker) -> m.TorchReplay | None:
        replay = m.TorchReplay(self._log[worker.slot], self._received[worker.slot].digest or 0)
        return None if worker.slot in self._lost_for_good else replay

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
        workers = (worker for worker in self.context.workers if worker.slot not in self._lost_for_good)
        return self._all_given_out() and not any(worker.lacks_state for worker in workers)

    def _all_given_out(self) -> bool:
        used_up = self.draining and not (self._spare or self._feed.groups)
        return self._fed_out or used_up or not self._turns

    def _open_one(self) -> ShardBatch | None:
        if self._all_given_out():
            return None
        group = m.Group([self._spare.pop()], 0) if self._spare else self._feed.take()
        if not isinstance(group, m.Group):
            self._fed_out = group is not None
            return None
        (self._entries[self._index],) = group.items
        return super()._open_one()

    def _task(self, batch: ShardBatch, space: BufferRange | None, allowance: int | None) -> m.Fetch:
        return m.Fetch(self.context.serial, batch.number, space, allowance, self._entries[batch.index])

    def _may_start_unsized(self, batch: ShardBatch) -> bool:
        return not self._tasks[batch.slot]

    def _accept(self, batch: ShardBatch, result: m.Emitted | m.EmittedRows | m.Skipped, files: Files) -> None:
        self._remember(batch.slot, self._entries.pop(batch.index))
        super()._accept(batch, result, files)

    def _remember(self, slot: int, entry: bytes) -> None:
        self._logged_bytes += len(entry)
        if self.cannot_replace is None and self._logged_bytes <= _MOST_LOGGED_BYTES:
            self._log[slot].append(entry)
        elif self.cannot_replace is None:
            self.cannot_replace, self._log = CANNOT_REBUILD, [[] for _ in self._tasks]

    def _drop(self, shard: int) -> None:
        unused = [self._entries.pop(b.index) for b in self._open if b.shard == shard and b.outcome is None]
        if unused:  # a replay must run the stream to its end too
            self._remember(shard, unused[0])
        self._spare += unused
        super()._drop(shard)

    def doing(self, position: int) -> str:
        return f"making its batch {position}"
