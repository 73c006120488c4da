"""Which of a dataset's items lie next to each other in storage, as far as its class shows that."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchdata_ext.datapipes.cached_dataset import CachedDataset
from torchdata_ext.datapipes.video_frames import VideoFrames


class Parts(NamedTuple):
    """A dataset's items in the order of storage, where each has a place."""

    ends: np.ndarray  # the place at which each dataset or video ends
    indices: np.ndarray | None = None  # of the item at each place, unless that is the place itself


def parts_of(dataset: Any) -> Parts:
    length, found = len(dataset), None
    if isinstance(dataset, CachedDataset):
        found = parts_of(dataset.dataset)
    elif isinstance(dataset, VideoFrames):
        found = Parts(dataset._ends)
    elif isinstance(dataset, ConcatDataset):
        found = _joined(list(map(parts_of, dataset.datasets)))
    elif isinstance(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        found = _picked(parts_of(dataset.dataset), dataset.indices)
    # A subclass may number its items in another way.
    return found if found is not None and found.ends[-1] == length else Parts(np.array([length], np.int64))


def _joined(every: list[Parts]) -> Parts:
    starts = np.cumsum([0, *(parts.ends[-1] for parts in every)])
    ends = np.concatenate([parts.ends + start for parts, start in zip(every, starts, strict=False)])
    if all(parts.indices is None for parts in every):
        return Parts(ends)
    indices = np.arange(starts[-1])
    for parts, start in zip(every, starts, strict=False):
        if parts.indices is not None:
            indices[start : start + len(parts.indices)] = parts.indices + start
    return Parts(ends, indices)


def _picked(whole: Parts, picked: Any) -> Parts | None:
    """``random_split`` shuffles a subset's indices, so neighbours there are not neighbours in storage."""
    length = int(whole.ends[-1])
    if isinstance(picked, range) and picked.step > 0 and picked.start >= 0 and whole.indices is None:
        return Parts(np.clip(-((picked.start - whole.ends) // picked.step), 0, len(picked)))
    places = np.asarray(picked)
    if places.ndim != 1 or places.dtype.kind not in "iu" or not length:
        return None
    places = places.astype(np.int64) % length
    if whole.indices is not None:
        places = np.argsort(whole.indices)[places]
    is_rising = bool((places[:-1] <= places[1:]).all())
    indices = None if is_rising else np.argsort(places, kind="stable")
    return Parts(np.searchsorted(places, whole.ends, sorter=indices), indices)
