"""A worker process: its set-up and its loop. ``messages`` has the protocol."""

import contextlib
import io
import os
import signal
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torchdata_ext._compat import multiprocessing_compat
from torchdata_ext._engine import messages as m
from torchdata_ext._engine import process_names, status
from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.plan_interface import Job
from torchdata_ext._engine.worker import job_pickling, worker_signals
from torchdata_ext._engine.worker.connection import WorkerConnection
from torchdata_ext._engine.worker.handler import Cancelled, TaskHandler
from torchdata_ext._engine.worker.load_gauge import LoadGauge
from torchdata_ext._engine.worker.worker_stats import WorkerStats
from torchdata_ext._report.stack_sampler import StackSampler
from torchdata_ext._rng import generators
from torchdata_ext._state.cursor import CannotResume
from torchdata_ext._system import forks, heap, inherited_pages, lifeline, open_files, threads
from torchdata_ext._transport import worker_lock
from torchdata_ext._transport.channel import Channel, close_all
from torchdata_ext._transport.worker_buffers import WorkerBuffers


def prepare_process() -> None:
    """Set up the signals, threads and heap of a new process, in place of what it has inherited."""
    inherited_pages.freeze()
    worker_signals.outlive(worker_signals.meant_for_the_caller())
    threads.limit_native_pools()
    threads.never_preempt()
    heap.reuse_freed_blocks()
    heap.trim()


def prepare_fork(handlers: worker_signals.Handlers) -> None:
    """The same in a fork of the calling process, which keeps these signal handlers."""
    prepare_process()
    for number, handler in {**handlers, signal.SIGCHLD: signal.SIG_DFL}.items():
        signal.signal(number, handler)


def main(sock: socket.socket, job: Job | bytes | None) -> None:
    """Serve until the loader closes the channel.

    A forked worker is given its job. Any other gets a pickle of it, here or as a file in its Setup message.
    """
    forked = isinstance(job, Job)
    if not forked:
        prepare_process()
    channel = Channel(sock, blocking=True)
    with contextlib.suppress(EOFError):
        setup, (status_file, line_file, lock_file, *job_file) = channel.receive()
        line = forks.private(as_socket(line_file))
        lifeline.die_with(line)
        page = status.StatusPage.open(status_file)
        status.record_stacks(status_file)
        worker_lock.join(lock_file)
        if forked:
            number = setup.workers if cast(Job, job).is_head else setup.slot
            multiprocessing_compat.after_own_fork(f"torchdata_ext worker {number}", number + 1)
        try:
            if not isinstance(job, Job):
                job = job_pickling.load(job or job_file[0])
                threads.limit_native_pools()  # again, for the libraries that the job has imported
            process_names.take(process_names.HEAD if job.is_head else setup.name, job.loader)
            worker = WorkerLoop(channel, page, setup, job, forked)
        except BaseException as error:
            channel.send(m.StartFailed(ExceptionWrapper.capture(error, f"{setup.name}, while it started")))
        else:
            with contextlib.suppress(EOFError):
                worker.serve()
            with contextlib.suppress(Exception):
                worker.handler.close()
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


