"""Which of this process's pages no other process shares, from bit 56 of ``/proc/self/pagemap``."""

import bisect
import contextlib
import mmap
import time
from typing import Any

import numpy as np

from torchdata_ext._system import resources, smaps

_ENTRY_BYTES, _BYTE_OF_BIT_56 = 8, 7
_PAGES_AT_ONCE = 1 << 15


class PrivatePages:
    """The heap as it was when this was made. A look at an object writes to its page, so make it first."""

    def __init__(self, seconds: float) -> None:
        """What cannot be read in this much CPU time counts as shared."""
        self._starts: list[int] = []  # page numbers
        self._flags: list[np.ndarray] = []  # a bit for each page
        deadline = time.thread_time() + seconds
        with contextlib.suppress(OSError), open(f"{resources.PROC}/self/pagemap", "rb", buffering=0) as file:
            for area in smaps.areas("self"):
                if area.flags != "rw-p" or area.file[1]:
                    continue
                first, end = area.address // mmap.PAGESIZE, (area.address + area.size) // mmap.PAGESIZE
                for start in range(first, end, _PAGES_AT_ONCE):
                    if time.thread_time() > deadline:
                        return
                    file.seek(start * _ENTRY_BYTES)
                    entries = file.read(min(_PAGES_AT_ONCE, end - start) * _ENTRY_BYTES)
                    flags = np.frombuffer(entries, np.uint8)[_BYTE_OF_BIT_56::_ENTRY_BYTES] & 1
                    self._starts.append(start)
                    self._flags.append(np.packbits(flags, bitorder="little"))

    def __contains__(self, address: Any) -> bool:
        page = address // mmap.PAGESIZE
        if (number := bisect.bisect_right(self._starts, page) - 1) < 0:
            return False
        byte, bit = divmod(page - self._starts[number], 8)
        return byte < len(self._flags[number]) and bool(self._flags[number][byte] >> bit & 1)
