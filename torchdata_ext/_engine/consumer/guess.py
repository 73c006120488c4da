"""An epoch that is started before the caller asks for it, under ``between_epochs="prefetch"``.

It is an ordinary epoch, run from a guess at its seeds and at its sampler's first entries. When the real ones
are known, it is either taken over or dropped. So it is started only where dropping it leaves no trace in the
workers, and it is dropped if the caller has changed data that the workers can see.
"""

import ctypes
from multiprocessing.managers import BaseProxy
from typing import Any

import torch

from torchdata_ext._engine.coordinator.shared_epoch import EpochStart
from torchdata_ext._engine.replay import DeliveredDigests
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._plan import graph, set_epoch_analysis, set_epoch_calls
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.parts import CheapHead
from torchdata_ext._plan.pipes import Elements
from torchdata_ext._plan.plan import Plan
from torchdata_ext._stages.epoch import Epoch

_C_DATA: Any = ctypes.Array.__base__


class Guess:
    """What an early epoch was started with. The engine owns it until the next epoch begins."""

    def __init__(self, plan: Plan, epoch: Epoch, sampler: SamplerFeed | None) -> None:
        self.start = EpochStart(epoch, EpochCounters(epoch.number, plan.workers), DeliveredDigests(), sampler)
        self._groups = sampler and list(sampler.groups)
        scan = UserObjectScan(plan.roots())
        shared = list(filter(set_epoch_analysis.is_shared, scan.objects.values()))
        self._visible = [value for value in shared if isinstance(value, (torch.Tensor, _C_DATA))]
        if isinstance(plan.head, CheapHead):  # it runs in this process, on the caller's own containers
            pipes = graph.pipes(plan.head.branch.root)
            self._visible += [pipe.container for pipe in pipes if isinstance(pipe, Elements)]
        self._digests = self._read_visible()
        self.obstacle: str | None = None  # why the epoch must not start early
        if any(isinstance(value, BaseProxy) for value in shared):
            self.obstacle = "a manager's proxy may change unnoticed"
        for obj in scan.with_epochs:
            record = set_epoch_calls.find(obj)
            is_called = epoch.hooks.policy or (record and record.history.token in epoch.hooks.counted)
            if is_called and not set_epoch_analysis.only_stores(obj):
                self.obstacle = f"{type(obj).__name__}.set_epoch() may do more than a later call undoes"

    def _read_visible(self) -> list[int]:
        return [
            digest(memoryview(value).tobytes() if isinstance(value, _C_DATA) else value)
            for value in self._visible
        ]

    def is_right(self, epoch: Epoch, digests: DeliveredDigests, sampler: SamplerFeed | None) -> bool:
        same_start = epoch == self.start.epoch and not digests.skipped
        same_items = (sampler and list(sampler.groups)) == self._groups
        return same_start and same_items and self._read_visible() == self._digests
