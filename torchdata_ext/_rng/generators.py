"""The one place that seeds, saves and restores Python's, NumPy's and torch's random generators."""

import base64
import functools
import hashlib
import json
import random
import zlib
from collections.abc import Container, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
import torch

from torchdata_ext._borrowing import Borrowing, Kept, PutBack
from torchdata_ext._compat import random_compat, torch_compat
from torchdata_ext._rng import twister
from torchdata_ext._rng.seeding import distinct_in_32_bits, mix, mix_all

AnyGenerator: TypeAlias = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
State = Any  # of one generator, in the form that its own class uses

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
GLOBALS = (random_compat.PYTHON, random_compat.NUMPY, torch.default_generator)
_GLOBAL_IDS = frozenset(map(id, GLOBALS))
_INT64 = (1 << 63) - 1  # torch draws from a seed's low 32 bits, and a sample may return ``initial_seed()``

# What ``rng()`` gives: None outside the user's loading code, else a seed, or the generator once it is made.
RngSource: TypeAlias = int | np.random.Generator | None
_running: list[RngSource] = [None]
# A ``PrivateRng``, and each sample under ``concurrency``, has such a list in its thread's or task's context.
_of_context = ContextVar("torchdata_ext.rng", default=_running)
# The list of each ``PrivateRng`` that is in force, for the threads that its code starts.
_in_force: dict[int, list[RngSource]] = {}
_torchs = [torch.default_generator]  # and in a worker, those of the devices that it has started


def rng() -> np.random.Generator:
    """Return the running sample's own NumPy generator.

    Its draws depend on the loader's seed, the epoch and the sample's position alone, and no two samples of
    an epoch share them. A stream has one such generator for each shard and epoch, and under
    ``concurrency`` its maps have one for each sample.
    """
    running = _of_context.get()
    if running is _running and running[0] is None:
        running = next(reversed(_in_force.copy().values()), running)
    found = running[0]
    if found is None:
        raise RuntimeError(
            "torchdata_ext.rng() was called outside a sample. Call it in a dataset's __getitem__ or "
            "__iter__, a map or a collate function, while a torchdata_ext loader runs that code."
        )
    if isinstance(found, int):
        found = running[0] = np.random.default_rng(found)
    return found


def is_own(value: object) -> bool:
    """Whether this is a generator that can be seeded, and not a global one."""
    cls = type(value)
    seedable = issubclass(cls, GENERATORS) and not issubclass(cls, random.SystemRandom)
    return seedable and id(value) not in _GLOBAL_IDS


def is_on_the_cpu(generator: AnyGenerator) -> bool:
    return not isinstance(generator, torch.Generator) or generator.device.type == "cpu"


# ---- seeding


def reseed(generator: AnyGenerator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed & _INT64)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        twister.seed_legacy(generator, seed)


def rng_source() -> RngSource:
    return _of_context.get()[0]


def seed_rng(source: RngSource) -> RngSource:
    """Set what ``rng()`` draws from, and return what it drew from before."""
    running = _of_context.get()
    before, running[0] = running[0], source
    return before


def seed_rng_of_context(seed: int) -> None:
    """Give ``rng()`` a seed for this context alone, and for the tasks that are started from it."""
    _of_context.set([seed])


def seed_globals(seed: int, for_torch: int | None = None) -> None:
    # NumPy and torch run the same algorithm on 32 bits, so each gets its own half of the seed.
    random.seed(seed)
    twister.seed_legacy(GLOBALS[1], seed)
    for generator in _torchs:
        generator.manual_seed((seed if for_torch is None else for_torch) & _INT64)
    seed_rng(seed)


def seed_devices_too() -> None:
    """In a worker: if its code comes to use a GPU, give that the same seeds as torch's generator gets."""

    def follow(generators: Sequence[torch.Generator]) -> None:
        for generator in generators:
            generator.manual_seed(torch.initial_seed())
        _torchs.extend(generator for generator in generators if generator not in _torchs)

    torch_compat.when_a_device_starts(follow)


def came_from_entropy(generator: random.Random) -> bool:
    """Whether it was made without a seed, and has not drawn since."""
    *words, position = get_state(generator)[1]
    return position == len(words) and twister.has_long_key(words)


def seed_globals_as_torch(base_seed: int, worker: int) -> None:
    """Seed them as torch does in a worker that starts."""
    random.seed(base_seed + worker)
    with torch_compat.empty_stacks():
        torch.manual_seed(base_seed + worker)
    np.random.seed(torch_compat.numpy_seed(base_seed, worker))


