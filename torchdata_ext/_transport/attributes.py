"""Reading a user's object without running its code."""

import contextlib
import types
from typing import Any


def attributes(obj: object) -> dict[str, Any]:
    """An object's own attributes, without calling any code of its class."""
    found: dict[str, Any] = {}
    try:  # noqa: SIM105  (this runs for every object of a scan)
        found.update(object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        pass
    for base in type(obj).__mro__:
        if not vars(base).get("__slots__"):
            continue
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(obj)
    return found
