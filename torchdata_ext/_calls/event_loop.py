"""The one event loop on which a process awaits its samples.

A client such as aiohttp's belongs to the loop on which it was first used, and a dataset keeps it from epoch
to epoch and from loader to loader. So the loop stays open for as long as any ``LoopLease`` is held. Its
thread exists only while something is to run on it. The caller's own loop, as in a notebook, is never used.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_NAME = "torchdata_ext event loop"
_MOST_HELPERS = 1024  # for ``asyncio.to_thread``, whose usual few would limit the samples in flight
_CLOSE_S = 1.0

_leases: weakref.WeakValueDictionary[int, LoopLease] = weakref.WeakValueDictionary()  # by pid
_inherited: list[EventLoop] = []  # closing one in a forked child would take the parent's sockets off its poll


class EventLoop:
    """An asyncio loop, and a thread that runs it while it has a user. Any thread may call its methods."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._users: set[object] = set()
        self._lock = threading.Lock()  # for the thread's start and end
        self._thread: threading.Thread | None = None
        self._runs = self._closing = False
        self._pid = os.getpid()
        # The user's tasks that outlast a thread. Free-threaded Python 3.14 forgets them when it ends.
        self._left: set[asyncio.Task[Any]] = set()

    def enter(self, user: object) -> None:
        """Keep the loop running until ``leave(user)``."""
        with self._lock:
            self._loop = self._loop or asyncio.new_event_loop()
            self._users.add(user)
            if not (self._runs and self._thread and self._thread.ident):  # an interrupt may precede its start
                self._thread = threading.Thread(target=self._run, args=(self._loop,), name=_NAME, daemon=True)
                self._runs = True
                self._thread.start()

    def leave(self, user: object) -> None:
        self._users.discard(user)
        if not self._users and self._runs and self._loop is not None:
            with contextlib.suppress(RuntimeError):  # it has just been closed
                self.soon(self._loop.stop)

    def soon(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Have the loop's thread call this, in a copy of the present context. It must have a user."""
        if self._loop is not None:
            self._loop.call_soon_threadsafe(callback, *arguments)

    @property
    def is_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def join(self, seconds: float | None) -> None:
        """Wait for the thread, unless the loop still has users."""
        if self._thread is not None and self._thread.ident and not (self._users or self.is_this_thread):
            self._thread.join(seconds)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        with ThreadPoolExecutor(_MOST_HELPERS, _NAME) as helpers:
            loop.set_default_executor(helpers)
            while True:
                with contextlib.suppress(SystemExit, KeyboardInterrupt):  # a task's; its awaiter gets it too
                    loop.run_forever()
                with self._lock:
                    if not self._users:
                        self._left = {
                            task for task in self._left | asyncio.all_tasks(loop) if not task.done()
                        }
                        self._runs = False
                        if self._closing:
                            loop.close()
                        return

    def close(self) -> None:
        """Cancel the tasks that the user's code has left, and close the loop."""
        if self._pid != os.getpid():
            _inherited.append(self)
        elif self._loop is not None:
            # The collector may call this on a thread that holds the lock, so another thread takes it.
            closer = threading.Thread(target=self._close, name=_NAME, daemon=True)
            closer.start()
            if not self.is_this_thread:
                closer.join(_CLOSE_S)

    def _close(self) -> None:
        self.enter(self)
        assert self._loop is not None and self._thread is not None
        self._closing = True
        try:
            asyncio.run_coroutine_threadsafe(_cancel_all(self._left), self._loop).result()
        finally:
            self.leave(self)
        self._thread.join()


async def _cancel_all(left: set[asyncio.Task[Any]]) -> None:
    tasks = (left | asyncio.all_tasks()) - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()


class LoopLease:
    """Keeps the process's ``EventLoop`` open. A loop that nothing has run on has no descriptor."""

    def __init__(self) -> None:
        self.loop = EventLoop()
        weakref.finalize(self, self.loop.close).atexit = False  # type: ignore[misc]

    @classmethod
    def take(cls) -> LoopLease:
        return _leases.get(os.getpid()) or _leases.setdefault(os.getpid(), cls())
