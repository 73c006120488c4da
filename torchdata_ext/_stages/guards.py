"""``on_error`` in a part of a graph that runs as it stands: a map's failure drops its item."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext._compat import pipes_compat
from torchdata_ext._plan import graph, sharding
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.pipes import Mapped, PerItem
from torchdata_ext._stages.failures import FailureLog, failure_of

_Note = Callable[[Any, Exception], None]


def guard(root: Pipe, log: FailureLog) -> Pipe:
    for pipe in sharding.droppable(root):
        note = functools.partial(_note, log, graph.name(pipe))
        if pipes_compat.kind(pipe) == "flatmap":
            pipe.fn = _GuardedFlatmap(pipe.fn.fn if isinstance(pipe.fn, _GuardedFlatmap) else pipe.fn, note)
            continue
        if not isinstance(pipe, PerItem):
            mapped = Mapped(pipe.datapipe, pipes_compat.map_function(pipe), graph.name(pipe))
            root, pipe = graph.replace(root, pipe, mapped), mapped
        pipe._on_failure = note
    return root


def _note(log: FailureLog, stage: str, item: Any, error: Exception) -> None:
    log.add(failure_of(item, stage, error))


class _GuardedFlatmap:
    """A flatmap's function, whose results for an item end where it raises."""

    def __init__(self, fn: Callable[..., Any], note: _Note) -> None:
        self.fn, self._note = fn, note

    def __call__(self, *values: Any) -> Any:
        item = values[0] if len(values) == 1 else values
        try:
            results = self.fn(*values)
        except Exception as error:
            self._note(item, error)
            return ()
        return results if isinstance(results, (list, tuple)) else self._until_failure(item, results)

    def _until_failure(self, item: Any, results: Any) -> Iterator[Any]:
        try:
            yield from results
        except Exception as error:
            self._note(item, error)
