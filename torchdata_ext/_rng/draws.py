"""Which generators have drawn, and their states in a form that another process can take up.

Numbers 0 to 2 are the global generators, 3 is that of ``rng()``, and the user's own follow.
"""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext._rng import generators
from torchdata_ext._rng.generators import GLOBALS, AnyGenerator

States = dict[int, Any]

_RNG = len(GLOBALS)
COMMON = range(_RNG + 1)


def _rng_state() -> Any:
    source = generators.rng_source()
    return generators.get_state(source) if isinstance(source, np.random.Generator) else source


class DrawWatch:
    """Tells which generators have drawn since it was made. All that asks this question does so here."""

    def __init__(self, owned: Sequence[AnyGenerator] = ()) -> None:
        self._owned = owned
        self._before = self._marks()

    def _marks(self) -> list[object]:
        owned = (generators.plain(generators.get_state(generator)) for generator in self._owned)
        return [*generators.SavedStates().marks(), _rng_state(), *owned]

    def moved(self) -> list[int]:
        return [number for number, now in enumerate(self._marks()) if now != self._before[number]]

    def moved_globals(self) -> list[int]:
        return [number for number in self.moved() if number < _RNG]


def states(numbers: Iterable[int], owned: Sequence[AnyGenerator] = ()) -> States:
    """Those of these numbers, and all of ``owned``."""
    found: States = dict(enumerate(map(generators.get_state, owned), len(COMMON)))
    found.update({n: _rng_state() if n == _RNG else generators.get_state(GLOBALS[n]) for n in numbers})
    return {
        n: state.numpy().tobytes() if type(state) is torch.Tensor else state for n, state in found.items()
    }


def restore(saved: States, owned: Sequence[AnyGenerator] = ()) -> None:
    known = [*GLOBALS, None, *owned]
    for number, state in saved.items():
        if number == _RNG:
            _restore_rng(state)
        elif number < len(known) and (generator := known[number]) is not None:
            is_torchs = type(state) is bytes
            generators.set_state(
                generator, torch.frombuffer(bytearray(state), dtype=torch.uint8) if is_torchs else state
            )


def _restore_rng(state: Any) -> None:
    before = generators.seed_rng(0 if isinstance(state, dict) else state)
    if isinstance(state, dict):
        if isinstance(before, np.random.Generator):  # a stream may hold it
            generators.seed_rng(before)
        generators.set_state(generators.rng(), state)


class WorkerDraws:
    """Follows the global generators of a worker that is seeded only once."""

    def __init__(self) -> None:
        self._when_seeded = self._latest = generators.SavedStates().marks()

    def tell_again(self) -> None:
        self._latest = self._when_seeded

    def news(self) -> bytes | None:
        """For ``load``: the states of those that have ever drawn. None if none has since the last call."""
        now = generators.SavedStates().marks()
        if now == self._latest:
            return None
        self._latest = now
        return pickle.dumps(states(n for n, mark in enumerate(now) if mark != self._when_seeded[n]), 4)


def load(data: bytes | None) -> None:
    if data:
        restore(pickle.loads(data))
