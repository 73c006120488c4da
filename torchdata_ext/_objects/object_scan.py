"""Find what user code owns: random generators to reseed, objects with epoch hooks, and state.

The search follows attributes, containers, closures and the globals that functions name. It calls no
user code, and it leaves a container after a long run of plain data, so its time does not depend on the
size of a dataset. It does not read the code of Python and of the large libraries that are listed here, which
would take seconds. They are known by name, so where a package is installed changes nothing.
"""

import contextlib
import ctypes
import enum
import functools
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from multiprocessing.managers import BaseProxy
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._rng.generators import GENERATORS, AnyGenerator, is_on_the_cpu, is_own
from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS, is_dense

_DATA_RUN = 64
_DEEPEST = 16
_LIBRARIES = sys.stdlib_module_names | frozenset(
    re.findall(
        r"\w+",
        """accelerate albucore albumentations av boto3 botocore cv2 fsspec h5py huggingface_hub IPython
        kornia librosa lightning matplotlib monai nibabel numba numpy pandas PIL pyarrow pydantic
        pytest _pytest
        pytorch_lightning scipy skimage sklearn timm tokenizers torch torchaudio torchcodec torchdata
        torchdata_ext torchvision tqdm transformers typing_extensions webdataset""",
    )
)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_LOADERS = ("DataLoader2", "DataLoader2Iterator", "ReadingServiceInterface")
_READS = ("__getitem__", "__iter__")


class NotUserData:
    """Marks a class of ours that holds nothing of the user's, so that a scan leaves it out."""


class Derived:
    """Marks a class that remembers something of a user's object, which may change between epochs."""

    def refresh(self, after_hooks: bool) -> None:
        raise NotImplementedError


class _Kind(enum.Enum):
    OPAQUE = enum.auto()  # data, or a loader
    GENERATOR = enum.auto()
    MODULE = enum.auto()
    CONTAINER = enum.auto()
    CLASS = enum.auto()
    SPECIAL = enum.auto()  # it has a hook, or is ``Derived``
    DATASET = enum.auto()
    OTHER = enum.auto()


def _kind_of(cls: type) -> _Kind:
    bases: dict[Any, _Kind] = {
        (np.ndarray, torch.Tensor, DataLoader, NotUserData): _Kind.OPAQUE,
        GENERATORS: _Kind.GENERATOR,
        types.ModuleType: _Kind.MODULE,
        CONTAINERS: _Kind.CONTAINER,
        type: _Kind.CLASS,
    }
    if kind := next((kind for base, kind in bases.items() if issubclass(cls, base)), None):
        return kind
    if any(base.__name__ in _LOADERS and in_library(base.__module__) for base in cls.__mro__):
        return _Kind.OPAQUE
    if issubclass(cls, Derived) or hasattr(cls, "set_epoch") or hasattr(cls, "release"):
        return _Kind.SPECIAL
    return _Kind.DATASET if issubclass(cls, Dataset) else _Kind.OTHER


