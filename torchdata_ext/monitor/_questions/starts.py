"""Epochs that wait long for their first batch."""

from collections.abc import Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext.monitor._questions import naming
from torchdata_ext.monitor._questions.answers import Answer, Harm, answer
from torchdata_ext.monitor._questions.figures import EpochFigures, shares_in

_LOST_SHARE, _LOST_S = 0.2, 0.5
_ONE_LOADER = "This line makes several loaders. Where they load the same data, make one and use it again."
_SAME_DATASET = "Workers that stay do not see later changes to the dataset"


def slow_start(epochs: Sequence[EpochFigures], traits: LoaderTraits, loaders: int | None) -> Answer | None:
    epochs = [epoch for epoch in epochs if not epoch.counters.only_peeked or epoch is epochs[0]]
    made_anew, has_workers = (loaders or 1) > 1, epochs[-1].counters.workers and not traits.has_executor
    restarts = has_workers and (made_anew or not traits.keeps_workers)
    if restarts:
        # A report knows that a program has run one epoch only, which gains nothing from workers that stay.
        epochs = (
            [e for e in epochs if not e.counters.only_peeked] if loaders is None or len(epochs) > 1 else []
        )
    else:  # only the starts that did not have to start workers
        epochs = [epoch for epoch in epochs[1:] if not _starting_workers_s(epoch)]
    waited_s = sum(map(_first_batch_s, epochs))
    lost_s = sum(max(0.0, _first_batch_s(epoch) - _usual_batch_s(epoch)) for epoch in epochs)
    total_s = waited_s + sum(epoch.steady_s for epoch in epochs)
    if lost_s < max(_LOST_S, _LOST_SHARE * total_s):
        return None
    evidence = (
        f"The first batch took {waited_s / len(epochs):.2f} s, which is {waited_s / total_s:.0%} of an epoch"
        + (f", as the mean of {len(epochs)} epochs." if len(epochs) > 1 else ".")
    )
    evidence += naming.shares(shares_in(epochs[-1].used.first_profile), "Until then, the workers")
    cost = Harm.TIME, lost_s / total_s
    own_work = (
        "Look for work that is done anew in each epoch: in the sampler, in set_epoch, in __iter__ before its "
        "first item, or in filling a shuffle buffer. Do it once and keep the result, or make it smaller."
    )
    if not restarts:
        return answer("slow-start", cost, "Each epoch waits long for its first batch.", evidence, own_work)
    starting_s = min(waited_s, sum(map(_starting_workers_s, epochs)))
    change = _keep_workers(traits, made_anew)
    if starting_s < lost_s / 2:
        change += f" That saves what a new worker opens or builds on first use. If the wait stays: {own_work}"
    return answer(
        "slow-start",
        cost,
        "Each epoch starts new workers, and waits long for their first batch.",
        f"{evidence} The workers were ready to load after {starting_s / len(epochs):.2f} s.",
        change,
    )


def _first_batch_s(epoch: EpochFigures) -> float:
    """Without what the caller did between ``iter()`` and the first ``next()``."""
    return epoch.counters.start_seconds + epoch.counters.first_wait_seconds


def _usual_batch_s(epoch: EpochFigures) -> float:
    """What one worker takes for a batch. The mean includes the first, and so needs a second bound."""
    mean_s = (epoch.used.busy_s + epoch.used.head_busy_s) / epoch.batches
    later = epoch.batches - max(1, epoch.counters.workers)  # each worker's first comes at about the same time
    return min(mean_s, epoch.steady_s * max(1, epoch.counters.workers) / later) if later > 0 else mean_s


def _starting_workers_s(epoch: EpochFigures) -> float:
    return max(0.0, epoch.used.ready_at - epoch.counters.started)


def _keep_workers(traits: LoaderTraits, made_anew: bool) -> str:
    if traits.keeps_workers:
        return _ONE_LOADER
    if traits.front == "service":
        text = "Pass between_epochs='release', which is the service's form of persistent_workers."
    elif traits.asks_for_restarts:
        text = "Pass persistent_workers=True, and leave out between_epochs."
    else:
        text = "Pass persistent_workers=True."
    if made_anew:
        text += f" {_ONE_LOADER}"
    if traits.mode == "torch":
        return f"{text} {_SAME_DATASET}, and their random draws differ, both as under torch."
    return f"{text} {_SAME_DATASET}, other than through set_epoch."
