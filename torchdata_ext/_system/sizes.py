"""Byte sizes, read as people type them and written as people read them."""

import math
import numbers
import re

from torchdata_ext._system import resources

_SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d+)?\s*(?:(%)|([kmgt])?(i?b?|bytes?))")


def parse_size(value: object, argument: str) -> int:
    """Return ``value`` in bytes. ``MB`` is decimal; ``MiB`` and a bare ``M`` are binary."""
    size = math.nan
    if isinstance(value, str):
        size = _from_text(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not math.isfinite(size) or size < 1:
        raise ValueError(
            f"{argument}={value!r} is not a size. Give a positive number of bytes, a text such as "
            f"'512MiB' or '2 GB', or a share of the memory up to '100%'."
        )
    return int(size)


def _from_text(text: str) -> float:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        return math.nan
    digits, exponent, percent, prefix, suffix = match.groups()
    number = float(digits.replace("_", "") + (exponent or ""))
    if percent:
        return resources.memory().total * number / 100 if number <= 100 else math.nan
    if prefix is None:
        return math.nan if suffix.startswith("i") else number
    return number * (1000 if suffix.startswith("b") else 1024) ** ("kmgt".index(prefix) + 1)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
