"""``on_error`` in a part of a graph that runs as it stands: a map's failure drops its item."""

from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext._compat import pipes_compat
from torchdata_ext._pipes import graph, sharding
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import Mapped, PerItem
from torchdata_ext._state.failures import FailureLog, describe_item, failure_of


def guard(root: Pipe, log: FailureLog) -> Pipe:
    for pipe in sharding.droppable(root):
        if pipes_compat.kind(pipe) == "flatmap":
            fn = pipe.fn.fn if isinstance(pipe.fn, _GuardedFlatmap) else pipe.fn
            pipe.fn = _GuardedFlatmap(fn, graph.name(pipe), log)
            continue
        if not isinstance(pipe, PerItem):
            mapped = Mapped(pipe.datapipe, pipes_compat.map_function(pipe), graph.name(pipe))
            root, pipe = graph.replace(root, pipe, mapped), mapped
        pipe._failures = log
    return root


class _GuardedFlatmap:
    """A flatmap's function, whose results for an item end where it raises."""

    def __init__(self, fn: Callable[..., Any], name: str, log: FailureLog) -> None:
        self.fn, self._name, self._log = fn, name, log

    def _note(self, item: Any, error: Exception) -> None:
        self._log.add(failure_of(describe_item(item), self._name, error))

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
