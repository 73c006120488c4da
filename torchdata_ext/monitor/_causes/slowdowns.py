"""An epoch that is slower than an earlier one."""

from collections.abc import Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext.monitor._causes.figures import EpochFigures
from torchdata_ext.monitor._findings import Finding

_SLOWDOWN_RATIO = 1.5


def faster_epoch(epoch: EpochFigures, earlier: Sequence[EpochFigures]) -> EpochFigures | None:
    comparable = (other for other in earlier if other.batches >= max(2, epoch.batches / 2))
    best = min(comparable, key=lambda other: other.pace_s, default=None)
    return best if best and epoch.stalled and epoch.pace_s >= _SLOWDOWN_RATIO * best.pace_s else None


def headline(epoch: EpochFigures, faster: EpochFigures) -> str:
    return f"Epoch {epoch.counters.epoch} is slower than epoch {faster.counters.epoch}"


def paces(epoch: EpochFigures, faster: EpochFigures) -> str:
    return f"A batch came every {1000 * epoch.pace_s:.1f} ms instead of {1000 * faster.pace_s:.1f}"


def cause_of(epoch: EpochFigures, earlier: Sequence[EpochFigures], traits: LoaderTraits) -> Finding | None:
    if (best := faster_epoch(epoch, earlier)) is None or not epoch.stages:
        return None
    now = {name: seconds / epoch.batches for name, seconds in epoch.stages.items()}
    then = {name: best.stages.get(name, 0.0) / best.batches for name in now}
    name = max(now, key=lambda name: now[name] - then[name])
    if now[name] <= _SLOWDOWN_RATIO * then[name]:
        return None
    replaced = sum(other.counters.restarts for other in earlier[earlier.index(best) :])
    return Finding(
        "slowdown",
        f"{headline(epoch, best)}, in {name}.",
        f"{paces(epoch, best)}, and that stage took {1000 * now[name]:.1f} ms for each instead of "
        f"{1000 * then[name]:.1f}. Major page faults: {epoch.kernel.major_faults:,} against "
        f"{best.kernel.major_faults:,}. Workers replaced in between: {replaced}.",
        _change(epoch, traits),
    )


def _change(epoch: EpochFigures, traits: LoaderTraits) -> str:
    elsewhere = "for work that depends on the epoch, and for other programs that compete for the machine"
    if not epoch.counters.workers:
        return f"Look in that stage for state that grows, {elsewhere}."
    if not traits.keeps_workers:
        return f"Each epoch has new workers. Look for state that grows in the training process, {elsewhere}."
    by_option = traits.front == "service" or (traits.front == "DataLoader" and traits.mode != "torch")
    restart = "between_epochs='restart'" if by_option else "persistent_workers=False"
    return f"Look in that stage for state that grows. If so, {restart} cures it. If not, look {elsewhere}."
