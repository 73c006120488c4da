"""The two runs side by side."""

import textwrap

from torchdata_ext._demo.records import Row

_MIB = 2**20
_CELL = 8
_WIDTH = 80


def render(stock: list[Row], ours: list[Row], memory_note: str) -> str:
    lines = [
        "",
        " " * 5
        + "".join(f"{title:>{2 * _CELL + 3}}" for title in ("peak memory, MiB", "time, s", "mean loss")),
        _line("epoch", [("stock", "ours")] * 3),
    ]
    for number, pair in enumerate(zip(stock, ours, strict=True), start=1):
        memory = tuple(f"{row.peak_bytes / _MIB:,.0f}" for row in pair)
        seconds = tuple(f"{row.seconds:.1f}" for row in pair)
        loss = tuple(f"{row.loss:.3f}" for row in pair)
        lines.append(_line(str(number), [memory, seconds, loss]))

    stock_peak, our_peak = (max(row.peak_bytes for row in rows) for rows in (stock, ours))
    stock_s, our_s = (sum(row.seconds for row in rows) for rows in (stock, ours))
    notes = (
        "Stock is torchdata's MultiProcessingReadingService and ours is MemoryAwareReadingService, each "
        f"with its defaults and in a fresh process. {memory_note} It includes the model and Python's heap. "
        "The losses differ a little because each service draws its own order and crops."
    )
    lines += [
        "",
        f"Ours took {our_peak / stock_peak:.0%} of stock's memory and {our_s / stock_s:.0%} of its time.",
        "",
        textwrap.fill(notes, _WIDTH),
    ]
    return "\n".join(lines)


def _line(label: str, groups: list[tuple[str, ...]]) -> str:
    return f"{label:>5}" + "".join("   " + "".join(f"{cell:>{_CELL}}" for cell in group) for group in groups)
