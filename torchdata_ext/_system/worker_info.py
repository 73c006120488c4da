"""Answers of ``get_worker_info()`` for one dataset, in whichever threads. Torch has one for a process."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import Any

from torchdata_ext import _compat

_UNSET = object()
_thread = threading.local()
_streams: dict[object, tuple[Any, list[threading.Thread]]] = {}  # each one's answer, and the older threads


def _answer(of_process: Any) -> Any:
    if (own := getattr(_thread, "info", _UNSET)) is not _UNSET:
        return own
    if of_process is not None:  # in a worker, a thread that is younger than a stream is taken for its helper
        for info, older in reversed(list(_streams.values())):
            if threading.current_thread() not in older:
                return info
    return of_process


def set_for_this_thread(info: Any) -> None:
    _thread.info = info


def iterate(dataset: Any, info: Any) -> Iterator[Any]:
    """The dataset's items, made with ``info`` in force for it alone."""
    _compat.route_worker_info(_answer)
    items, key = None, object()
    streams = _streams  # at exit, this generator may be closed after Python has emptied the module
    streams[key] = info, threading.enumerate()
    try:
        while True:
            outer = getattr(_thread, "info", _UNSET)
            try:
                _thread.info = info
                items = iter(dataset) if items is None else items
                item = next(items, key)
            finally:
                _thread.info = outer
            if item is key:
                return
            yield item
    finally:
        streams.pop(key, None)


def _after_fork() -> None:
    vars(_thread).clear()
    _streams.clear()


os.register_at_fork(after_in_child=_after_fork)
