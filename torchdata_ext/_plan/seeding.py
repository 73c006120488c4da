"""Seeds, and the global and user-owned random generators that they go into."""

from __future__ import annotations

import ctypes
import hashlib
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_MASK = (1 << 64) - 1

# Streams that one epoch's seed is split into.
SAMPLES, BATCHES, SHARED, LOCAL, PIPES = range(5)


def mix(seed: int, value: int) -> int:
    """A 64-bit hash of both (SplitMix64's finalizer)."""
    x = (seed + (value + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


class Epoch(NamedTuple):
    """All that decides an epoch's output."""

    number: int
    shared: tuple[int, ...]  # alike on all ranks: one for each random pipe before sharding, at least one
    local: tuple[int, ...]  # likewise, for the pipes after it
    reset_fn: bytes | None = None  # from an earlier service in a SequentialReadingService, pickled

    def seed_pipes(self, shared: Sequence[Any], local: Sequence[Any], worker: int | None) -> None:
        for index, pipe in enumerate(shared):
            pipe.set_seed(_nth(self.shared, index))
        for index, pipe in enumerate(local):
            seed = _nth(self.local, index)
            pipe.set_seed(seed if worker is None else mix(seed, worker))


def _nth(seeds: tuple[int, ...], index: int) -> int:
    return seeds[index] if index < len(seeds) else mix(mix(seeds[0], PIPES), index)


def seed_globals(seed: int) -> None:
    # NumPy and torch run the same algorithm on 32 bits, so each gets its own half.
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


def can_reseed(generator: object) -> bool:
    hidden = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
    return not isinstance(generator, random.SystemRandom) and not any(generator is g for g in hidden)


def _get(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        _set(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.seed(seed >> 32)
    else:
        _set(generator, {**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(value) for value in state.values()]
    return state.tolist() if isinstance(state, (np.ndarray, torch.Tensor)) else state


class Owned:
    """Generators that user code owns. Each is reseeded together with a hash of its initial state."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self.generators = list(generators)
        self._salts = [
            int.from_bytes(hashlib.blake2b(repr(_plain(_get(g))).encode(), digest_size=8).digest(), "little")
            for g in generators
        ]

    def seed(self, seed: int) -> None:
        for generator, salt in zip(self.generators, self._salts):  # noqa: B905
            _reseed(generator, mix(seed, salt))


class _NumpyGlobal:
    """NumPy's global state. Reading it takes 30 µs, so it is read again only when its bytes have changed."""

    _MT19937_BYTES = 625 * 4

    def __init__(self) -> None:
        self._last: tuple[bytes, Any] = b"", None

    def _raw(self) -> bytes:
        bits = vars(np.random.mtrand)["_rand"]._bit_generator
        known = type(bits) is np.random.MT19937
        return ctypes.string_at(bits.ctypes.state_address, self._MT19937_BYTES) if known else b""

    def get(self) -> Any:
        raw, (last_raw, state) = self._raw(), self._last
        if not raw or raw != last_raw or state["has_gauss"]:  # the spare normal lies outside those bytes
            state = np.random.get_state(legacy=False)
            if raw:
                state["state"]["key"] = state["state"]["key"].tolist()  # quicker to set
            self._last = raw, state
        return state

    def set(self, state: Any) -> None:
        np.random.set_state(state)
        self._last = self._raw(), state


class Draws:
    """A stream of random numbers of its own: ``with draws:`` swaps it in, and afterwards back out."""

    def __init__(self, seed: int, owned: Sequence[Any] = ()) -> None:
        self._owned = owned
        self._numpy = _NumpyGlobal()
        self._other = self._read()
        seed_globals(seed)
        self._swap()

    def _read(self) -> tuple[Any, ...]:
        return (
            random.getstate(),
            self._numpy.get(),
            torch.default_generator.get_state(),
            *map(_get, self._owned),
        )

    def _swap(self, *_: object) -> None:
        (python, numpy, tensors, *owned), self._other = self._other, self._read()
        random.setstate(python)
        self._numpy.set(numpy)
        torch.default_generator.set_state(tensors)
        for generator, state in zip(self._owned, owned, strict=True):
            _set(generator, state)

    __enter__ = __exit__ = _swap
