"""Samples that ``on_error`` has skipped or replaced."""

import textwrap
from collections.abc import Sequence

from torchdata_ext._report import notebook
from torchdata_ext.monitor._causes.figures import EpochFigures
from torchdata_ext.monitor._findings import Finding

_LISTED = 3
_ERROR_CHARS = 200


def cause_of(epochs: Sequence[EpochFigures]) -> Finding | None:
    """A whole epoch without failures shows that they are fixed. A part of one does not."""
    for counters in (epoch.counters for epoch in reversed(epochs)):
        if counters.failed_samples or counters.complete:
            break
    if not (count := counters.failed_samples):
        return None
    listed = [
        f"item {each.item} in {each.stage} ({textwrap.shorten(each.error, _ERROR_CHARS) or '...'})"
        for each in counters.failures[:_LISTED]
    ]
    first = notebook.printable(f" The first: {'; '.join(listed)}.") if listed else ""
    which = "them" if count <= len(counters.failures) else f"the first {len(counters.failures)}"
    return Finding(
        "failed-samples",
        "Some samples could not be loaded, so training did not see them.",
        f"{count:,} sample{'s' * (count != 1)} raised an error in epoch {counters.epoch}.{first}",
        "Repair those items or take them out of the dataset. The epoch's row in stats() lists "
        f"{which} under failures, and on_error='raise' gives the first one's traceback.",
    )
