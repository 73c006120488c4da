"""The stateless ending of a graph, which any worker can run for any item."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchdata_ext._compat.datapipe_types import DataChunk
from torchdata_ext._pipes.pipes import GETITEMS_CHUNK
from torchdata_ext._rng.policy import SEEDS_ALL, Policy
from torchdata_ext._samples.stages import Stage
from torchdata_ext._samples.worker_setup import WorkerSetup
from torchdata_ext._state.failures import describe_item
from torchdata_ext._transport.items import unbox

_WIDEST_BATCH = 1 << 28
_OVERSIZE = 1 << 62  # the positions of batches that are longer than the stride start here


class Concurrency(NamedTuple):
    """How many samples one process loads at once, and on what."""

    limit: int
    on_loop: bool  # a stage is an ``async def``
    asked: bool  # by the user, who thereby allows threads
    most_bytes: int = 0  # of the samples that one run of a stream's maps may have in flight

    @property
    def queued(self) -> int:
        """The calls to keep started, so that the next is at hand when one ends."""
        return 2 * self.limit


@dataclasses.dataclass
class Tail:
    """The stages that turn the items of a head into batches. The plan owns it, and each worker has a copy."""

    item_stages: list[Stage]
    batcher: str | None = None  # the batch pipe's name; without one each item is delivered alone
    batch_size: int = 1
    drop_last: bool = False
    wrapper: Callable[[list[Any]], Any] = DataChunk
    stacks: bool = False  # default collation follows the batch pipe
    batch_stages: list[Stage] = dataclasses.field(default_factory=list)
    rank: tuple[int, int] | None = None  # (index, count) at the sharding point, if there is one
    sizes_vary: bool = False  # then batch_size is only typical
    setup: WorkerSetup | None = None
    whole_because: str | None = None  # why one worker makes each batch, although the plan is pooled
    takes_batches: bool = False  # each item is a list of indices, for a dataset's ``__getitems__``
    on_error: str = "raise"
    spare_items: Any = None  # the sequence that replacements come from; without one, from the same batch
    stateful: list[Any] = dataclasses.field(default_factory=list)  # map-style datasets with the protocol
    concurrency: Concurrency | None = None
    policy: Policy = SEEDS_ALL
    followed: list[tuple[int, Any]] = dataclasses.field(default_factory=list)  # for ``set_epoch_updates``

    @property
    def stride(self) -> int:
        """Positions from one batch's first item to the next's."""
        return _WIDEST_BATCH if self.sizes_vary else self.batch_size

    def start_of(self, batch: int, size: int) -> int:
        """The position of a batch's first item. A sampler's batches can outgrow their first size."""
        return batch * self.stride if size <= self.stride else _OVERSIZE + batch * _WIDEST_BATCH

    def locate(self, position: int) -> tuple[int, int]:
        """The batch and the row of a position."""
        if position >= _OVERSIZE:
            return divmod(position - _OVERSIZE, _WIDEST_BATCH)
        return divmod(position, self.stride)

    @property
    def grain(self) -> int:
        """Tasks start at multiples of this row."""
        return min(self.batch_size, GETITEMS_CHUNK) if self.item_stages and self.item_stages[0].many else 1

    @property
    def queued_samples(self) -> int:
        """How many samples a process must have been given for ``concurrency`` to be reached; else 0."""
        return self.concurrency.queued * self.grain if self.concurrency else 0

    @property
    def only_joins(self) -> bool:
        """Whether the samples become a batch without user code."""
        return self.batcher is not None and not self.batch_stages and self.wrapper is DataChunk

    @property
    def replaces_within_batch(self) -> bool:
        return self.on_error == "replace" and self.spare_items is None

    def flow(self) -> list[str]:
        middle = [self.batcher] if self.batcher else []
        middle += ["collate(default_collate)"] if self.stacks else []
        return [s.name for s in self.item_stages] + middle + [s.name for s in self.batch_stages]

    @property
    def last_stage(self) -> str:
        return ["the source", *self.flow()][-1]

    def loading(self) -> list[Any]:
        return [stage.fn for stage in self.item_stages]

    def collating(self) -> list[Any]:
        return [*(stage.fn for stage in self.batch_stages), self.wrapper]

    def roots(self) -> list[Any]:
        """All of the user's that this runs."""
        return [*self.loading(), *self.collating(), self.setup]

    @property
    def collates_itself(self) -> bool:
        """Whether the user's code sees a batch's samples together."""
        return self.batcher is not None and not self.only_joins


def describe_position(tail: Tail, position: int, items: Sequence[Any] | None) -> str:
    """Words for the sample at a position. ``items`` are those of its batch, if they are known."""
    index, row = tail.locate(position)
    regular = not tail.sizes_vary and position == index * tail.stride + row
    where = f"position {position} of the epoch" if regular else f"row {row} of batch {index}"
    if not items:
        return f"loading {where}"
    more = f" or one of the {tail.grain - 1} after it" if tail.grain > 1 else ""
    more += ", with others in flight" if tail.concurrency else ""
    return f"loading item {describe_item(unbox(items[row]))} ({where}){more}"
