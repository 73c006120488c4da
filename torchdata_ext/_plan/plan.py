"""What runs where, and why."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

from torchdata_ext._plan import graph, pipes, sharding
from torchdata_ext._plan.branch import Branch
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.tail import Tail
from torchdata_ext._plan.torch_fetching import TorchFetcher


@dataclasses.dataclass
class Plan:
    """Pooled plans have a head and a tail. Replicas have a replica, and a head if they dispatch."""

    reason: str
    workers: int
    head: Branch | None = None
    head_is_cheap: bool = False
    tail: Tail | None = None
    replica: Branch | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    caches: bool = False  # the graph holds memory on purpose
    rank: sharding.Rank = dataclasses.field(default_factory=sharding.Rank)  # whose share it gives
    in_order: bool = True
    source: str = ""  # what supplies the items of a pooled plan that has no head
    fetching: TorchFetcher | None = None  # for mode="torch", which has no other part
    survives_errors: bool = False  # a batch's exception does not end the epoch

    @property
    def mode(self) -> str:
        if self.fetching is not None:
            return "torch"
        return (
            "replicas" if self.tail is None or (self.tail.in_turn and self.tail.splits_anything) else "pooled"
        )

    @property
    def interchangeable(self) -> bool:
        """Whether any worker can do any other's work."""
        return self.tail is not None and not self.tail.in_turn

    def roots(self) -> list[Any]:
        """All of the user's that the plan runs."""
        parts = self.head, self.tail, self.replica, self.fetching
        return [root for part in parts if part is not None for root in part.roots()]

    def length(self, offset: int = 0) -> int:
        """How many batches an epoch has. Raises TypeError if the graph does not know."""
        if self.tail is not None:
            assert self.head is not None
            head, count = self.head.root, len(self.head.root)
            if offset:
                everything = len(head.source_datapipe) if self.rank.total > 1 else count
                count = len(range(offset + self.rank.number, everything, self.rank.total))
            whole, rest = divmod(count, self.tail.batch_size)
            return whole + bool(rest and not self.tail.drop_last)
        assert self.replica is not None
        return sum(len(self._shard(index)) for index in range(self.replica.copies or 1))

    def _shard(self, index: int) -> Pipe:
        assert self.replica is not None
        root, count = graph.clone(self.replica.root), self.replica.copies or 1
        for pipe in graph.pipes(root):
            if isinstance(pipe, pipes.Junction) and self.head is not None:
                pipe.port = pipes.Port(pipe.port.label)
                pipe.port.length = range(index, len(self.head.root), count).__len__
        sharding.by_worker(root, count, index, self.replica.rank)
        return root

    def describe(self, afterwards: Sequence[str] = ()) -> str:
        here = "the calling process"
        places: list[tuple[str, Sequence[str]]] = [(f"Once, in {here}", [self.source] if self.source else [])]
        if self.head is not None:
            where = here if self.head_is_cheap or not self.workers else "a process of its own"
            places.append((f"Once, in {where}", pipes.flow(self.head.root)))
        if self.tail is not None:
            where = (
                f"{self.workers} workers, in turn"
                if self.tail.in_turn
                else f"whichever of {self.workers} workers is free"
            )
            where = where if self.workers else here
            places.append((f"In {where}", self.tail.flow()))
        if self.replica is not None:
            where = f"each of {self.workers} workers, on its own shard" if self.workers else here
            places.append((f"In {where}", pipes.flow(self.replica.root)))
        if self.fetching is not None:
            where = f"{self.workers} workers, in turn" if self.workers else here
            places.append((f"In {where}", self.fetching.flow()))
        places.append((f"Then in {here}", afterwards))
        lines = [f"Plan: {self.mode}, because {self.reason}."]
        for place, names in places:
            lines += [f"{place}:", *(f"    {name}" for name in names)] if names else []
        if self.tail is not None and self.tail.whole_because and self.workers:
            lines.append(
                f"One worker loads and collates each batch, because {self.tail.whole_because}. "
                "mode='pooled' lets workers share a batch all the same."
            )
        elif self.tail is not None and self.tail.stacks and self.workers:
            lines.append("Samples of one shape are written straight into the rows of shared batches.")
        if self.replica is not None and self.workers:
            lines.append(
                "Each worker also holds the batch that it is building, outside the budget. "
                "The order of batches depends on the number of workers."
            )
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)
