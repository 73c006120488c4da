"""Runs up to a number of jobs at once, in the order in which they were started.

A job is a coroutine, so that it is written once for both ways of running. On an event loop it is a task. On
a thread it is run to its end in one step, since ``call`` and ``resolve`` then block instead of suspending.

The thread that starts a job, its owner, takes its result. It waits without a lock, so Ctrl-C cannot leave
one held, and ``stop`` may be called from anywhere, also by the garbage collector.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import contextvars
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from queue import Empty, SimpleQueue
from typing import Any

from torchdata_ext._calls.event_loop import LoopLease
from torchdata_ext._calls.threads import Threads
from torchdata_ext._compat.thread_modes import ThreadModes

AsyncJob = Callable[[], Coroutine[Any, Any, Any]]

NAP_S = 0.25  # the longest sleep, since a signal that another thread has caught does not wake the owner
_EXIT_S = 1.0

_pools: weakref.WeakSet[CallPool] = weakref.WeakSet()
_pool: contextvars.ContextVar[CallPool | None] = contextvars.ContextVar("torchdata_ext pool", default=None)


class Call:
    """One job and, once it is done, what it has returned or raised."""

    __slots__ = "_outcome", "context", "done", "job", "modes", "wake"

    def __init__(self, job: AsyncJob) -> None:
        self.job: AsyncJob | None = job
        self.context, self.done = contextvars.copy_context(), False
        self.modes = ThreadModes.of_this_thread()
        self.wake: Callable[[], object] | None = None  # for whoever waits for it
        self._outcome: list[tuple[Any, BaseException | None]] = []

    def drop(self) -> None:
        """Do not run it, if it has not begun."""
        self.job = None

    def finish(self, result: Any, error: BaseException | None = None) -> None:
        self._outcome.append((result, error))
        self.done = True

    def take(self) -> Any:
        """Frames in an error's traceback hold this object, so it gives its outcome away."""
        result, error = self._outcome.pop()
        try:
            if error is not None:
                raise error
        finally:
            del error
        return result


class Sleeper:
    """Lets the thread that owns it sleep until another wakes it."""

    def __init__(self) -> None:
        self._news: SimpleQueue[None] = SimpleQueue()

    def wake(self) -> None:
        self._news.put(None)

    def nap(self, seconds: float = NAP_S) -> None:
        with contextlib.suppress(Empty):
            self._news.get(timeout=min(seconds, NAP_S))


def running_pool() -> CallPool | None:
    """The pool whose job this code runs in, if any."""
    return _pool.get()


class Caller:
    """How a job calls the user's code. This one does so at once, so that the job never suspends."""

    stopped = False
    # To be held around sums that jobs add to.
    tally: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result of a function that may block."""
        return function(*arguments)

    async def resolve(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """The result of the user's coroutine. Without a pool nothing awaits it, as under torch."""
        return coroutine


def run_at_once(job: Coroutine[Any, Any, Any]) -> Any:
    """The result of a job that never suspends."""
    try:
        job.send(None)
    except StopIteration as finished:
        return finished.value