class WorkerLoop:
    """Takes a worker's messages in order, and hands its tasks to a handler. The process has one."""

    def __init__(
        self, channel: Channel, page: status.StatusPage, setup: m.Setup, job: Job, forked: bool
    ) -> None:
        self.name, self.page, self.buffers = setup.name, page, WorkerBuffers()
        self._connection = WorkerConnection(channel)
        self._serial, self._running, self._idle_s = 0, False, 0.0
        self._ahead_s = 0.0  # what the result that is held took to make
        page.phase = status.WORKING  # the user's code runs from here on
        if page.cancelled == status.ALL_EPOCHS:
            raise Cancelled
        on_threads = getattr(job.part, "concurrency", None) is not None
        self._sampler = StackSampler(__file__, self._position, on_threads, page.note_slow)
        page.is_sampled = self._sampler.start()
        if job.part.policy.seeds_globals:
            generators.seed_devices_too()
        self.handler: TaskHandler = job.handler(self, job.part, setup)
        if job.part.policy.seeds_globals:  # a ``torch.manual_seed`` in worker_init_fn has cancelled that
            generators.seed_devices_too()
        self._stats = WorkerStats(job, setup, forked, self._sampler)
        self._sweeper = heap.Sweeper(self._stats.memory)
        self._load = LoadGauge(reads_memory=not setup.slot) if setup.reports_costs else None
        unmeasured, works_ahead = contextlib.nullcontext(), self.handler.works_ahead
        self._around_task = self._load if self._load and not works_ahead else unmeasured
        self._around_look_ahead = self._load if self._load and works_ahead else unmeasured
        inherited_pages.freeze()

    def check(self, position: int, cancellable: bool = True) -> None:
        """Note what is being loaded, and give up if the epoch has been abandoned."""
        self.page.position = position
        if self.page.cancelled >= self._serial and cancellable:
            raise Cancelled

    def _position(self) -> int | None:
        return self.page.position if self.page.phase == status.WORKING else None

    def warn(self, topic: str, text: str) -> None:
        self._connection.send(m.Caution(topic, text))

    def dispatched(self) -> Iterator[Any]:
        return self._connection.dispatched()

    def coming(self, wake: int, seconds: float) -> Iterable[object]:
        """The messages after the present one. It waits this long for one more, or for ``wake`` to be read."""
        try:
            return self._connection.coming(wake, seconds)
        except EOFError:
            raise Cancelled from None

    def serve(self) -> None:
        self.page.phase = status.IDLE
        self._connection.send(m.Ready(self._stats.memory()))
        while True:
            started = time.perf_counter()
            message, files = self._connection.receive()
            self._idle_s += time.perf_counter() - started
            if isinstance(message, m.Task):
                if self._running and message.serial == self._serial:
                    self._work(message)
            elif isinstance(message, m.Attach):
                self.buffers.attach(message.buffer, files[0])
            elif isinstance(message, m.Forget):
                self.buffers.forget(message.buffer)
            elif isinstance(message, m.Begin):
                self._work(message)
            elif isinstance(message, m.End):
                self._end(message.release)
                if message.exits:
                    return

    def _work(self, message: m.Begin | m.Task) -> None:
        self.page.phase, self.page.position = status.WORKING, status.NOWHERE
        if self._sampler.is_asleep:
            self._sampler.wake()
        started = time.perf_counter()
        try:
            self._begin(message, started) if isinstance(message, m.Begin) else self._answer(message, started)
            answered = time.perf_counter()
            with self._around_look_ahead:
                self.handler.look_ahead()
            self._ahead_s = time.perf_counter() - answered if self.handler.works_ahead else 0.0
        except Cancelled:
            self._running = False
        except CannotResume as error:
            self._running = False
            self._connection.send(m.Diverged(str(error)))
        except BaseException as error:
            self._running = False
            self._connection.send(m.StartFailed(ExceptionWrapper.capture(error, self.name)))
        self._stats.note_work(time.perf_counter() - started, message)
        self.page.phase, self.page.position = status.IDLE, status.NOWHERE

    def _begin(self, begin: m.Begin, now: float) -> None:
        self._serial, self._running, self._idle_s = begin.serial, True, 0.0
        self._connection.begin_epoch()
        self._stats.begin(now)
        self.handler.begin(begin.epoch, begin.start)
        self._stats.note_ready(begin.looks)

    def _answer(self, task: m.Task, started: float) -> None:
        with self._around_task:
            result, files = self.handler.run(task)
        now = time.perf_counter()
        memory = self._stats.recent_memory(now)
        cost = self._load.take(memory) if self._load else None
        usage = self._stats.report_if_due(now, self.handler.meter)
        busy_s = now - started + self._ahead_s
        reply, self._idle_s = m.Reply(result, busy_s, self._idle_s, memory, usage, cost, now), 0.0
        self.page.position = status.NOWHERE
        self._connection.send(reply, files)
        close_all(files)
        self._sweeper.note(memory, now)

    def _end(self, release: bool) -> None:
        self.page.phase = status.RELEASING
        self._running, failure, before = False, None, self._stats.memory()
        try:
            self.handler.end(release)
        except BaseException as error:
            failure = ExceptionWrapper.capture(error, f"{self.name}, at the end of the epoch")
        if release:
            inherited_pages.collect()
            heap.trim()
        after = self._stats.memory()
        self._sweeper.note(after, time.perf_counter())
        report = self._stats.report(self.handler.meter, before - after)
        self.page.phase = status.IDLE
        self._connection.send(m.Ended(after, failure, report))


def take_own_files(job: Job, at_fork: open_files.Offsets) -> None:
    """In a forked worker. A stream's workers may share a file's position on purpose."""
    if job.part.policy.mends and not job.streams.exist:
        open_files.reopen(at_fork)
    open_files.shared = {} if job.part.policy.mends or job.streams.exist else at_fork
