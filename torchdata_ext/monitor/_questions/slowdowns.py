"""An epoch that is slower than an earlier one."""

from collections.abc import Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext.monitor._questions import naming
from torchdata_ext.monitor._questions.answers import Answer, Harm, answer
from torchdata_ext.monitor._questions.figures import EpochFigures

_SLOWDOWN_RATIO = 1.5
_LEAST_SHARE = 0.25  # of the added time, which a stage must account for to be blamed


def faster_epoch(epoch: EpochFigures, earlier: Sequence[EpochFigures]) -> EpochFigures | None:
    comparable = (other for other in earlier if other.batches >= max(2, epoch.batches / 2))
    best = min(comparable, key=lambda other: other.pace_s, default=None)
    return best if best and epoch.stalled and epoch.pace_s >= _SLOWDOWN_RATIO * best.pace_s else None


def headline(epoch: EpochFigures, faster: EpochFigures) -> str:
    return f"Epoch {epoch.counters.epoch} is slower than epoch {faster.counters.epoch}"


def paces(epoch: EpochFigures, faster: EpochFigures) -> str:
    return f"A batch came every {1000 * epoch.pace_s:.1f} ms instead of {1000 * faster.pace_s:.1f}"


def slower_stage(epoch: EpochFigures, earlier: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    if (best := faster_epoch(epoch, earlier)) is None or not epoch.stages:
        return None
    now = {name: seconds / epoch.batches for name, seconds in epoch.stages.items()}
    then = {name: best.stages.get(name, 0.0) / best.batches for name in now}
    name = max(now, key=lambda name: now[name] - then[name])
    if now[name] - then[name] < _LEAST_SHARE * (epoch.pace_s - best.pace_s):
        return None
    # Time in line for a core is no fault of the stage's.
    if now[name] * (1 - epoch.split.in_line) <= _SLOWDOWN_RATIO * then[name] * (1 - best.split.in_line):
        return None
    replaced = sum(other.counters.restarts for other in earlier[earlier.index(best) :])
    return answer(
        "slowdown",
        (Harm.TIME, 1 - best.pace_s / epoch.pace_s),
        f"{headline(epoch, best)}, in {name}.",
        f"{paces(epoch, best)}, and that stage took {1000 * now[name]:.1f} ms for each instead of "
        f"{1000 * then[name]:.1f}. Major page faults: {epoch.kernel.major_faults:,} against "
        f"{best.kernel.major_faults:,}. Workers replaced in between: {replaced}."
        + naming.shares(epoch.spots(), "Loading"),
        _change(epoch, traits),
    )


def _change(epoch: EpochFigures, traits: LoaderTraits) -> str:
    elsewhere = "for work that depends on the epoch, and for other programs that compete for the machine"
    if not epoch.counters.workers or (traits.keeps_workers and traits.front == "stock"):
        return f"Look in that stage for state that grows, {elsewhere}."
    if not traits.keeps_workers:
        return f"Each epoch has new workers. Look for state that grows in the training process, {elsewhere}."
    by_option = traits.front == "service" or (traits.front == "DataLoader" and traits.mode != "torch")
    restart = "between_epochs='restart'" if by_option else "persistent_workers=False"
    return f"Look in that stage for state that grows. If so, {restart} cures it. If not, look {elsewhere}."
