"""What the worker of a lane, or a head's process, does with a task: hand over the next result."""

import abc
import functools
from typing import Any, NamedTuple

from torchdata_ext._compat import torch_compat
from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import ExceptionWrapper, Unsendable
from torchdata_ext._engine.worker.handler import Answer, Cancelled, Host, TaskHandler, await_samples, pack
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._pipes import graph, pipes
from torchdata_ext._plan.lanes.fed_lane import FedLane, PutOff
from torchdata_ext._rng.policy import Policy
from torchdata_ext._samples.tail import Tail
from torchdata_ext._state.cursor import END, CannotResume
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import FAILED
from torchdata_ext._state.ledger import NO_RECEIPT, Place, Receipt
from torchdata_ext._streams.branch import Branch
from torchdata_ext._streams.collate import Collate
from torchdata_ext._streams.streams import Grouping, Stream, Streams
from torchdata_ext._system import heap
from torchdata_ext._transport import codec, items, payloads, row_batch
from torchdata_ext._transport.payloads import BufferRange
from torchdata_ext._transport.row_batch import RowBatch


class _Unsent(NamedTuple):
    shard: int
    number: int
    result: Any
    receipt: Receipt = NO_RECEIPT


class LaneHandler(TaskHandler[m.Emit], NotUserData):
    """However many lanes a worker runs, it holds one result, which is the next in turn."""

    def __init__(self, host: Host, policy: Policy) -> None:
        self._host, self._as_torch = host, policy.as_torch
        self._held: _Unsent | None = None
        self._must_trim = False

    @abc.abstractmethod
    def _make_for(self, task: m.Emit) -> m.Declined | m.Exhausted | None:
        """Hold the result that the task names, or say why there is none."""

    def _hold(self, shard: int, number: int, made: tuple[Any, Receipt], stage: str, where: str) -> None:
        result, receipt = made
        if result is END:
            result = m.Exhausted(receipt)
        elif result is FAILED:
            result = m.Skipped(None, receipt)
        elif type(result) is m.Entry:
            result = result._replace(receipt=receipt)
        elif type(result) not in (Raised, RowBatch):
            try:
                result = pack(result, stage, result)
            except Unsendable as error:
                result = Raised(error)
        if type(result) is Raised:
            result = m.Skipped(ExceptionWrapper.capture(result.take(), where, self._as_torch), receipt)
        self._held = _Unsent(shard, number, result, receipt)

    def run(self, task: m.Emit) -> Answer:
        if (self._held is None or self._held.shard != task.shard) and (refusal := self._make_for(task)):
            return refusal, []
        assert self._held is not None
        _, number, result, receipt = self._held
        if isinstance(result, ExceptionWrapper):
            return result, []
        size = payloads.extent(result) if isinstance(result, codec.Packed) else getattr(result, "nbytes", 0)
        if task.number != number or (task.allowance is not None and size > task.allowance):
            return m.Declined(size), []
        self._held, self._must_trim = None, task.trims
        if isinstance(result, RowBatch) and result.part is not None:
            return m.EmittedRows(result.part, result.layout, result.nbytes, receipt), result.files
        if not isinstance(result, codec.Packed):
            return result, []
        payload, files = self._host.buffers.place(result, task.space)
        return m.Emitted(payload, receipt), files

    def look_ahead(self) -> None:
        if self._must_trim:
            self._must_trim = False
            heap.trim()

    def end(self, release: bool) -> None:
        held, self._held = self._held, None
        if held is not None and isinstance(held.result, RowBatch):
            held.result.close()

    def close(self) -> None:
        self.end(release=False)


