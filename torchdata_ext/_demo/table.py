"""The two runs side by side."""

import textwrap

from torchdata_ext._demo.records import Row

_MIB = 2**20
_CELL = 8
WIDTH = 80


def render(stock: list[Row] | None, ours: list[Row], memory_note: str) -> str:
    """Return the table and its notes. `stock` is None if that run failed."""
    titles = "".join(f"{title:>{2 * _CELL + 3}}" for title in ("peak memory, MiB", "time, s", "mean loss"))
    lines = ["", " " * 5 + titles, _line("epoch", [("stock", "ours")] * 3)]
    for number, row in enumerate(ours):
        theirs = _cells(stock[number]) if stock else ("-", "-", "-")
        lines.append(_line(str(number + 1), list(zip(theirs, _cells(row), strict=True))))

    notes = (
        "Stock is torchdata's MultiProcessingReadingService and ours is MemoryAwareReadingService, each "
        f"with its defaults and in a fresh process. {memory_note} It includes the model and Python's heap."
    )
    if stock:
        notes += " The losses differ a little because each service draws its own order and crops."
    verdict = _verdict(stock, ours) if stock else "Ours finished. Stock failed, for the reason given above."
    return "\n".join([*lines, "", verdict, "", textwrap.fill(notes, WIDTH)])


def _cells(row: Row) -> tuple[str, str, str]:
    return f"{row.peak_bytes / _MIB:,.0f}", f"{row.seconds:.1f}", f"{row.loss:.3f}"


def _verdict(stock: list[Row], ours: list[Row]) -> str:
    stock_peak, our_peak = (max(row.peak_bytes for row in rows) for rows in (stock, ours))
    stock_s, our_s = (sum(row.seconds for row in rows) for rows in (stock, ours))
    return f"Ours took {our_peak / stock_peak:.0%} of stock's memory and {our_s / stock_s:.0%} of its time."


def _line(label: str, groups: list[tuple[str, ...]]) -> str:
    return f"{label:>5}" + "".join("   " + "".join(f"{cell:>{_CELL}}" for cell in group) for group in groups)
