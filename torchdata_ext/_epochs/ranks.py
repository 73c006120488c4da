"""What the ranks of a process group say to each other. Only the consumer's thread calls this."""

import contextlib
import itertools
import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchdata_ext._compat import torch_compat
from torchdata_ext._report.stats import Counters
from torchdata_ext._state.epoch import Rank

_FAILED, _ENDED, _HAS_BATCH = range(3)
_LEAST_COUNTED = 16  # dropped batches that are loaded only to count them; a tenth of the epoch if more


def current() -> Rank | None:
    up = dist.is_available() and dist.is_initialized()
    return Rank(dist.get_rank(), dist.get_world_size()) if up else None


def own() -> Rank:
    """This process's, also where there is no group."""
    return current() or Rank()


def gather_all(value: object) -> list[Any]:
    """Every rank's value, by the default group. It is for a moment at which a trainer uses that too."""
    every = [value] * own().total
    if len(every) > 1:
        dist.all_gather_object(every, value)
    return every


def own_of(count: int) -> int:
    """This rank's place in a list with an entry for each rank, or the first if that run had other ranks."""
    number, total = own()
    return number if total == count else 0


def require_group() -> None:
    if current() is None:
        raise RuntimeError(
            "distributed=True needs a process group. Call torch.distributed.init_process_group() before "
            "iterating, or pass distributed=False."
        )


class Ranks:
    """A gloo group that a loader's epochs own, apart from the accelerator and the model's collectives."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", **torch_compat.group_timeout())
        # Older torches hold the GIL while they join a group's threads, and a thread that drops the last
        # reference to a tensor needs it. So the latest collectives' tensors live as long as this object.
        self._cell = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._parts: list[torch.Tensor] = []

    def gather(self, value: object) -> list[Any]:
        """Every rank's plain data."""
        text = json.dumps(value).encode()
        longest = -self.least(-len(text))  # a collective: the parts of the next one must be equally long
        padded = torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device="cpu")
        self._parts = [padded, *(torch.empty_like(padded) for _ in range(dist.get_world_size()))]
        with _explained():
            dist.all_gather(self._parts[1:], padded, group=self._group)
        return [json.loads(bytes(part.tolist())) for part in self._parts[1:]]

    def agree(
        self, seeds: Any, place: Sequence[int], length: int | None = None
    ) -> tuple[Any, list[int | None]]:
        """Return the first rank's seeds for an epoch, and each rank's number of batches where it is known.

        ``place`` starts with the epoch and ends with the batch, and must be the same on all.
        """
        every_seeds, places, lengths = zip(*self.gather((seeds, place, length)), strict=True)
        if any(other != places[0] for other in places):
            where = "; ".join(f"rank {r}: epoch {p[0]}, batch {p[-1]}" for r, p in enumerate(places))
            raise RuntimeError(
                f"The ranks stand at different places ({where}). Load one state on all of them."
            )
        return every_seeds[0], list(lengths)

    def least(self, value: int) -> int:
        if self._group is None:  # to torch that means the default group, which the model uses
            raise RuntimeError("The loader's process group has been closed.")
        with _explained():
            dist.all_reduce(self._cell.fill_(value), dist.ReduceOp.MIN, group=self._group)
        return int(self._cell)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and current() is not None:
            with contextlib.suppress(ValueError, RuntimeError):  # it went with an earlier default group
                dist.destroy_process_group(group)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"The loader lost contact with another rank, which has died or is not iterating it: {error}"
        ) from error


class CountedSteps(Iterator[Any]):
    """One epoch's batches, which stop at a step that all ranks know beforehand."""

    def __init__(self, batches: Iterator[Any], length: int, steps: int, counters: Counters) -> None:
        self._batches, self._length, self._left, self._counters = batches, length, steps, counters
        self._extra = length - steps

    def __next__(self) -> Any:
        if self._left <= 0:
            self._counters.dropped_batches, self._counters.complete = self._extra, True
            raise StopIteration
        try:
            batch = next(self._batches)
        except StopIteration:
            raise RuntimeError(
                f"The graph's len() promised {self._length} batches, but it ended sooner, and the other "
                "ranks would wait for this one. Fix __len__, or remove it."
            ) from None
        self._left -= 1
        if not self._left:  # a trainer that counts its steps never asks for one more
            self._counters.dropped_batches = self._extra
        return batch


class PolledSteps(Iterator[Any]):
    """One epoch's batches, for which all ranks are asked at each step whether they have one."""

    def __init__(self, batches: Iterator[Any], ranks: Ranks, counters: Counters, warns: bool) -> None:
        self._batches, self._ranks, self._counters = batches, ranks, counters
        self._ended, self._warns = False, warns

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        try:
            found = list(itertools.islice(self._batches, 1))
        except Exception:
            with contextlib.suppress(RuntimeError):
                self._ranks.least(_FAILED)
            raise
        verdict = self._ranks.least(_HAS_BATCH if found else _ENDED)
        if verdict == _HAS_BATCH:
            return found[0]
        if verdict == _FAILED:
            raise RuntimeError("Loading failed on another rank. Its output has the cause.")
        counters, steps = self._counters, self._counters.batches - len(found)
        rest = itertools.islice(self._batches, max(_LEAST_COUNTED, steps // 10))
        counters.dropped_batches = len(found) + sum(1 for _ in rest)
        counters.batches, counters.complete, self._ended = steps, True, True
        if self._warns and counters.dropped_batches:
            warnings.warn(
                f"Epoch {counters.epoch} ends on rank {dist.get_rank()} with at least "
                f"{counters.dropped_batches} of its batches unused, because another rank's shards have run "
                "out. Make the shards equally long, or pass even_ranks=False to get every batch.",
                stacklevel=2,
            )
        raise StopIteration
