"""Any object as a pickle, with the visible bytes of its large arrays and tensors set apart."""

import contextlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from torchdata_ext._compat import storage_lifetime
from torchdata_ext._transport import nesting, overlaps, proxies
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_NUMPY_DTYPES = {getattr(torch, n): np.dtype(n) for n in ("uint8", "int32", "int64", "float16", "float32")}

# Classes that a worker shares with the loader but that pickle cannot find by name: local ones, and those
# of a notebook. They travel as a token, and come back as the very same class.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_definitions: weakref.WeakKeyDictionary[type, bytes | None] = weakref.WeakKeyDictionary()
_received: list[type] = []  # nothing else keeps these alive


def share_classes(classes: Iterable[tuple[int, type]]) -> None:
    for token, cls in classes:
        if cls.__module__ in ("__main__", "__mp_main__") or "<locals>" in cls.__qualname__ or _lost(cls):
            _classes[token], _tokens[cls] = cls, token


def _lost(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is not cls


def _shared_class(token: int, definition: bytes | None = None) -> type:
    if definition is not None and token not in _classes:
        cls = pickle.loads(definition)
        _classes[token], _tokens[cls] = cls, token
        _received.append(cls)
    return _classes[token]


def tensor_over(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor whose storage is ``data`` and keeps it alive."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if type(data) is np.ndarray and dtype in _NUMPY_DTYPES:  # several times quicker
        tensor = torch.from_numpy(array := data.view(_NUMPY_DTYPES[dtype]).reshape(shape))
    else:
        tensor = torch.frombuffer(array := np.frombuffer(data, np.uint8), dtype=dtype).view(shape).detach()
    storage_lifetime.keep(tensor, array, data)
    return tensor


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    """The visible elements in C order, of any type. Torch's pickle has all of a view's storage."""
    if not tensor.numel():
        return b""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.copy_(tensor.detach().to_dense().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    cls = type(tensor)
    if tensor.is_cuda and cls is torch.Tensor and not vars(tensor):
        # Torch's own pickle would have all of a view's storage.
        return _on_device, (tensor.detach().cpu(), tensor.device, tensor.requires_grad)
    if not is_dense(tensor):
        return NotImplemented
    if cls is not torch.Tensor or vars(tensor):
        pickles_itself = any(
            name in vars(base)
            for base in cls.__mro__[: cls.__mro__.index(torch.Tensor)]
            for name in ("__reduce_ex__", "__reduce__", "__getstate__", "__torch_dispatch__")
        )
        if pickles_itself:
            return NotImplemented
        return _subclass, (tensor.as_subclass(torch.Tensor), cls, vars(tensor))
    if not tensor.is_contiguous() and (found := overlaps.without_repeats(tensor.detach())) is not None:
        elements, strides = found
        return _repeating, (elements.contiguous(), tuple(tensor.shape), strides, tensor.requires_grad)
    plain, order = tensor.detach().resolve_conj().resolve_neg(), None
    if not plain.is_contiguous():  # channels-last and the like need no copy, and keep their layout
        by_stride = sorted(range(plain.dim()), key=plain.stride().__getitem__, reverse=True)
        if plain.permute(by_stride).is_contiguous():
            plain, order = plain.permute(by_stride), [by_stride.index(axis) for axis in range(plain.dim())]
        else:
            plain = plain.contiguous()
    size = plain.numel()
    data = (
        pickle.PickleBuffer(plain.as_strided((size,), (1,)).view(torch.uint8).numpy().data) if size else b""
    )
    return _tensor, (data, plain.dtype, tuple(plain.shape), order, tensor.requires_grad)


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], order: Any, grad: bool) -> torch.Tensor:
    tensor = tensor_over(data, dtype, shape)
    if order is not None:
        tensor = tensor.permute(order).detach()
    return tensor.requires_grad_() if grad else tensor


def _on_device(tensor: torch.Tensor, device: torch.device, grad: bool) -> torch.Tensor:
    return tensor.to(device).requires_grad_(grad)


def _repeating(
    elements: torch.Tensor, shape: tuple[int, ...], strides: list[int], grad: bool
) -> torch.Tensor:
    return elements.as_strided(shape, strides).detach().requires_grad_(grad)


def _subclass(tensor: torch.Tensor, cls: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    result = tensor.as_subclass(cls)
    vars(result).update(attributes)
    return result


def _reduce_array(array: np.ndarray, writable: bool) -> Any:
    if array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    data = np.asarray(array).ravel(order).view(np.uint8)  # type: ignore[arg-type]
    if writable and not data.flags.writeable:  # a pickle keeps the flag
        data = data.copy()
    return _array, (pickle.PickleBuffer(data), array.dtype, array.shape, order)  # type: ignore[arg-type]


def _array(data: Any, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, np.uint8).view(dtype).reshape(shape, order=order)


class View:
    """Marks a class whose ordinary pickle holds more than an instance shows."""

    __slots__ = ()

    def _visible(self) -> Any:
        """An equal object without the rest."""
        raise NotImplementedError


class _ArrayPickler(pickle.Pickler):
    writable = lasting = False

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (np.ndarray, np.memmap):
            return _reduce_array(obj, self.writable)
        if isinstance(obj, torch.Tensor):
            return _reduce_tensor(obj)
        if isinstance(obj, type) and obj in _tokens and not self.lasting:
            return _shared_class, (_tokens[obj],)
        if isinstance(obj, View):
            return obj._visible().__reduce_ex__(5)
        return proxies.reduce(obj)


class _LambdaPickler(_ArrayPickler, cloudpickle.CloudPickler):
    """Slower, but it takes lambdas and local classes."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        return cloudpickle.CloudPickler.reducer_override(self, obj) if reduced is NotImplemented else reduced


class _IntroducingPickler(_LambdaPickler):
    """For a process that may not know a shared class yet: the token comes with the definition."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, type) or obj not in _tokens:
            return super().reducer_override(obj)
        if obj not in _definitions:
            _definitions[obj] = None
            with contextlib.suppress(Exception):
                _definitions[obj] = cloudpickle.dumps(obj)
        return _shared_class, (_tokens[obj], _definitions[obj])


class Packed(NamedTuple):
    """A pickle and its large arrays, which still belong to the object that was packed."""

    stream: bytes
    arrays: list[memoryview]


def pack(
    obj: object, apart_from: float = COPY_BELOW_BYTES, writable: bool = False, lasting: bool = False
) -> Packed:
    """Pickle ``obj``, leaving arrays of ``apart_from`` bytes or more where they are.

    With ``writable``, read-only arrays open as writable ones, at the cost of a copy. A ``lasting`` pickle
    opens in other programs too. A cache on disk keeps those, so the functions that they name must stay here.
    """
    try:
        return _pack(_ArrayPickler, obj, apart_from, writable, lasting)
    except (pickle.PicklingError, AttributeError):
        return _pack(_LambdaPickler, obj, apart_from, writable, lasting)


def _pack(
    cls: Callable[..., Any], obj: object, apart_from: float, writable: bool = False, lasting: bool = False
) -> Packed:
    arrays = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < apart_from:
            return True
        arrays.append(raw)
        return False

    stream = io.BytesIO()
    pickler = cls(stream, 5, buffer_callback=in_band)
    pickler.writable, pickler.lasting = writable, lasting
    try:
        pickler.dump(obj)
    except Exception as error:
        if nesting.is_too_deep(error):
            raise ValueError(f"it is nested too deeply for pickle. {nesting.LIMIT}. {nesting.FIX}") from None
        raise
    return Packed(stream.getvalue(), arrays)


def pack_for_workers(obj: object, apart_from: float = float("inf")) -> Packed:
    """As ``pack``, with the definitions of the classes that only some processes may know."""
    packed = pack(obj, apart_from)
    return _pack(_IntroducingPickler, obj, apart_from) if b"_shared_class" in packed.stream else packed


def dumps(obj: object) -> bytes:
    """One string of bytes for ``pickle.loads``."""
    return pack(obj, float("inf")).stream
