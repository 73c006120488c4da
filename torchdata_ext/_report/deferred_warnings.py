"""Warnings from any thread, raised later in the caller's, where filters and tests expect them."""

import warnings
from collections import deque


class DeferredWarnings:
    """A queue of warnings that any thread adds to. A loader's epochs own it, and its caller flushes it."""

    def __init__(self) -> None:
        self._pending: deque[str] = deque()
        self._said: set[str] = set()

    def warn(self, text: str) -> None:
        self._pending.append(text)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.warn(text)

    def flush(self) -> None:
        while self._pending:
            warnings.warn(self._pending.popleft(), stacklevel=2)
