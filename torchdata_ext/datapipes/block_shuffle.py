"""A shuffle that reads neighbouring items close together in time, as a pipe and as a sampler."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sized
from typing import Any, ClassVar

import torch
from torch.utils.data import DistributedSampler, IterableDataset, Sampler

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._engine.settings import choice, count
from torchdata_ext._loader.sampler_state import KnowsNextPass
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.indices import BlockPermutation, Indices
from torchdata_ext._rng import seeding
from torchdata_ext._rng.blocks import BlockOrder, Blocks
from torchdata_ext.datapipes._parts import parts_of
from torchdata_ext.datapipes.from_dataset import DatasetPipe

_FORMAT = "torchdata_ext.BlockShuffleSampler"
_VERSION = 1


def _blocks(dataset: Any, block_size: int, window: int, ordered: bool, ranks: int = 1) -> Blocks:
    block_size, window = count(block_size, "block_size", 1), count(window, "window", 1)
    choice(ordered, "ordered", (False, True))
    return Blocks(*parts_of(dataset), block_size, window, ordered, ranks)


class BlockShuffle(DatasetPipe):
    """Shuffles blocks of neighbouring items, and mixes some at a time (functional name: ``block_shuffle``).

    It takes the place of ``shuffle`` directly after ``from_dataset``, and is seeded in the same way.

    Args:
        source: What ``from_dataset`` has made of a map-style dataset.
        block_size: The most items in a block. None spans two parts of a ``ConcatDataset``, or two videos.
        window: How many blocks are mixed at a time.
        ordered: Read each block forwards, so that a decoder need not seek.
    """

    def __init__(
        self, source: IterDataPipe, block_size: int = 256, window: int = 32, ordered: bool = False
    ) -> None:
        if not (isinstance(source, DatasetPipe) and isinstance(source.source, Indices)):
            last = source.source if isinstance(source, DatasetPipe) else source
            raise TypeError(
                f"block_shuffle orders a map-style dataset's indices, but follows {graph.name(last)}. "
                "Put it directly after from_dataset(dataset). For a stream, use bounded_shuffle."
            )
        source.dataset.refresh(after_hooks=True)  # this refuses a length that has changed
        blocks = _blocks(source.dataset.dataset, block_size, window, ordered)
        super().__init__(BlockPermutation(source.source, blocks), source.dataset)


class BlockShuffleSampler(Sampler[int], KnowsNextPass):
    """Shuffles blocks of neighbouring indices, and mixes ``window`` blocks at a time.

    Args:
        dataset: A map-style dataset.
        block_size: The most items in a block. None spans two parts of a ``ConcatDataset``, or two videos.
        window: How many blocks are mixed at a time.
        ordered: Read each block forwards, so that a decoder need not seek.
        seed: By default the first pass draws it from torch's global generator. On several ranks it is 0.
        num_replicas: The number of ranks. Each gets whole blocks, and repeats its first indices until all
            have one length. With one, each pass has a new order; with several, only ``set_epoch`` changes it.
        rank: This one's number, from 0.
    """

    generator: torch.Generator | None = None  # Accelerate sets it, so that all its ranks draw the same seed
    _Distributed: ClassVar[type[Any]]

    def __init__(
        self,
        dataset: Sized,
        block_size: int = 256,
        window: int = 32,
        ordered: bool = False,
        seed: int | None = None,
        num_replicas: int = 1,
        rank: int = 0,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise TypeError(
                f"BlockShuffleSampler needs a map-style dataset, but got {type(dataset).__name__}. "
                "Give the dataset itself, or range(its length). For a stream, use bounded_shuffle."
            )
        self.num_replicas, self.rank = count(num_replicas, "num_replicas", 1), count(rank, "rank", 0)
        if rank >= num_replicas:
            raise ValueError(
                f"rank={rank} is not below num_replicas={num_replicas}. Pass the world size too."
            )
        self.dataset, self.block_size, self.window, self.ordered = dataset, block_size, window, ordered
        self.seed = count(seed, "seed", -(2**63)) if seed is not None else 0 if num_replicas > 1 else None
        self.epoch = 0
        self._blocks = _blocks(dataset, block_size, window, ordered, self.num_replicas)
        self._passes = 0  # begun since ``set_epoch``
        self._place: dict[str, int] | None = None  # of the unfinished pass: its epoch, number and position
        self._resumes = False  # that place was loaded, and the next pass goes on from it
        if num_replicas > 1 and not isinstance(self, DistributedSampler):
            self.__class__ = self._Distributed

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, DistributedSampler):
            _add_distributed_class(cls)

    def _current_blocks(self) -> Blocks:
        if len(self.dataset) != self._blocks.length:
            self._blocks = _blocks(
                self.dataset, self.block_size, self.window, self.ordered, self.num_replicas
            )
        return self._blocks

    def __len__(self) -> int:
        return self._current_blocks().longest_share

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass this epoch's order. A loaded place is kept only if it is in this epoch."""
        self.epoch, self._passes = operator.index(epoch), 0
        if self._resumes and self._place is not None and self._place["epoch"] != self.epoch:
            self._place, self._resumes = None, False

    def __iter__(self) -> Iterator[int]:
        if not self._resumes:
            self._place = None
        return self._indices()  # it begins with the first index, since torch drops an iterator unread

    def _indices(self) -> Iterator[int]:
        if self.seed is None:
            self.seed = seeding.draw_seed(self.generator)
        loaded = self._place if self._resumes else None
        place = loaded or {"epoch": self.epoch, "number": self._passes, "position": 0}
        self._place, self._resumes = place, False
        if self.num_replicas == 1 and place["epoch"] == self.epoch:
            self._passes = place["number"] + 1
        blocks, seed = self._current_blocks(), seeding.mix(self.seed, place["epoch"])
        order = BlockOrder(blocks, seeding.mix(seed, place["number"]), self.rank)
        while place["position"] < blocks.longest_share:  # a second round pads this rank's share
            rest = order.walk(place["position"] % order.length)
            for index in itertools.islice(rest, blocks.longest_share - place["position"]):
                place["position"] += 1
                yield index
        if self._place is place:
            self._place = None

    def _cut(self) -> dict[str, int]:
        """All that a position depends on, beside the seed. Every rank has the same."""
        blocks = self._current_blocks()
        sizes = {"length": blocks.length, "block_size": blocks.size, "window": blocks.window}
        return {
            **sizes,
            "ordered": blocks.ordered,
            "num_replicas": self.num_replicas,
            "parts": blocks.checksum,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last index given. Torch's own loader with workers is behind that."""
        state = {"format": _FORMAT, "version": _VERSION, "seed": self.seed, "epoch": self.epoch}
        return {
            **state,
            "passes": self._passes,
            "place": self._place and dict(self._place),
            "cut": self._cut(),
        }

    def _state_for_next_pass(self) -> dict[str, Any]:
        return self.state_dict() if self._resumes else {**self.state_dict(), "place": None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass go on from a state."""
        if not isinstance(state_dict, dict) or state_dict.get("format") != _FORMAT:
            raise ValueError(
                "This is no state of a BlockShuffleSampler. Give what its state_dict() returned."
            )
        if state_dict["version"] > _VERSION:
            raise ValueError("This BlockShuffleSampler's state is from a newer torchdata-ext. Upgrade it.")
        place = state_dict["place"]
        if place is not None and state_dict["cut"] != self._cut():
            raise ValueError(
                f"The state is from the middle of a pass with {state_dict['cut']}, but this sampler has "
                f"{self._cut()}. Build the same sampler, or resume from the end of an epoch."
            )
        if state_dict["seed"] is not None:
            self.seed = state_dict["seed"]
        self.epoch, self._passes = state_dict["epoch"], state_dict["passes"] if self.num_replicas == 1 else 0
        self._place, self._resumes = place and dict(place), place is not None


def _add_distributed_class(cls: type[BlockShuffleSampler]) -> None:
    """What a sampler becomes on several ranks. Lightning divides any other among the ranks again."""
    names = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}._Distributed"}  # for pickle
    cls._Distributed = type(cls.__name__, (cls, DistributedSampler), names)


_add_distributed_class(BlockShuffleSampler)
