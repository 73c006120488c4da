"""What every process is told of an epoch, and of the rank that it runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdata_ext._compat.torchdata_compat import SeedGeneratorState
from torchdata_ext._objects.set_epoch_updates import Update
from torchdata_ext._rng import seeding


class Rank(NamedTuple):
    """One of the training processes, whose share of the items a plan gives."""

    number: int = 0
    total: int = 1


class Epoch(NamedTuple):
    """All that decides an epoch's output. The loader makes it, and each worker gets a copy."""

    number: int
    shared: tuple[int, ...]  # alike on all ranks: one for each random pipe before sharding, at least one
    local: tuple[int, ...]  # likewise, for the pipes after it
    reset_fn: bytes | None = None  # from an earlier service in a SequentialReadingService, pickled
    offset: int = 0  # items before the sharding point that a run with another number of ranks has used
    updates: tuple[Update, ...] = ()  # what the caller's ``set_epoch`` has changed
    stream_number: int = 0  # with its first state, it decides the draws of a generator that a stream owns
    unchecked: bool = False  # it resumes a state that has no digest; that run reseeded every stream
    digests: str = "whole"  # how a stream's results are digested; an older checkpoint's epoch has another way
    pipe_seed: int = 0  # under torch's seeding, for a pipe's shuffles
    stock_seeds: SeedGeneratorState | None = None  # under stock's, the loader's generator
    is_past: bool = False  # a new worker runs it again, while the others are in a later one

    def on_rank(self, rank: int) -> Epoch:
        """Derive the local seeds from the shared ones."""
        seed = seeding.mix(seeding.mix(self.shared[0], seeding.LOCAL), rank)
        return self._replace(local=tuple(seeding.mix(seed, index) for index in range(len(self.local))))

    def rng_seed_of_batch(self, number: int, worker: int | None) -> int:
        """Under ``mode="torch"``, for a worker's batch of this number, or for one of the calling process."""
        return seeding.mix(self.shared[0] if worker is None else seeding.mix(self.shared[0], worker), number)

    def seed_pipes(self, shared: Sequence[Any], local: Sequence[Any], worker: int | None) -> None:
        for index, pipe in enumerate(shared):
            pipe.set_seed(_nth(self.shared, index))
        for index, pipe in enumerate(local):
            seed = _nth(self.local, index)
            pipe.set_seed(seed if worker is None else seeding.mix(seed, worker))


def _nth(seeds: tuple[int, ...], index: int) -> int:
    return seeds[index] if index < len(seeds) else seeding.mix(seeding.mix(seeds[0], seeding.PIPES), index)