class UserObjectScan:
    """What the search finds from ``roots``. It holds those objects for as long as its maker holds it."""

    def __init__(
        self,
        roots: Iterable[object],
        without: Iterable[object] = (),
        nearby: bool = False,
        sampled: bool = False,
    ) -> None:
        """With ``nearby``, code is read only in the modules that define the objects, which is far quicker.

        With ``sampled``, only some elements of a long container are looked at, such as a dataset's parts.
        """
        self._is_sampled = sampled
        self._modules: set[str | None] | None = set() if nearby else None
        self.generators: list[AnyGenerator] = []
        self.all_generators: list[AnyGenerator] = []  # also those of a device, which no fork may touch
        self.indirect_generators: list[AnyGenerator] = []  # those behind a module or a library's class
        self.uses_opencv = False  # OpenCV has a global generator, but no object for it
        self.hooked: list[Any] = []  # they load or transform, and have a ``set_epoch`` or a ``release``
        self.with_epochs: list[Any] = []  # all that have a ``set_epoch``
        self.classes: list[type] = []
        self.derived: list[Derived] = []
        self.objects: dict[int, Any] = {id(obj): obj for obj in without}  # all that were met
        self.variables: dict[tuple[int, str], Any] = {}  # the globals and closure cells that hold data
        self._pending = deque((root, 0) for root in roots)
        # What is reached indirectly is visited last, since checkpoints number a sampler's generators.
        self._indirect: list[object] = []
        self._direct = True
        self._kinds: dict[int, _Kind] = {}  # by the id of a class
        while self._pending or self._indirect:
            if not self._pending:
                self._pending.extend((obj, 0) for obj in self._indirect)
                self._indirect, self._direct = [], False
            self._visit(*self._pending.popleft())

    def let_go_of_data(self) -> None:
        """Keep only the ids of what was met, so that data which the user drops is freed."""
        self.objects, self.variables = dict.fromkeys(self.objects), {}

    def _visit(self, obj: Any, depth: int) -> bool:
        """Look at ``obj`` and what it holds; return whether any of it was more than data."""
        cls = type(obj)
        if cls in ATOMS or id(obj) in self.objects or depth > _DEEPEST:
            return False
        self.objects[id(obj)] = obj
        kind = self._kinds.get(id(cls)) or self._kinds.setdefault(id(cls), _kind_of(cls))
        if kind is _Kind.OPAQUE:
            return False
        if kind is _Kind.GENERATOR:
            self.all_generators += [obj] if is_own(obj) else []
            if is_own(obj) and is_on_the_cpu(obj):
                self.generators.append(obj)
                self.indirect_generators += [] if self._direct else [obj]
            return True
        if kind is _Kind.MODULE:
            self.uses_opencv |= obj is sys.modules.get("cv2")
            self._indirect += [] if in_library(vars(obj).get("__name__")) else _generators_in(obj)
            return False
        if kind is _Kind.CONTAINER:
            self._visit(cls, depth + 1)
            return self._visit_elements(obj, depth + 1)
        if kind is _Kind.CLASS:
            return self._visit_class(obj, depth)
        if self._direct and (kind is _Kind.SPECIAL or cls is types.MethodType):
            self._note_hooks(obj)
        if kind is _Kind.SPECIAL and issubclass(cls, Derived):
            self.derived.append(obj)
        if cls is types.BuiltinFunctionType and obj.__name__.startswith("rand") and "cv2" in sys.modules:
            self.uses_opencv |= obj is vars(sys.modules["cv2"]).get(obj.__name__)
        own = attributes(obj)
        if self._modules is not None:
            self._modules.add(obj.__module__ if cls is types.FunctionType else cls.__module__)
        found = callable(obj) or kind is _Kind.DATASET or issubclass(cls, (Dataset, Sampler))
        for part in self._function_parts(obj) if cls is types.FunctionType else _parts(obj, own):
            if type(part) in ATOMS:
                continue
            if is_pipe(part):  # later, and from the top: a graph can be deeper than any object
                self._pending.append((part, 0))
            else:
                found |= self._visit(part, depth + 1)
        return found

    def _visit_elements(self, container: Any, depth: int) -> bool:
        found, run = False, 0
        base = base_of(container)
        elements = dict.values(container) if base is dict else base.__iter__(container)
        if self._is_sampled and (step := base.__len__(container) // _DATA_RUN) > 1:
            has_slices = base in (list, tuple)
            elements = (
                base.__getitem__(container, slice(None, None, step))
                if has_slices
                else islice(elements, _DATA_RUN)
            )
        try:
            for element in elements:
                if self._visit(element, depth):
                    found, run = True, 0
                elif (run := run + 1) > _DATA_RUN:
                    break
        except RuntimeError:  # another thread is changing it, so it is no part of the graph
            pass
        return found

    def _visit_class(self, cls: type, depth: int) -> bool:
        if in_library(cls.__module__):
            self._indirect += [generator for base in cls.__mro__ for generator in _generators_in(base)]
        else:
            self.classes.append(cls)
            for part in (*cls.__bases__, *vars(cls).values()):
                self._visit(part, depth + 1)
        return False

    def _note_hooks(self, obj: Any) -> None:
        owner = obj.__self__ if type(obj) is types.MethodType else obj
        loads = owner is not obj or callable(obj) or any(hasattr(type(obj), name) for name in _READS)
        hooked = has_hook(owner, "release") or has_hook(owner, "set_epoch")
        if loads and hooked and not any(owner is other for other in self.hooked):
            self.hooked.append(owner)
        if has_hook(obj, "set_epoch"):
            self.with_epochs.append(obj)

    def _function_parts(self, fn: types.FunctionType) -> Iterator[Any]:
        yield from (fn.__defaults__, *(fn.__kwdefaults__ or {}).values(), *vars(fn).values())
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                yield cell.cell_contents
                self._note_variable(cell, "", cell.cell_contents)
        library = in_library(fn.__module__)
        for code in codes_in(fn):
            for name in code.co_names:
                value = fn.__globals__.get(name)
                if not (library or self._is_far(value)) or issubclass(type(value), GENERATORS):
                    yield value
                if not library and name in fn.__globals__:
                    self._note_variable(fn.__globals__, name, value)
                # A module that the function imports for itself is not among its globals.
                module = sys.modules.get(name) if value is None and not library else value
                if issubclass(type(module), types.ModuleType):
                    self._follow(module, code.co_names, library)

    def _is_far(self, value: Any) -> bool:
        is_code = issubclass(type(value), (type, types.FunctionType))
        return is_code and self._modules is not None and value.__module__ not in self._modules

    def _note_variable(self, place: object, name: str, value: object) -> None:
        if not (callable(value) or issubclass(type(value), (types.ModuleType, *GENERATORS))):
            self.variables[id(place), name] = value

    def _follow(self, module: Any, names: tuple[str, ...], library: bool) -> None:
        """Find what a function reaches as ``module.name``."""
        modules = [module]
        self._indirect += [] if library else modules
        for module in modules:
            own = not library and not in_library(vars(module).get("__name__"))
            for name in filter(vars(module).__contains__, names):
                value = vars(module)[name]
                if issubclass(type(value), types.ModuleType):
                    modules += [] if value in modules else [value]
                elif (own and not self._is_far(value)) or issubclass(type(value), GENERATORS):
                    self._indirect.append(value)
                    self._note_variable(vars(module), name, value)


def base_of(container: Any) -> Any:
    """The built-in class, whose methods call no code of a subclass."""
    cls = type(container)
    return cls if cls in CONTAINERS else next(base for base in CONTAINERS if issubclass(cls, base))


def codes_in(fn: types.FunctionType) -> list[types.CodeType]:
    """Its own, and those of the functions and comprehensions inside it."""
    codes = [fn.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
    return codes


def has_hook(obj: object, hook: str) -> bool:
    cls = type(obj)
    is_lock = hook == "release" and hasattr(cls, "acquire")
    return isinstance(getattr(cls, hook, None), types.FunctionType) and not is_lock


def in_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "datasets":  # many programs have a module of their own by that name
        return "datasets.arrow_dataset" in sys.modules
    return package in _LIBRARIES


def named_by(obj: object, method: str) -> list[Any]:
    """The object's attributes whose names occur in this method, or in other methods that it names."""
    names = [method]
    for name in names:
        for function in (vars(base).get(name) for base in type(obj).__mro__):
            if isinstance(function, types.FunctionType):
                names += [other for other in function.__code__.co_names if other not in names]
    return [value for name, value in attributes(obj).items() if name in names]


def is_shared_memory(value: Any) -> bool:
    shared: Any = SynchronizedBase, BaseProxy, ctypes.Array, ctypes.c_int.__base__
    cls = type(value)
    return issubclass(cls, shared) or (cls is torch.Tensor and is_dense(value) and value.is_shared())


def _generators_in(namespace: Any) -> list[Any]:
    return [value for value in list(vars(namespace).values()) if issubclass(type(value), GENERATORS)]


def _parts(obj: Any, own: dict[str, Any]) -> Iterable[Any]:
    cls = type(obj)
    if cls is types.MethodType:
        return obj.__self__, obj.__func__
    if cls is types.BuiltinMethodType:
        return [obj.__self__]
    if cls in (staticmethod, classmethod):
        return [obj.__func__]
    if cls is functools.partial:
        return obj.func, obj.args, obj.keywords
    return *own.values(), cls
