"""Loading that reads from storage, and data that does not stay in the page cache."""

import mmap
from collections.abc import Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._questions import advice, slowdowns
from torchdata_ext.monitor._questions.answers import Answer, answer
from torchdata_ext.monitor._questions.figures import EpochFigures

_BLOCKED_SHARE = 0.2
_REFAULTED_SHARE = 0.25  # of the reads. The kernel forgets some of the pages that it has dropped
_MOST_READ_AHEAD_BYTES = 16 << 20
_KERNEL_SHARE = 0.4  # on a fast disk, reading and making room cost CPU time rather than waits
_SCATTERED_RATIO = 2  # of the bytes read, over those that the batches hold
_WASTE_RATIO = 10  # below it, a row that is read page by page may take longer than reading ahead does


def read_again(epoch: EpochFigures, earlier: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    """A later epoch may read for the first time too, as when a sampler takes a part, so this needs proof."""
    before = [other for other in earlier if other.counters.complete]
    if not (before and epoch.stalled and epoch.reads_storage):
        return None
    read, faster = epoch.kernel.read_bytes, slowdowns.faster_epoch(epoch, earlier)
    refaulted, memory = min(read, epoch.meanwhile.refaulted_bytes), resources.memory()
    was_cached = faster is not None and read / epoch.batches > 2 * faster.kernel.read_bytes / faster.batches
    if not (was_cached or refaulted >= _REFAULTED_SHARE * read or read > memory.total):
        return None
    in_kernel = min(epoch.kernel.system_s, epoch.kernel.cpu_s) / epoch.work_s
    if faster is None and epoch.blocked < _BLOCKED_SHARE and in_kernel < _KERNEL_SHARE:
        return None  # the reads keep up
    other = faster or before[0]
    summary = "The data does not stay in the page cache, so each epoch reads it again."
    evidence = (
        f"{reads(epoch)}, against {format_size(other.kernel.read_bytes)} in epoch {other.counters.epoch}."
    )
    if faster is not None:
        summary = f"{slowdowns.headline(epoch, faster)}, because the data does not stay in the page cache."
        evidence = f"{slowdowns.paces(epoch, faster)}. {evidence}"
    if refaulted >= _REFAULTED_SHARE * read:
        evidence += f" The kernel read back {format_size(refaulted)} that it had dropped to make room."
    fit = "Make the data fit."
    if read < memory.available / 2:
        fit = (
            "What was read would fit now, so something may have pushed it out for a while, such as a "
            "validation pass or another program. Make room for both."
        )
    return answer(
        "page-cache",
        epoch.wait_cost,
        summary,
        f"{evidence} Of the {format_size(memory.total)} that this job may use, "
        f"{format_size(memory.available)} is now left for the page cache.",
        f"{fit} Give the job more memory, or {advice.free_memory(epoch)}. Or store the data "
        f"smaller, such as at the size that training uses.{read_better(epoch, traits)}"
        + advice.disk_cache(traits)
        * (0 < _SCATTERED_RATIO * epoch.counters.bytes < read and not _through_maps(epoch)),
    )


def reads(epoch: EpochFigures) -> str:
    return (
        f"Loading read {format_size(epoch.kernel.read_bytes)} from storage, with "
        f"{epoch.kernel.major_faults:,} major page faults"
    )


def _through_maps(epoch: EpochFigures) -> bool:
    """Faults alone do not show it, since the libraries' code also leaves a page cache that is too small."""
    return epoch.kernel.copied_bytes < epoch.kernel.read_bytes / 10


def _reads_too_much(epoch: EpochFigures) -> bool:
    """Whether page faults bring in much more than the batches hold."""
    read, faults = epoch.kernel.read_bytes, epoch.kernel.major_faults
    by_faults = 4 * mmap.PAGESIZE * faults < read < _MOST_READ_AHEAD_BYTES * faults
    return by_faults and _through_maps(epoch) and read > _WASTE_RATIO * epoch.counters.bytes > 0


def read_better(epoch: EpochFigures, traits: LoaderTraits) -> str:
    """Sentences on the order and the size of reads, or nothing."""
    is_wasteful = epoch.kernel.read_bytes > _SCATTERED_RATIO * epoch.counters.bytes > 0
    is_scattered = epoch.reads_storage and is_wasteful and _through_maps(epoch)
    is_video = epoch.reads_storage and is_wasteful and epoch.used.decoders.reads > 0
    return advice.block_shuffle(traits) * (is_scattered or is_video) + _for_maps(epoch)


def _for_maps(epoch: EpochFigures) -> str:
    """Advice for memory-mapped files, if the page faults show that they are read badly."""
    read, faults = epoch.kernel.read_bytes, epoch.kernel.major_faults
    if _reads_too_much(epoch):
        return (
            f" Each page fault read {format_size(read / faults)}, and the batches held only "
            f"{format_size(epoch.counters.bytes)}. For rows of a few KiB in a memory-mapped file, turn "
            "reading ahead off, with MemmapArray(..., advice='random') or madvise(mmap.MADV_RANDOM)."
        )
    if epoch.reads_storage and _through_maps(epoch) and read < 2 * mmap.PAGESIZE * faults:
        return (
            " Each page fault read a single page. If a sample spans many pages of a memory-mapped file, "
            "read it with one call, such as os.pread, or use MemmapArray(..., advice='sequential')."
        )
    return ""
