"""Where a DataLoader2 epoch's seeds come from, so that a checkpoint can tell all later ones.

A seeded loader hands the service one generator, which moves on. An unseeded one reseeds it at each epoch
from torch's global generator, which training moves too and no checkpoint of ours holds. So only the first of
those seeds is taken, and the first after each ``torch.manual_seed``; otherwise the generator carries on.
"""

import torch

from torchdata_ext._borrowing import Kept, guarded
from torchdata_ext._compat import torchdata_compat
from torchdata_ext._compat.torchdata_compat import SeedGenerator, SeedGeneratorState
from torchdata_ext._rng import reseed_watch, seeding
from torchdata_ext._rng.generators import SavedStates
from torchdata_ext._rng.reseed_watch import ReseedWatch

_Seeds = tuple[tuple[int, ...], tuple[int, ...]]  # an epoch's shared and local ones


def _draw(generator: SeedGenerator, shared: int, local: int) -> _Seeds:
    shared_seeds = tuple(generator.generate_shared_seed() for _ in range(shared))
    return shared_seeds, tuple(generator.generate_seed() for _ in range(local))


def draw_from(state: SeedGeneratorState, shared: int, local: int) -> _Seeds:
    return _draw(torchdata_compat.generator_at(state), shared, local)


class SeedChain:
    """The state from which a graph's next epoch draws its seeds."""

    def __init__(self, state: SeedGeneratorState | None = None) -> None:
        self.state = state  # the generator's, after the latest epoch's draws
        self._watch = ReseedWatch()
        self._made_at: int | None = None  # a checksum of torch's generator, if ``saved`` made the first state

    @guarded
    def saved(self) -> SeedGeneratorState:
        if self.state is None:
            with Kept(SavedStates().restore):
                self.state = torchdata_compat.unseeded_generator_state()
            self._watch.reseeded()
            self._made_at = reseed_watch.checksum()
        return self.state

    def draw(self, generator: SeedGenerator, shared: int, local: int) -> _Seeds:
        unmoved, self._made_at = self._made_at is not None and self._made_at == reseed_watch.checksum(), None
        carries_on = not self._step() or unmoved
        if carries_on and self.state is not None and torchdata_compat.called_by_unseeded_loader():
            torchdata_compat.set_generator_state(generator, self.state)
        seeds = _draw(generator, shared, local)
        self.state = torchdata_compat.generator_state(generator)
        return seeds

    def guess(self, shared: int, local: int) -> _Seeds:
        """What ``draw`` gives next, unless the caller seeds something."""
        return draw_from(self.saved(), shared, local)

    def resume(self, generator: SeedGenerator) -> None:
        """For an epoch that has drawn its seeds in an earlier run."""
        assert self.state is not None
        self._step()
        torchdata_compat.set_generator_state(generator, self.state)

    def watch_anew(self) -> None:
        """Torch's generator has been put where the saved run had left it, which means no new seed."""
        self._watch = ReseedWatch()
        self._watch.leave(torch.default_generator)

    def _step(self) -> bool:
        reseeded = self._watch.reseeded()
        seeding.draw_seed()  # or an unseeded loader would offer the same seed again
        return reseeded
