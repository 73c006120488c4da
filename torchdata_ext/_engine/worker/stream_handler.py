"""What a replica or a head does with a task: hand over the next result of its part of the graph."""

import functools
from typing import Any, NamedTuple

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.head_groups import boxed_groups
from torchdata_ext._engine.ledger import Place, Receipt
from torchdata_ext._engine.streams import END, Group, Stream, Streams
from torchdata_ext._engine.worker.handler import Answer, Cancelled, Host, TaskHandler, await_calls, pack
from torchdata_ext._plan import graph, pipes
from torchdata_ext._plan.parts import Branch, HeadProcess
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.user_state import StateWatch
from torchdata_ext._transport import codec, items, payloads


class _Held(NamedTuple):
    """The result that a worker has made before it is asked for it."""

    shard: int
    number: int
    result: Any
    receipt: Receipt | None = None


class StreamHandler(TaskHandler[m.Emit, dict[int, Place]]):
    """Runs a head or some shards. However many those are, it holds one result, which is the next in turn."""

    def __init__(self, host: Host, job: Branch | HeadProcess, setup: m.Setup) -> None:
        branch = job.branch if isinstance(job, HeadProcess) else job
        for pipe in graph.pipes(branch.root):
            if isinstance(pipe, pipes.Junction):
                pipe.port.open = lambda: map(items.unbox, host.dispatched())
        self._host, self._is_head = host, isinstance(job, HeadProcess)
        self._stride = branch.copies or 1 if branch.is_shard else 0
        self._group: Group = iter
        shards = [setup.slot] if branch.shards is None else list(branch.shards[setup.slot :: setup.workers])
        if isinstance(job, HeadProcess):
            shards, sizes = [0], {"size": job.group_size, "drop_last": job.drop_last}
            self._group = functools.partial(boxed_groups, stage=graph.name(branch.root), **sizes)  # type: ignore[arg-type]
        self.meter = self._streams = Streams(
            branch, shards, host.warn, in_caller=False, check=self._check_wait
        )
        self.state = StateWatch([stream.runner.root for stream in self._streams.all.values()])
        self._held: _Held | None = None
        self._has_started = False

    def begin(self, epoch: Epoch, start: dict[int, Place]) -> None:
        self._held, self._has_started = None, False
        self._streams.begin(epoch, start, self._group)

    def look_ahead(self) -> None:
        if self._held is not None or (stream := self._streams.next_in_turn()) is None:
            return
        number = stream.results
        try:
            stream.catch_up(functools.partial(self._note_replay, stream))
            self._check(stream, number)
            self._held = _Held(stream.shard, number, *self._make(stream))
        except Cancelled:
            raise
        except BaseException as error:
            self._held = _Held(stream.shard, number, ExceptionWrapper.capture(error, self._name(stream)))

    def _name(self, stream: Stream) -> str:
        return f"{self._host.name}, shard {stream.shard}" if self._stride else self._host.name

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

    def _make(self, stream: Stream) -> tuple[Any, Receipt]:
        result, receipt = stream.make()
        if result is END:
            counts = receipt.snapshot or receipt.failures or self._stride
            return m.Exhausted(receipt if counts else None), receipt
        if type(result) is Raised:
            return m.Skipped(ExceptionWrapper.capture(result.take(), self._name(stream)), receipt), receipt
        if self._is_head:
            return result._replace(receipt=receipt, first=stream.items.first), receipt
        return pack(result, stream.name, result), receipt

    def run(self, task: m.Emit) -> Answer:
        held = self._held
        if held is None or held.shard != task.shard:
            return m.Exhausted() if self._streams.all[task.shard].ended else m.Declined(), []
        result = held.result
        if isinstance(result, ExceptionWrapper):
            return result, []
        size = payloads.extent(result) if isinstance(result, codec.Packed) else getattr(result, "nbytes", 0)
        if task.number != held.number or (task.allowance is not None and size > task.allowance):
            return m.Declined(size), []
        self._held = None
        if not isinstance(result, codec.Packed) or held.receipt is None:
            return result, []
        payload, files = self._host.buffers.place(result, task.space)
        return m.Emitted(payload, held.receipt), files

    def end(self, release: bool) -> None:
        self._held = None
        if self._streams.calls and self._streams.calls.pool:
            await_calls(self._streams.calls.pool, self._host.page)
        self._streams.end(release)

    def close(self) -> None:
        self.end(release=False)
