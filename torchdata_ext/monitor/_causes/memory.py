"""What takes a loader's memory."""

from collections.abc import Iterator, Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._causes import advice
from torchdata_ext.monitor._causes.figures import EpochFigures
from torchdata_ext.monitor._findings import Finding

_LARGE_BYTES = 32 << 20
_DECODED_BYTES = 16 << 10


def causes_of(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Iterator[Finding]:
    latest = epochs[-1]
    grown = max(epochs, key=lambda epoch: epoch.counters.grown).counters
    if grown.grown:
        where = (
            "the graph" if traits.data == "pipe" else "the dataset, its transforms and the collate function"
        )
        yield Finding(
            "growth",
            "A worker grows.",
            f"In epoch {grown.epoch} one gained {format_size(grown.grown)} that trimming its heap did not "
            "return.",
            f"Look in {where} for a list, a dict or a cache that keeps something of each sample. Remove it, "
            "or give it a limit, as functools.lru_cache(maxsize=...) does.",
        )
    copied = max(epoch.used.copied for epoch in epochs)
    if copied > _LARGE_BYTES * max(1, latest.counters.workers):
        yield Finding(
            "copy-on-read",
            "The dataset's metadata is being copied into each worker as it is read.",
            f"The workers have made private copies of {format_size(copied)} that they inherited. Reading a "
            "Python object changes its reference count, which copies its page.",
            "Keep records in a torchdata_ext.SharedList, or in NumPy arrays, instead of lists and dicts.",
        )
    held, items = max(epoch.used.reading.shuffled for epoch in epochs)
    if held > _LARGE_BYTES and held > items * _DECODED_BYTES:
        yield Finding(
            "shuffle-buffer",
            "A shuffle buffer holds decoded samples.",
            f"It held {items:,} items of about {format_size(held / items)}, {format_size(held)} in all.",
            "Shuffle indices or paths before loading. For a stream, use .bounded_shuffle(max_bytes=...).",
        )
    swapped = latest.meanwhile.swapped_in_bytes
    if swapped > _LARGE_BYTES:
        yield Finding(
            "swap",
            "The machine is swapping.",
            f"It read {format_size(swapped)} back from swap during epoch {latest.counters.epoch}.",
            f"Use less memory: {advice.free_memory(latest)}.",
        )
