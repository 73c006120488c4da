"""The line of the user's code that makes or uses a loader."""

from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType, FunctionType
from typing import NamedTuple

from torchdata_ext._compat import accelerate_compat, frames
from torchdata_ext._report.code_lines import is_users_file

_NEVER_THE_MAKER = "torchdata_ext", "torchdata", "torch"
_MOST_CALLERS = 8


class Origin(NamedTuple):
    """Where a loader comes from."""

    file: str
    line: int
    through: str | None = None  # the line of a library that made it for the user
    callers: tuple[str, ...] = ()  # the user's lines that have led there, innermost first

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f", through {self.through}" if self.through else "")


def find(loader: object, known: Callable[[object], Origin | None] = lambda _: None) -> Origin:
    """A loader that a trainer builds from another gets that one's origin, if it is ``known``."""
    in_a_library = through = None
    # Up to Python 3.12, a look at a frame's ``self`` would keep all its variables alive until it returns.
    methods = set(_codes_of(type(loader)))
    for module, _, frame in (stack := frames.callers()):
        code = frame.f_code
        if module.partition(".")[0] in _NEVER_THE_MAKER or id(code) in methods:
            continue
        if _is_the_users(module, frame):
            calls = (f"{f.f_code.co_filename}:{f.f_lineno}" for name, _, f in stack if _is_the_users(name, f))
            return Origin(code.co_filename, frame.f_lineno, through, tuple(islice(calls, _MOST_CALLERS)))
        source = accelerate_compat.loader_being_rebuilt(frame)
        if source is not None and (origin := known(source)) is not None:
            return origin
        if in_a_library is None:
            in_a_library, through = Origin(code.co_filename, frame.f_lineno), f"{module}:{frame.f_lineno}"
    return in_a_library or Origin("<unknown>", 0)


def _is_the_users(module: str, frame: FrameType) -> bool:
    may_make = module.partition(".")[0] not in _NEVER_THE_MAKER
    return module == "__main__" or (may_make and is_users_file(frame.f_code.co_filename))


def _codes_of(cls: type) -> Iterator[int]:
    """The ids of the code of a class's methods, and of the wrappers that a trainer has put around them."""
    for base in cls.__mro__:
        for method in vars(base).values():
            while type(method) is FunctionType:
                yield id(method.__code__)
                method = getattr(method, "__wrapped__", None)
