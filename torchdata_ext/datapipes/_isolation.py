"""Call a function on random numbers of its own, and leave every generator as it was."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext._plan import graph, seeding
from torchdata_ext._plan.scope import Opaque, Scope
from torchdata_ext._system import read_ahead

_MT19937_BYTES = 625 * 4  # its words, and its position among them


def generator_states(owned: Sequence[Any]) -> list[Any]:
    """A value that changes with every draw from the global generators or from ``owned``."""
    states = random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()
    return [seeding._plain(state) for state in (*states, *map(seeding.get_state, owned))]


@contextlib.contextmanager
def _restored(owned: Sequence[Any]) -> Iterator[None]:
    """Far cheaper than ``seeding.Draws``, which also keeps the state that is left behind."""
    python, tensors = random.getstate(), torch.default_generator.get_state()
    states = list(map(seeding.get_state, owned))
    restore_numpy = _save_numpy()
    try:
        yield
    finally:
        random.setstate(python)
        restore_numpy()
        torch.default_generator.set_state(tensors)
        for generator, state in zip(owned, states, strict=True):
            seeding.set_state(generator, state)


def _save_numpy() -> Callable[[], object]:
    """Return what restores NumPy's global generator. ``get_state`` and ``set_state`` go word by word."""
    bits = vars(np.random.mtrand)["_rand"]._bit_generator
    if type(bits) is not np.random.MT19937:
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    raw = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    # Normals are made in pairs. The spare one lies outside those bytes, and taking it leaves them unchanged.
    normal = np.random.standard_normal()
    if ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) == raw:
        state: Any = {**np.random.get_state(legacy=False), "has_gauss": 1, "gauss": normal}
        return functools.partial(np.random.set_state, state)

    def restore() -> None:
        np.random.seed(0)  # drops any spare normal
        ctypes.memmove(bits.ctypes.state_address, raw, _MT19937_BYTES)

    return restore


class Isolation(Opaque):
    """For one function. Its generators are looked for in each process: a pickle would copy a module's."""

    def __init__(self, salt: int, owned_salts: list[int]) -> None:
        self._salt, self._owned_salts = salt, owned_salts
        self._owned: list[Any] | None = None
        self._draws_in_threads: bool | None = None

    @classmethod
    def of(cls, fn: Callable[[Any], Any]) -> Isolation:
        """Call this before a loader has reseeded the function's generators: their first states count."""
        name = hashlib.blake2b(graph.function_name(fn).encode(), digest_size=8).digest()
        return cls(int.from_bytes(name, "little"), seeding.Owned(Scope([fn]).generators).salts)

    def __reduce__(self) -> Any:
        return Isolation, (self._salt, self._owned_salts)

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """To be held around ``call``, so that a ``bounded_prefetch``'s consumer draws nothing meanwhile."""
        return contextlib.nullcontext() if self._draws_in_threads is False else read_ahead.turn()

    def call(self, fn: Callable[[Any], Any], item: Any, seed: int) -> Any:
        # Swapping the generators in the background could rewind the main thread's draws. There the first
        # call shows whether it is needed at all.
        background = threading.current_thread() is not threading.main_thread()
        if background and self._draws_in_threads is False:
            return fn(item)
        if self._owned is None:
            self._owned = Scope([fn]).generators
        owned = self._owned
        with _restored(owned):
            self._seed(seeding.mix(seed, self._salt), owned)
            if not background or self._draws_in_threads:
                return fn(item)
            before = generator_states(owned)
            result = fn(item)
            self._draws_in_threads = generator_states(owned) != before
            return result

    def _seed(self, seed: int, owned: list[Any]) -> None:
        seeding.seed_globals(seed)
        for index, generator in enumerate(owned):
            salt = self._owned_salts[index] if index < len(self._owned_salts) else index
            seeding._reseed(generator, seeding.mix(seed, salt))
