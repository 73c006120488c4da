"""Seeds, and the global and user-owned random generators that they go into."""

from __future__ import annotations

import hashlib
import random
import zlib
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext._plan.set_epoch_calls import HookOrders
from torchdata_ext._rng import twister
from torchdata_ext._rng.generators import GLOBALS, get_state, plain, set_state
from torchdata_ext._rng.twister import Twisters, seed_legacy

_MASK = (1 << 64) - 1
_INT64 = _MASK >> 1  # torch draws from a seed's low 32 bits, and a sample may return ``initial_seed()``
_GAMMA, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))

# Streams that one epoch's seed is split into.
SAMPLES, BATCHES, SHARED, LOCAL, PIPES = range(5)

# What ``rng()`` gives: None outside the user's loading code, else a seed, or the generator once it is made.
_running: list[Any] = [None]


def rng() -> np.random.Generator:
    """Return the running sample's own NumPy generator.

    Its draws depend on the loader's seed, the epoch and the sample's position alone, and no two samples of
    an epoch share them. A stream has one such generator for each worker and epoch.
    """
    found = _running[0]
    if found is None:
        raise RuntimeError(
            "torchdata_ext.rng() was called outside a sample. Call it in a dataset's __getitem__ or "
            "__iter__, a map or a collate function, while a torchdata_ext loader runs that code."
        )
    if type(found) is int:
        found = _running[0] = np.random.default_rng(found)
    return found


def seed_rng(seed: Any) -> Any:
    """Set what ``rng()`` draws from, and return what it drew from before."""
    before, _running[0] = _running[0], seed
    return before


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
    hooks: HookOrders = HookOrders()
    stream_number: int = 0  # with its first state, it decides the draws of a generator that a stream owns
    unchecked: bool = False  # it resumes a state without a digest, whose run set and reseeded every stream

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
    torch.default_generator.manual_seed(seed & _INT64)
    _running[0] = seed


def seeded_in_turn(twisters: Twisters, stream: int, positions: range) -> Iterator[int]:
    """Seed the global generators for each position as the iterator reaches it, and give its seed."""
    seed_torch = torch.default_generator.manual_seed
    seeds = mix_all(stream, np.arange(positions.start, positions.stop, positions.step, dtype=np.uint64))
    for seed in twisters.in_turn(seeds):
        seed_torch(seed & _INT64)
        _running[0] = seed
        yield seed


def global_mark() -> int:
    """A fingerprint of torch's global generator."""
    return _mark(torch.default_generator)


def _mark(generator: torch.Generator) -> int:
    return zlib.crc32(generator.get_state().numpy().data)


def is_freshly_seeded(generator: torch.Generator) -> bool:
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return _mark(generator) == _mark(fresh)


class ReseedWatch:
    """Tells whether the caller has seeded a torch generator, or put it back, since the last epoch began."""

    def __init__(self) -> None:
        self.seed: int | None = None  # as last seen
        self._left_at: int | None = None
        self._marks: deque[int] = deque(maxlen=64)

    def reseeded(self, generator: torch.Generator = torch.default_generator) -> bool:
        seed, mark, before = generator.initial_seed(), _mark(generator), self.seed
        repeats = mark != self._left_at and (mark in self._marks or is_freshly_seeded(generator))
        self.seed, reseeded = seed, before is not None and (seed != before or repeats)
        if reseeded:  # the epochs that follow will repeat earlier marks by themselves
            self._marks.clear()
        self._marks.append(mark)
        return reseeded

    def leave(self, generator: torch.Generator) -> None:
        """Call this after an epoch's start, unless every start draws from the generator."""
        self.seed, self._left_at = generator.initial_seed(), _mark(generator)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed & _INT64)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        seed_legacy(generator, seed)


def state_digest(generator: Any) -> int:
    state = repr(plain(get_state(generator))).encode()
    return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little")


class StreamGenerators:
    """Generators that a stream's code owns. Each is reseeded together with a hash of its initial state."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self.generators = list(generators)
        self.salts = list(map(state_digest, generators))

    def seed(self, seed: int, but: Container[int] = ()) -> None:
        """``but`` has the ids of generators to leave as they are."""
        for generator, salt in zip(self.generators, self.salts, strict=True):
            if id(generator) not in but:
                reseed(generator, mix(seed, salt))


class SavedStates:
    """The states of the global generators, of ``rng()`` and of ``owned``, to put back in this process."""

    __slots__ = "_owned", "_running", "_torch", "_twisters"

    def __init__(self, owned: Sequence[Any] = ()) -> None:
        self._twisters, self._torch = twister.snapshot(), torch.default_generator.get_state()
        self._running = _running[0]
        self._owned = [(generator, get_state(generator)) for generator in owned]

    def restore(self) -> None:
        twister.restore(self._twisters)
        torch.default_generator.set_state(self._torch)
        _running[0] = self._running
        for generator, state in self._owned:
            set_state(generator, state)

    def marks(self) -> tuple[Any, ...]:
        """For each of ``GLOBALS``, a value that is equal for equal states."""
        return *self._twisters, self._torch.numpy().tobytes()


def all_marks(owned: Sequence[Any]) -> list[Any]:
    """A value that changes with every draw from the global generators, ``rng()`` or ``owned``."""
    made = [_running[0]] if isinstance(_running[0], np.random.Generator) else []
    return [*SavedStates().marks(), *(plain(get_state(generator)) for generator in (*owned, *made))]


class PrivateRandomState:
    """A stream of random numbers of its own: ``with draws:`` swaps it in, and afterwards back out."""

    def __init__(self, seed: int, owned: Sequence[Any] = ()) -> None:
        self._owned = owned
        self._other = SavedStates(owned)
        seed_globals(seed)
        self._swap()

    def _swap(self, *_: object) -> None:
        other, self._other = self._other, SavedStates(self._owned)
        other.restore()

    __enter__ = __exit__ = _swap
