"""Keep forked processes from writing to the pages that they inherit, since each such page is copied."""

from __future__ import annotations

import gc
import itertools
import sys

_POOL_BYTES, _POOL_HEADER_BYTES = 16 << 10, 48  # CPython keeps small objects in pools, one size in each
_LARGEST_SMALL_OBJECT = 512
_MOST_PLUGS = 256  # of each size: about what one worker would put into such holes itself


def forget_lookups() -> None:
    """Empty Python's cache of method lookups, which refers to names all over the heap.

    Each entry that a process evicts changes a reference count. From Python 3.12 on, names have no count.
    """
    if sys.version_info < (3, 12):
        sys._clear_type_cache()


def plug_holes() -> list[object]:
    """Fill the scattered gaps between small objects once, so that children put theirs on a few new pages.

    Call it after ``gc.freeze()``, and keep the result alive.
    """
    gc.collect()  # empties the free lists, which are such gaps too
    plugs: list[object] = []
    empty = sys.getsizeof(b"")
    makers = [iter(object, None), itertools.count(1000)]  # the two sizes below that of any bytes object
    makers += [
        map(bytes, itertools.repeat(size - empty)) for size in range(48, _LARGEST_SMALL_OBJECT + 1, 16)
    ]
    for maker in makers:
        for plug in itertools.islice(maker, _MOST_PLUGS):
            plugs.append(plug)
            if id(plug) % _POOL_BYTES == _POOL_HEADER_BYTES:  # a new pool, so no old one has room
                break
    return plugs
