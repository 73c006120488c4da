"""Torch's own samplers, read without the list of Python integers that they make of a whole epoch.

That list takes 41 bytes for each index. Here the same draws stay in their tensor.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

_LEAST_LEAN = 1 << 16  # indices, below which torch's own iterator is used
_BLOCK = 1024  # indices that are Python objects at one time


def _unbatched(sampler: Any) -> Any:
    return _unbatched(sampler.sampler) if type(sampler) is data.BatchSampler else sampler


def draws_only_at_first(sampler: Any) -> bool:
    """Whether the sampler is known to leave the global generators alone after its first index."""
    cls = type(_unbatched(sampler))
    if cls is data.RandomSampler:
        return generator_of(sampler) is not torch.default_generator
    return cls in _PLAIN or cls.__name__ == "_InfiniteConstantSampler"


def generator_of(sampler: Any) -> Any:
    """That of one of torch's own samplers, or None."""
    return getattr(_unbatched(sampler), "generator", None)


def ends_unnoticed(sampler: Any) -> bool:
    """Whether reading the sampler to its end is known to change nothing that the caller can see."""
    if type(_unbatched(sampler)) is data.RandomSampler:
        return generator_of(sampler) is None
    return draws_only_at_first(sampler)


def known_length(sampler: Any) -> int | None:
    """That of one of torch's own samplers. Any other's ``__len__`` may draw, and torch never calls it."""
    return len(sampler) if type(_unbatched(sampler)) in _PLAIN else None


def iterate(sampler: Any) -> Iterator[Any]:
    """The same as ``iter(sampler)``."""
    if not is_large(sampler):
        return iter(sampler)
    if type(sampler) is data.BatchSampler:
        return in_batches(sampler, lambda: iterate(sampler.sampler))
    return _LEAN[type(sampler)](sampler)


def in_batches(batch_sampler: data.BatchSampler, indices: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """What torch's batch sampler makes of these indices, in place of those of its own sampler."""
    return data.BatchSampler.__iter__(_WithOtherSampler(batch_sampler, indices))  # type: ignore[arg-type]


def is_large(sampler: Any) -> bool:
    sampler = _unbatched(sampler)
    if type(sampler) is data.DistributedSampler:
        return sampler.shuffle and len(sampler.dataset) >= _LEAST_LEAN  # type: ignore[arg-type]
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler.data_source) >= _LEAST_LEAN
    return type(sampler) in _LEAN and len(sampler) >= _LEAST_LEAN


class _WithOtherSampler:
    """Shows a batch sampler's attributes as they are at each moment, except for the sampler that it reads."""

    def __init__(self, batch_sampler: data.BatchSampler, indices: Callable[[], Iterable[Any]]) -> None:
        self._batch_sampler, self._indices = batch_sampler, indices

    @property
    def sampler(self) -> Iterable[Any]:
        return self._indices()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)


def _walk(order: torch.Tensor) -> Iterator[int]:
    blocks = (order[start : start + _BLOCK].tolist() for start in range(0, len(order), _BLOCK))
    return itertools.chain.from_iterable(blocks)


def _permutation(count: int, generator: torch.Generator | None) -> torch.Tensor:
    return torch.randperm(count, generator=generator, dtype=torch.int32 if count < 2**31 else torch.int64)


def _random(sampler: data.RandomSampler) -> Iterator[int]:
    count, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    passes, rest = divmod(sampler.num_samples, count)
    for _ in range(passes):
        yield from _walk(_permutation(count, generator))
    if rest or sampler.generator is not None:  # torch moves the generator even for a rest of nothing
        yield from _walk(_permutation(count, generator)[:rest])


def _subset(sampler: data.SubsetRandomSampler) -> Iterator[int]:
    yield from map(sampler.indices.__getitem__, _walk(_permutation(len(sampler.indices), sampler.generator)))


def _weighted(sampler: data.WeightedRandomSampler) -> Iterator[int]:
    arguments = sampler.weights, sampler.num_samples, sampler.replacement
    yield from _walk(torch.multinomial(*arguments, generator=sampler.generator))


def _distributed(sampler: Any) -> Iterator[int]:
    order = _permutation(len(sampler.dataset), torch.Generator().manual_seed(sampler.seed + sampler.epoch))
    places = range(sampler.rank, sampler.total_size, sampler.num_replicas)
    share = order[places.start : places.stop : places.step].clone()
    padding = [int(order[place % len(order)]) for place in places[len(share) :]]
    return itertools.chain(_walk(share), padding)


_LEAN: dict[type, Any] = {
    data.RandomSampler: _random,
    data.SubsetRandomSampler: _subset,
    data.WeightedRandomSampler: _weighted,
    data.DistributedSampler: _distributed,
}
_PLAIN = list, tuple, range, data.SequentialSampler, *_LEAN
