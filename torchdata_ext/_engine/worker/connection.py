"""A worker's end of its channel."""

import select
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._transport.channel import Channel, Files, HasFileno


class WorkerConnection:
    """Lets a worker's loop, which owns it, share its channel with the thread of a prefetching pipe."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._changed = threading.Condition()
        self._reading = False
        self._messages: deque[tuple[object, Files]] = deque()
        self._dispatched: deque[m.DispatchedItems] = deque()
        self._ends = 0  # the End messages that have come
        self._begun_at = 0  # their count when the epoch being served began

    def send(self, message: object, files: Sequence[HasFileno] = ()) -> None:
        with self._sending:
            self._channel.send(message, files)

    def receive(self) -> tuple[object, Files]:
        """The next message other than DispatchedItems."""
        if not self._messages:
            self._await(self._messages.__len__)
        return self._messages.popleft()

    def coming(self, wake: int, seconds: float) -> list[object]:
        """Those that ``receive`` will give. Only for a worker in which no other thread reads."""
        channel, poller = self._channel, select.poll()
        poller.register(channel.socket, select.POLLIN)
        poller.register(wake, select.POLLIN)
        events = poller.poll(0 if channel.inbox else 1000 * seconds)
        if any(descriptor != wake for descriptor, _ in events) and not channel.read():
            raise EOFError
        while channel.inbox:
            self._sort(channel.inbox.popleft())
        return [message for message, _ in self._messages]

    def begin_epoch(self) -> None:
        with self._changed:
            self._begun_at = self._ends - sum(isinstance(message, m.End) for message, _ in self._messages)

    def dispatched(self) -> Iterator[Any]:
        """The boxed items that the loader dispatches to this worker, until they or the epoch end."""
        epoch = self._begun_at
        while True:
            with self._changed:  # so that no NeedItems follows the epoch's Ended
                if self._ends != epoch:
                    return
                self.send(m.NeedItems())
            self._await(lambda: self._dispatched or self._ends != epoch)
            with self._changed:
                items = self._dispatched.popleft().items if self._ends == epoch else []
            if not items:
                return
            yield from items

    def _await(self, arrived: Callable[[], object]) -> None:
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

    def _sort(self, entry: tuple[object, Files]) -> None:
        if isinstance(entry[0], m.DispatchedItems):
            self._dispatched.append(entry[0])
            return
        self._messages.append(entry)
        if isinstance(entry[0], m.End):
            self._ends += 1
            self._dispatched.clear()
