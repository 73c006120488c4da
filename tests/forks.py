"""Most of a test's time goes into forking a process that has imported torch. This makes that cheaper."""

import ctypes
import gc
import multiprocessing
import sys
from pathlib import Path

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # since Linux 6.1. An older kernel refuses it, and forks as slowly as before


def preload():
    """Otherwise each worker under "forkserver" imports these anew."""
    multiprocessing.set_forkserver_preload(
        ["torchdata_ext.dataloader2", "torchdata.datapipes.iter", "pytest"]
    )


def make_cheap():
    """Spare each child a walk through our objects, and put them on huge pages, which a fork copies as one."""
    gc.collect()
    gc.freeze()
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)
