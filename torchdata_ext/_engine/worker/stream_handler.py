"""What a replica or a head does with a task: hand over the next result of its part of the graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.job import Job
from torchdata_ext._engine.replay import REPLAY_DIFFERS, DigestingIterator
from torchdata_ext._engine.worker.handler import Answer, Cancelled, Host, boxed_groups, pack
from torchdata_ext._plan import branch, graph, pipes
from torchdata_ext._transport import codec, items, payloads

_END: Any = object()
_READ_ONCE = "A source that can be read only once cannot be replayed. It needs a state_dict() of its own."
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
        self._source = DigestingIterator(iter(()))
        self._results: Iterator[Any] = self._source
        self._number = 0
        self._begin: m.Begin | None = None
        self._next: codec.Packed | m.Group | m.Exhausted | m.Skipped | ExceptionWrapper | None = None

    def roots(self) -> list[Any]:
        return [self._runner.root]

    def begin(self, begin: m.Begin) -> None:
        self._begin, self._number, self._next = begin, begin.skip, None
        self._open(begin)

    def _open(self, begin: m.Begin) -> None:
        self._results = self._source = DigestingIterator(self._runner.begin(begin.epoch), begin.replay.first)
        if self._groups is not None:
            self._results = boxed_groups(self._source, *self._groups, self._stage)

    def _peek(self) -> int | None:
        self._results = itertools.chain(list(itertools.islice(self._results, 1)), self._results)
        return self._source.first

    def _replay(self, begin: m.Begin) -> None:
        if begin.replay.first is not None and (found := self._peek()) != begin.replay.first:
            self._runner.stop()
            self._open(begin)
            if found is not None and self._peek() == found:  # its items differ only between processes
                self._source.sought = None
        for replayed in range(begin.skip):
            self._host.check(replayed)
            if next(self._results, _END) is _END:
                raise RuntimeError(
                    f"{self._stage} gave {begin.skip} results, but only {replayed} when it was replayed. "
                    + _READ_ONCE
                )
            self._host.replayed()
        if begin.skip and begin.replay.digest not in (None, self._source.value):
            self._host.warn("replay", REPLAY_DIFFERS.format("The stream"))

    def look_ahead(self) -> None:
        if self._next is not None:
            return
        try:
            begin, self._begin = self._begin, None
            if begin is not None:
                self._replay(begin)
            self._host.check(self._number)
            self._next = self._make()
        except Cancelled:
            raise
        except BaseException as error:
            self._next = ExceptionWrapper.capture(error, self._host.name)

    def _make(self) -> codec.Packed | m.Group | m.Exhausted | m.Skipped:
        result: Any = next(self._results, _END)
        if self._number % _LOOK_EVERY == 0:
            self._runner.look_at_buffers()
        if result is _END:
            # A source that starts again in another order gives its first item later. A queue does not.
            if self._source.sought is not None:
                raise RuntimeError(f"{self._stage} gave other items when it was replayed. {_READ_ONCE}")
            return m.Exhausted()
        if type(result) is branch.Raised:
            return m.Skipped(ExceptionWrapper.capture(result.error, self._host.name))
        if self._groups:
            return result._replace(digest=self._source.value, first=self._source.first)
        return pack(result, self._stage, result)

    def end(self, release: bool) -> None:
        self._results = self._source = DigestingIterator(iter(()))
        self._next = None
        self._runner.release() if release else self._runner.stop()

    def close(self) -> None:
        self.end(release=False)

    def run(self, task: m.Emit) -> Answer:
        result = self._next
        if isinstance(result, (m.Exhausted, ExceptionWrapper)):
            return m.Reply(result), []
        assert result is not None
        size = payloads.extent(result) if isinstance(result, codec.Packed) else getattr(result, "nbytes", 0)
        if task.number != self._number or (task.allowance is not None and size > task.allowance):
            return m.Reply(None, size), []
        self._next, self._number = None, self._number + 1
        if not isinstance(result, codec.Packed):
            return m.Reply(result, size, digest=self._source.value), []
        payload, files = self._host.buffers.place(result, task.room)
        return m.Reply(payload, size, digest=self._source.value), files
