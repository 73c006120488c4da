"""Samples the stack of the thread that loads, from a thread of its own. It uses no signal and no hook.

A thread that wants the GIL gets it at once where the other gives it up, but only after the switch interval
where the other computes in Python. Samples would then land on the next call of NumPy, and not on the loop
before it. So the interval is shortened while no other thread competes, where it has no other effect.
In the training process only the thread that loads shortens it, for one batch, so that no step runs under it.
"""

import _thread
import contextlib
import functools
import os
import queue
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torchdata_ext._calls import threads
from torchdata_ext._compat import frames
from torchdata_ext._report import code_lines
from torchdata_ext._report.code_lines import Spot
from torchdata_ext._system import signals
from torchdata_ext._system.activity import WatchedThread

_CPU_SHARE = 0.005
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.1
_CALLER_PAUSE_S = 0.03  # in the training process, where the step also waits while the GIL changes hands
_ENOUGH_SAMPLES = 200  # after so many, the pause grows
_SLEEP_AFTER_S = 0.25  # without any loading
_SLOW_S = 0.5  # on one item
_SHORT_SWITCH_US = 103  # no program sets this one itself
_MOST_SPOTS = 256
_DRAWS = random.Random(0)

_samplers: set[int] = set()  # the kernel's numbers of their threads
_usual_switch_us = round(sys.getswitchinterval() * 1e6)


class Profile(NamedTuple):
    """Seconds of loading, as its samples divide them."""

    samples: int = 0
    seconds: float = 0.0
    spots: Mapping[Spot, float] = {}
    storage_s: float = 0.0
    helped_s: float = 0.0  # another thread or a child was computing, or in line for a core
    running_s: float = 0.0  # that, or the thread itself was, in a process that has such helpers

    def plus(self, other: "Profile") -> "Profile":
        if not (self.samples and other.samples):
            return self if self.samples else other
        spots = Counter(self.spots) + Counter(other.spots)
        sums = (mine + theirs for mine, theirs in zip(self[3:], other[3:], strict=True))
        return Profile(self.samples + other.samples, self.seconds + other.seconds, dict(spots), *sums)


def _shorten_switches(wanted: bool) -> None:
    global _usual_switch_us
    now_us = round(sys.getswitchinterval() * 1e6)
    if wanted and now_us > _SHORT_SWITCH_US:
        _usual_switch_us = now_us
        sys.setswitchinterval((_SHORT_SWITCH_US + 0.5) / 1e6)  # it rounds down to microseconds
    elif not wanted and now_us == _SHORT_SWITCH_US:
        sys.setswitchinterval((_usual_switch_us + 0.5) / 1e6)


os.register_at_fork(after_in_child=_samplers.clear)
os.register_at_fork(after_in_child=functools.partial(_shorten_switches, False))


