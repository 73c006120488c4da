"""A graph as the lines of a tree, for ``explain()``. A pipe stands below its inputs.

┌─ IterableWrapper(range of 8)
│  demux(parity)[0]
├─ demux(parity)[1], as above
zip
"""

from collections import Counter

from torchdata_ext._compat import pipes_compat
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import Lookup, SharedDraws
from torchdata_ext._pipes.savable import Tracked
from torchdata_ext._pipes.traits import traits


def outline(root: Pipe) -> list[str]:
    return _Outline(root).lines(root)


def _shown(pipe: Pipe) -> Pipe:
    """The pipe itself, or the user's one that a plan has wrapped in it."""
    while isinstance(pipe, (SharedDraws, Tracked)):
        (pipe,) = graph.inputs(pipe)
    return pipe


def _inputs(pipe: Pipe) -> list[Pipe]:
    """A look-up's line also stands for the pipe that it indexes."""
    if _shown(pipe) is not pipe:
        return []
    indexed = traits(pipe)._looked_up()
    return [
        one
        for source in graph.inputs(pipe)
        for one in (graph.inputs(source) if source is indexed else [source])
    ]


class _Outline:
    """A pipe that several others read is written out once. Such pipes of one name get numbers."""

    def __init__(self, root: Pipe) -> None:
        readers = Counter(id(_shown(one)) for pipe in graph.pipes(root) for one in _inputs(pipe))
        self._shared = {id(pipe): graph.name(pipe) for pipe in graph.pipes(root) if readers[id(pipe)] > 1}
        self._namesakes, self._written = Counter(self._shared.values()), Counter[str]()
        self._suffixes: dict[int, str] = {}  # of those that are written out

    def lines(self, pipe: Pipe) -> list[str]:
        pipe = _shown(pipe)
        indexed = traits(pipe)._looked_up()
        is_of_pipe = isinstance(pipe, Lookup) and pipes_compat.is_pipe(indexed)
        name = f"{graph.name(indexed)}[index]" if is_of_pipe else graph.name(pipe)
        if pipes_compat.kind(pipe) == "branch":  # one line stands for it and for the pipe that divides
            pipe = _shown(pipe.main_datapipe)
        if id(pipe) in self._suffixes:
            return [f"{name}{self._suffixes[id(pipe)]}, as above"]
        inputs, lines = _inputs(pipe), []
        self._suffixes[id(pipe)] = ""
        for number, source in enumerate(inputs):
            first, *rest = self.lines(source)
            corner, side = ("", "") if len(inputs) == 1 else ("├─ " if number else "┌─ ", "│  ")
            lines += [corner + first, *(side + line for line in rest)]
        if (shared := self._shared.get(id(pipe))) and self._namesakes[shared] > 1:
            self._written[shared] += 1
            self._suffixes[id(pipe)] = f" #{self._written[shared]}"
        return [*lines, name + self._suffixes[id(pipe)]]
