"""How a job reaches a process that cannot inherit it by a fork. The loader saves it, and a worker loads it.

A job is pickled without the bulk of its data: memory maps go by path, and shared memory by descriptor.
"""

import io
import operator
import pickle
import warnings
from collections import ChainMap
from multiprocessing.connection import Connection
from typing import IO, Any, ClassVar, NamedTuple

import cloudpickle

from torchdata_ext._compat import multiprocessing_compat
from torchdata_ext._engine.plan_interface import Job
from torchdata_ext._system import identity, segments, shm
from torchdata_ext._transport import codec, nesting, proxies
from torchdata_ext._transport.memory_maps import MemoryMaps
from torchdata_ext._transport.shared_objects import SharedObjects


class _JobPickler(cloudpickle.CloudPickler):
    """Pickles one job, and after it the classes that it has met."""

    def __init__(self, file: IO[bytes], moves_tensors: bool) -> None:
        super().__init__(file, protocol=5)
        self.classes: list[type] = []
        self.shared_objects = SharedObjects(moves_tensors)
        self._reducers: tuple[Any, ...] = MemoryMaps().reduce, self.shared_objects.reduce, proxies.reduce

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            self.classes.append(obj)
        for reduce in self._reducers:
            if (reduced := reduce(obj)) is not NotImplemented:
                return reduced
        return super().reducer_override(obj)

    @classmethod
    def dump_job(cls, file: IO[bytes], job: Job) -> SharedObjects:
        # The modes that replace torch's and stock's batches send tensors as those loaders do.
        pickler = cls(file, moves_tensors=not job.part.policy.seeds_owned)
        pickler.dump(job)
        if (problem := pickler.shared_objects.move_tensors()) is not None:
            warnings.warn(problem, stacklevel=2)
            file.seek(0)
            file.truncate()
            pickler = cls(file, moves_tensors=False)
            pickler.dump(job)
        shared = [(id(one), one) for one in pickler.classes]
        pickler.dump(shared)
        codec.share_classes(shared)
        return pickler.shared_objects


class _SpawningPickler(_JobPickler):
    """The same while a process starts, when multiprocessing's own objects may be pickled too."""

    dispatch_table: ClassVar[Any] = ChainMap(
        multiprocessing_compat.START_REDUCERS, _JobPickler.dispatch_table
    )


class _CopyingPickler(_JobPickler):
    """The same for a process that shares no memory and no descriptor with this one."""

    def __init__(self, file: IO[bytes], moves_tensors: bool) -> None:
        super().__init__(file, moves_tensors=False)
        self._reducers = MemoryMaps().reduce, _refuse_pipe, proxies.reduce, identity.keep_mark


def _refuse_pipe(obj: Any) -> Any:
    if issubclass(type(obj), Connection):  # its pickle is a descriptor's number
        raise TypeError("it holds a multiprocessing pipe")
    return NotImplemented


def for_other_machines(job: Job) -> bytes:
    stream = io.BytesIO()
    try:
        _CopyingPickler.dump_job(stream, job)
    except Exception as error:
        raise TypeError(
            f"The dataset or one of its functions cannot be pickled for the executor ({error}). Open files "
            "and connections on first use instead of in __init__, and share no locks or queues with it."
        ) from error
    return stream.getvalue()


class PickledJob(NamedTuple):
    """A job in a shared file, for all workers."""

    file: io.FileIO
    segments: list[segments.Segment | SharedObjects]  # a process must receive these before it loads the file


def save(job: Job) -> PickledJob | None:
    """Pickle ``job`` once for all workers. Return None if that is allowed only while a process starts."""
    file = shm.create(0)
    try:
        with open(file.fileno(), "wb", closefd=False) as stream, segments.listing() as listed:
            shared_objects = _JobPickler.dump_job(stream, job)
    except Exception as error:
        file.close()
        if "through inheritance" in str(error):
            return None
        fix = "Open files and connections on first use instead of in __init__"
        if nesting.is_too_deep(error):
            fix = f"Its data is nested too deeply. {nesting.LIMIT}. Flatten it"
        raise TypeError(
            f"The graph cannot be pickled for its workers ({error}). {fix}, "
            "or pass multiprocessing_context='fork'."
        ) from error
    return PickledJob(file, [*listed.values(), shared_objects])


class PickledAtStart:
    """A job that is pickled anew while each process starts, which is when multiprocessing allows it."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __reduce__(self) -> Any:
        stream = io.BytesIO()
        shared_objects = _SpawningPickler.dump_job(stream, self._job)
        return operator.getitem, ((stream.getvalue(), shared_objects), 0)  # both arrive; one is used


def load(source: io.FileIO | bytes) -> Job:
    if not isinstance(source, bytes):
        with source:
            source = shm.Mapping(source).view(0, shm.size_of(source)).tobytes()
    unpickler = pickle.Unpickler(io.BytesIO(source))
    job = unpickler.load()
    codec.share_classes(unpickler.load())
    return job