class FedLaneHandler(LaneHandler):
    """Makes each batch when its task brings the items."""

    def __init__(self, host: Host, tail: Tail, setup: m.Setup) -> None:
        super().__init__(host, tail.policy)
        self._lane = FedLane(host, tail, setup.slot)
        self.meter, self._last_stage = self._lane.runner.meter, tail.last_stage

    def begin(self, epoch: Epoch, start: m.Places) -> None:
        self._lane.seek(epoch, start.get(self._lane.shard, Place()))
        self._lane.catch_up(self._note_replay)

    def _note_replay(self, number: int) -> None:
        self._host.page.replayed += 1

    def _make_for(self, task: m.Emit) -> m.Declined | None:
        if task.number != self._lane.results:
            return m.Declined()
        if isinstance(made := self._lane.next(task), PutOff):
            return m.Declined(made.nbytes, made.load_s)
        self._hold(task.shard, task.number, made, self._last_stage, self._host.name)
        return None

    def end(self, release: bool) -> None:
        super().end(release)
        self._lane.end(release)


class StreamHandler(LaneHandler):
    """Runs some shards, or with ``group`` a head, of whose items that makes entries."""

    def __init__(self, host: Host, branch: Branch, setup: m.Setup, group: Grouping | None = None) -> None:
        super().__init__(host, branch.policy)
        for pipe in graph.pipes(branch.root):
            if isinstance(pipe, pipes.Junction):
                pipe.port.open = lambda: map(items.unbox, host.dispatched())
        self.works_ahead, self._has_started = branch.looks_ahead, False
        self._space: BufferRange | None = None  # of the task whose result is being made
        root = branch.root
        stacks = isinstance(root, Collate) and root.size and root.stage.fn is torch_compat.collate
        if self._as_torch and stacks:
            root.in_rows = self._in_rows
        self._stride = (branch.copies or 1) if branch.is_shard else 0
        self._group: Grouping = group or iter
        shards = branch.shards[setup.slot :: setup.workers] if branch.shards else [0 if group else setup.slot]
        self._streams = Streams(branch, shards, host.warn, in_caller=False, check=self._check_wait)
        self.meter = self._streams

    def _in_rows(self, samples: list[Any]) -> RowBatch | None:
        return row_batch.in_rows(self._host.buffers, samples, self._space)

    def begin(self, epoch: Epoch, start: m.Places) -> None:
        self._has_started = False
        self._streams.begin(epoch, start, self._group)

    def look_ahead(self) -> None:
        super().look_ahead()
        if self._held is None and (stream := self._streams.next_in_turn()) is not None:
            self._go_on(stream, makes=self.works_ahead)

    def _make_for(self, task: m.Emit) -> m.Declined | m.Exhausted | None:
        stream = self._streams.all[task.shard]
        if stream.ended:
            return m.Exhausted()
        if self._held is not None or task.number != stream.results:
            return m.Declined()
        self._space = task.space
        try:
            self._go_on(stream, makes=True)
        finally:
            self._space = None
        return None

    def _go_on(self, stream: Stream, makes: bool) -> None:
        number = stream.results
        where = f"{self._host.name}, shard {stream.shard}" if self._stride else self._host.name
        try:
            stream.catch_up(functools.partial(self._note_replay, stream))
            if makes:
                self._check(stream, number)
                self._hold(stream.shard, number, stream.next(), stream.name, where)
        except (Cancelled, CannotResume):
            raise
        except BaseException as error:
            self._held = _Unsent(stream.shard, number, ExceptionWrapper.capture(error, where))

    def _check(self, stream: Stream, number: int) -> None:
        # As under torch, ``__iter__`` runs even if the consumer has left by now. It may count the epochs.
        cancellable = self._has_started or self._host.page.cancelled == status.ALL_EPOCHS
        self._has_started = True
        self._host.check(number * self._stride + stream.shard if self._stride else number, cancellable)

    def _check_wait(self, item: object) -> None:
        self._host.check(self._host.page.position)

    def _note_replay(self, stream: Stream, number: int) -> None:
        self._check(stream, number)
        self._host.page.replayed += 1

    def end(self, release: bool) -> None:
        super().end(release)
        await_samples(self._streams.ordered_map, self._host.page)
        self._streams.end(release)
