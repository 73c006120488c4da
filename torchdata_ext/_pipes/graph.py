"""Read, copy and rewire a graph of pipes in time that does not depend on its data.

Torch's ``traverse_dps`` finds edges by pickling every collection that a pipe holds. Here a container is
taken for data, and skipped, once a run of its elements holds no pipe.
"""

import functools
import inspect
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._compat.datapipe_types import SHARDING_PRIORITIES
from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._objects import set_epoch_updates
from torchdata_ext._pipes.traits import traits

Pipe = Any
_Copies = dict[int, tuple[Pipe, Pipe]]  # by id: a pipe, which keeps that id its own, and its copy
_CONTAINERS = (list, tuple, set, dict, deque)
_RUN_BY_DEPTH = (100, 16, 4)  # elements without a pipe after which a container counts as data
MOST_DEPTH = 250  # docs/api.md states it. Iterating takes two or three frames for each pipe
_COPY_UP_TO = 1024  # a longer container is data, and copies of the graph share it


def inputs(pipe: Pipe) -> list[Pipe]:
    found = {id(p): p for value in vars(pipe).values() for p in _pipes_in(value) if p is not pipe}
    return list(found.values())


def _pipes_in(value: Any, depth: int = 0) -> Iterator[Pipe]:
    if is_pipe(value):
        yield value
    elif isinstance(value, _CONTAINERS) and depth < len(_RUN_BY_DEPTH):
        run = 0
        for element in value.items() if isinstance(value, dict) else value:
            run += 1
            for part in element if isinstance(value, dict) else (element,):
                for pipe in _pipes_in(part, depth + 1):
                    run = 0
                    yield pipe
            if run > _RUN_BY_DEPTH[depth]:
                return


def pipes(root: Pipe, stop: Callable[[Pipe], bool] | None = None) -> list[Pipe]:
    """Every pipe once, breadth first from the output, but none behind a pipe that ``stop`` picks."""
    found, seen = [root], {id(root)}
    for pipe in found:
        for source in () if stop is not None and stop(pipe) else inputs(pipe):
            if id(source) not in seen:
                seen.add(id(source))
                found.append(source)
    return found


def _swapped(value: Any, swap: Callable[[Pipe], Pipe]) -> Any:
    """``value`` with every pipe in it swapped. Whatever holds no pipe is returned as it is."""
    if is_pipe(value):
        return swap(value)
    if next(_pipes_in(value), None) is None:
        return value
    if isinstance(value, dict):
        result = value.copy()
        result.clear()
        result.update((_swapped(key, swap), _swapped(item, swap)) for key, item in value.items())
        return result
    elements = [_swapped(element, swap) for element in value]
    return type(value)(*elements) if hasattr(value, "_fields") else type(value)(elements)


def replace(root: Pipe, old: Pipe, new: Pipe) -> Pipe:
    """Make every reader of ``old``, except ``new``, read ``new``. Return the graph's output."""
    return replace_all(root, {id(old): new})


def replace_all(root: Pipe, new_for: dict[int, Pipe]) -> Pipe:
    """As ``replace`` for the pipes with these ids, in one walk."""

    def swap(reader: Pipe, source: Pipe) -> Pipe:
        new = new_for.get(id(source), source)
        return source if new is reader else new

    for pipe in [*pipes(root), *new_for.values()] if new_for else ():
        if any(id(source) in new_for for source in inputs(pipe)):
            state = pipe.__dict__
            state.update({k: _swapped(v, functools.partial(swap, pipe)) for k, v in state.items()})
    return new_for.get(id(root), root)


def replace_input(pipe: Pipe, old: Pipe, new: Pipe) -> None:
    state = pipe.__dict__
    state.update({k: _swapped(v, lambda p: new if p is old else p) for k, v in state.items()})


def _sources_first(root: Pipe) -> list[Pipe]:
    """Every pipe once, after those that it reads. A graph that is too deep to run is refused."""
    path, seen, done = [(root, iter(inputs(root)))], {id(root)}, []
    while path:
        if len(path) > MOST_DEPTH:
            raise ValueError(
                f"This graph is over {MOST_DEPTH} pipes deep, which is near Python's recursion limit. Join "
                "maps into one function, and give all sources to one call, as in first.concat(*others)."
            )
        source = next((one for one in path[-1][1] if id(one) not in seen), None)
        if source is None:
            done.append(path.pop()[0])
        else:
            seen.add(id(source))
            path.append((source, iter(inputs(source))))
    return done


def clone(root: Pipe) -> Pipe:
    """Copy the pipes as pickling would, but share their functions, datasets and long containers."""
    copies: _Copies = {}
    for pipe in _sources_first(root):  # in this order, the recursion stays shallow
        _clone(pipe, copies)
    return copies[id(root)][1]


