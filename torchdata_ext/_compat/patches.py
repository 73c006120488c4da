"""Every change that this package makes to another library.

Importing this module changes nothing. Each ``Patch`` is made by a call of its ``apply``, and ``undo`` takes
it back. The list at the end says who makes which.
"""

import contextlib
import faulthandler
import functools
import importlib.util
import multiprocessing.forkserver
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker

from torchdata_ext._compat import accelerate_compat, stock_services, torch_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe, MapDataPipe
from torchdata_ext._compat.torchdata_forms import FUNCTIONAL_FORMS

Around = Callable[..., Any]  # is called in a method's place, with that method before its arguments

_ABSENT: Any = object()


class Patch:
    """Changes that are made and taken back together. ``make`` gets the patch, and changes things by it."""

    def __init__(self, make: Callable[..., None]) -> None:
        self._make, self.is_applied = make, False
        self._undoing = contextlib.ExitStack()

    def apply(self, *arguments: Any, **keywords: Any) -> None:
        """Make the changes, unless they are in force."""
        if not self.is_applied:
            self._make(self, *arguments, **keywords)
            self.is_applied = True

    def undo(self) -> None:
        self.is_applied = False
        self._undoing.close()

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self._undoing.callback(function, *arguments)

    def set_item(self, mapping: dict[Any, Any], key: Any, value: Any) -> None:
        before, mapping[key] = mapping.get(key, _ABSENT), value
        if before is _ABSENT:
            self.on_undo(mapping.pop, key, None)
        else:
            self.on_undo(mapping.__setitem__, key, before)

    def set_attribute(self, owner: object, name: str, value: Any) -> None:
        self.on_undo(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def wrap(self, cls: object, name: str, around: Around) -> None:
        """Undoing this works whoever else has wrapped the method since."""
        original, is_on = vars(cls)[name], True

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if is_on else original(*args, **kwargs)

        def unwrap() -> None:
            nonlocal is_on
            is_on = False
            if vars(cls)[name] is wrapper:
                setattr(cls, name, original)

        setattr(cls, name, wrapper)
        self.on_undo(unwrap)


# ---- DataPipes


class _RoutedDecoder(IterDataPipe):
    """Stands in for the pipe that torch removed and that torchdata still imports."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"torch {torch.__version__} has no RoutedDecoder. Decode with .map(your_function) instead."
        )


class _LazyForms(dict[str, Any]):
    """A pipe class's table of functional forms, which imports torchdata when one of its forms is asked for.

    Torchdata asks too, before it registers a form. So a program's own import of it is also kept quiet.
    """

    def __contains__(self, name: object) -> bool:
        if name in FUNCTIONAL_FORMS and not super().__contains__(name):
            with contextlib.suppress(ImportError):
                import_torchdata("datapipes")
        return super().__contains__(name)


def import_torchdata(module: str) -> None:
    QUIET_TORCHDATA.undo()  # the program may have reset the filters since the last call
    QUIET_TORCHDATA.apply()
    importlib.import_module(f"torchdata.{module}")


def _let_torchdata_import(patch: Patch) -> None:
    """Add to torch what torchdata 0.6.1 to 0.9.0 needs to import on it, and what imports it on demand."""
    torch_pipes = importlib.import_module("torch.utils.data.datapipes.iter")
    torch_pipe_utils = importlib.import_module("torch.utils.data.datapipes.utils.common")
    if not hasattr(torch_pipes, "RoutedDecoder"):
        patch.set_item(vars(torch_pipes), "RoutedDecoder", _RoutedDecoder)
    if not hasattr(torch_pipe_utils, "DILL_AVAILABLE"):
        patch.set_item(vars(torch_pipe_utils), "DILL_AVAILABLE", importlib.util.find_spec("dill") is not None)
    for cls in (IterDataPipe, MapDataPipe):
        cls.functions = _LazyForms(cls.functions)
        patch.on_undo(_make_forms_plain, cls)


def _make_forms_plain(cls: Any) -> None:
    cls.functions = dict(cls.functions)  # with those that were registered meanwhile


def _hide_deprecation(patch: Patch) -> None:
    warnings.filterwarnings("ignore", message=r"(?s).*'dataloader2' modules are deprecated")
    patch.on_undo(_remove_filter, _warning_filters()[0])


def _warning_filters() -> Any:
    """On a free-threaded Python, those within ``catch_warnings`` are not in ``warnings.filters``."""
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


def _remove_filter(ours: object) -> None:
    filters = _warning_filters()
    filters[:] = [other for other in filters if other != ours]


def _register_forms(patch: Patch, **classes: type) -> None:
    """Make ``pipe.name(...)`` build each class."""
    for name, cls in classes.items():
        IterDataPipe.functions.pop(name, None)  # torch refuses a name twice, as after a reload
        IterDataPipe.register_datapipe_as_function(name, cls)
        patch.on_undo(lambda name: IterDataPipe.functions.pop(name), name)


# ---- workers


def _routed_worker_info(*, answer: Callable[[Any], Any]) -> Any:
    return answer(globals()["_worker_info"])  # as the body of torch's function, it has torch's globals


def _route_worker_info(patch: Patch, answer: Callable[[Any], Any]) -> None:
    """Have ``get_worker_info()`` return ``answer(what it would have returned)``.

    The function is changed in place, since datasets import it by name.
    """
    patch.set_attribute(_worker.get_worker_info, "__kwdefaults__", {"answer": answer})
    patch.set_attribute(_worker.get_worker_info, "__code__", _routed_worker_info.__code__)


def _collate_privately(patch: Patch) -> None:
    """Keep ``default_collate`` from stacking into /dev/shm, as it does wherever a worker's info is set."""
    if _collate.default_collate_fn_map.get(torch.Tensor) is _collate.collate_tensor_fn:
        patch.set_item(_collate.default_collate_fn_map, torch.Tensor, torch_compat.stack_tensors)


def _preload_in_fork_server(patch: Patch, modules: list[str]) -> None:
    chosen = vars(multiprocessing.forkserver)["_forkserver"]._preload_modules
    multiprocessing.forkserver.set_forkserver_preload(list(dict.fromkeys([*chosen, *modules])))
    patch.on_undo(multiprocessing.forkserver.set_forkserver_preload, chosen)


# ---- other libraries' loaders


def _wrap_torchs_loader(
    patch: Patch,
    *,
    init: Around,
    get_iterator: Around,
    length: Around,
    iterator_init: Around,
    iterator_reset: Around,
) -> None:
    patch.wrap(DataLoader, "__init__", init)
    patch.wrap(DataLoader, "_get_iterator", get_iterator)
    patch.wrap(DataLoader, "__len__", length)
    patch.wrap(torch_compat.BASE_ITERATOR, "__init__", iterator_init)
    patch.wrap(torch_compat.BASE_ITERATOR, "_reset", iterator_reset)


class _AtEachImport:
    """A finder on ``sys.meta_path`` that finds nothing."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def find_spec(self, *_: object, **__: object) -> None:
        self._call()


def _wrap_torchdatas_loader(patch: Patch, *, init: Around, iterate: Around) -> None:
    """Now, or else as soon as the class exists: its package imports another module after it."""
    pending = [True]

    def wrap_if_defined() -> None:
        if pending and (cls := stock_services.loader_class()) is not None:
            pending.clear()
            patch.wrap(cls, "__init__", init)
            patch.wrap(cls, "__iter__", iterate)

    def stop_waiting() -> None:
        pending.clear()
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]

    wrap_if_defined()
    if pending:
        sys.meta_path.insert(0, finder := _AtEachImport(wrap_if_defined))
        patch.on_undo(stop_waiting)


def _wrap_accelerates_loaders(
    patch: Patch, module: Any, *, init: Around, save: Around, load: Around, update: Around, iterate: Around
) -> None:
    adapter = getattr(module, accelerate_compat.ADAPTER)
    patch.wrap(adapter, "__init__", init)
    patch.wrap(adapter, "state_dict", save)
    patch.wrap(adapter, "load_state_dict", load)
    patch.wrap(adapter, "_update_state_dict", update)
    for name in accelerate_compat.ITERATING:
        patch.wrap(getattr(module, name), "__iter__", iterate)


def _wrap_faulthandler(patch: Patch, around: Around) -> None:
    patch.wrap(faulthandler, "register", around)
    patch.wrap(faulthandler, "unregister", around)


TORCHDATA_IMPORTS = Patch(_let_torchdata_import)  # by importing this package
OUR_FUNCTIONAL_FORMS = Patch(_register_forms)  # likewise
QUIET_TORCHDATA = Patch(_hide_deprecation)  # before torchdata is imported
WORKER_INFO = Patch(_route_worker_info)  # by the first stream that needs an answer of its own
PRIVATE_COLLATION = Patch(_collate_privately)  # in a DataLoader's worker
FORK_SERVER_IMPORTS = Patch(_preload_in_fork_server)  # only while the server of "forkserver" starts
TORCH_LOADER = Patch(_wrap_torchs_loader)  # by ``install()``, until ``uninstall()``
TORCHDATA_LOADER = Patch(_wrap_torchdatas_loader)  # likewise
ACCELERATE_LOADERS = Patch(_wrap_accelerates_loaders)  # when Accelerate is given a loader of ours
FAULTHANDLER = Patch(_wrap_faulthandler)  # by ``torchdata-ext run``, which hears SIGTERM through it
