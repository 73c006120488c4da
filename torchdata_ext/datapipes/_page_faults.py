"""Lets threads that read rows of a memory map wait for storage at the same time.

NumPy keeps the GIL while it copies 500 values or fewer, so a page fault there stops every other thread. A
call through ctypes releases the GIL, so such a row is first read once that way. That is only worth its cost
while several threads are reading: a lone background thread would have to win the GIL back for each row.
"""

import ctypes
import os
import threading

import numpy as np

_MOST_VALUES_UNDER_THE_GIL = 500  # NPY_BEGIN_THREADS_THRESHOLDED

_last_reader = threading.get_ident()
_waiting: set[int] = set()

os.register_at_fork(after_in_child=_waiting.clear)


def threads_take_turns() -> bool:
    """Whether another thread has read a row since this one last did, or is waiting for one."""
    global _last_reader
    before, _last_reader = _last_reader, threading.get_ident()
    return before != threading.get_ident() or bool(_waiting)


def read_row_without_the_gil(array: np.ndarray, index: object) -> None:
    """Bring in the pages of one small row. Any other index, valid or not, is left to NumPy."""
    if not isinstance(index, int | np.integer) or not -len(array) <= index < len(array):
        return
    row = array[int(index) % len(array) :][:1]
    if row.flags.c_contiguous and 0 < row.size <= _MOST_VALUES_UNDER_THE_GIL:
        try:
            _waiting.add(threading.get_ident())
            ctypes.memmove(ctypes.create_string_buffer(row.nbytes), row.ctypes.data, row.nbytes)
        finally:
            _waiting.discard(threading.get_ident())
