"""The caller's own calls of ``set_epoch``, recorded so that they win and so that workers can repeat them.

Nothing is stored on the user's object, so it pickles and copies as before. Its class gets a descriptor that
gives everyone the original method, except for an instance that is being watched.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import pickle
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle

from torchdata_ext._plan import set_epoch_analysis
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.set_epoch_analysis import Evidence
from torchdata_ext._rng import generators

_MOST_CALLS = 256  # a new worker repeats at most these for each object

_serials = itertools.count(1)
_thread = threading.local()
unrepeatable: deque[str] = deque(maxlen=1)  # a warning that a worker is yet to pass on


class Call(NamedTuple):
    """One call that the caller made."""

    serial: int
    token: int  # of the object's history
    within: int | None  # the token of a wrapper whose own ``set_epoch`` made this call
    arguments: bytes  # with the generators' states and digests of its effect, so that a repeat can match it


class HookOrders(NamedTuple):
    """What each process does with the hooks of its objects in one epoch."""

    policy: bool | None = None  # the ``hooks`` argument
    counted: frozenset[int] = frozenset()  # the tokens of the objects that get the loader's number
    calls: tuple[Call, ...] = ()
    callers: frozenset[int] = frozenset()  # the tokens of the objects whose epoch the caller decides


@dataclasses.dataclass
class History:
    """What is known of one object's epochs. The object shares it with the copies that graphs make."""

    token: int
    evidence: Evidence
    calls: deque[Call] = dataclasses.field(default_factory=lambda: deque(maxlen=_MOST_CALLS))
    counted_to: int | None = None  # the number that a loader gave it last


@dataclasses.dataclass
class Record:
    """One watched object. It lives as long as that object does, or as long as a loader holds it."""

    history: History
    applied: int  # the serial of the last call that this copy has had
    stored: int | None  # its epoch attribute, when it was last looked at
    pid: int | None  # the process in which calls are the caller's
    keeps: object = None  # the object itself if it has no weak references, so that its id is not reused


_records: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_kept: dict[int, Record] = {}


class _WatchedMethod:
    """Stands in a class for its ``set_epoch``."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function = function

    def __get__(self, obj: object, owner: type | None = None) -> Any:
        function = self.function
        if id(obj) not in _records:
            return function.__get__(obj, owner)

        @functools.wraps(function)
        def recording(obj: object, /, *args: Any, **kwargs: Any) -> Any:
            return _call_and_record(function, obj, args, kwargs)

        return types.MethodType(recording, obj)

    def __reduce__(self) -> Any:
        """A class that is pickled by value gets its own function back."""
        return operator.getitem, ([self.function], 0)


def _call_and_record(
    function: types.FunctionType, obj: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    record, outer = find(obj), getattr(_thread, "calling", None)
    if record is None or record.pid != os.getpid() or outer in (0, record.history.token):
        return function(obj, *args, **kwargs)
    before = [(generator, generators.get_state(generator)) for generator in _generators_of(obj)]
    began_with = _digest_of(obj)
    with _calling(record.history.token):
        result = function(obj, *args, **kwargs)
    drawn = {
        number: state
        for number, (generator, state) in enumerate(before)
        if generators.plain(state) != generators.plain(generators.get_state(generator))
    }
    _note(obj, record, outer, (args, kwargs, drawn, (began_with, _digest_of(obj))))
    return result


def _digest_of(obj: object) -> int:
    return digest(set_epoch_analysis.named_values(obj), objects=False)


def _generators_of(obj: object) -> list[generators.AnyGenerator]:
    return [*generators.GLOBALS, *filter(generators.is_own, set_epoch_analysis.named_values(obj))]


def _call_again(obj: Any, arguments: bytes) -> None:
    args, kwargs, drawn, (began_with, ended_with) = pickle.loads(arguments)
    begins_alike = _digest_of(obj) == began_with
    before = generators.SavedStates()
    for number, generator in enumerate(_generators_of(obj)):
        if number in drawn:
            generators.set_state(generator, drawn[number])
    obj.set_epoch(*args, **kwargs)
    if begins_alike and _digest_of(obj) != ended_with:
        unrepeatable.append(
            f"{type(obj).__name__}.set_epoch() gave another result when a persistent worker repeated your "
            "call, so items may be lost or repeated. Derive all that it does from its argument, or pass "
            "hooks=False to keep such calls from the workers."
        )
    before.restore()


def _note(obj: object, record: Record, within: int | None, arguments: tuple[Any, ...]) -> None:
    history = record.history
    history.evidence, record.stored = Evidence.SET, set_epoch_analysis.stored_epoch(obj)
    if set_epoch_analysis.uses_shared_memory(obj):
        history.calls.clear()  # an older call would set every process back
        if not set_epoch_analysis.stores_privately(obj):
            return
    with contextlib.suppress(Exception):  # arguments that do not pickle cannot reach a worker
        call = Call(next(_serials), history.token, within, cloudpickle.dumps(arguments))
        history.calls.append(call)
        record.applied = call.serial


@contextlib.contextmanager
def _calling(token: int) -> Iterator[None]:
    outer, _thread.calling = getattr(_thread, "calling", None), token
    try:
        yield
    finally:
        _thread.calling = outer


def by_the_loader() -> contextlib.AbstractContextManager[None]:
    """Calls that are made inside this are not the caller's."""
    return _calling(0)


