"""The state protocol of our own pipes, and the pipe through which one of the user's reads its input."""

import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._pipes import graph, savable
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.savable import Tracked
from torchdata_ext._pipes.signature import signature
from torchdata_ext._pipes.traits import PipeTraits
from torchdata_ext._state.snapshots import Unsavable, freeze
from torchdata_ext._state.sources import Keeper, SavableItems

_FORMAT = "torchdata_ext.pipe"
MOST_BYTES = 256 << 20  # of a pipe's buffers in all shards, beyond which they are not saved
_MOST_AFTER_BREAK = 1 << 20  # a pipe holds no buffer once its iterator is gone


def keeper_for(root: Pipe, most_bytes: int) -> Keeper:
    keeper = Keeper(most_bytes)
    keeper.objects = [owner for pipe in graph.pipes(root) if (owner := savable.iterated_by(pipe)) is not None]
    return keeper


class _Standing(NotUserData):
    """Where a pipe that is iterated directly stands. The pipe owns it, and its copies do not get it."""

    def __init__(self) -> None:
        self.save: Callable[[], Any] | None = None  # of the pass that runs
        self.left_at: Any = None  # of the last one, or the reason why that is not known
        self.keeper = Keeper(MOST_BYTES)


class Resumable(IterDataPipe, PipeTraits):
    """The base of our pipes that have ``state_dict`` and ``load_state_dict``. A loader calls ``_open``."""

    _is_savable = True
    _loaded: bytes | None = None
    _standing: _Standing | None = None
    # A generator may be closed after Python has emptied the modules, when no global name can be used.
    _exiting = staticmethod(sys.is_finalizing)

    def __iter__(self) -> Iterator[Any]:
        standing = self._standing = _Standing()
        keeper = standing.keeper = keeper_for(self, MOST_BYTES)
        cursor = self._open(self._take_loaded(keeper), keeper)
        standing.save = cursor.save
        try:
            for item in cursor.items:
                yield item
                del item
        except GeneratorExit:
            if self._exiting():
                raise
            keeper.most_bytes = _MOST_AFTER_BREAK
            try:
                standing.left_at = cursor.save()
            except Exception as error:
                standing.left_at = Unsavable(f"its iterator has been dropped, and {error}")
            raise
        except BaseException:
            standing.left_at = Unsavable("its last pass has raised")
            raise
        finally:
            standing.save, keeper.objects = None, ()
            if hasattr(cursor.items, "close"):
                cursor.items.close()

    def _take_loaded(self, keeper: Keeper) -> Any:
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            return None
        saved, finished = pickle.loads(loaded)
        own = keeper_for(self, 0).objects  # a loader's keeper has those of its whole graph
        keeper.restore({keeper.number_of(own[number]): state for number, state in finished.items()})
        return saved

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last item given, of this pipe and of all that it reads."""
        standing = self._standing or _Standing()
        try:
            if (reason := savable.obstacle(self)) is not None:
                raise Unsavable(reason)
            if isinstance(saved := standing.save() if standing.save else standing.left_at, Unsavable):
                raise Unsavable(str(saved))
            state = self._loaded or freeze((saved, standing.keeper.finished), graph.name(self))
        except Unsavable as error:
            raise TypeError(f"The state of {graph.name(self)} cannot be taken, because {error}.") from None
        return {"format": _FORMAT, "version": 1, "graph": signature(self), "state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next ``iter()`` go on from a state."""
        is_ours = isinstance(state_dict, dict) and state_dict.get("format") == _FORMAT
        if not is_ours or state_dict.get("version") != 1:
            raise ValueError(f"This is no state of {graph.name(self)}. Give what its state_dict() returned.")
        if state_dict["graph"] != signature(self):
            raise ValueError(
                f"The state is from a different graph: {state_dict['graph']}, not {signature(self)}. "
                "Build the same graph, or start without the state."
            )
        self._loaded = state_dict["state"]

    def __getstate__(self) -> Any:
        state = {name: value for name, value in self._attributes().items() if name != "_standing"}
        return state if IterDataPipe.getstate_hook is None else IterDataPipe.getstate_hook(state)

    def _attributes(self) -> dict[str, Any]:
        return vars(self)


def refuse_loaded_states(root: Pipe) -> None:
    """A pipe's own state is that of one reader, and a loader divides and rewrites the graph."""
    for pipe in graph.pipes(root):
        if isinstance(pipe, Resumable) and pipe._loaded is not None:
            raise ValueError(
                f"{graph.name(pipe)} has been given a state, which a loader cannot take up. "
                "Use the loader's own state_dict() and load_state_dict(), which cover its pipes."
            )


def open_source(source: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    """The input of one of our pipes. If its place cannot be saved, it is iterated as it stands."""
    reason = savable.obstacle(source)
    return savable.open_pipe(source, saved, keeper) if reason is None else savable.unsavable(source, reason)


def track_inputs(root: Pipe) -> list[Tracked]:
    """Put a ``Tracked`` before each of the user's pipes that has the protocol. Return all that there are."""
    for pipe in filter(savable.is_users, graph.pipes(root)):
        for source in graph.inputs(pipe):
            if isinstance(source, IterDataPipe) and not isinstance(source, Tracked):
                graph.replace_input(pipe, source, Tracked(source))
    return [pipe for pipe in graph.pipes(root) if isinstance(pipe, Tracked)]


def untrack_inputs(root: Pipe) -> None:
    graph.replace_all(root, {id(one): one.source for one in graph.pipes(root) if isinstance(one, Tracked)})
