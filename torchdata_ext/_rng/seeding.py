"""How one seed is turned into many. ``generators`` puts them to use."""

import numpy as np
import torch

_MASK, _LOW = (1 << 64) - 1, (1 << 32) - 1
_GAMMA, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))

# Streams that one epoch's seed is split into.
SAMPLES, BATCHES, SHARED, LOCAL, PIPES = range(5)


def mix(seed: int, value: int) -> int:
    """A 64-bit hash of both (SplitMix64's finalizer)."""
    x = (seed + (value + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


def distinct_in_32_bits(seed: int, stream: int, position: int) -> int:
    """The seed with a low half that no other of 2**32 positions gets. Torch draws from that half alone."""
    low = (stream + position) * 0x9E3779B1 & _LOW  # each step can be undone
    low = (low ^ low >> 15 ^ stream >> 32 & _LOW) * 0x85EBCA6B & _LOW
    return seed & ~_LOW | low ^ low >> 13


def following(seed: int) -> int:
    """The seed of a shuffle's next pass, as under ``cycle``. Workers that share one seed share them all."""
    return mix(seed, PIPES)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a seed as torch's DataLoader does, by default from the global generator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def for_pass(seed: int | None) -> tuple[int, int | None]:
    """The seed for a shuffle's pass, drawn from torch's generator if none is set, and that for the next."""
    if seed is None:
        return draw_seed(), None
    return seed, following(seed)


def mix_all(seed: int, values: np.ndarray) -> np.ndarray:
    """``mix`` for each of an array of uint64."""
    x = values * _GAMMA + np.uint64((seed + int(_GAMMA)) & _MASK)
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    x ^= x >> _LAST_SHIFT
    return x
