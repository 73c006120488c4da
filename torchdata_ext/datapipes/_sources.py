"""What the sources have in common: how they take a path, and the stored form of their pickles."""

import os
from collections.abc import Collection
from typing import Any


def absolute(path: str | os.PathLike[str]) -> str:
    """An absolute path survives a chdir, and FFmpeg does not read "name:" in it as a protocol."""
    return os.path.join(os.getcwd(), os.fsdecode(path))


def state_of(source: object, own: Collection[str], **fields: Any) -> dict[str, Any]:
    """The ``fields`` stand for the source's ``own`` attributes. Those that a subclass adds go as they are."""
    return {**fields, "attributes": {name: value for name, value in vars(source).items() if name not in own}}


def restore(source: object, state: dict[str, Any], name: str, newest: int) -> None:
    """Check the version and put a subclass's attributes back. The fields are left to the caller."""
    if state.get("version", 1) > newest:
        raise ValueError(f"This {name} was pickled by a newer torchdata-ext; upgrade to open it")
    vars(source).update(state["attributes"])
