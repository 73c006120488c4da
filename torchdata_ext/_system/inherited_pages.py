"""Keep forked processes from writing to the pages that they inherit, since each such page is copied."""

import gc
import itertools
import sys
import sysconfig

_POOL_BYTES, _POOL_HEADER_BYTES = 16 << 10, 48  # CPython keeps small objects in pools, one size in each
_MAX_SMALL_OBJECT_BYTES = 512
_MAX_FILLERS = 256  # for each size; about as many objects as one worker would put into the gaps itself
# There the collector's marks are in the objects, so freezing or collecting copies nearly all their pages.
_IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def freeze() -> None:
    """Have later collections neither scan nor write to the objects that exist now."""
    if not _IS_FREE_THREADED:
        gc.freeze()


def collect() -> None:
    """Free the cycles that were made since ``freeze``."""
    if not _IS_FREE_THREADED:
        gc.collect()


def forget_lookups() -> None:
    """Empty Python's cache of method lookups, which refers to names all over the heap.

    Evicting an entry changes a name's reference count, and so copies a page. From 3.12 names are immortal.
    """
    if sys.version_info < (3, 12):
        sys._clear_type_cache()


def plug_holes() -> list[object]:
    """Fill the scattered gaps between small objects once, so that children put theirs on a few new pages.

    Call it after ``freeze``, and keep the result alive.
    """
    fillers: list[object] = []
    if _IS_FREE_THREADED:  # that build has another allocator, without such pools
        return fillers
    gc.collect()  # empties the free lists, which are such gaps too
    empty = sys.getsizeof(b"")
    makers = [iter(object, None), itertools.count(1000)]  # objects and ints are smaller than any bytes
    makers += [map(bytes, itertools.repeat(n - empty)) for n in range(48, _MAX_SMALL_OBJECT_BYTES + 1, 16)]
    for maker in makers:
        for first, second in itertools.pairwise(itertools.islice(maker, _MAX_FILLERS)):
            fillers += first, second
            if id(first) % _POOL_BYTES == _POOL_HEADER_BYTES and 0 < id(second) - id(first) < 1024:
                break  # they have begun a new pool, so the old ones are full
    return fillers
