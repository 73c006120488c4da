"""How the consumer's thread waits for samples that load in its own process: for one, and for all to end."""

import time
from typing import Any

from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.processes.pool import STOP_GRACE_S
from torchdata_ext._samples.ordered_map import OrderedMap
from torchdata_ext._state.failures import describe_item

_BRIEF_S = 0.5  # that an epoch's end waits for running calls, if no hook needs them to have ended


class Deadline:
    """When ``timeout`` runs out for the batch that the consumer has asked for."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self._at = timeout, float("inf")

    def start(self) -> None:
        if self._timeout:
            self._at = time.monotonic() + self._timeout

    def clear(self) -> None:
        self._at = float("inf")

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._at

    def check(self, item: Any, batch: int | None = None) -> None:
        if self.has_passed:
            where = "" if batch is None else f" of batch {batch}"
            raise WorkerError(
                f"No batch came within timeout={self._timeout:g} s. Fix the item, or raise timeout.\n"
                f"The calling process was loading item {describe_item(item)}{where}."
            )


def let_samples_end(ordered_map: OrderedMap, has_release_hooks: bool, wait: bool) -> bool:
    """Stop a map, and say whether its samples have ended."""
    ordered_map.stop()
    patient = has_release_hooks or not ordered_map.is_busy
    return ordered_map.join((STOP_GRACE_S if patient else _BRIEF_S) if wait else 0.0)
