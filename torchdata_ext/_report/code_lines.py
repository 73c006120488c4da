"""Names for stacks: the user's line, and the transform that it is in."""

import os
import re
import sysconfig
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torchdata_ext._compat.frames import RawFrame
from torchdata_ext._objects.object_scan import in_library

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PIPES = os.path.join(_PACKAGE, "datapipes")
_NOT_THE_USERS = _PACKAGE, sysconfig.get_path("stdlib") + os.sep, "<frozen"
# What a batch passes through on its way, after the user's code has made it.
_HANDING_OVER = tuple(os.path.join(_PACKAGE, name) for name in ("_transport", "_objects", "_engine"))
_NO_TRANSFORMS = "torch._", "torch.nn.modules.module", "torch.utils", "torch.autograd", "numpy"
_PROTOCOL = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__", "wrap_generator", "_apply_fn"})
_COMPREHENSION = re.compile(r"(\.(<locals>\.)?<(\w+comp|genexpr)>)+$")
_LINE = re.compile(r'(?m)^  File "(.*)", line (\d+) in (.*)$')


class Spot(NamedTuple):
    """Where loading spends time."""

    name: str  # a transform's class, or else a function
    file: str  # the user's, if any of the user's code is on the stack
    line: int  # 0 for all of a library's class
    is_transform: bool = False


class Line(NamedTuple):
    """One frame of a stack."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def is_users_file(file: str) -> bool:
    return not (file.startswith(_NOT_THE_USERS) or "site-packages" in file or "dist-packages" in file)


def is_users(code: CodeType, namespace: dict[str, Any]) -> bool:
    return is_users_file(code.co_filename) and not in_library(namespace.get("__name__"))


def _is_the_loaders(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(_PIPES)


def above(stack: Sequence[RawFrame], base: str) -> Sequence[RawFrame] | None:
    """The frames that the file ``base`` has called, or None if it is not on the stack."""
    return next((stack[:n] for n, (code, _, _) in enumerate(stack) if code.co_filename == base), None)


def spot_of(stack: Sequence[RawFrame]) -> Spot | None:
    """None in the loader's own code, and in a function that has no frame."""
    ours = next((code.co_filename for code, _, _ in stack if _is_the_loaders(code.co_filename)), "")
    stack = [one for one in stack if not (_is_the_loaders(one[0].co_filename) or _lacks_a_name(one[0]))]
    users = next((n for n, (code, _, names) in enumerate(stack) if is_users(code, names)), None)
    if not stack or (users is None and ours.startswith(_HANDING_OVER)):
        return None
    transform = _transform(stack if users is None else stack[: users + 1])
    if users is not None:
        code, line, names = stack[users]
        name = transform.__name__ if transform else _qualified(code, names)
        return Spot(name, code.co_filename, line or 0, transform is not None)
    if transform is not None:
        return Spot(transform.__name__, transform.__module__, 0, is_transform=True)
    reads = next((n for n, (code, _, _) in enumerate(stack) if code.co_name in _PROTOCOL), len(stack))
    code, line, names = stack[max(0, reads - 1)]
    return Spot(_qualified(code, names), code.co_filename, line or 0)


def _lacks_a_name(code: CodeType) -> bool:
    """Python 3.10 does not say which function a comprehension is in, so its caller stands for it."""
    return not hasattr(code, "co_qualname") and code.co_name.endswith(("comp>", "<genexpr>"))


def _transform(stack: Sequence[RawFrame]) -> type | None:
    """The innermost class whose objects can be called. A helper of a base class counts for its caller."""
    found = None
    for code, _, names in stack:
        cls = names.get(_qualified(code, names).partition(".")[0])
        if not issubclass(type(cls), type) or not any("__call__" in vars(base) for base in cls.__mro__):  # type: ignore[union-attr]
            continue
        assert isinstance(cls, type)
        if cls.__module__.startswith(_NO_TRANSFORMS) or _is_pythons(code.co_filename):
            continue
        if found is not None and found not in cls.__mro__:
            break
        found = cls
    return found


def _is_pythons(file: str) -> bool:
    return file.startswith(_NOT_THE_USERS[1:]) and "site-packages" not in file


def _qualified(code: CodeType, namespace: dict[str, Any]) -> str:
    if name := getattr(code, "co_qualname", None):
        return _COMPREHENSION.sub("", name).rpartition("<locals>.")[2]
    for cls in list(namespace.values()):  # Python 3.10
        if issubclass(type(cls), type) and getattr(vars(cls).get(code.co_name), "__code__", None) is code:
            return f"{cls.__name__}.{code.co_name}"
    return code.co_name


def as_text(stack: Iterable[RawFrame]) -> str:
    """In the form that ``faulthandler`` writes."""
    return "".join(f'  File "{code.co_filename}", line {n or 0} in {code.co_name}\n' for code, n, _ in stack)


def lines_in(text: str) -> tuple[Line, ...]:
    """The frames of such a text, without the loader's own. Of several threads, the one that has crashed."""
    if "Current thread 0x" in text:  # without the GIL, only that one is written, and it has no heading
        text = text.partition("Current thread 0x")[2].partition("\n\n")[0]
    found = (Line(file, int(line), function) for file, line, function in _LINE.findall(text))
    return tuple(line for line in found if not _is_the_loaders(line.file))