class CallPool(Caller):
    """The threads or tasks of one epoch, in one process."""

    def __init__(self, limit: int, on_loop: bool) -> None:
        self.on_loop, self.stopped, self.cpu_s = on_loop, False, 0.0
        self.tally = threading.Lock()
        self._free_places, self._pid = limit, os.getpid()  # on the loop
        self._threads = Threads(limit)
        self._lease: LoopLease | None = LoopLease.take()
        self._loop, self._has_entered = self._lease.loop, False
        self._waiting: deque[Call] = deque()  # for their turn on the loop
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: set[Call] = set()
        self._task_ends = Sleeper()
        _pools.add(self)

    # ---- the owner's side

    def start(self, jobs: Iterable[AsyncJob]) -> deque[Call]:
        self._check()
        calls = deque(map(Call, jobs))
        if self.on_loop:
            self._enter_loop()
            self._waiting.extend(calls)
            self._loop.soon(self._start_tasks)
        else:
            for call in calls:
                self._submit(call)
        return calls

    def _submit(self, call: Call) -> None:
        self._threads.submit(functools.partial(call.context.run, self._run_on_thread, call))

    def result(self, call: Call, sleep: Callable[[], None], wake: Callable[[], object]) -> Any:
        """Call ``sleep`` until the job is done. It must return at ``wake``, and after ``NAP_S`` at most."""
        call.wake = wake
        while not call.done:
            self._check()
            sleep()
        return call.take()

    def _check(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError(
                "This iterator's threads stayed behind in a fork. Call iter() in this process."
            )
        if self.stopped:
            raise RuntimeError("This epoch was ended early. Call iter(loader) for a new one.")

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def stop(self) -> None:
        """Begin no more jobs, and cancel the coroutines. A call on a thread cannot be cancelled."""
        self.stopped = True
        if self._lease is None or self._pid != os.getpid():  # the lease goes last, after all else is done
            return
        self._waiting.clear()
        self._threads.stop()
        if self._has_entered:
            with contextlib.suppress(
                RuntimeError
            ):  # another thread has stopped it too, and the loop is closed
                self._loop.soon(self._cancel_tasks)
            self._loop.leave(self)
        self._lease = None

    def join(self, seconds: float | None) -> bool:
        """After ``stop``, wait for the threads and tasks. Say whether the jobs have all ended."""
        if self._pid != os.getpid():
            return True
        deadline = None if seconds is None else time.monotonic() + seconds

        def left_s() -> float:
            return threading.TIMEOUT_MAX if deadline is None else max(0.0, deadline - time.monotonic())

        self._threads.join(deadline)
        while self._tasks and left_s():
            self._task_ends.nap(left_s())
        self._loop.join(left_s())
        return not self.busy

    # ---- for jobs

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """It runs on a thread."""
        if not self.on_loop:
            return function(*arguments)
        call, done = Call(functools.partial(super().call, function, *arguments)), asyncio.Event()
        call.wake = functools.partial(self._wake_on_loop, done)
        self._submit(call)
        await done.wait()
        return call.take()

    async def resolve(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """It runs on the loop."""
        return await coroutine if self.on_loop else self.wait_for(coroutine)

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """As ``resolve``, for a function that runs on a thread."""
        call, done = Call(lambda: coroutine), threading.Event()
        try:
            if self._loop.is_this_thread:
                raise RuntimeError("A coroutine cannot be awaited here without threads. Pass concurrency.")
            if self.stopped:
                raise asyncio.CancelledError
            self._loop.enter(call)
            self._enter_loop()
            self._loop.soon(self._start_task, call, done.set)
            done.wait()
        finally:
            self._loop.leave(call)
            coroutine.close()  # so that one which never began causes no warning
        if not call.done:
            raise asyncio.CancelledError
        return call.take()

    # ---- on the threads

    def _run_on_thread(self, call: Call) -> None:
        started = time.thread_time()
        run_at_once(self._run(call))
        del call  # as in ``_run``
        with self.tally:
            self.cpu_s += time.thread_time() - started

    def _wake_on_loop(self, done: asyncio.Event) -> None:
        with contextlib.suppress(RuntimeError):  # the loop was closed meanwhile
            if not self.stopped:
                self._loop.soon(done.set)

    async def _run(self, call: Call) -> None:
        job, call.job = call.job, None
        self._running.add(call)
        try:
            if job is not None and not self.stopped:
                _pool.set(self)
                call.finish(await call.modes.around(job()))
        except BaseException as error:
            if not self.stopped:
                call.finish(None, error)
        self._running.discard(call)
        if call.wake is not None:
            call.wake()
        del call  # an error's traceback leads to this frame, and nobody may take that error out of the call

    # ---- on the loop

    def _enter_loop(self) -> None:
        if not self._has_entered:
            self._has_entered = True
            self._loop.enter(self)
            if self.stopped:  # meanwhile, on another thread
                self._loop.leave(self)

    def _start_tasks(self) -> None:
        with contextlib.suppress(IndexError):
            while self._free_places and not self.stopped:
                call = self._waiting.popleft()
                self._free_places -= 1
                call.context.run(self._start_task, call, self._free_place)

    def _free_place(self) -> None:
        self._free_places += 1
        self._start_tasks()

    def _start_task(self, call: Call, then: Callable[[], None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            if not (call.done or self.stopped):  # the user's code has cancelled it before it began
                call.finish(None, asyncio.CancelledError())
            self._loop.leave(task)
            self._tasks.discard(task)
            then()
            if self.stopped:
                self._task_ends.wake()

        task = asyncio.get_running_loop().create_task(self._run(call))
        self._loop.enter(task)
        self._tasks.add(task)
        task.add_done_callback(finished)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()


@atexit.register
def _stop_all() -> None:
    """Stop the threads, because one that is inside torch when the interpreter ends aborts the process."""
    pools, deadline = list(_pools), time.monotonic() + _EXIT_S
    for pool in pools:
        pool.stop()
    for pool in pools:
        pool.join(max(0.0, deadline - time.monotonic()))
