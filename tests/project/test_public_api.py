"""The public names and signatures. Adding one adds to the table; changing or removing one breaks programs."""

import dataclasses
import inspect
import re
import typing

from torch.utils.data import IterDataPipe

import torchdata_ext
from torchdata_ext import DataLoader, MemoryMonitor, VideoFrames, from_dataset

API = """
"""


def signature(function, skip=0):
    """Without annotations, and without the first ``skip`` parameters."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def is_ours(value):
    return value.__module__.partition(".")[0] == "torchdata_ext"


def members(cls):
    """The methods and properties that this package defines, with the special methods that programs use."""
    special = "__len__ __iter__ __getitem__ __getitems__ __contains__ __call__ __enter__ __exit__ __array__"
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(name for name in names if name[0] != "_" or name in special.split()):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property) or name[0] == "_":
            yield f"    .{name}"
        elif inspect.isroutine(getattr(cls, name)):
            yield f"    .{name}{signature(getattr(cls, name), inspect.isfunction(member))}"


def records():
    """The records that the API returns, each under the expression that gives it."""
    probed = from_dataset(range(4)).probe("items")
    loader = DataLoader(probed)
    list(loader)
    with MemoryMonitor() as monitor:
        monitor.mark("start")
    (finding,) = typing.get_args(type(loader.diagnose()).__orig_bases__[0])[:1]
    return {
        "stats()": type(loader.stats()),
        "stats().epochs[n]": type(loader.stats().epochs[0]),
        "stats().epochs[n].probes[name]": type(loader.stats().epochs[0].probes["items"]),
        "diagnose()[n]": finding,
        "cache_info()": type(probed.cached_map(abs, "1KiB").cache_info()),
        "snapshot()": type(monitor.snapshot()),
        "snapshot().processes[n]": type(monitor.snapshot().processes[0]),
        "marks[n]": type(monitor.marks[0]),
        "locate(index)": typing.get_type_hints(VideoFrames.locate)["return"],
    }


def public_api():
    for name in sorted(torchdata_ext.__all__):
        value = getattr(torchdata_ext, name)
        if not isinstance(value, type):
            yield f"{name}{signature(value)}"
        elif issubclass(value, Exception):
            yield f"{name}: {value.__base__.__name__}"
        else:
            yield f"{name}{signature(value.__init__, 1)}"
            yield from members(value)
    for name, form in sorted(IterDataPipe.functions.items()):
        if is_ours(cls := form.args[0]):
            yield f"pipe.{name}{signature(cls.__init__, 2)}"
            yield from members(cls)
    yield "from_dataset(map_style)"
    yield from members(type(from_dataset([0])))
    for expression, cls in records().items():
        fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
        yield f"{expression} has {', '.join(fields)}"
        yield from members(cls)


def test_the_public_names_and_signatures_are_those_of_the_table():
    assert list(public_api()) == re.sub(r"\n {8}", " ", API).strip().splitlines()
