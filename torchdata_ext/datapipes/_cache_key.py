"""A digest of a value that is the same in every process.

``hash`` is salted for each process, and a plain pickle depends on which parts are one object and on the order
of sets.
"""

import hashlib
import pathlib
import pickle
import types
from typing import Any

import numpy as np
import torch

from torchdata_ext._objects.digest import whole_digest
from torchdata_ext._transport import codec

DIGEST_BYTES = 16
_PLAIN = frozenset({*codec.ATOMS, tuple, list})


def digest(value: Any) -> bytes:
    hasher = hashlib.blake2b(digest_size=DIGEST_BYTES)
    if type(value) is int:
        hasher.update(b"%x" % value)  # no pickle starts with a digit
    else:
        pickler = _KeyPickler(types.SimpleNamespace(write=hasher.update), 5)
        pickler.fast = True  # no memo, so it does not matter which parts are the same object
        pickler.dump(value)
    return hasher.digest()


def are_equal(one: Any, other: Any) -> bool:
    try:
        return digest(one) == digest(other)
    except Exception:  # they hold a lambda, or themselves
        return whole_digest(one) == whole_digest(other)


class _KeyPickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> bytes | None:
        """Return a canonical form for the types whose equal values can pickle differently."""
        cls = type(obj)
        if cls in _PLAIN:
            return None
        if cls is dict:
            return b"dict" + b"".join(sorted(map(digest, obj.items())))
        if cls in (set, frozenset):
            return b"set" + b"".join(sorted(map(digest, obj)))
        if isinstance(obj, type):  # a worker's copy of a class of the main script has no name to pickle
            return f"class {obj.__module__.replace('__mp_main__', '__main__')}.{obj.__qualname__}".encode()
        if isinstance(obj, pathlib.PurePath):
            return b"path" + digest(str(obj))
        if cls in (np.ndarray, np.memmap):
            data = obj.tolist() if obj.dtype.hasobject else obj.tobytes()
            return b"array" + digest((str(obj.dtype), obj.shape, data))
        if isinstance(obj, torch.Tensor):  # torch's pickle has the address of the storage in it
            return b"tensor" + digest((cls, str(obj.dtype), tuple(obj.shape), codec.tensor_bytes(obj)))
        return None
