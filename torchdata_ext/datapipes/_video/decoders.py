"""The open decoders of a process: one limit for all datasets, and each decoder lent to one thread at a time.

A dataset has at most its own ``max_open`` decoders, and the process at most the largest ``max_open`` among
the datasets that have one. Room is made by closing the decoder that has been idle longest, whichever dataset
it belongs to. If all are lent, a thread waits for one. It holds none meanwhile, so that wait ends.

A video's decoder is moved to wherever the next item is. If an item follows on from a place that a decoder has
just been taken from, the video is being read forwards in several places, and each gets a decoder of its own.

The lock guards only the book-keeping. A new ``VideoReader`` opens its file at its first read, so opening
and decoding run outside the lock.

A forked child shares its parent's file offsets, so it never reads through an inherited decoder. It closes the
idle ones when it first borrows one, and never touches those that another thread was using at the fork.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._report import decoder_use
from torchdata_ext.datapipes._video.reader import VideoReader

_changed = threading.Condition()
_active: weakref.WeakSet[Decoders] = weakref.WeakSet()  # those that have a decoder, idle or lent
_clock = itertools.count()
_inherited: list[VideoReader] = []
_abandoned: list[VideoReader | None] = []


class _Idle(NamedTuple):
    since: int
    video: int
    item: int  # the last that it has read
    reader: VideoReader


class _Loan:
    """One thread's place within the limit, and the decoder in it."""

    def __init__(self, item: int, keep: bool) -> None:
        self.item = item
        self.keep = keep  # whether the decoder stays open afterwards
        self.reader: VideoReader | None = None


class Decoders(NotUserData):
    """One ``VideoFrames``'s part of the process's decoders. They are closed when it is collected."""

    def __init__(
        self, open_video: Callable[[int], VideoReader], max_open: int, has_several: bool = True
    ) -> None:
        """``has_several`` says that a video gives several samples as a rule, so that their order matters."""
        self._open_video, self._has_several = open_video, has_several
        self._max_open = max_open
        self._idle: list[_Idle] = []  # the oldest first
        self._lent: dict[int, _Loan] = {}  # by thread
        self._left: deque[int] = deque(maxlen=max_open)  # the items that decoders were last moved away from
        # The images that the next clip shares with the last one, by (video, frame), to save a seek back.
        # They go with the last decoder, so that their memory is within the limit too.
        self.overlap: dict[tuple[int, int], NDArray[np.uint8]] = {}
        weakref.finalize(self, _close, self._idle)

    @contextlib.contextmanager
    def borrow(self, video: int, item: int, frame: int, *, keep: bool) -> Iterator[VideoReader]:
        """Lend this thread a decoder of the video, if possible one that has stopped just before the frame."""
        loan = _Loan(item, keep)
        evicted: list[_Idle] = []
        try:
            with _changed:
                while _inherited:
                    _inherited.pop().close()
                self._lent.pop(threading.get_ident(), None)  # left over if Ctrl-C interrupted its return
                while not (self._reuse(loan, video, frame) or self._make_room(evicted)):
                    _changed.wait()
                self._lent[threading.get_ident()] = loan
                _active.add(self)
                if keep and self._has_several:
                    decoder_use.tally.note_read(loan.reader is None, self._max_open)
            _close(evicted)
            if loan.reader is None:
                loan.reader = self._open_video(video)
            yield loan.reader
        finally:
            self._take_back(loan, video)

    def _reuse(self, loan: _Loan, video: int, frame: int) -> bool:
        found = [idle for idle in self._idle if idle.video == video]
        if not found:
            return False
        best = max(found, key=lambda idle: (idle.reader.position <= frame, idle.reader.position))
        best = next((idle for idle in found if idle.item == loan.item - 1), best)
        if best.item != loan.item - 1:
            if loan.item - 1 in self._left and len(found) < self._max_open:
                return False
            self._left.append(best.item)
        self._idle.remove(best)
        loan.reader = best.reader
        return True

    def _make_room(self, evicted: list[_Idle]) -> bool:
        """Take out the idle decoders that must be closed before another opens. False if there are too few."""
        while True:
            owners = [self] if self._count() >= self._max_open else list({self, *_active})
            if sum(owner._count() for owner in owners) < max(owner._max_open for owner in owners):
                return True
            owners = [owner for owner in owners if owner._idle]
            if not owners:
                _close(evicted)  # any that were taken out so far must not stay open during the wait
                return False
            oldest = min(owners, key=lambda owner: owner._idle[0].since)
            evicted.append(oldest._idle.pop(0))
            oldest._retire_if_empty()

    def _take_back(self, loan: _Loan, video: int) -> None:
        if loan.reader is not None and not loan.keep:
            loan.reader.close()
        with _changed:
            self._lent.pop(threading.get_ident(), None)
            if loan.reader is not None and loan.keep:
                self._idle.append(_Idle(next(_clock), video, loan.item, loan.reader))
            elif loan.reader is not None:
                loan.reader.close()  # in case close() was called just now; closing twice costs nothing
            self._retire_if_empty()
            _changed.notify_all()

    def _count(self) -> int:
        return len(self._idle) + len(self._lent)

    def _retire_if_empty(self) -> None:
        if not self._count():
            _active.discard(self)
            self.overlap = {}

    def close(self) -> None:
        """Close the idle decoders now, and the lent ones when they come back."""
        with _changed:
            for loan in self._lent.values():
                loan.keep = False
            _close(self._idle)
            self._retire_if_empty()
            _changed.notify_all()

    def _disown(self) -> None:
        _inherited.extend(idle.reader for idle in self._idle)
        _abandoned.extend(loan.reader for loan in self._lent.values())
        self._idle.clear()
        self._lent.clear()
        self.overlap = {}


def _close(decoders: list[_Idle]) -> None:
    while decoders:
        decoders.pop().reader.close()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    for decoders in list(_active):
        decoders._disown()
    _active.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
