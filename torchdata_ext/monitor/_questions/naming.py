"""Words for the user's lines and objects."""

import linecache
import os
import textwrap
from collections import Counter
from collections.abc import Sequence

from torchdata_ext._objects.holders import Holder
from torchdata_ext._report.code_lines import Line, Spot, is_users_file
from torchdata_ext._system.sizes import format_size

_SOURCE_CHARS = 80
_LISTED, _LISTED_SHARE, _MAIN_SHARE = 3, 0.1, 0.3
_LISTED_FRAMES = 6


def place(file: str, line: int) -> str:
    """With the line's text. Only a regular file is read, since any other might block."""
    if not line:
        return file
    source = linecache.getline(file, line) if os.path.isfile(file) or file in linecache.cache else ""
    text = textwrap.shorten(source, _SOURCE_CHARS, placeholder=" ...")
    return f"{file}:{line}, `{text}`" if text else f"{file}:{line}"


def main_spot(spots: Sequence[tuple[Spot, float]]) -> Spot | None:
    """The largest line of the class or function that takes most, if that is a good part of the time."""
    by_name = Counter[str]()
    for spot, share in spots:
        by_name[spot.name] += share  # type: ignore[assignment]
    for name, share in by_name.most_common(1):
        if share >= _MAIN_SHARE:
            return next(spot for spot, _ in spots if spot.name == name)
    return None


def shares(spots: Sequence[tuple[Spot, float]], of_what: str) -> str:
    """A sentence, or nothing."""
    listed = [
        f"{share:.0%} in {spot.name} ({place(spot.file, spot.line)})"
        for spot, share in spots[:_LISTED]
        if share >= _LISTED_SHARE
    ]
    return f" {of_what} spent {'; '.join(listed)}." if listed else ""


def users_line(stack: Sequence[Line]) -> Line | None:
    """The innermost of the user's, or else the innermost."""
    return next((line for line in stack if is_users_file(line.file)), next(iter(stack), None))


def stack(lines: Sequence[Line]) -> str:
    """A sentence, or nothing."""
    if (line := users_line(lines)) is None:
        return ""
    text = f" It was at {place(line.file, line.line)}."
    if len(lines) > 1:
        more = " < ..." * (len(lines) > _LISTED_FRAMES)
        text += f" The stack: {' < '.join(map(str, lines[:_LISTED_FRAMES]))}{more}."
    return text


def holder(one: Holder) -> str:
    items = "" if one.length is None else f" with {one.length:,} item{'s' * (one.length != 1)}"
    kind = "lru_cache" if is_cache(one) else one.kind
    return f"{one.name}, of type {kind}{items}, holds about {format_size(one.bytes)}"


def is_cache(one: Holder) -> bool:
    return one.kind == "_lru_cache_wrapper"
