"""A stand-in for a sampler, which can be read to guess the next epoch without the caller noticing."""

import copy
from collections.abc import Sized
from typing import Any, cast

from torch.utils import data

from torchdata_ext._epochs import ranks
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._rng.generators import GLOBALS
from torchdata_ext._transport.codec import ATOMS

_KEEP_NO_STATE = {data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler}
_KEEP_NO_STATE |= {data.WeightedRandomSampler, data.DistributedSampler}


def stand_in(sampler: Any, dataset: object) -> Any:
    """A copy of the sampler, or None if none can safely be read. Only torch's own share their generators."""
    cls = type(sampler)
    if cls in (list, tuple, range):
        return sampler
    if cls in _KEEP_NO_STATE:
        return copy.copy(sampler)
    if cls is data.BatchSampler:
        twin = copy.copy(sampler)
        twin.sampler = stand_in(sampler.sampler, dataset)
        return None if twin.sampler is None else twin
    if ranks.current() is not None and not isinstance(sampler, data.DistributedSampler):
        return None  # it may talk to the other ranks, which guess at other moments
    scan = UserObjectScan([sampler], without=[dataset])
    outside = [(name, value) for (_, name), value in scan.variables.items()]
    outside += [item for own in scan.classes for item in vars(own).items() if _is_data(*item)]
    if not all(name.isupper() and type(value) in ATOMS for name, value in outside):
        return None  # a copy would change the same variable
    try:
        datasets = (obj for obj in scan.objects.values() if obj is dataset or isinstance(obj, data.Dataset))
        memo: dict[int, Any] = {id(generator): generator for generator in GLOBALS}
        memo.update((id(obj), _OnlyLength(len(cast(Sized, obj)))) for obj in datasets)
        twin = copy.deepcopy(sampler, memo)
    except Exception:  # it holds a queue, a file or a running generator
        return None
    return twin if all(id(generator) in memo for generator in scan.all_generators) else None


def _is_data(name: str, value: object) -> bool:
    return not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))


class _OnlyLength:
    """What a copied sampler has in place of a dataset. Any other use of it raises, and ends the guess."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length
