"""A thread that reads an iterator ahead of one consumer, up to a number of bytes.

The thread alone touches the iterator, from ``iter`` to ``close``. It starts on an item only while the queue
holds less than the limit, so the overshoot is one item. With a limit of 0 it works in lockstep: it reads an
item only while the consumer waits for that item.

Code in the thread that must not run beside the consumer's, because it swaps the global random generators,
asks for a ``turn()``. The consumer grants one when it next comes for an item.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from torchdata_ext._compat import worker_info

END = object()
_JOIN_TIMEOUT_S = 1.0
_SIGNAL_CHECK_S = 0.25  # Python misses a signal that comes just before it blocks, until it next wakes

_thread = threading.local()
_running: weakref.WeakSet[ReadAhead] = weakref.WeakSet()
# The last key is "start" while the garbage collector runs. The gc callback that moves it there is a built-in
# method, because a callback written in Python would swallow Ctrl-C.
_gc_phases: OrderedDict[str, None] = OrderedDict.fromkeys(("start", "stop"))
_note_gc_phase: Callable[..., None] = _gc_phases.move_to_end


class _Stopped(BaseException):
    """Unwinds a thread that waits for a turn which will not come."""


class ReadAhead:
    """The thread and queue of one ``bounded_prefetch`` iteration, in lockstep until ``allow`` is called."""

    # A generator may be closed after Python has emptied the modules, when no global name can be used.
    _exiting = staticmethod(sys.is_finalizing)

    def __init__(self, source: Iterable[Any], measure: Callable[[Any], int]) -> None:
        self.held = 0
        self.stopped = False
        self._limit = 0
        self._queue: deque[tuple[Any, int]] = deque()
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._finished = False
        self._consumer_waits = self._wants_turn = self._has_turn = False
        self._outer: ReadAhead | None = getattr(_thread, "reader", None)  # set when prefetches are nested
        self._pid = os.getpid()
        self._worker = threading.Thread(
            target=self._run,
            args=(source, measure, get_worker_info()),
            name="torchdata_ext prefetch",
            daemon=True,
        )
        if _note_gc_phase not in gc.callbacks:
            gc.callbacks.append(_note_gc_phase)
        _running.add(self)
        self._worker.start()

    # ---- the consumer's side

    def allow(self, limit: int) -> None:
        with self._changed:
            self._limit = limit
            self._changed.notify_all()

    def take(self) -> Any:
        """Return the next item, or ``END``. An error of the source is raised after the items before it."""
        if self._pid != os.getpid():
            raise RuntimeError("This iterator's thread stayed behind in a fork. Call iter() in this process.")
        with self._changed:
            self._consumer_waits = True
            try:
                granted = self._wants_turn
                if granted or not self._queue:
                    self._changed.notify_all()
                while not self.stopped and (
                    self._has_turn or (granted and self._wants_turn) or not (self._queue or self._finished)
                ):
                    self._changed.wait(_SIGNAL_CHECK_S)
                    granted &= self._consumer_waits
            finally:
                self._consumer_waits = False
            if self._queue:
                item, size = self._queue.popleft()
                self.held -= size
                self._changed.notify_all()
                return item
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # its traceback refers to this object, which would make a cycle
        return END

    @property
    def running(self) -> bool:
        return self._worker.is_alive()

    def stop(self, wait_s: float | None = None) -> None:
        """Empty the queue, and wait for the thread, which first finishes the item that it is reading.

        A call from the garbage collector waits only briefly, because the collector can interrupt any thread,
        and that thread may hold a lock that is needed to finish the item.
        """
        if self._exiting() or self._pid != os.getpid():  # the thread is gone and may have held the lock
            self._queue.clear()
            return
        with self._changed:
            self.stopped, self.held, self._error = True, 0, None
            self._queue.clear()
            self._changed.notify_all()
        if wait_s is None and list(_gc_phases)[-1] == "start":
            wait_s = _JOIN_TIMEOUT_S
        if self._worker is not threading.current_thread():
            self._worker.join(wait_s)

    # ---- the thread's side

    def _run(self, source: Iterable[Any], measure: Callable[[Any], int], info: object) -> None:
        _thread.reader = self
        worker_info.set_for_this_thread(info)
        items, error = None, None
        try:
            try:
                while self._await_room():
                    items = iter(source) if items is None else items
                    if (item := next(items, END)) is END:
                        break
                    self._put(item, measure(item))
                    del item
            finally:
                if isinstance(items, types.GeneratorType):
                    items.close()
        except BaseException as raised:
            error = raised
        with self._changed:
            self._finished = True
            self._error = None if self.stopped else error
            self._changed.notify_all()
        del error

    def _await_room(self) -> bool:
        with self._changed:
            while not (self.stopped or self.held < self._limit or (self._consumer_waits and not self._queue)):
                self._changed.wait()
            return not self.stopped

    def _put(self, item: Any, size: int) -> None:
        with self._changed:
            if not self.stopped:
                self._queue.append((item, size))
                self.held += size
                self._changed.notify_all()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self._has_turn:
            yield
            return
        with self._changed:
            self._wants_turn = True
            while not (self.stopped or self._consumer_waits):
                self._changed.wait()
            self._wants_turn, self._has_turn = False, not self.stopped
        if not self._has_turn:
            raise _Stopped
        try:
            with contextlib.nullcontext() if self._outer is None else self._outer._turn():
                yield
        finally:
            with self._changed:
                self._has_turn = False
                if self._queue:  # one turn for each take(), unless the consumer has to wait anyway
                    self._consumer_waits = False
                self._changed.notify_all()


def turn() -> contextlib.AbstractContextManager[None]:
    """In a ``ReadAhead``'s thread, keep its consumer waiting. In any other thread, do nothing."""
    reader = getattr(_thread, "reader", None)
    return contextlib.nullcontext() if reader is None else reader._turn()


@atexit.register
def _stop_all() -> None:
    """Stop the threads, because one that is inside torch when the interpreter ends aborts the process."""
    for reader in list(_running):
        reader.stop(_JOIN_TIMEOUT_S)


os.register_at_fork(after_in_child=lambda: vars(_thread).clear())
