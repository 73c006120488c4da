"""The ``executor`` argument: what it may be, and how a copy of its loader finds it again.

No executor can be pickled, but torchdata's DataLoader2 copies its service by a pickle.
"""

import weakref
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

from torchdata_ext._system import identity

BATCHES_FOR_EACH_CALL = 2  # the prefetch depth: one that loads, and one that waits for the consumer

_pickled: "weakref.WeakValueDictionary[_Reference, Executor]" = weakref.WeakValueDictionary()


def check(executor: object) -> None:
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor={executor!r} is not valid. Give a concurrent.futures.Executor, such as a "
            "ProcessPoolExecutor or Dask's client.get_executor(), or None."
        )
    if isinstance(executor, ThreadPoolExecutor):
        raise runs_here(executor)


def name_of(executor: object) -> str:
    return f"executor={type(executor).__name__}"


def runs_here(executor: object) -> ValueError:
    return ValueError(
        f"{name_of(executor)} runs its calls in the training process, where samples would reseed the "
        "generators that training draws from. Give an executor of processes, or use concurrency for threads."
    )


class _Reference(NamedTuple):
    process: str
    address: int


class _LeftBehind(Executor):
    """In the place of an executor that another process had."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("the loader was unpickled without its executor; set its attribute executor")


def by_reference(arguments: dict[str, Any]) -> dict[str, Any]:
    """A loader's arguments, in a form that can be pickled."""
    if not isinstance(executor := arguments.get("executor"), Executor):
        return arguments
    reference = _Reference(identity.of_this_process(), id(executor))
    _pickled[reference] = executor
    return {**arguments, "executor": reference}


def resolved(arguments: dict[str, Any]) -> dict[str, Any]:
    if type(reference := arguments.get("executor")) is not _Reference:
        return arguments
    is_ours = reference.process == identity.of_this_process() and reference in _pickled
    return {**arguments, "executor": _pickled[reference] if is_ours else _LeftBehind()}
