"""One epoch under ``mode="torch"``, with the sampler read at the very moments at which torch reads it."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from torchdata_ext._compat.torch_compat import TorchIterator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._engine.replay import DeliveredDigests
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._epochs.passes import Pass
from torchdata_ext._epochs.sampler_draws import SamplerDraws
from torchdata_ext._epochs.sampler_reader import END, SamplerReader
from torchdata_ext._plan.digest import digest
from torchdata_ext._rng import seeding
from torchdata_ext._system import heap
from torchdata_ext._transport import codec

_OTHER_DRAWS = (
    "The resumed epoch has the saved run's items, but other random draws. Under mode='torch' they depend on "
    "all that each worker has loaded since it started. With mode='auto' a resumed run is exact."
)


class TorchPass(Pass):
    """An epoch with workers. A resumed one loads its earlier batches again, to bring them to their states."""

    reader: SamplerReader

    def __init__(
        self,
        engine: Engine,
        position: dict[str, Any] | None,
        torchs: TorchIterator,
        reach: int,
        deferred: DeferredWarnings,
    ) -> None:
        super().__init__(engine, position)
        assert engine.plan.fetching is not None
        self.supply, self.torchs, self.reach = SamplerFeed(), torchs, reach
        self._is_stream, self._deferred = engine.plan.fetching.is_stream, deferred
        self._sent = self._taken = 0
        self._sampler_ended = False
        self._to_replay = self.done + len(self.also_done)
        self.expected: int | None = None  # the digest of those batches

    def send_entry(self) -> None:
        if not self._sampler_ended:
            entry = self.reader.read()
            self._sampler_ended = entry is END
            self.supply.groups.append(
                m.Exhausted() if entry is END else m.Group([codec.dumps_for_workers(entry)], 0)
            )
            self._sent += entry is not END
            self.supply.wake()

    def next(self) -> Any:
        while True:
            if self._sent == self._taken:  # the sampler has raised at every attempt to read on
                self.supply.groups.append(m.Exhausted())
                self.supply.wake()
            batch = next(self._batches)
            number, self._taken = self._taken if self._is_stream else self.counters.latest, self._taken + 1
            is_new = number >= self.done and number not in self.also_done
            if is_new:
                self._note_taken(number)
            else:
                self._note_replayed(batch)
            try:
                self.send_entry()
            except Exception as error:  # torch loses the batch too
                batch = FailedBatch(error, number)
            if is_new:
                return batch

    def stop(self, keep_workers: bool) -> None:
        if not keep_workers:
            self.torchs.close()
        super().stop(keep_workers)

    def _note_replayed(self, batch: Any) -> None:
        self.counters.batches -= type(batch) is not FailedBatch
        self._to_replay -= 1
        delivered = self.engine.delivered
        if self._to_replay or not self.engine.plan.in_order:
            return
        delivered.expected = self.expected
        if self._is_stream:
            delivered.check_replay(self._deferred)
        elif delivered.replay_differs():
            self._deferred.warn_once("draws", _OTHER_DRAWS)
            self._deferred.flush()


class TorchInlinePass(Pass):
    """An epoch without workers, which torch's own iterator loads on the caller's generators."""

    reader: SamplerReader

    def __init__(
        self, engine: Engine, position: dict[str, Any] | None, torchs: TorchIterator, epoch: seeding.Epoch
    ) -> None:
        super().__init__(engine, position)
        assert engine.plan.fetching is not None
        self._torchs, self._is_stream = torchs, engine.plan.fetching.is_stream
        self._seed, self._digest = seeding.mix(torchs.base_seed, epoch.stream_number), 0
        self.counters, engine.delivered = EpochCounters(epoch.number), DeliveredDigests()
        engine.history.append(self.counters)

    def replay(self, expected: int | None, draws: SamplerDraws, deferred: DeferredWarnings) -> None:
        """Go to the saved place."""
        if not self._is_stream:
            self.reader.pass_over(self.done)
            return
        with draws, contextlib.suppress(StopIteration):
            for number in range(self.done):
                self._load(next(self._torchs.entries), number)
        self.engine.delivered.expected = expected
        self.engine.delivered.check_replay(deferred)

    def next(self) -> Any:
        started = time.perf_counter()
        try:
            if (entry := self.reader.read()) is END:
                raise StopIteration
            batch = self._load(entry, self.done)
        except StopIteration:
            self.counters.complete = True
            raise
        except Exception as error:
            batch = FailedBatch(error, self.done)
        self.counters.note_wait(time.perf_counter() - started)
        self.counters.batches += type(batch) is not FailedBatch
        self.done += 1
        return batch

    def _load(self, entry: Any, number: int) -> Any:
        outer = seeding.seed_rng(seeding.mix(self._seed, number))
        try:
            batch = self._torchs.load(entry)
        except StopIteration:
            raise
        except Exception as error:
            batch = FailedBatch(error, number)
        finally:
            seeding.seed_rng(outer)
        if self._is_stream:
            self._digest = seeding.mix(self._digest, digest(batch))
            self.engine.delivered.note_shard(self._digest)
        return batch

    def stop(self, keep_workers: bool) -> None:
        self.drop_iterators()
        self._torchs.close()
        if self.counters.ended is None:
            self.counters.note_end()
            heap.trim()
