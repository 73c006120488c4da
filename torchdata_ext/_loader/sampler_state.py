"""The state protocol of a sampler, a batch sampler and their iterators."""

import contextlib
import functools
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from torchdata_ext._loader import torch_samplers
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._state import places, snapshots
from torchdata_ext._state.snapshots import Pacer, Snapshot, Unsavable, has_state
from torchdata_ext._state.sources import HAS_STATE, Keeper, Source, may_have_state

_BEHIND = 64  # entries that a trainer may have taken and not used


class KnowsNextPass:
    """Marks a sampler of ours that can say how its next pass begins, also after one that was left early."""

    def _state_for_next_pass(self) -> Any:
        raise NotImplementedError


def _keep_state(states: list[bytes], sampler: Any, iterator: Any) -> None:
    with contextlib.suppress(Unsavable):
        if not has_state(sampler) and (frozen := snapshots.frozen_state_of(iterator)):
            states.append(frozen)


class SamplerState:
    """Takes a sampler's state as it is read, which is well before its batches are used. The epochs own it."""

    def __init__(self, sampler: Any, deferred: DeferredWarnings) -> None:
        only_batches = type(sampler).__iter__ is BatchSampler.__iter__ and not has_state(sampler)
        self._sampler, self._owner = sampler, sampler.sampler if only_batches else sampler
        self.applies = may_have_state(self._owner) and not torch_samplers.draws_only_at_first(sampler)
        self._deferred, self._keeper, self._pacer = deferred, Keeper(0), Pacer()
        self._source: Source | None = None  # None while no state is taken
        self._snapshots: deque[Snapshot] = deque()
        self._at_end: list[bytes] = []  # the state of the pass's iterator, once that has run out
        self.is_between_passes = True  # the last has been read to its end

    def iterate(self, saved: list[Any] | None) -> tuple[Iterator[Any], Snapshot | None]:
        """The same as ``iter(sampler)``, and the place that it starts from if that is a saved one."""
        fits = saved is not None and saved[0] == type(self._owner).__name__
        start = places.snapshot_of(*saved[1:]) if saved and fits else None
        self._keeper.objects, self._snapshots = [self._owner], deque(filter(None, [start]))
        place, finished, *at_end = pickle.loads(start.data) if start else (None, {})
        if at_end:  # loading it may set the sampler's generator, as under torchdata's ``RandomSampler``
            snapshots.load(iter(self._owner), at_end[0])
        if start is None:  # for a checkpoint from before the first batch
            with contextlib.suppress(Unsavable):
                if frozen := self._state_for_next_pass():
                    self._snapshots.append(Snapshot(0, 0, pickle.dumps((None, {0: frozen}), 4)))
        self._keeper.restore(finished)
        self._source = source = Source(self._owner, place, self._keeper, watches_draws=False)
        source.on_end = functools.partial(_keep_state, at_end, self._owner)
        self._at_end, self.is_between_passes = at_end, False
        if self._owner is not self._sampler:
            return torch_samplers.in_batches(self._sampler, lambda: source), start
        source.open()
        return iter(source), start

    def note(self, count: int, digest: int, used: int) -> None:
        """``count`` entries have been read, and the batches of ``used`` have been handed over."""
        if (source := self._source) is None:
            return
        try:
            data = self._pacer.take(
                lambda: pickle.dumps((source.save(), self._keeper.finished, *self._at_end), 4)
            )
        except Unsavable as error:
            self._source, data = None, None
            if has_state(self._owner) or HAS_STATE in self._keeper.findings:
                self._deferred.warn_once(
                    "state", f"The sampler is replayed when the loader resumes, because {error}."
                )
        self._snapshots += [Snapshot(count, digest, data)] if data else []
        while len(self._snapshots) > 1 and self._snapshots[1].at <= used - _BEHIND:
            self._snapshots.popleft()

    def give_up(self) -> None:
        """It draws from a global generator as it goes, which no state of its own holds."""
        self._source, self._snapshots = None, deque()

    def close(self) -> None:
        self._source = None

    def saved_at(self, entries: int) -> list[Any] | None:
        found = next((one for one in reversed(self._snapshots) if one.at <= entries), None)
        return None if found is None else [type(self._owner).__name__, *places.snapshot_fields(found)]

    def _state_for_next_pass(self) -> bytes | None:
        """After a pass that was left early, a state would be taken for a place to go on from."""
        if isinstance(self._owner, KnowsNextPass):
            return snapshots.freeze(self._owner._state_for_next_pass(), "the sampler")
        return snapshots.frozen_state_of(self._owner) if self.is_between_passes else None

    def saved_between_epochs(self) -> str | None:
        try:
            frozen = self._state_for_next_pass()
        except Unsavable as error:
            self._deferred.warn_once("state", f"The sampler's state is not saved, because {error}.")
            frozen = None
        return places.as_text(frozen) if frozen else None

    def load_between_epochs(self, text: str | None) -> None:
        if text is not None and has_state(self._owner):
            self._keeper.objects = [self._owner]
            self._keeper.restore({0: places.of_text(text)})
