"""The wrapper by which a loader times a pipe's function."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from torchdata_ext._pipes import graph


class Timer:
    """A stage's function, with the seconds spent in it."""

    __slots__ = "func", "seconds"

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func, self.seconds = func, 0.0

    @property
    def __name__(self) -> str:
        return graph.function_name(self.func)

    def __call__(self, *values: Any) -> Any:
        started = perf_counter()
        result = self.func(*values)
        self.seconds += perf_counter() - started
        return result
