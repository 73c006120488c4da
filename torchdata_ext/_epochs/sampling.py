"""One epoch of a torch sampler.

It is read in the consumer's thread, a fixed number of batches ahead, as torch reads it. So it draws from
the caller's generators as it does there, and timing decides nothing.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.feeds import Supply
from torchdata_ext._transport import items

_END: Any = object()


class Reach(NamedTuple):
    """How many batches ahead to read."""

    usual: int
    last: int  # torch's: a sampler may draw when it ends, and must end only where it would under torch


class Sampling:
    def __init__(self, sampler: Iterable[Any], whole: bool, boxed: bool, reach: Reach, draws: Any) -> None:
        self.supply = Supply()
        self.done = 0  # the batches before this one have been handed over
        self.also_done: set[int] = set()  # and these, out of order
        self.first: int | None = None  # a fingerprint of the first batch's indices
        self._sampler, self._whole, self._boxed, self._reach, self._draws = (
            sampler,
            whole,
            boxed,
            reach,
            draws,
        )
        self._entries: Iterator[Any] | None = None
        self._read = 0
        self._empty: set[int] = set()
        self._length = float("inf")
        with contextlib.suppress(TypeError, NotImplementedError):
            self._length = len(sampler)  # type: ignore[arg-type]

    def open(self) -> None:
        with self._draws:
            self._entries = iter(self._sampler)

    def pass_over(self, done: int, also_done: Iterable[int]) -> None:
        self.done, self.also_done = done, set(also_done)
        with self._draws:
            while self._read < done and self._next() is not _END:
                pass

    def read_ahead(self, coming: int = 0) -> None:
        taken = self.done + len(self.also_done) + coming
        if self._entries is None or not self._wanted(taken):
            return
        with self._draws:
            while self._entries is not None and self._wanted(taken):
                try:
                    group = self._group()
                except Exception as error:
                    group = error
                if not isinstance(group, m.Group):
                    self._entries = None
                self.supply.groups.append(group)

    def _wanted(self, taken: int) -> bool:
        return self._read < taken + (self._reach.usual if self._read + 1 < self._length else self._reach.last)

    def _next(self) -> Any:
        assert self._entries is not None
        entry = next(self._entries, _END)
        if entry is not _END:
            if not self._read:
                self.first = _fingerprint(entry)
            self._read += 1
        return entry

    def _group(self) -> m.Group | m.Exhausted | Exception:
        number, entry = self._read, self._next()
        if entry is _END:
            return m.Exhausted()
        if number in self.also_done:
            return m.Group([], 0)
        keys = [entry] if self._whole else list(entry)
        if not keys:
            self._empty.add(number)
        return m.Group(items.box_all(keys) if self._boxed else keys, 0)

    def next_is_empty(self) -> bool:
        """A batch of no indices needs no worker."""
        return self.done in self._empty

    def note_taken(self, number: int) -> None:
        self.also_done.add(number)
        while self.done in self.also_done:
            self.also_done.remove(self.done)
            self._empty.discard(self.done)
            self.done += 1


def _fingerprint(entry: Any) -> int:
    def plain(key: Any) -> Any:
        key = key.tolist() if hasattr(key, "tolist") else key
        if isinstance(key, (list, tuple)):
            return list(map(plain, key))
        return key if isinstance(key, (int, str)) else None

    return zlib.crc32(repr(plain(entry)).encode())
