"""Private names and inner workings of the DataPipes of torch and torchdata."""

import functools
import inspect
import itertools
import random
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext._compat import frames
from torchdata_ext._compat.datapipe_types import Batcher, IterDataPipe, IterWrapper, MapDataPipe, MapWrapper

_KINDS = {
    "iter.callable.MapperIterDataPipe": "map",
    "iter.callable.CollatorIterDataPipe": "collate",
    "iter.combinatorics.ShufflerIterDataPipe": "shuffle",
    "iter.combining._ChildDataPipe": "branch",
    "iter.combining.ConcaterIterDataPipe": "concat",
    "iter.combining.MultiplexerIterDataPipe": "mux",
    "iter.combining.ZipperIterDataPipe": "zip",
    "iter.grouping.BatcherIterDataPipe": "batch",
    "iter.grouping.GrouperIterDataPipe": "groups",
    "iter.transform.bucketbatcher.MaxTokenBucketizerIterDataPipe": "groups",
    "iter.util.rows2columnar.Rows2ColumnarIterDataPipe": "groups",
    "iter.grouping.UnBatcherIterDataPipe": "unbatch",
    "iter.selecting.FilterIterDataPipe": "filter",
    "iter.transform.callable.FlatMapperIterDataPipe": "flatmap",
    "iter.sharding.ShardingFilterIterDataPipe": "sharding_filter",
    "iter.utils.IterableWrapperIterDataPipe": "wrapper",
    "map.combinatorics.ShufflerIterDataPipe": "index_shuffle",
    "iter.util.cacheholder.InMemoryCacheHolderIterDataPipe": "cache",
    "iter.util.cycler.CyclerIterDataPipe": "cycle",
    "iter.util.distributed.FullSyncIterDataPipe": "fullsync",
    "iter.util.prefetcher.PinMemoryIterDataPipe": "pin",
    "iter.util.header.HeaderIterDataPipe": "header",
    "iter.util.mux_longest.MultiplexerLongestIterDataPipe": "mux",
    "iter.util.prefetcher.PrefetcherIterDataPipe": "prefetch",
    "iter.util.samplemultiplexer.SampleMultiplexerDataPipe": "mux",
    "iter.util.sharding.ShardingRoundRobinDispatcherIterDataPipe": "dispatch",
    "map.util.cacheholder.InMemoryCacheHolderMapDataPipe": "cache",
    "map.util.converter.MapToIterConverterIterDataPipe": "index_order",
}
_DIVIDERS = {  # the functional forms give their branches, and these are behind them
    "_DemultiplexerIterDataPipe": "demux",
    "_ForkerIterDataPipe": "fork",
    "_RoundRobinDemultiplexerIterDataPipe": "round_robin_demux",
    "_UnZipperIterDataPipe": "unzip",
    "_UnZipperMapDataPipe": "unzip",
}
_FUNCTION_FIELDS = "fn", "filter_fn", "classifier_fn", "group_key_fn", "key_fn"
_GRAPH_PICKLERS = {
    ("torch.utils.data.graph", "_list_connected_datapipes"),
    ("torchdata.dataloader2.graph._serialization", "clone"),
}
_KIND_BY_NAME = {
    f"{package}.datapipes.{name}": kind
    for name, kind in _KINDS.items()
    for package in ("torch.utils.data", "torchdata")
}


class Raised:
    """An exception in the place of a result, which whoever reads the results takes out once."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def take(self) -> Exception:
        """Frames in the error's traceback may hold this object, so it must not hold the error any longer."""
        return self._errors.pop()


class ErrorsAsResults(Iterator[Any]):
    """Gives an iterator's exceptions as results, since torch's and torchdata's iterators end at one."""

    def __init__(self, results: Iterator[Any]) -> None:
        self._results = results

    def __next__(self) -> Any:
        try:
            return next(self._results)
        except StopIteration:
            raise
        except Exception as error:
            return Raised(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)


def is_pipe(value: object) -> bool:
    return IterDataPipe in type(value).__mro__ or MapDataPipe in type(value).__mro__


def kind(pipe: object) -> str | None:
    """Which well-known pipe this is. A subclass may behave differently, so it is unknown."""
    cls = type(pipe)
    return _KIND_BY_NAME.get(f"{cls.__module__}.{cls.__qualname__}")


def written_as(pipe: object) -> tuple[str, Any]:
    """The functional form or the class by which a program makes this pipe, and the function that it gave."""
    cls = type(pipe)
    forms = (*IterDataPipe.functions.items(), *MapDataPipe.functions.items())
    form = next((word for word, make in forms if getattr(make, "args", ())[:1] == (cls,)), None)
    if not cls.__module__.startswith(("torch.", "torchdata.")):
        return form or cls.__name__, None
    word = form or _DIVIDERS.get(cls.__name__) or re.sub(r"(?<=.)(Iter|Map)?DataPipe$", "", cls.__name__)
    fn = next((vars(pipe)[field] for field in _FUNCTION_FIELDS if field in vars(pipe)), None)
    is_its_own = word == "round_robin_demux" or getattr(fn, "__name__", None) == "_no_op_fn"
    return word, None if is_its_own else fn


def _reset_and_chain(reference: Callable[[], Any], following: Callable[[int], int]) -> None:
    seed = (shuffle := reference())._seed
    type(shuffle).reset(shuffle)
    shuffle._seed = None if seed is None else following(seed)


