"""Answers of ``get_worker_info()`` for one dataset, in whichever threads. Torch has one for a process."""

import functools
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch.utils.data._utils import worker as _worker

from torchdata_ext._borrowing import Borrowing, PutBack
from torchdata_ext._compat import patches

_UNSET = object()
_thread = threading.local()
_of_sample: ContextVar[Any] = ContextVar("torchdata_ext worker info", default=_UNSET)
_streams: dict[object, tuple[Any, list[threading.Thread]]] = {}  # each one's answer, and the older threads


def _answer(of_process: Any) -> Any:
    if (own := getattr(_thread, "info", _UNSET)) is not _UNSET:
        return own
    if (own := _of_sample.get()) is not _UNSET:
        return own
    if of_process is not None:  # in a worker, a thread that is younger than a stream is taken for its helper
        for info, older in reversed(list(_streams.values())):
            if threading.current_thread() not in older:
                return info
    return of_process


def set_for_this_thread(info: Any) -> None:
    _thread.info = info


def set_for_this_context(info: Any) -> None:
    """For one of several samples in flight, which may share its thread with those of other shards."""
    _of_sample.set(info)


class InForce(Borrowing):
    """``with`` this, ``get_worker_info()`` gives ``info`` in this thread."""

    def __init__(self, info: Any, whole_process: bool) -> None:
        patches.WORKER_INFO.apply(_answer)
        self._info, self._whole_process = info, whole_process

    def _how_to_put_back(self) -> PutBack:
        return functools.partial(set_for_this_thread, getattr(_thread, "info", _UNSET))

    def _take(self) -> None:
        _thread.info = self._info
        if self._whole_process:  # for the threads that the shard starts
            _worker._worker_info = self._info


def iterate(dataset: Any, info: Any) -> Iterator[Any]:
    """The dataset's items, made with ``info`` in force for it alone."""
    in_force, items, key = InForce(info, whole_process=False), None, object()
    streams = _streams  # at exit, this generator may be closed after Python has emptied the module
    streams[key] = info, threading.enumerate()
    try:
        while True:
            with in_force:
                items = iter(dataset) if items is None else items
                item = next(items, key)
            if item is key:
                return
            yield item
    finally:
        streams.pop(key, None)


def _after_fork() -> None:
    vars(_thread).clear()
    _streams.clear()


os.register_at_fork(after_in_child=_after_fork)
