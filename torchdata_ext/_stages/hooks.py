"""Which of the user's objects have their ``set_epoch`` and ``release`` called, and the calls themselves.

``HookPolicy`` decides in the calling process, once an epoch. ``Hooks`` carries that out in each process that
runs the objects.
"""

import contextlib
import inspect
import types
from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from torchdata_ext._plan import set_epoch_analysis, set_epoch_calls
from torchdata_ext._plan.object_scan import UserObjectScan, has_hook
from torchdata_ext._plan.set_epoch_analysis import Evidence
from torchdata_ext._plan.set_epoch_calls import HookOrders
from torchdata_ext._transport import worker_lock


def keeps_own_epochs(obj: object) -> bool:
    """Whether this is a stream like Hugging Face's, whose epoch and generators decide which rows it has."""
    cls = type(obj)
    indexed = hasattr(cls, "__getitem__") and not issubclass(cls, IterableDataset)
    return not indexed and all(hasattr(cls, name) for name in ("__iter__", "set_epoch", "state_dict"))


def _takes(obj: object, hook: str, *args: object) -> bool:
    if not has_hook(obj, hook):
        return False
    try:
        inspect.signature(types.MethodType(getattr(type(obj), hook), obj)).bind(*args)
    except TypeError:
        return False
    return True


class Hooks:
    """The hooks of the objects that one scan has found. The runner of those objects owns it."""

    def __init__(self, scan: UserObjectScan) -> None:
        self._scan, self._policy = scan, HookOrders().policy
        self._independent = UserObjectScan(filter(keeps_own_epochs, scan.with_epochs))
        ours = [obj for obj in scan.hooked if id(obj) not in self._independent.objects and self._loads(obj)]
        self.countable = [obj for obj in ours if _takes(obj, "set_epoch", 0)]
        self.releasable = [obj for obj in ours if _takes(obj, "release")]
        scan.let_go_of_data()
        self._independent.let_go_of_data()

    def _loads(self, obj: object) -> bool:
        """Tell the dataset, its parts, pipes and transforms from a reader that one of them merely holds."""
        if isinstance(obj, Dataset) or id(obj) in self._scan.parts or has_hook(obj, "set_epoch"):
            return True
        return not any(hasattr(type(obj), name) for name in ("__getitem__", "__iter__", "read"))

    def set_epoch(self, number: int, orders: HookOrders, all_of_them: bool = False) -> bool:
        """Bring the objects into an epoch, and say whether any was called."""
        self._policy = orders.policy
        if all_of_them and orders.policy is None:
            orders = orders._replace(policy=True)
        # Two workers that both add the difference to a shared number, as Hugging Face does, would overshoot.
        is_shared = any(map(set_epoch_analysis.uses_shared_memory, self._scan.with_epochs))
        with set_epoch_calls.by_the_loader(), worker_lock.held() if is_shared else contextlib.nullcontext():
            called = set_epoch_calls.repeat(orders.calls, self._scan.with_epochs)
            for obj in self._counted(orders):
                obj.set_epoch(number)
                called = True
                if record := set_epoch_calls.find(obj):
                    record.stored = set_epoch_analysis.stored_epoch(obj)
        for derived in self._scan.derived:
            derived.refresh(called or bool(orders.callers))
        return called

    def _counted(self, orders: HookOrders) -> list[Any]:
        if orders.policy is not None:
            return [obj for obj in self._scan.hooked if orders.policy and has_hook(obj, "set_epoch")]
        # An object without a record was made in this worker, where the caller cannot set it.
        records = ((obj, set_epoch_calls.find(obj)) for obj in self.countable)
        return [obj for obj, r in records if (r.history.token in orders.counted if r else not orders.callers)]

    def to_release(self) -> list[Any]:
        chosen = self.releasable if self._policy is None else self._scan.hooked if self._policy else []
        return [obj for obj in chosen if has_hook(obj, "release")]

    def release(self) -> None:
        for obj in self.to_release():
            obj.release()

    def own_generators(self, orders: HookOrders) -> set[int]:
        """The ids of the generators that a stream or the caller's ``set_epoch`` decides, not the loader."""
        found = list(self._independent.generators)
        for obj in self._scan.with_epochs:
            record = set_epoch_calls.find(obj)
            if orders.policy is False or (record and record.history.token in orders.callers):
                found += set_epoch_analysis.named_values(obj)
        return set(map(id, found))


class HookPolicy:
    """Applies the ``hooks`` argument to one plan's objects. The engine owns it."""

    def __init__(self, roots: Iterable[object], policy: bool | None) -> None:
        self._policy = policy
        self._scan = UserObjectScan(roots if policy is None else ())
        self._hooks = Hooks(self._scan)
        self._records = list(map(set_epoch_calls.watch, self._scan.with_epochs))
        self._guessed: dict[str, None] = {}

    def orders(self, number: int, releases: bool) -> HookOrders:
        histories = {id(obj): set_epoch_calls.watch(obj).history for obj in self._scan.with_epochs}
        least = Evidence.SET if number else Evidence.PERHAPS_SET
        callers = {one.token for one in histories.values() if one.evidence.value >= least.value}
        any_alone = bool(callers) or any(map(keeps_own_epochs, self._scan.with_epochs))
        counted = set()
        self._guessed = {
            f"{type(obj).__name__}.release()": None for obj in self._hooks.releasable if releases
        }
        for obj in self._hooks.countable:
            history, names = histories[id(obj)], set_epoch_analysis.accesses(obj).names
            # A wrapper would pass the loader's number on, to an object that must not get it.
            if history.token in callers or (any_alone and "set_epoch" in names and self._wraps(obj, callers)):
                continue
            counted.add(history.token)
            history.counted_to = number
            if number or history.evidence is not Evidence.AT_ZERO:
                self._guessed[f"{type(obj).__name__}.set_epoch()"] = None
        calls = sorted({call for history in histories.values() for call in history.calls})
        return HookOrders(self._policy, frozenset(counted), tuple(calls), frozenset(callers))

    @staticmethod
    def _wraps(obj: object, callers: set[int]) -> bool:
        inner = UserObjectScan([obj]).with_epochs
        return any(keeps_own_epochs(o) or set_epoch_calls.watch(o).history.token in callers for o in inner)

    def warning(self) -> str | None:
        """Words for the calls of the latest epoch that the caller has not asked for."""
        if not self._guessed:
            return None
        return (
            f"The loader calls {', '.join(self._guessed)} in each epoch, which torch's DataLoader does not. "
            "Pass hooks=True if that is what you want, or hooks=False if it should leave your objects alone."
        )
