"""What the report learns of loading without workers: where its time goes, and what is stuck."""

import threading
import time
import weakref
from collections.abc import Sequence
from types import FrameType

from torchdata_ext._calls import threads
from torchdata_ext._compat import frames
from torchdata_ext._report import code_lines, decoder_use
from torchdata_ext._report.clues import Stuck
from torchdata_ext._report.stack_sampler import Profile, StackSampler, loading_stack
from torchdata_ext._report.stats import Counters, Usage
from torchdata_ext._samples.meter import Reading
from torchdata_ext._state.failures import describe_item
from torchdata_ext._system.usage import ProcessCounters

_SAMPLED_FROM_S = 0.1  # of waiting, if that is a twentieth of the epoch
_SAMPLED_FROM_SHARE = 0.05
_STUCK_S = 1.5
_STOP_S = 1.0
_LOOPS = "torchdata_ext._samples.", "torchdata_ext._pipes."


class InlineWatch:
    """One epoch's. It starts a thread only once the step has had to wait."""

    def __init__(self, counters: Counters, base: str, on_threads: bool) -> None:
        """The file ``base`` calls the user's code."""
        self._counters, self._base, self._on_threads = counters, base, on_threads
        self._thread, self._decoders = threading.get_ident(), decoder_use.tally.now
        self._sampler: StackSampler | None = None
        self._check_at_s = _SAMPLED_FROM_S
        method = weakref.WeakMethod(self._stuck_now)
        counters.clues.stuck_now = lambda: (read := method()) and read()

    def usage(self, reading: Reading, cpu_s: float) -> Usage:
        return Usage(
            reading,
            self._counters.wait_seconds,
            counters=ProcessCounters(cpu_s),
            profile=self._sampler.profile if self._sampler else Profile(),
            decoders=decoder_use.tally.now.plus(self._decoders, -1),
        )

    def before_batch(self) -> None:
        self._thread, sampler, counters = threading.get_ident(), self._sampler, self._counters
        if sampler is not None:
            sampler.before_batch()
        elif counters.wait_seconds > self._check_at_s:
            self._check_at_s = counters.wait_seconds + _SAMPLED_FROM_S
            if counters.wait_seconds > _SAMPLED_FROM_SHARE * counters.seconds:
                self._sampler = StackSampler(self._base, lambda: counters.waiting_since, self._on_threads)
                weakref.finalize(self, self._sampler.stop).atexit = False  # type: ignore[misc]
                self._sampler.start()

    def after_batch(self) -> None:
        if self._sampler is not None:
            self._sampler.after_batch()

    def stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop(_STOP_S)

    def note_interrupt(self, error: BaseException) -> None:
        if self._waited_s() >= _STUCK_S:
            raised_in = frames.raised_in(error)
            stack = [(frame.f_code, line, frame.f_globals) for frame, line in raised_in]
            found = self._stuck(
                [frame for frame, _ in raised_in], (self._on_threads and self._stack()) or stack
            )
            self._counters.clues.note_stuck(found)

    def _stuck_now(self) -> Stuck | None:
        return (
            self._stuck(frames.running(self._thread), self._stack()) if self._waited_s() >= _STUCK_S else None
        )

    def _waited_s(self) -> float:
        since = self._counters.waiting_since
        return 0.0 if since is None else time.perf_counter() - since

    def _stack(self) -> Sequence[frames.RawFrame]:
        return loading_stack(self._thread, self._base, threads.idents() if self._on_threads else ())

    def _stuck(self, running: list[FrameType], stack: Sequence[frames.RawFrame]) -> Stuck:
        """Noting each item would slow the loop of samples, so it is read from that loop's variable."""
        ours = (frame for frame in running if frame.f_globals.get("__name__", "").startswith(_LOOPS))
        items = (found["item"] for found in map(frames.variables, ours) if "item" in found)
        batches = self._counters.batches
        doing = next((f"loading item {describe_item(item)}" for item in items), f"making batch {batches}")
        lines = code_lines.lines_in(code_lines.as_text(stack))
        return Stuck("The training process", doing, self._waited_s(), lines, batches)
