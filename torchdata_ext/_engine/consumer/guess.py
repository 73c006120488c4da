"""An epoch that is started before the caller asks for it, under ``between_epochs="prefetch"``.

It is an ordinary epoch, run from a guess at its seeds and at its sampler's first entries. When the real ones
are known, it is either taken over or dropped.
"""

from torchdata_ext._engine.order import QueuedOrder
from torchdata_ext._engine.plan_interface import EpochStart, PlanInterface
from torchdata_ext._report.stats import Counters
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger


class Guess:
    """What an early epoch was started with. The engine owns it until the next epoch begins."""

    def __init__(self, plan: PlanInterface, epoch: Epoch, sampler: QueuedOrder | None) -> None:
        self.start = EpochStart(epoch, Counters(epoch.number, plan.workers), Ledger(), sampler)
        self._entries = sampler and list(sampler.entries)
        self.obstacle, self._data_is_unchanged = plan.check_for_guess()

    def is_right(self, epoch: Epoch, ledger: Ledger, sampler: QueuedOrder | None) -> bool:
        same_start = epoch == self.start.epoch and not (ledger.skipped or ledger.is_resumed)
        same_items = (sampler and list(sampler.entries)) == self._entries
        return same_start and same_items and self._data_is_unchanged()
