"""One epoch under ``mode="torch"``, with the sampler read at the very moments at which torch reads it."""

import contextlib
import time
from typing import Any, cast

from torchdata_ext._compat.torch_compat import Accelerator, TorchIterator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._engine.ledger import Receipt
from torchdata_ext._engine.replay import check_replay
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters, Usage
from torchdata_ext._epochs.checkpoint import LoaderPosition
from torchdata_ext._epochs.loader_passes import LoaderPass
from torchdata_ext._epochs.sampler_draws import SamplerDraws
from torchdata_ext._epochs.sampler_reader import END, SamplerReader
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.plan import TorchPlan
from torchdata_ext._rng import generators, seeding
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.meter import Reading
from torchdata_ext._system import heap
from torchdata_ext._system.usage import ProcessCounters
from torchdata_ext._transport import codec

_OTHER_DRAWS = (
    "The resumed epoch has the saved run's items, but other random draws. Under mode='torch' they depend on "
    "all that each worker has loaded since it started. With mode='auto' a resumed run is exact."
)


class TorchPass(LoaderPass):
    """An epoch with workers. A resumed one loads its earlier batches again, to bring them to their states."""

    reader: SamplerReader

    def __init__(
        self,
        engine: Engine,
        position: LoaderPosition,
        torchs: TorchIterator,
        ahead: int,
        deferred: DeferredWarnings,
    ) -> None:
        super().__init__(engine, position)
        self.feed, self.torchs, self.ahead = SamplerFeed(), torchs, ahead
        self._is_stream, self._deferred, self._to_replay = engine.plan.head is None, deferred, self.taken
        self._sent = self._received = 0
        self._sampler_ended = False

    def send_entry(self) -> None:
        if not self._sampler_ended:
            entry = self.reader.read()
            self._sampler_ended = entry is END
            self.feed.put(m.Exhausted() if entry is END else m.Group([codec.dumps_for_workers(entry)], 0))
            self._sent += entry is not END

    def __next__(self) -> Any:
        while True:
            if self._sent == self._received:  # the sampler has raised at every attempt to read on
                self.feed.put(m.Exhausted())
            batch = next(self.batches)
            number = self._received if self._is_stream else self.start.counters.latest
            self._received += 1
            is_new = number >= self.position.batches and number not in self.position.also
            self._note_taken(number) if is_new else self._note_replayed(batch)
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
        self.start.counters.batches -= type(batch) is not FailedBatch
        self._to_replay -= 1
        if self._to_replay or not self.engine.plan.in_order:
            return
        if self._is_stream:
            check_replay(self.ledger, self.position.digest, self._deferred)
        elif self.ledger.replay_differs(self.position.digest):
            self._deferred.warn_once("draws", _OTHER_DRAWS)
            self._deferred.flush()


class TorchInlinePass(LoaderPass):
    """An epoch without workers, which torch's own iterator loads on the caller's generators."""

    reader: SamplerReader

    def __init__(self, engine: Engine, position: LoaderPosition, torchs: TorchIterator, epoch: Epoch) -> None:
        super().__init__(engine, position)
        self.torchs, self.is_replayed = torchs, engine.plan.head is None  # only a stream is
        self._seed, self._digest = seeding.mix(torchs.base_seed, epoch.stream_number), 0
        self.counters = EpochCounters(epoch.number)
        self._cpu_s, self._stage = 0.0, ", ".join(cast(TorchPlan, engine.plan).fetcher.flow())

    def replay(self, draws: SamplerDraws, deferred: DeferredWarnings) -> None:
        """Go to the saved place."""
        if not self.is_replayed:
            self.reader.pass_over(self.position.batches)
            return
        with draws, contextlib.suppress(StopIteration):
            for number in range(self.position.batches):
                self._load(next(self.torchs.entries), number)
        check_replay(self.ledger, self.position.digest, deferred)

    def __next__(self) -> Any:
        started, cpu_before = time.perf_counter(), time.thread_time()
        try:
            if (entry := self.reader.read()) is END:
                raise StopIteration
            batch = self._load(entry, self.position.batches)
        except StopIteration:
            self.counters.complete = True
            raise
        except Exception as error:
            batch = FailedBatch(error, self.position.batches)
        self.counters.note_wait(time.perf_counter() - started)
        self.counters.batches += type(batch) is not FailedBatch
        self._cpu_s += time.thread_time() - cpu_before
        reading = Reading({self._stage: (busy_s := self.counters.wait_seconds)}, (), {}, (0, 0))
        self.counters.local_parts["source"] = Usage(reading, busy_s, counters=ProcessCounters(self._cpu_s))
        self.position.batches += 1
        return batch

    def _load(self, entry: Any, number: int) -> Any:
        outer = generators.seed_rng(seeding.mix(self._seed, number))
        try:
            batch = self.torchs.load(entry)
        except Exception as error:
            if isinstance(error, StopIteration) and self.is_replayed:  # after a look-up's, torch can go on
                raise
            batch = FailedBatch(error, number)
        finally:
            generators.seed_rng(outer)
        if self.is_replayed:
            self._digest = seeding.mix(self._digest, digest(batch))
            self.ledger.note(Receipt(self._digest), one_stream=False)
        return batch

    def stop(self, keep_workers: bool) -> None:
        self.drop_iterators()
        self.torchs.close()
        if self.counters.ended is None:
            self.counters.note_end()
            heap.trim_after(self._cpu_s)
            if self.engine.settings.pin_memory and (accelerator := Accelerator.current()):
                accelerator.release()
