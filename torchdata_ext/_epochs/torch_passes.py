"""The epochs under torch's seeding that need more than the others do."""

from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.errors import CannotResume, FailedBatch
from torchdata_ext._engine.ledger import Ledger, LeftOut
from torchdata_ext._epochs.checkpoint import LoaderPosition
from torchdata_ext._epochs.loader_passes import LoaderPass, SampledPass
from torchdata_ext._epochs.sampler_draws import SamplerDraws

_MOST_UNUSED = 4  # batches that a trainer has taken beyond the place that it saves


class TorchPass(SampledPass):
    """An epoch of a map-style dataset with workers, whose sampler is read just when torch's is."""

    def __init__(
        self, engine: Engine, position: LoaderPosition, loader: DataLoader, ledger: Ledger, replays: bool
    ) -> None:
        """``replays`` is for format version 2, whose states lack the workers' generators."""
        super().__init__(engine, position, loader, Ledger() if replays else ledger)
        self._replays, self._outstanding = replays, 0

    def go_to_position(self) -> None:
        if not self._replays:
            self.reader.pass_over(self.position.batches)
        for _ in range(self.engine.plan.most_ahead or 0):
            self._send_entry()
        self.reader.require_same_start()

    def _send_entry(self) -> None:
        while not self._exhausted:
            number = self.reader.count
            try:
                group = self._group(number)
            except Exception:
                self.feed.put(m.Gap(takes_turn=False))
                if number in self.position.also:  # the run that is resumed has had this error
                    continue
                self._note_taken(number)
                raise
            self.feed.put(group)
            if type(group) is m.Group:
                self._outstanding += 1
                return

    def _was_delivered(self, number: int) -> bool:
        return not self._replays and super()._was_delivered(number)

    def __next__(self) -> Any:
        while True:
            if not self._outstanding:  # the sampler has ended, or has raised at every attempt to read on
                self.feed.put(m.Exhausted())
            batch = next(self.batches)
            number, self._outstanding = self.start.counters.latest, self._outstanding - 1
            is_new = number >= self.position.batches and number not in self.position.also
            if is_new:
                self._note_taken(number)
            else:
                self.start.counters.batches -= type(batch) not in (FailedBatch, LeftOut)
            try:
                self._send_entry()
            except CannotResume:
                raise
            except Exception as error:  # torch loses the batch too
                batch = FailedBatch(error, number)
            if is_new and type(batch) is not LeftOut:
                return batch


class InlineStreamPass(LoaderPass):
    """An epoch of a stream without workers. It draws from the caller's generators, as a sampler does."""

    def __init__(self, engine: Engine, position: LoaderPosition, ledger: Ledger, draws: SamplerDraws) -> None:
        super().__init__(engine, position, ledger)
        self._draws, ledger.before_replay = draws, draws.set_as_at

    def replay(self) -> None:
        self.engine.replay(lambda make, number: self._draws.read(make, number, may_draw=True))
        self._draws.go_on_with_real_generators()

    def __next__(self) -> Any:
        if (place := self.ledger.now.places.get(0)) and place.snapshot:
            self._draws.forget_before(place.snapshot.at - _MOST_UNUSED)
        return self._draws.read(super().__next__, self.position.batches, may_draw=True)
