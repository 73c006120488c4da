"""Pickle wrappers that forward unknown attributes, through ``__getattr__``, to an object that they hold.

Unpickling asks a new, empty instance for ``__setstate__``. Such a wrapper then looks for the object that it
does not hold yet, which calls ``__getattr__`` again, until ``RecursionError``.
"""

import copyreg
import types
from typing import Any

from torchdata_ext._transport.attributes import attributes


def reduce(obj: Any) -> Any:
    """A value for ``reducer_override``: the usual pickle, with a state that is set without asking."""
    cls: Any = type(obj)
    if not hasattr(cls, "__getattr__") or issubclass(cls, (type, types.ModuleType)):
        return NotImplemented
    usual = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    if not usual or hasattr(cls, "__setstate__") or cls in copyreg.dispatch_table:
        return NotImplemented
    make, arguments, state, *items = cls.__reduce_ex__(obj, 5)
    if not hasattr(cls, "__getstate__"):  # so Python 3.10, which may have asked the held object instead
        own = vars(obj) if cls.__dictoffset__ else {}
        state = own, {name: value for name, value in attributes(obj).items() if name not in own}
    return make, arguments, state, *items, _set_state


def _set_state(obj: Any, state: Any) -> None:
    own, slots = state if isinstance(state, tuple) else (state, {})
    if own:
        object.__getattribute__(obj, "__dict__").update(own)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)
