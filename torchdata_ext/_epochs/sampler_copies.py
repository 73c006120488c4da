"""A stand-in for a sampler, which can be read to guess the next epoch without the caller noticing."""

import copy
from typing import Any

from torch.utils import data

from torchdata_ext._epochs import ranks
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._rng.generators import GENERATORS

_KEEP_NO_STATE = {data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler}
_KEEP_NO_STATE |= {data.WeightedRandomSampler, data.DistributedSampler}


def stand_in(sampler: Any, dataset: object) -> Any:
    """A copy that shares the sampler's datasets and generators, or None if no copy can safely be read."""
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
    if "set_epoch" in scan.names and hasattr(dataset, "set_epoch"):
        return None  # it may call that, and workers would repeat the call
    kept = (
        obj for obj in scan.objects.values() if obj is dataset or isinstance(obj, (data.Dataset, *GENERATORS))
    )
    try:
        return copy.deepcopy(sampler, {id(obj): obj for obj in kept})
    except Exception:  # it holds a queue, a file or a running generator
        return None