def has_set_epoch(obj: object) -> bool:
    return isinstance(getattr(type(obj), "set_epoch", None), types.FunctionType)


def find(obj: object) -> Record | None:
    return _records.get(id(obj))


def _register(obj: object, record: Record) -> Record:
    _records[id(obj)] = record
    try:
        weakref.finalize(obj, _forget, id(obj)).atexit = False  # type: ignore[misc]
        _kept[id(obj)] = record
    except TypeError:
        record.keeps = obj
    return record


def _forget(key: int) -> None:
    _records.pop(key, None)
    _kept.pop(key, None)


def watch(obj: object) -> Record:
    """Record the calls from now on, and catch up with an epoch attribute that was assigned directly."""
    stored, record = set_epoch_analysis.stored_epoch(obj), find(obj)
    owner = next(base for base in type(obj).__mro__ if "set_epoch" in vars(base))
    if isinstance(function := vars(owner)["set_epoch"], types.FunctionType):
        type.__setattr__(owner, "set_epoch", _WatchedMethod(function))
    if record is None:
        history = History(next(_serials), set_epoch_analysis.evidence(obj))
        return _register(obj, Record(history, 0, stored, os.getpid()))
    if stored not in (None, record.stored, record.history.counted_to):
        _note(obj, record, None, ((stored,), {}, {}, (None, None)))
    record.stored, record.pid = stored, os.getpid()
    return record


def copied(original: object, copy: object) -> None:
    """Have later calls on a pipe reach the copy of it that a loader runs."""
    if has_set_epoch(original):
        _register(copy, dataclasses.replace(watch(original), keeps=None))


def describe(obj: object) -> tuple[object, int, int] | None:
    """What ``adopt`` needs in a process that is sent a pickle of the object."""
    record = find(obj)
    return None if record is None else (obj, record.history.token, record.applied)


def adopt(obj: object, token: int, applied: int) -> None:
    _kept[id(obj)] = _register(obj, Record(History(token, Evidence.NONE), applied, None, None))


def repeat(calls: tuple[Call, ...], objects: list[Any]) -> bool:
    """Make the calls that these copies have not had, in order. Say whether there were any."""
    watched = [(obj, record) for obj in objects if (record := find(obj))]
    tokens, repeated = {record.history.token for _, record in watched}, False
    for call in calls:
        for obj, record in watched:
            if record.history.token == call.token and record.applied < call.serial:
                record.applied, repeated = call.serial, True
                if call.within not in tokens:
                    _call_again(obj, call.arguments)
                record.stored = set_epoch_analysis.stored_epoch(obj)
    return repeated
