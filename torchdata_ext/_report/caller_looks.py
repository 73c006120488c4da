"""What the thread that takes a loader's batches notes for the report, after a few of them."""

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchdata_ext._compat import frames
from torchdata_ext._objects.digest import glance
from torchdata_ext._objects.places import Named
from torchdata_ext._report import code_lines
from torchdata_ext._report.clues import Level
from torchdata_ext._report.growth_looks import GrowthLooks
from torchdata_ext._report.stats import Counters
from torchdata_ext._system import resources
from torchdata_ext._transport import buffers

_DIGESTED_EPOCHS = 3
_MOST_DIGESTS = 66
_LONGEST_GAP = 64  # batches
_READ_EVERY_S = 0.02
_MOST_LEVELS = 32
_DETAILED_EPOCHS = 4


def begin(history: list[Counters], is_resumed: bool) -> None:
    """For the epoch that has just been added."""
    clues = history[-1].clues
    clues.is_resumed = is_resumed
    for last in history[-2:-1]:
        clues.ordinal = last.clues.ordinal + 1
        clues.looks, clues.read_at = last.clues.looks, last.clues.read_at
    for old in history[-_DETAILED_EPOCHS - 1 : -_DETAILED_EPOCHS]:
        old.forget_details()


def note_batch(counters: Counters, batch: Any, roots: Callable[[], Iterable[Named]]) -> None:
    """``roots`` gives the dataset's objects, if it is loaded in this process."""
    clues, count = counters.clues, counters.batches
    wanted = min(_MOST_DIGESTS, max(counters.workers, 1) + 2) if clues.ordinal < _DIGESTED_EPOCHS else 0
    if count <= wanted:
        with contextlib.suppress(Exception):
            clues.first_batches += (glance(batch),)
    clues.note_at = count + 1 + (0 if count < wanted else min(_LONGEST_GAP, count // 4))
    if count > 1:  # the first step makes the optimizer's state
        note_level(counters, roots)


def note_level(counters: Counters, roots: Callable[[], Iterable[Named]], at_end: bool = False) -> None:
    clues = counters.clues
    if time.monotonic() < clues.read_at + _READ_EVERY_S and not (at_end and clues.levels):
        return
    pages = resources.read_at_once("self/statm").split()
    own = (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages and int(pages[2]) else 0
    level = Level(counters.batches, own, buffers.lent_bytes())
    clues.levels = (*clues.levels[:: 1 + (len(clues.levels) >= _MOST_LEVELS)], level)
    if clues.looks is None:
        clues.looks = GrowthLooks(level.total)
    elif clues.looks.has_fallen(level.total):
        clues.looks.start_from(level.total)
    elif clues.looks.is_due(level.total, at_end):
        clues.looks.look(level.total, [*roots(), *_variables()])
    clues.read_at = time.monotonic()


def _variables() -> Iterator[Named]:
    """Those of the user's functions and modules that are on the stack."""
    for _, function, frame in frames.callers():
        if code_lines.is_users(frame.f_code, frame.f_globals):
            file, is_module = os.path.basename(frame.f_code.co_filename), function == "<module>"
            own = {} if is_module else frames.variables(frame)
            for where, variables in ((f"{function}() in {file}", own), (file, frame.f_globals.copy())):
                for name, value in variables.items():
                    if not name.startswith(("__", "@")):
                        yield Named(f"{name} (a variable of {where})", value)
