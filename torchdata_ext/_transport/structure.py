"""The structure of a sample: its containers, the type and shape of each array, and its plain leaves."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext._transport import codec

Write = Callable[[list[Any], int, Any], list[Any] | None]  # fields, row, sample -> its plain leaves
_NUMPY_CLASSES = np.ndarray, np.memmap
_DEEPEST = 32  # containers; every function here recurses, some on the scheduler's and the consumer's threads


class Array(NamedTuple):
    """A leaf that goes into rows."""

    dtype: torch.dtype
    numpy_dtype: np.dtype | None  # None for a tensor
    shape: tuple[int, ...]
    nbytes: int


class Plain(NamedTuple):
    """A leaf that holds no array, and so travels in the message."""

    cls: type


class Nest(NamedTuple):
    """A dict, list or tuple that has an array somewhere in it."""

    cls: type
    keys: tuple[Any, ...] | None  # None for a sequence
    children: tuple[Any, ...]


Node = Array | Plain | Nest


class Unstructured(Exception):
    """The sample needs the general path."""


def _is_stackable(value: Any) -> bool:
    return type(value) is torch.Tensor and codec.is_dense(value) and not value.requires_grad


def of(value: Any, depth: int = 0) -> Node:
    cls = type(value)
    if cls in codec.ATOMS or isinstance(value, np.generic):
        return Plain(cls)
    if _is_stackable(value):
        return Array(value.dtype, None, tuple(value.shape), value.numel() * value.element_size())
    if cls in _NUMPY_CLASSES:
        try:
            dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
        except (TypeError, ValueError):
            raise Unstructured from None
        return Array(dtype, value.dtype, value.shape, value.nbytes)
    if depth == _DEEPEST:
        raise Unstructured
    if cls in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
        keys, children = tuple(value), tuple(of(child, depth + 1) for child in value.values())
    elif cls in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        keys, children = None, tuple(of(child, depth + 1) for child in value)
    else:
        raise Unstructured
    return Plain(cls) if all(isinstance(c, Plain) for c in children) else Nest(cls, keys, children)


def leaves(node: Node, gathered_in: type = list) -> Iterator[tuple[Array | Plain, type]]:
    """Each leaf, and what ``default_collate`` gathers it in, and so returns for strings."""
    if isinstance(node, Nest):
        for child in node.children:
            yield from leaves(child, tuple if node.keys is None else list)
    else:
        yield node, gathered_in


def build(node: Node, arrays: Iterator[Any], plain: Iterator[Any], collated: bool) -> Any:
    """Put leaves back into their containers."""
    if not isinstance(node, Nest):
        return next(arrays if isinstance(node, Array) else plain)
    children = [build(child, arrays, plain, collated) for child in node.children]
    if node.keys is not None:
        return node.cls(zip(node.keys, children, strict=True))
    if node.cls is list or (node.cls is tuple and collated):  # default_collate turns tuples into lists
        return children
    return tuple(children) if node.cls is tuple else node.cls(*children)


def writer(root: Node) -> Write:
    """Make a function that copies a sample's arrays to a row, or returns None for another structure.

    It is compiled, because walking the nodes takes as long as loading a tiny sample does. The source holds
    nothing of the user's: classes, keys and shapes are reached through names.
    """
    names: dict[str, Any] = {"numpy_classes": _NUMPY_CLASSES, "is_stackable": _is_stackable}
    lines: list[str] = []
    arrays: list[str] = []
    plain: list[str] = []

    def name(constant: object) -> str:
        names[key := f"c{len(names)}"] = constant
        return key

    def require(*conditions: str) -> None:
        lines.append(f"if not ({' and '.join(conditions)}): return None")

    def visit(node: Node, v: str) -> None:
        if isinstance(node, Plain):
            require(f"type({v}) is {name(node.cls)}")
            plain.append(v)
        elif isinstance(node, Array):
            tensor = node.numpy_dtype is None
            # NumPy's own instance, not the unpickled one, compares by identity.
            dtype = name(node.dtype if node.numpy_dtype is None else np.dtype(node.numpy_dtype.str))
            require(
                f"is_stackable({v})" if tensor else f"type({v}) in numpy_classes",
                f"({v}.dtype is {dtype} or {v}.dtype == {dtype})",
                f"{v}.shape == {name(node.shape)}",
            )
            arrays.append(v)
        else:
            parts = [f"{v}_{number}" for number in range(len(node.children))]
            alike = f"len({v}) == {len(parts)}" if node.keys is None else f"tuple({v}) == {name(node.keys)}"
            require(f"type({v}) is {name(node.cls)}", alike)
            lines.append(f"[{', '.join(parts)}] = {v if node.keys is None else v + '.values()'}")
            for child, part in zip(node.children, parts, strict=True):
                visit(child, part)

    visit(root, "sample")
    lines += [f"fields[{number}][row] = {array}" for number, array in enumerate(arrays)]
    lines.append(f"return [{', '.join(plain)}]")
    exec("\n ".join(["def write(fields, row, sample):", *lines]), names)
    return names["write"]
