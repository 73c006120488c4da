"""A worker's end of its channel. A prefetching pipe asks for dispatched items from a thread of its own."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._transport.channel import Channel, Files, HasFileno


class WorkerConnection:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._changed = threading.Condition()
        self._reading = False
        self._orders: deque[tuple[Any, Files]] = deque()
        self._deals: deque[m.Deal] = deque()
        self._ends = 0  # the End messages that have come
        self._begun_at = 0  # their count when the epoch being served began

    def send(self, message: object, files: Sequence[HasFileno] = ()) -> None:
        with self._sending:
            self._channel.send(message, files)

    def receive(self) -> tuple[Any, Files]:
        """The next message that is no Deal."""
        if not self._orders:
            self._await(self._orders.__len__)
        return self._orders.popleft()

    def begin_epoch(self) -> None:
        with self._changed:
            self._begun_at = self._ends - sum(isinstance(order, m.End) for order, _ in self._orders)

    def dealt(self) -> Iterator[Any]:
        """The boxed items that the loader deals to this worker, until they or the epoch end."""
        epoch = self._begun_at
        while True:
            with self._changed:  # so that no Need follows the epoch's Ended
                if self._ends != epoch:
                    return
                self.send(m.Need())
            self._await(lambda: self._deals or self._ends != epoch)
            with self._changed:
                items = self._deals.popleft().items if self._ends == epoch else None
            if items is None:
                return
            yield from items

    def _await(self, arrived: Callable[[], Any]) -> None:
        """Read until ``arrived``, or wait while another thread reads."""
        while True:
            with self._changed:
                while self._reading and not arrived():
                    self._changed.wait()
                if arrived():
                    return
                self._reading = True
            entry = None
            try:
                entry = self._channel.receive()
            finally:
                with self._changed:
                    self._reading = False
                    if entry is not None:
                        self._sort(entry)
                    self._changed.notify_all()

    def _sort(self, entry: tuple[Any, Files]) -> None:
        if isinstance(entry[0], m.Deal):
            self._deals.append(entry[0])
            return
        self._orders.append(entry)
        if isinstance(entry[0], m.End):
            self._ends += 1
            self._deals.clear()
