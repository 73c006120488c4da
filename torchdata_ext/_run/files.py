"""The files that ``torchdata-ext run`` keeps up to date."""

import contextlib
import os
import shutil
from pathlib import Path

_DESCRIPTORS = "/dev/std", "/dev/fd/", "/proc/"


def own_name(given: str, rank: str | None, is_first: bool) -> Path:
    """Each process that runs loaders has a file of its own."""
    path = Path(given)
    if is_first and rank in (None, "0"):
        return path
    return path.with_stem(f"{path.stem}.rank{rank}" if rank else f"{path.stem}.pid{os.getpid()}")


def is_stream(path: Path) -> bool:
    """Whether it cannot be rewritten, as a pipe or standard output."""
    return str(path).startswith(_DESCRIPTORS) or (os.path.exists(path) and not os.path.isfile(path))


def rewrite(path: Path, text: str) -> None:
    """A reader sees the earlier text or this one, whole, even after a kill or on a full disk."""
    target = Path(os.path.realpath(path))
    if is_stream(path) or not os.access(target.parent, os.W_OK):
        path.write_text(text)
        return
    draft = target.with_name(f".torchdata-ext-{os.urandom(8).hex()}")
    try:
        draft.write_text(text)
        with contextlib.suppress(OSError):
            shutil.copymode(target, draft)
        try:
            os.replace(draft, target)
        except OSError:  # as for a file that is mounted into a container by itself
            target.write_text(text)
    finally:
        draft.unlink(missing_ok=True)
