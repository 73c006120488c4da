"""A worker process: its set-up and its loop. ``messages`` has the protocol."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat import multiprocessing_compat
from torchdata_ext._engine import job as jobs
from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.worker import worker_signals
from torchdata_ext._engine.worker.connection import WorkerConnection
from torchdata_ext._engine.worker.handler import Cancelled
from torchdata_ext._engine.worker.pooled_handler import Pooled
from torchdata_ext._engine.worker.stream_handler import Stream
from torchdata_ext._engine.worker.torch_handler import TorchWorker
from torchdata_ext._engine.worker.worker_stats import WorkerStats
from torchdata_ext._plan import set_epoch_calls
from torchdata_ext._plan.branch import Branch
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.tail import Tail
from torchdata_ext._stages.user_state import StateWatch
from torchdata_ext._system import forks, heap, inherited_pages, lifeline, threads
from torchdata_ext._transport.channel import Channel, close_all
from torchdata_ext._transport.payloads import WorkerBuffers


def prepare_process() -> None:
    """Shed what a child inherits and should not act on."""
    worker_signals.outlive(worker_signals.meant_for_the_caller())
    threads.limit_native_pools()
    threads.never_preempt()
    heap.reuse_freed_blocks()
    heap.trim()


def prepare_fork(handlers: dict[int, Any]) -> object:
    """The same in a fork of the calling process, which keeps these signal handlers. Keep the result alive."""
    gc.freeze()
    prepare_process()
    for number, handler in {**handlers, signal.SIGCHLD: signal.SIG_DFL}.items():
        signal.signal(number, handler)
    return inherited_pages.plug_holes()


def main(sock: socket.socket, job: jobs.Job | bytes | None) -> None:
    """Serve until the loader closes the channel. A forked worker is given its job."""
    if not isinstance(job, jobs.Job):
        prepare_process()
    channel = Channel(sock, blocking=True)
    with contextlib.suppress(EOFError):
        setup, (status_file, line_file, *job_file) = channel.receive()
        line = forks.private(as_socket(line_file))
        lifeline.die_with(line)
        page = status.Status(status_file)
        page.record_stacks(status_file)
        if isinstance(job, jobs.Job):
            multiprocessing_compat.after_own_fork(f"torchdata_ext worker {setup.slot}", setup.slot + 1)
        try:
            worker = Worker(channel, page, setup.slot, job or job_file[0])
        except BaseException as error:
            channel.send(m.Broken(ExceptionWrapper.capture(error, f"worker {setup.slot}, while it started")))
        else:
            with contextlib.suppress(EOFError):
                worker.serve()
            worker.close()
        _flush_output()  # also first, in case a finalizer takes too long
        multiprocessing_compat.run_finalizers()
        _flush_output()
        os._exit(0)  # before the lifeline is collected, and without waiting for the user's threads


def as_socket(file: io.FileIO) -> socket.socket:
    with file:
        return socket.socket(fileno=os.dup(file.fileno()))


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class Worker:
    def __init__(self, channel: Channel, page: status.Status, slot: int, job: Any) -> None:
        forked = isinstance(job, jobs.Job)
        if not forked:
            job = jobs.load(job)
            threads.limit_native_pools()  # of the libraries that the job has imported
        self.cells = page.cells
        self.buffers = WorkerBuffers()
        self.name = "the head process" if job.groups else f"worker {slot}"
        self._channel = WorkerConnection(channel)
        self._serial = 0
        self._running = False
        self._stateful: bool | None = None  # None until it has been looked for in this epoch
        self._idle_s = 0.0
        self.cells[status.PHASE] = status.WORKING  # the user's code runs from here on
        if self.cells[status.CANCELLED] == status.DISMISSED:
            raise Cancelled
        self._role: Pooled | Stream | TorchWorker
        self._state: StateWatch | None = None
        if isinstance(job.part, (Tail, Branch)):
            self._role = role = (
                Pooled(self, job, slot) if isinstance(job.part, Tail) else Stream(self, job, slot)
            )
            if isinstance(job.part, Branch) or job.part.in_turn:
                self._state = StateWatch(lambda: UserObjectScan(role.roots()))
        else:
            self._role = TorchWorker(self, job, slot)
        self._logbook = WorkerStats(bool(job.groups), forked)
        gc.freeze()  # collections then neither scan nor dirty what was inherited

    def check(self, position: int, cancellable: bool = True) -> None:
        """Note what is being loaded, and give up if the epoch has been abandoned."""
        self.cells[status.POSITION] = position
        if self.cells[status.CANCELLED] >= self._serial and cancellable:
            raise Cancelled

    def warn(self, topic: str, text: str) -> None:
        self._channel.send(m.Notice(topic, text))

    @property
    def recalled(self) -> bool:
        return bool(self.cells[status.RECALLED])

    def replayed(self) -> None:
        self.cells[status.REPLAYED] += 1

    def dispatched(self) -> Iterator[Any]:
        return self._channel.dealt()

    def serve(self) -> None:
        self.cells[status.PHASE] = status.IDLE
        self._channel.send(m.Ready(self._logbook.memory()))
        while True:
            started = time.perf_counter()
            message, files = self._channel.receive()
            self._idle_s += time.perf_counter() - started
            if isinstance(message, m.Attach):
                self.buffers.attach(message.buffer, files[0])
            elif isinstance(message, m.Forget):
                self.buffers.forget(message.buffer)
            elif isinstance(message, m.End):
                self._end(message.release)
            elif isinstance(message, m.Begin) or self._running:
                self._work(message)

    def _work(self, message: m.Begin | m.Task) -> None:
        self.cells[status.PHASE], self.cells[status.POSITION] = status.WORKING, status.NOWHERE
        started = time.perf_counter()
        try:
            if isinstance(message, m.Begin):
                self._serial, self._running, self._idle_s = message.serial, True, 0.0
                self._channel.begin_epoch()
                self._logbook.begin(started)
                self._stateful = self._stateful or None
                self._role.begin(message)
                while set_epoch_calls.unrepeatable:
                    self.warn("set_epoch", set_epoch_calls.unrepeatable.pop())
            else:
                self._answer(message, started)
            self._role.look_ahead()
        except Cancelled:
            self._running = False
        except BaseException as error:
            self._running = False
            self._channel.send(m.Broken(ExceptionWrapper.capture(error, self.name)))
        self._logbook.busy_s += time.perf_counter() - started
        self.cells[status.PHASE], self.cells[status.POSITION] = status.IDLE, status.NOWHERE

    def _answer(self, task: Any, started: float) -> None:
        reply, files = self._role.run(task)
        now = time.perf_counter()
        memory = self._logbook.recent_memory(now)
        stateful = isinstance(reply.result, m.Exhausted) and self._has_state()
        usage = self._logbook.report_if_due(now, self._role.meter)
        timed = m.Reply(*reply[:4], now - started, self._idle_s, memory, usage, reply.digest, stateful)
        self._idle_s = 0.0
        self.cells[status.POSITION] = status.NOWHERE
        self._channel.send(timed, files)
        close_all(files)

    def _has_state(self) -> bool:
        if self._stateful is None:
            self._stateful = self._state is not None and self._state.changed()
        return self._stateful

    def close(self) -> None:
        """Let an unfinished stream's ``finally`` clauses run."""
        with contextlib.suppress(Exception):
            self._role.close()

    def _end(self, release: bool) -> None:
        self.cells[status.PHASE] = status.RELEASING
        self._running, failure, before = False, None, self._logbook.memory()
        try:
            self._role.end(release)
        except BaseException as error:
            failure = ExceptionWrapper.capture(error, f"{self.name}, at the end of the epoch")
        if release:
            gc.collect()
            heap.trim()
        after = self._logbook.memory()
        report = self._logbook.report(self._role.meter, before - after)
        self._stateful = self._stateful or None  # a hook may have changed something since
        stateful = self._has_state()
        self.cells[status.PHASE] = status.IDLE
        self._channel.send(m.Ended(after, failure, report, stateful))
