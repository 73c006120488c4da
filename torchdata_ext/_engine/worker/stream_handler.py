"""What a replica or a head does with a task: hand over the next result of its part of the graph."""

import itertools
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.head_groups import boxed_groups
from torchdata_ext._engine.ledger import Place, Receipt
from torchdata_ext._engine.replay import REPLAY_DIFFERS, DigestingIterator
from torchdata_ext._engine.worker.handler import Answer, Cancelled, Host, TaskHandler, pack
from torchdata_ext._plan import graph, pipes
from torchdata_ext._plan.parts import Branch, HeadProcess
from torchdata_ext._stages.branch_runner import BranchRunner
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.user_state import StateWatch
from torchdata_ext._transport import codec, items, payloads

_Held = codec.Packed | m.Group | m.Exhausted | m.Skipped | ExceptionWrapper
_END: Any = object()
_READ_ONCE = "A source that can be read only once cannot be replayed. It needs a state_dict() of its own."
_LOOK_EVERY = 64  # results, between looks at the size of shuffle buffers


class StreamHandler(TaskHandler[m.Emit, dict[int, Place]]):
    """Runs a replica or a head. It makes each result before it is asked for it, and holds that one alone."""

    def __init__(self, host: Host, job: Branch | HeadProcess, setup: m.Setup) -> None:
        self._host, self._head = host, job if isinstance(job, HeadProcess) else None
        branch = job.branch if isinstance(job, HeadProcess) else job
        for pipe in graph.pipes(branch.root):
            if isinstance(pipe, pipes.Junction):
                pipe.port.open = lambda: map(items.unbox, host.dispatched())
        self._stage, self._runner = graph.name(branch.root), BranchRunner(branch, setup.slot)
        self.meter, self.state = self._runner.meter, StateWatch([self._runner.root])
        self._source = DigestingIterator(iter(()))
        self._results: Iterator[Any] = self._source
        self._number = 0  # of the result that is held, or is made next
        self._to_replay: tuple[Epoch, Place] | None = None
        self._held: _Held | None = None

    def begin(self, epoch: Epoch, start: dict[int, Place]) -> None:
        ((self._shard, replay),) = start.items()
        self._to_replay, self._number, self._held = (epoch, replay), replay.results, None
        self._open(epoch, replay)

    def _open(self, epoch: Epoch, replay: Place) -> None:
        self._results = self._source = DigestingIterator(self._runner.begin(epoch), replay.first)
        if (head := self._head) is not None:
            self._results = boxed_groups(self._source, head.group_size, head.drop_last, self._stage)

    def _peek(self) -> int | None:
        self._results = itertools.chain(list(itertools.islice(self._results, 1)), self._results)
        return self._source.first

    def _replay(self, epoch: Epoch, replay: Place) -> None:
        if replay.first is not None and (found := self._peek()) != replay.first:
            self._runner.end(release=False)
            self._open(epoch, replay)
            if found is not None and self._peek() == found:  # its items differ only between processes
                self._source.sought = None
        for replayed in range(replay.results):
            self._host.check(replayed)
            if next(self._results, _END) is _END:
                problem = f"gave {replay.results} results, but only {replayed} when it was replayed."
                raise RuntimeError(f"{self._stage} {problem} {_READ_ONCE}")
            self._host.page.replayed += 1
        if replay.results and replay.digest not in (None, self._source.value):
            self._host.warn("replay", REPLAY_DIFFERS.format("The stream"))

    def look_ahead(self) -> None:
        if self._held is not None:
            return
        try:
            to_replay, self._to_replay = self._to_replay, None
            if to_replay is not None:
                self._replay(*to_replay)
            self._host.check(self._number)
            self._held = self._make()
        except Cancelled:
            raise
        except BaseException as error:
            self._held = ExceptionWrapper.capture(error, self._host.name)

    def _make(self) -> _Held:
        result = next(self._results, _END)
        if self._number % _LOOK_EVERY == 0:
            self._runner.look_at_buffers()
        if result is _END:
            # A source that starts again in another order gives its first item later. A queue does not.
            if self._source.sought is not None:
                raise RuntimeError(f"{self._stage} gave other items when it was replayed. {_READ_ONCE}")
            return m.Exhausted()
        if type(result) is Raised:
            return m.Skipped(
                ExceptionWrapper.capture(result.take(), self._host.name),
                Receipt(self._source.value, self._shard),
            )
        if self._head is not None:
            return result._replace(receipt=Receipt(self._source.value), first=self._source.first)
        return pack(result, self._stage, result)

    def run(self, task: m.Emit) -> Answer:
        held = self._held
        assert held is not None
        if isinstance(held, (m.Exhausted, ExceptionWrapper)):
            return held, []
        size = payloads.extent(held) if isinstance(held, codec.Packed) else getattr(held, "nbytes", 0)
        if task.number != self._number or (task.allowance is not None and size > task.allowance):
            return m.Declined(size), []
        self._held, self._number = None, self._number + 1
        if not isinstance(held, codec.Packed):
            return held, []
        payload, files = self._host.buffers.place(held, task.space)
        return m.Emitted(payload, Receipt(self._source.value, self._shard)), files

    def end(self, release: bool) -> None:
        self._results = self._source = DigestingIterator(iter(()))
        self._held = None
        self._runner.end(release)

    def close(self) -> None:
        self.end(release=False)
