"""What the sources have in common: how they take a path or a count, write a file, and store their pickles."""

import contextlib
import numbers
import os
import uuid
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO


def absolute(path: str | os.PathLike[str]) -> str:
    """An absolute path survives a chdir, and FFmpeg does not read "name:" in it as a protocol."""
    return os.path.join(os.getcwd(), os.fsdecode(path))


def positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Give a new file that takes this one's place in one step, so that no reader sees half of it."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"{path} is a folder or a device. Give the path of a file.")
    temporary = f"{target}.{uuid.uuid4().hex}"  # tempfile would make it unreadable for other users
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def state_of(source: object, own: Collection[str], **fields: Any) -> dict[str, Any]:
    """The ``fields`` stand for the source's ``own`` attributes. Those that a subclass adds go as they are."""
    return {**fields, "attributes": {name: value for name, value in vars(source).items() if name not in own}}


def restore(source: object, state: dict[str, Any], name: str, newest: int) -> None:
    """Check the version and put a subclass's attributes back. The fields are left to the caller."""
    if state.get("version", 1) > newest:
        raise ValueError(f"This {name} was pickled by a newer torchdata-ext; upgrade to open it")
    vars(source).update(state["attributes"])
