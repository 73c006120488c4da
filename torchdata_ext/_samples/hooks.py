"""Brings the user's objects into an epoch: by the caller's updates, or by calls under ``hooks=True``."""

import contextlib
from typing import Any

from torch.utils.data import IterableDataset

from torchdata_ext._objects import object_scan
from torchdata_ext._objects.object_scan import UserObjectScan, has_hook
from torchdata_ext._objects.set_epoch_updates import UpdateReceiver
from torchdata_ext._rng.policy import Policy
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._transport import worker_lock
from torchdata_ext._transport.attributes import attributes


def _keeps_own_epochs(obj: object) -> bool:
    """Whether this is a stream like Hugging Face's, whose epoch and generators decide which rows it has."""
    cls = type(obj)
    indexed = hasattr(cls, "__getitem__") and not issubclass(cls, IterableDataset)
    return not indexed and all(hasattr(cls, name) for name in ("__iter__", "set_epoch", "state_dict"))


def _shares_memory(obj: object) -> bool:
    return any(map(object_scan.is_shared_memory, attributes(obj).values()))


class Hooks:
    """The hooks of the objects that one scan has found."""

    def __init__(
        self, scan: UserObjectScan, policy: Policy, receiver: UpdateReceiver, is_stream: bool
    ) -> None:
        self._scan, self._asked, self._receiver = scan, policy.hooks, receiver
        self._is_stream = is_stream
        scan.let_go_of_data()

    def _to_call(self, epoch: Epoch) -> list[Any]:
        # The run that saved a state of format version 1 called the hooks of every stream.
        is_called = self._asked or (self._asked is None and epoch.unchecked and self._is_stream)
        found = [obj for obj in self._scan.hooked if is_called and has_hook(obj, "set_epoch")]
        return [obj for obj in found if not (epoch.is_past and _shares_memory(obj))]

    def begin(self, epoch: Epoch, again: bool = False) -> bool:
        """Say whether an object has changed. ``again`` follows loading a state from the last epoch."""
        has_changed, objects = self._receiver.apply(epoch.updates, again), self._to_call(epoch)
        # Two workers that both add the difference to a shared number, as Hugging Face does, would overshoot.
        with worker_lock.held() if any(map(_shares_memory, objects)) else contextlib.nullcontext():
            for obj in objects:
                obj.set_epoch(epoch.number)
        has_changed = has_changed or bool(objects)
        for derived in self._scan.derived:
            derived.refresh(has_changed or bool(epoch.updates))
        return has_changed

    @property
    def has_release(self) -> bool:
        return bool(self._to_release())

    def _to_release(self) -> list[Any]:
        return [obj for obj in self._scan.hooked if self._asked and has_hook(obj, "release")]

    def release(self) -> None:
        for obj in self._to_release():
            obj.release()

    def own_generators(self) -> set[int]:
        """The ids of the generators that a stream or the caller's ``set_epoch`` decides, not the loader."""
        found: list[Any] = UserObjectScan(filter(_keeps_own_epochs, self._scan.with_epochs)).generators
        for obj in () if self._asked else self._scan.with_epochs:
            found += object_scan.named_by(obj, "set_epoch")
        return set(map(id, found))


def scan_for(policy: Policy, roots: list[Any], is_stream: bool = True) -> UserObjectScan:
    """Only seeding the user's generators and calling hooks need all that the user's code can reach."""
    needs_all = bool(policy.hooks or policy.seeds_owned)
    return UserObjectScan(roots, nearby=not needs_all, sampled=not (needs_all or is_stream))