def seeded_in_turn(
    twisters: twister.Twisters, stream: int, positions: range, distinct: bool
) -> Iterator[int]:
    """Seed the global generators for each position as the iterator reaches it, and give its seed.

    With ``distinct``, no two positions share the part of a seed that torch uses.
    """
    seeds = mix_all(stream, np.arange(positions.start, positions.stop, positions.step, dtype=np.uint64))
    running = _of_context.get()
    for position, seed in zip(positions, twisters.in_turn(seeds), strict=False):
        for generator in _torchs:
            generator.manual_seed(
                (distinct_in_32_bits(seed, stream, position) if distinct else seed) & _INT64
            )
        running[0] = seed
        yield seed


def rng_seeded_in_turn(seeds: range) -> Iterator[int]:
    """The same for ``rng()`` alone. NumPy hashes a seed, so these may be neighbours."""
    running = _of_context.get()
    for seed in seeds:
        running[0] = seed
        yield seed


class StreamGenerators:
    """Generators that a stream's code owns. Its runner reseeds each with a hash of its first state."""

    def __init__(self, generators: Sequence[AnyGenerator]) -> None:
        self.generators = list(generators)
        self.salts = list(map(state_digest, generators))

    def seed(self, seed: int, but: Container[int] = ()) -> None:
        """``but`` has the ids of generators to leave as they are."""
        for generator, salt in zip(self.generators, self.salts, strict=True):
            if id(generator) not in but:
                reseed(generator, mix(seed, salt))


# ---- one generator's state


def get_state(generator: AnyGenerator) -> State:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: AnyGenerator, state: State) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def plain(state: State) -> object:
    """A state as lists and numbers, which can be compared."""
    if isinstance(state, dict):
        return [plain(value) for value in state.values()]
    return state.tolist() if isinstance(state, (np.ndarray, torch.Tensor)) else state


def state_digest(generator: AnyGenerator) -> int:
    state = repr(plain(get_state(generator))).encode()
    return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little")


def state_bytes(state: State) -> bytes:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return json.dumps(state, default=np.ndarray.tolist, separators=(",", ":")).encode()


def encode_state(state: State) -> str:
    """A state as a checkpoint stores it."""
    return base64.b85encode(zlib.compress(state_bytes(state))).decode()


def decode_state(generator: AnyGenerator, text: str) -> State:
    data = zlib.decompress(base64.b85decode(text))
    if isinstance(generator, torch.Generator):
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")
    state = json.loads(data)
    return (state[0], tuple(state[1]), state[2]) if isinstance(generator, random.Random) else state


# ---- saving and restoring several


class SavedStates:
    """The states of the global generators, ``rng()`` and ``owned``, for its maker to put back later."""

    __slots__ = "_globals", "_owned"

    def __init__(self, owned: Sequence[AnyGenerator] = (), with_globals: bool = True) -> None:
        self._globals = (twister.snapshot(), GLOBALS[2].get_state(), rng_source()) if with_globals else None
        self._owned = [(generator, get_state(generator)) for generator in owned]

    def restore(self) -> None:
        if self._globals is not None:
            twisters, torch_state, _of_context.get()[0] = self._globals
            twister.restore(twisters)
            torch.default_generator.set_state(torch_state)
        for generator, state in self._owned:
            set_state(generator, state)

    def marks(self) -> tuple[object, ...]:
        """For each of ``GLOBALS``, a value that is equal for equal states."""
        return (*self._globals[0], self._globals[1].numpy().tobytes()) if self._globals else ()


class PrivateRandomState(Borrowing):
    """Random numbers for its owner's code alone: ``with`` swaps them in, and afterwards back out."""

    def __init__(self, seed: int, owned: Sequence[AnyGenerator] = ()) -> None:
        self._owned = owned
        with Kept(SavedStates(owned).restore):
            seed_globals(seed)
            self._own = SavedStates(owned)

    def _how_to_put_back(self) -> PutBack:
        return SavedStates(self._owned).restore

    def _take(self) -> None:
        self._own.restore()

    def _before_putting_back(self) -> None:
        self._own = SavedStates(self._owned)


class PrivateRng(Borrowing):
    """The same for ``rng()`` alone, so that its owner's code draws from the caller's global generators.

    As torch's loaders may, several may run on threads at once.
    """

    def __init__(self) -> None:
        self._own: list[RngSource] = [None]

    def _how_to_put_back(self) -> PutBack:
        return functools.partial(self._go_back_to, _of_context.get())

    def _take(self) -> None:
        _of_context.set(self._own)
        _in_force[id(self)] = self._own

    def _go_back_to(self, before: list[RngSource]) -> None:
        _of_context.set(before)
        if before is not self._own:
            _in_force.pop(id(self), None)
