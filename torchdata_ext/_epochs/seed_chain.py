"""Where a DataLoader2 epoch's seeds come from, so that a checkpoint can tell all later ones.

A seeded loader hands the service one generator, which moves on. An unseeded one reseeds it at each epoch
from torch's global generator, which training moves too and no checkpoint of ours holds. So only the first of
those seeds is taken, and the first after each ``torch.manual_seed``; otherwise the generator carries on.
"""

from __future__ import annotations

from typing import Any

import torch

from torchdata_ext._compat import torchdata_compat
from torchdata_ext._rng.seeding import ReseedWatch, SavedStates, global_mark


class SeedChain:
    def __init__(self, state: Any = None) -> None:
        self.state = state  # the generator's, after the latest epoch's draws
        self._watch = ReseedWatch()
        self._made_at: int | None = None  # torch's generator when ``saved`` made a state that is still unused

    def saved(self) -> Any:
        if self.state is None:
            before = SavedStates()
            self.state = torchdata_compat.unseeded_generator_state()
            before.restore()
            self._watch.reseeded()
            self._made_at = global_mark()
        return self.state

    def draw(self, generator: Any, shared: int, local: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        unmoved, self._made_at = self._made_at is not None and self._made_at == global_mark(), None
        if (
            (not self._step() or unmoved)
            and self.state is not None
            and torchdata_compat.called_by_unseeded_loader()
        ):
            torchdata_compat.set_generator_state(generator, self.state)
        seeds = (
            tuple(generator.generate_shared_seed() for _ in range(shared)),
            tuple(generator.generate_seed() for _ in range(local)),
        )
        self.state = torchdata_compat.generator_state(generator)
        return seeds

    def resume(self, generator: Any) -> None:
        """For an epoch that has drawn its seeds in an earlier run."""
        self._step()
        torchdata_compat.set_generator_state(generator, self.state)

    def _step(self) -> bool:
        reseeded = self._watch.reseeded()
        torch.empty((), dtype=torch.int64, device="cpu").random_()  # as torch's DataLoader does
        return reseeded