def chain_seeds(shuffle: Any, following: Callable[[int], int]) -> None:
    """Have each pass of torch's shuffle seed the next, which would draw from the global generator."""
    shuffle.reset = functools.partial(_reset_and_chain, weakref.ref(shuffle), following)


def map_function(mapper: Any) -> Callable[[Any], Any]:
    """What a ``map`` or ``collate`` pipe does to one item, without a reference to its source."""
    if mapper.input_col is None:
        return mapper.fn
    detached = object.__new__(type(mapper))
    vars(detached).update(fn=mapper.fn, input_col=mapper.input_col, output_col=vars(mapper).get("output_col"))
    return detached._apply_fn


def flatmap_function(pipe: Any) -> Callable[[Any], Any]:
    """What a ``flatmap`` or ``unbatch`` pipe makes of one item."""
    if kind(pipe) == "unbatch":
        return lambda item: list(pipe._dive(item, pipe.unbatch_level))
    return map_function(pipe)


def function_of_columns(fn: Any) -> Any:
    """The user's own function, if this is what ``map_function`` gives for a map with an ``input_col``."""
    mapper: Any = fn.__self__ if inspect.ismethod(fn) else None
    return mapper.fn if kind(mapper) in ("map", "collate") else None


class _Arguments(Exception):
    """Carries what a mapper has picked from an item's columns out of it, before it changes the item."""


def _raise_arguments(*arguments: Any) -> None:
    raise _Arguments(*arguments)


def awaiting_columns(fn: Any) -> Callable[[Any], Any]:
    """For an ``async def``: the same map, which puts the result into the column and not the coroutine."""
    if (inner := function_of_columns(fn)) is None:
        return fn

    def apply(stand_in: Callable[..., Any], item: Any) -> Any:
        mapper = object.__new__(type(fn.__self__))
        vars(mapper).update(vars(fn.__self__), fn=stand_in)
        return mapper._apply_fn(item)

    async def awaited(item: Any) -> Any:
        try:
            apply(_raise_arguments, item)
        except _Arguments as picked:
            arguments = picked.args
        result = await inner(*arguments)
        return apply(lambda *_: result, item)

    return awaited


def shards_in_groups(pipe: Any) -> bool:
    """Whether ``apply_sharding`` takes a ``sharding_group``."""
    return len(inspect.signature(pipe.apply_sharding).parameters) >= 3


def shuffled(shuffle: Any, items: Iterator[Any]) -> Iterator[Any]:
    """What a ``shuffle`` pipe makes of ``items``: the same order, in a third of the time."""
    if type(shuffle.buffer_size) is not int:
        return iter(shuffle)
    return shuffle_pass(shuffle, items)[0]


def shuffle_pass(shuffle: Any, items: Iterator[Any]) -> tuple[Iterator[Any], list[Any], random.Random]:
    """Those items, and the buffer and the generator, which may be set before the first is taken."""
    shuffle.reset()
    size, buffer, generator = int(shuffle.buffer_size), shuffle._buffer, shuffle._rng
    return _through_buffer(items, buffer, size, generator) if shuffle._enabled else items, buffer, generator


def _through_buffer(items: Iterator[Any], buffer: list[Any], size: int, rng: random.Random) -> Iterator[Any]:
    buffer += itertools.islice(items, size - len(buffer))
    draw, bits = rng.getrandbits, size.bit_length()
    for item in items if len(buffer) == size else ():
        while (place := draw(bits)) >= size:  # as ``randint`` draws
            pass
        chosen, buffer[place] = buffer[place], item
        yield chosen
    while buffer:
        yield buffer.pop(rng.randrange(len(buffer)))


def is_shuffling(shuffle: Any) -> bool:
    """Whether ``set_shuffle`` has left it on."""
    return bool(vars(shuffle).get("_enabled"))


def shuffle_buffer(pipe: Any) -> list[Any]:
    return pipe._buffer


def empty_pipe(pipe: Any, only_known: bool = False) -> None:
    """Drop what a pipe buffers. Torch's shuffles would draw a seed and a new order in ``reset``."""
    if kind(pipe) == "shuffle":
        pipe._buffer = []
    elif kind(pipe) == "index_shuffle":
        pipe._shuffled_indices = []
    elif isinstance(pipe, IterDataPipe) and not only_known:
        pipe.reset()


def unwrap_pipe(dataset: Any) -> Any:
    """Torch's DataLoader wraps a pipe that it is given."""
    return vars(dataset)["_datapipe"] if isinstance(dataset, (IterWrapper, MapWrapper)) else dataset


def wrap_pipe(dataset: Any) -> Any:
    """What torch's DataLoader holds in the place of this dataset."""
    if isinstance(dataset, IterDataPipe):
        return IterWrapper(dataset)
    return MapWrapper(dataset) if isinstance(dataset, MapDataPipe) else dataset


def makes_batches(pipe: object) -> bool:
    return kind(pipe) in ("batch", "groups") or isinstance(pipe, Batcher)


def is_sample_multiplexer(pipe: object) -> bool:
    """It is the one pipe of torchdata's that draws at random and has no ``set_seed``."""
    return kind(pipe) == "mux" and "random" in vars(pipe)


def pickle_stays_in_this_call() -> bool:
    """Whether torch or torchdata is pickling a graph only to find its edges or to copy it."""
    return any((module, function) in _GRAPH_PICKLERS for module, function, _ in frames.callers())
