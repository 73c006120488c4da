"""What a replica or a head does with a task: hand over the next result of its part of the graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import Failure
from torchdata_ext._engine.job import Job
from torchdata_ext._engine.role import Answer, Cancelled, Host, boxed_groups, pack
from torchdata_ext._plan import branch, graph, pipes
from torchdata_ext._transport import codec, items, parcels

_END: Any = object()
_READ_ONCE = "A source that can be read only once cannot be recovered or resumed."
_LOOK_EVERY = 64  # results


class Stream:
    """A replica or a head. It makes each result before it is asked, and holds that one alone."""

    def __init__(self, host: Host, job: Job, slot: int) -> None:
        assert isinstance(job.part, branch.Branch)
        self._host, self._groups = host, job.groups
        for pipe in graph.pipes(job.part.root):
            if isinstance(pipe, pipes.Junction):
                pipe.port.open = lambda: map(items.unbox, host.dispatched())
        self._stage = graph.name(job.part.root)
        self._runner = branch.BranchRunner(job.part, 0 if job.groups else slot)
        self.meter = self._runner.meter
        self._results: Iterator[Any] = iter(())
        self._number = self._skip = 0
        self._begin: m.Begin | None = None
        self._next: codec.Packed | m.Group | m.Exhausted | Failure | None = None

    def begin(self, begin: m.Begin) -> None:
        self._begin, self._results = begin, self._open(begin)
        self._number, self._skip, self._next = begin.skip, begin.skip, None

    def _open(self, begin: m.Begin) -> Iterator[Any]:
        results = self._runner.begin(begin.epoch)
        return results if self._groups is None else boxed_groups(results, *self._groups, self._stage)

    def _check_replay(self, begin: m.Begin) -> None:
        """A source that reads on instead of starting again would lose items in a replay."""

        def peek() -> int | None:
            first = list(itertools.islice(self._results, 1))
            self._results = itertools.chain(first, self._results)
            return first[0].fingerprint() if first else None

        if (found := peek()) != begin.first:  # perhaps only because this is another process
            self._runner.stop()
            self._results = self._open(begin)
            if found is None or peek() != found:
                raise RuntimeError(f"{self._stage} gave other items when it was replayed. {_READ_ONCE}")

    def look_ahead(self) -> None:
        if self._next is not None:
            return
        try:
            begin, self._begin = self._begin, None
            if begin is not None and begin.first is not None:
                self._check_replay(begin)
            for replayed in range(self._skip):
                self._host.check(replayed)
                if next(self._results, _END) is _END:
                    raise RuntimeError(
                        f"{self._stage} gave {self._skip} results, but only {replayed} when it was replayed. "
                        + _READ_ONCE
                    )
                self._host.replayed()
            self._skip = 0
            self._host.check(self._number)
            result: Any = next(self._results, _END)
            if self._number % _LOOK_EVERY == 0:
                self._runner.look_at_buffers()
            if result is _END:
                self._next = m.Exhausted()
            else:
                self._next = result if self._groups else pack(result, self._stage, result)
        except Cancelled:
            raise
        except BaseException as error:
            self._next = Failure.capture(error, self._host.name)

    def end(self, release: bool) -> None:
        self._results, self._next = iter(()), None
        self._runner.release() if release else self._runner.stop()

    def run(self, task: m.Emit) -> Answer:
        result = self._next
        if isinstance(result, (m.Exhausted, Failure)):
            return m.Reply(result), []
        assert result is not None
        size = result.nbytes if isinstance(result, m.Group) else parcels.extent(result)
        if task.number != self._number or (task.allowance is not None and size > task.allowance):
            return m.Reply(None, size), []
        self._next, self._number = None, self._number + 1
        if isinstance(result, m.Group):
            return m.Reply(result, size), []
        parcel, files = self._host.buffers.place(result, task.room)
        return m.Reply(parcel, size), files
