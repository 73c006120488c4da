"""Notices when the caller has seeded a torch generator again."""

import zlib
from collections import deque

import torch

from torchdata_ext._rng import generators


def checksum(generator: torch.Generator = torch.default_generator) -> int:
    return zlib.crc32(generators.get_state(generator).numpy().data)


def _is_freshly_seeded(generator: torch.Generator) -> bool:
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return checksum(generator) == checksum(fresh)


class ReseedWatch:
    """Tells a loader's epochs whether the caller has seeded or restored a generator since the last began."""

    def __init__(self) -> None:
        self.seed: int | None = None  # as last seen
        self._left_at: int | None = None
        self._marks: deque[int] = deque(maxlen=64)

    def reseeded(self, generator: torch.Generator = torch.default_generator) -> bool:
        seed, mark, before = generator.initial_seed(), checksum(generator), self.seed
        repeats = mark != self._left_at and (mark in self._marks or _is_freshly_seeded(generator))
        self.seed, reseeded = seed, before is not None and (seed != before or repeats)
        if reseeded:  # the epochs that follow will repeat earlier marks by themselves
            self._marks.clear()
        self._marks.append(mark)
        return reseeded

    def leave(self, generator: torch.Generator) -> None:
        """Call this after an epoch's start, unless every start draws from the generator."""
        self.seed, self._left_at = generator.initial_seed(), checksum(generator)
