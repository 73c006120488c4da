"""Changes something of the calling thread's for a while, such as its generators, and always puts it back.

Ctrl-C can come at any line, also inside ``__enter__``, ``__exit__`` or a ``finally`` clause. So how to put a
thing back is noted before it is changed, and is forgotten only after it is back. Whatever an interrupt has
left noted is put back by the next ``with`` further out, or by the ``guarded`` method that the caller called.
"""

import abc
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

PutBack = Callable[[], object]  # it may be called twice

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.borrowed: list[tuple[Borrowing, PutBack]] = []


_thread = _Thread()


class Borrowing(abc.ABC):
    """A context manager for one such thing. It may be entered again, also while it is in force."""

    @abc.abstractmethod
    def _how_to_put_back(self) -> PutBack:
        """Note the state of now. This must change nothing."""

    def _take(self) -> None:  # noqa: B027
        """Make the change."""

    def _before_putting_back(self) -> None:  # noqa: B027
        """An interrupt may skip this."""

    def __enter__(self) -> None:
        _thread.borrowed.append((self, self._how_to_put_back()))
        self._take()

    def __exit__(self, *_: object) -> None:
        borrowed = _thread.borrowed
        while borrowed[-1][0] is not self:
            _put_back_latest(borrowed)
        self._before_putting_back()
        _put_back_latest(borrowed)


class Kept(Borrowing):
    """For a block that makes the change itself."""

    def __init__(self, put_back: PutBack) -> None:
        self._put_back = put_back

    def _how_to_put_back(self) -> PutBack:
        return self._put_back


def _put_back_latest(borrowed: list[tuple[Any, PutBack]]) -> None:
    borrowed[-1][1]()
    borrowed.pop()


def guarded(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """For each method by which the caller's code enters code that borrows."""

    @functools.wraps(method)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        borrowed = _thread.borrowed
        depth = len(borrowed)
        try:
            return method(*args, **kwargs)
        except BaseException:
            while len(borrowed) > depth:
                _put_back_latest(borrowed)
            raise

    return wrapper
