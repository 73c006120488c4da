"""How deeply data may be nested. Pickle, torch's collation and copying all recurse into it."""

from typing import TypeVar

MOST_LEVELS = 150  # docs/api.md states it. Copying an object takes five frames for each level
LIMIT = f"Samples and datasets may be nested {MOST_LEVELS} levels deep"
FIX = "Flatten it, or raise Python's limit with sys.setrecursionlimit()"

_HINT = f"{LIMIT}. Is one deeper? {FIX}."
_E = TypeVar("_E", bound=BaseException)


def is_too_deep(error: BaseException) -> bool:
    """Whether pickling ran out of recursion. cloudpickle wraps that error in another."""
    return isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError)


def explained(error: _E) -> _E:
    """The same error. A ``RecursionError`` gets the limit and the fix into the first line of its text."""
    if type(error) is RecursionError and _HINT not in (text := str(error)):
        first, newline, rest = text.partition("\n")
        error.args = (f"{first}. {_HINT}{newline}{rest}",)
    return error
