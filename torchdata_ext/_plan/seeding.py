"""Seeds, and the global and user-owned random generators that they go into."""

from __future__ import annotations

import ctypes
import hashlib
import random
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext._system.twister import Twisters, seed_legacy

_MASK = (1 << 64) - 1
_GAMMA, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
GLOBALS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)

# Streams that one epoch's seed is split into.
SAMPLES, BATCHES, SHARED, LOCAL, PIPES = range(5)


def mix(seed: int, value: int) -> int:
    """A 64-bit hash of both (SplitMix64's finalizer)."""
    x = (seed + (value + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


def following(seed: int) -> int:
    """The seed of a shuffle's next pass, as under ``cycle``. Workers that share one seed share them all."""
    return mix(seed, PIPES)


def for_pass(seed: int | None) -> tuple[int, int | None]:
    """The seed for a shuffle's pass, drawn from torch's generator if none is set, and that for the next."""
    if seed is None:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_()), None
    return seed, following(seed)


def mix_all(seed: int, values: np.ndarray) -> np.ndarray:
    """``mix`` for each of an array of uint64."""
    x = values * _GAMMA + np.uint64((seed + int(_GAMMA)) & _MASK)
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    x ^= x >> _LAST_SHIFT
    return x


class Epoch(NamedTuple):
    """All that decides an epoch's output."""

    number: int
    shared: tuple[int, ...]  # alike on all ranks: one for each random pipe before sharding, at least one
    local: tuple[int, ...]  # likewise, for the pipes after it
    reset_fn: bytes | None = None  # from an earlier service in a SequentialReadingService, pickled
    offset: int = 0  # items before the sharding point that a run with another number of ranks has used

    def on_rank(self, rank: int) -> Epoch:
        """Derive the local seeds from the shared ones."""
        seed = mix(mix(self.shared[0], LOCAL), rank)
        return self._replace(local=tuple(mix(seed, index) for index in range(len(self.local))))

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
    seed_legacy(GLOBALS[1], seed)
    torch.default_generator.manual_seed(seed)


def seeded_in_turn(twisters: Twisters, stream: int, positions: range) -> Iterator[int]:
    """Seed the global generators for each position as the iterator reaches it, and give its seed."""
    seed_torch = torch.default_generator.manual_seed
    seeds = mix_all(stream, np.arange(positions.start, positions.stop, positions.step, dtype=np.uint64))
    for seed in twisters.in_turn(seeds):
        seed_torch(seed)
        yield seed


def global_mark() -> int:
    """A fingerprint of torch's global generator."""
    return _mark(torch.default_generator)


def _mark(generator: torch.Generator) -> int:
    return zlib.crc32(generator.get_state().numpy().data)


class ReseedWatch:
    """Tells whether torch's global generator was seeded between two calls that have a draw between them."""

    def __init__(self) -> None:
        self._seed: int | None = None
        self._marks: deque[int] = deque(maxlen=64)

    def reseeded(self) -> bool:
        seed, mark, before = torch.initial_seed(), global_mark(), self._seed
        repeats = mark in self._marks or mark == _mark(torch.Generator().manual_seed(seed))
        self._seed = seed
        self._marks.append(mark)
        return before is not None and (seed != before or repeats)


def can_reseed(generator: object) -> bool:
    return not isinstance(generator, random.SystemRandom) and not any(generator is g for g in GLOBALS)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        seed_legacy(generator, seed)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(value) for value in state.values()]
    return state.tolist() if isinstance(state, (np.ndarray, torch.Tensor)) else state


def _digest(generator: Any) -> int:
    state = repr(_plain(get_state(generator))).encode()
    return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little")


class Owned:
    """Generators that user code owns. Each is reseeded together with a hash of its initial state."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self.generators = list(generators)
        self.salts = list(map(_digest, generators))

    def seed(self, seed: int) -> None:
        for generator, salt in zip(self.generators, self.salts):  # noqa: B905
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
            *map(get_state, self._owned),
        )

    def _swap(self, *_: object) -> None:
        (python, numpy, tensors, *owned), self._other = self._other, self._read()
        random.setstate(python)
        self._numpy.set(numpy)
        torch.default_generator.set_state(tensors)
        for generator, state in zip(self._owned, owned, strict=True):
            set_state(generator, state)

    __enter__ = __exit__ = _swap