class StackSampler:
    """Watches the thread that makes it. It sleeps while nothing loads, until that thread calls ``wake``."""

    def __init__(
        self,
        base: str,
        position: Callable[[], object],
        on_threads: bool,
        on_slow: Callable[[object, str], None] | None = None,
    ) -> None:
        """The file ``base`` calls the user's code. ``position`` gives what is loading, or None if nothing is.

        A worker gives ``on_slow``, which gets the position and the stack of an item that takes long.
        """
        self._base, self._position, self._on_threads, self._on_slow = base, position, on_threads, on_slow
        self._in_worker = on_slow is not None
        self._ident, self._watched = threading.get_ident(), WatchedThread(with_children=self._in_worker)
        self._goes_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._cost_s = 0.0  # of a sample
        self._own_id: int | None = None
        self._is_alone = False  # at the last sample, no other thread computed
        self.is_asleep, self.profile = False, Profile()

    def start(self) -> bool:
        """Say whether it has."""
        with contextlib.suppress(RuntimeError):  # the system has refused it
            # A ``Thread`` would be waited for, and would get the user's tracer and profiler.
            self._own_id = _thread.start_new_thread(self._run, ())
        return self._own_id is not None

    def wake(self) -> None:
        self.is_asleep = False
        self._goes_on.put(True)

    def before_batch(self) -> None:
        """This and ``after_batch`` are for the training process."""
        if self.is_asleep:
            self.wake()
        if self._is_alone:
            _shorten_switches(True)

    def after_batch(self) -> None:
        _shorten_switches(False)

    def take(self) -> Profile:
        profile, self.profile = self.profile, Profile()
        return profile

    def stop(self, wait_s: float = 0.0) -> None:
        self._goes_on.put(False)
        own, self._own_id = self._own_id, None
        if wait_s and own not in (None, threading.get_ident()):
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=wait_s)

    def _run(self) -> None:
        signals.leave_to_other_threads()
        _samplers.add(own := threading.get_native_id())
        try:
            with contextlib.suppress(AttributeError, OSError):  # or it would run only when the worker blocks
                if os.sched_getscheduler(0) == os.SCHED_BATCH:
                    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            while self._sample_while_loading() and self._sleep():
                pass
        finally:
            _shorten_switches(False)
            _samplers.discard(own)
            self._ended.put(None)

    def _sleep(self) -> bool:
        _shorten_switches(False)
        self.is_asleep = True
        return self._position() is not None or self._goes_on.get()

    def _sample_while_loading(self) -> bool:
        """Return False if it has been stopped."""
        latest = None
        before = loaded_at = moved_at = time.perf_counter()
        while before - loaded_at < _SLEEP_AFTER_S:
            cpu_before = time.thread_time()
            with contextlib.suppress(queue.Empty):  # at random, so as not to keep step with a batch
                if not self._goes_on.get(timeout=self._pause_s() * (0.5 + _DRAWS.random())):
                    return False
            now, position = time.perf_counter(), self._position()
            if position != latest:
                latest, moved_at = position, now
            if position is not None:
                loaded_at = now
                with contextlib.suppress(Exception):  # no report is worth a message in the user's job
                    self._sample(now - before, position if now - moved_at > _SLOW_S else None)
            before = now
            self._cost_s += (time.thread_time() - cpu_before - self._cost_s) / 8
        return True

    def _pause_s(self) -> float:
        slower = min(_LONGEST_PAUSE_S, _SHORTEST_PAUSE_S * self.profile.samples / _ENOUGH_SAMPLES)
        shortest = _SHORTEST_PAUSE_S if self._in_worker else _CALLER_PAUSE_S
        return max(shortest, slower, self._cost_s / _CPU_SHARE)

    def _sample(self, seconds: float, slow_position: object) -> None:
        """One sample stands for all the time since the last, since a call may have held the GIL for long."""
        stack = self._stack(is_slow=slow_position is not None)
        if slow_position is not None and self._on_slow is not None:
            self._on_slow(slow_position, code_lines.as_text(stack))
        spot = code_lines.spot_of(stack)
        now = self._watched.activity(seconds, _samplers.copy())
        self._is_alone = not (self._on_threads or now.helper_runs)
        if self._in_worker or not self._is_alone:
            _shorten_switches(self._is_alone)
        if self._on_threads and spot is None:  # that thread had no sample to load
            return
        old = self.profile
        spots = dict(old.spots)
        if spot is not None and (spot in spots or len(spots) < _MOST_SPOTS):
            spots[spot] = spots.get(spot, 0.0) + seconds
        shares = now.on_storage, now.helper_runs, now.runs
        sums = (total + seconds * share for total, share in zip(old[3:], shares, strict=True))
        new = Profile(old.samples + 1, old.seconds + seconds, spots, *sums)
        if self.profile is old:  # or it has been taken meanwhile
            self.profile = new

    def _stack(self, is_slow: bool) -> Sequence[frames.RawFrame]:
        """Under ``concurrency``, that of any sample's thread, or for a slow item of the first that loads."""
        pool = threads.idents() if self._on_threads else []
        if pool and not is_slow:
            return code_lines.above(frames.stack_of(_DRAWS.choice(pool)), threads.__file__) or ()
        return loading_stack(self._ident, self._base, pool)


def loading_stack(thread: int, base: str, pool: Sequence[int]) -> Sequence[frames.RawFrame]:
    """That of the first of the pool's threads that has a sample, or else the thread's own."""
    busy = filter(None, (code_lines.above(frames.stack_of(one), threads.__file__) for one in pool))
    return next(busy, None) or code_lines.above(frames.stack_of(thread), base) or ()