def _clone(pipe: Pipe, copies: _Copies) -> Pipe:
    if id(pipe) in copies:
        return copies[id(pipe)][1]
    attribute = functools.partial(_clone_attribute, copies)
    build, arguments, *rest = pipe.__reduce_ex__(4)
    state, new = rest[0] if rest else None, build(*map(attribute, arguments))
    copies[id(pipe)] = pipe, new
    if isinstance(state, dict):
        state = {key: attribute(value) for key, value in state.items()}
    else:
        state = tuple(map(attribute, state)) if type(state) is tuple else attribute(state)
    if state is not None and hasattr(type(new), "__setstate__"):
        new.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for key, value in {**(attributes or {}), **slots}.items():
            object.__setattr__(new, key, value)
    set_epoch_updates.copied(pipe, new)
    return new


def _clone_attribute(copies: _Copies, value: Any) -> Any:
    if isinstance(value, types.MethodType) and is_pipe(value.__self__):
        return types.MethodType(value.__func__, _clone(value.__self__, copies))
    swapped = _swapped(value, functools.partial(_clone, copies=copies))
    if swapped is value and type(value) in (list, set, dict, deque) and len(value) <= _COPY_UP_TO:
        return value.copy()
    return swapped


def has_method(pipe: Pipe, name: str) -> bool:
    return hasattr(type(pipe), name) and inspect.ismethod(getattr(pipe, name))


def is_sharding_point(pipe: Pipe) -> bool:
    """Whether the pipe divides its items among workers."""
    if pipes_compat.kind(pipe) == "sharding_filter":
        return pipe.sharding_group_filter in (None, SHARDING_PRIORITIES.MULTIPROCESSING)
    return pipes_compat.kind(pipe) == "dispatch" or has_method(pipe, "apply_sharding")


def up_to(root: Pipe, picks: Callable[[Pipe], bool]) -> dict[int, Pipe]:
    """By id, the pipes that are picked and all that they read."""
    return {id(pipe): pipe for point in filter(picks, pipes(root)) for pipe in pipes(point)}


def readers(root: Pipe) -> dict[int, list[Pipe]]:
    """By the id of each pipe, those that read it."""
    found = defaultdict(list)
    for pipe in pipes(root):
        for source in inputs(pipe):
            found[id(source)].append(pipe)
    return found


def from_on(root: Pipe, picks: Callable[[Pipe], bool]) -> set[int]:
    """The ids of the pipes that are picked, and of all that come after one."""
    readers_of, pending, found = readers(root), list(filter(picks, pipes(root))), set()
    while pending:
        if id(pipe := pending.pop()) not in found:
            found.add(id(pipe))
            pending += readers_of[id(pipe)]
    return found


def shards(pipe: Pipe) -> bool:
    """Whether the pipe divides its items among workers or ranks."""
    return is_sharding_point(pipe) or pipes_compat.kind(pipe) == "sharding_filter"


def shards_by_itself(pipe: Pipe) -> bool:
    """Whether the pipe divides its items among workers that have no dispatcher, as a DataLoader's."""
    return is_sharding_point(pipe) and pipes_compat.kind(pipe) != "dispatch"


def shares_a_source(root: Pipe) -> bool:
    """Whether the graph holds only some of the branches of a ``fork``, ``demux`` or ``unzip``."""
    trunks = [pipe.main_datapipe for pipe in pipes(root) if pipes_compat.kind(pipe) == "branch"]
    branches = Counter(map(id, trunks))
    return any(branches[id(trunk)] < trunk.num_instances for trunk in trunks)


def shuffles(root: Pipe) -> bool:
    """Whether the graph has a pipe that torch takes for a shuffle."""
    return any(has_method(pipe, "set_shuffle") and has_method(pipe, "set_seed") for pipe in pipes(root))


def random_pipes(root: Pipe) -> tuple[list[Pipe], list[Pipe]]:
    """The pipes to seed: those up to a sharding point, which all workers seed alike, and the others.

    The order is torchdata's, so that a seed shuffles as it does under ``InProcessReadingService``.
    """
    shared = up_to(root, shards)
    return (
        [pipe for pipe in shared.values() if has_method(pipe, "set_seed")],
        [pipe for pipe in pipes(root) if id(pipe) not in shared and has_method(pipe, "set_seed")],
    )


def function_name(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = default_collate if fn is torch_compat.collate else fn
    return getattr(fn, "__name__", type(fn).__name__)


def name(pipe: Pipe) -> str:
    """What a user would call the pipe."""
    kind = pipes_compat.kind(pipe)
    if (own := traits(pipe)._describe()) is not None:
        return own
    if kind == "branch":
        return f"{name(pipe.main_datapipe)}[{pipe.instance_id}]"
    if kind == "batch":
        return f"batch({pipe.batch_size}{', drop_last=True' if pipe.drop_last else ''})"
    word, fn = pipes_compat.written_as(pipe)
    return word if fn is None else f"{word}({function_name(fn)})"
