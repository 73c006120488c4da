"""Wraps another library's method so that the wrapping can be undone, whoever else has wrapped it since."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(cls: type, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Have ``cls.name(...)`` call ``around(original, ...)``. Return the function that undoes this."""
    original, is_on = vars(cls)[name], True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if vars(cls)[name] is wrapper:
            setattr(cls, name, original)

    setattr(cls, name, wrapper)
    return undo
