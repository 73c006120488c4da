"""What is stuck, what has died, and what has failed?"""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._report.clues import Death
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._questions import advice, naming
from torchdata_ext.monitor._questions.answers import Answer, Harm, answer
from torchdata_ext.monitor._questions.figures import EpochFigures

_LISTED = 3
_ERROR_CHARS = 200
_STUCK_S, _STUCK_AT_START_S = 2.0, 5.0
_STUCK_BATCHES = 10  # it has taken as long as so many usual ones


def _since_the_last_whole(epochs: Sequence[EpochFigures]) -> Iterator[EpochFigures]:
    """The latest first. A whole epoch without a mishap shows that it is fixed, and a part of one does not."""
    for epoch in reversed(epochs):
        yield epoch
        if epoch.counters.complete:
            return


def stuck(epochs: Sequence[EpochFigures]) -> Answer | None:
    return next(filter(None, map(_stuck_in, _since_the_last_whole(epochs))), None)


def _stuck_in(epoch: EpochFigures) -> Answer | None:
    counters, read_now = epoch.counters, epoch.clues.stuck_now
    item = (read_now and read_now()) or epoch.clues.stuck
    has_come = item is not None and (counters.batches > item.batches or counters.complete)
    if item is None or (has_come and epoch.clues.open_wait_s > item.seconds):
        return _no_batch_comes(epoch)
    seconds = item.seconds if has_come else max(item.seconds, epoch.clues.open_wait_s)
    others = counters.batches - has_come
    busy_s = epoch.used.busy_s if counters.workers else counters.wait_seconds
    usual_s = max(0.0, busy_s - seconds * (has_come or not counters.workers)) / max(1, others)
    # Without other batches to compare with, a slow pipeline must not be taken for a stuck one.
    if seconds < (max(_STUCK_S, _STUCK_BATCHES * usual_s) if others else _STUCK_AT_START_S):
        return None
    if has_come and not others:
        return None
    line = naming.users_line(item.stack)
    at = f", at {line.file}:{line.line}" if line else ""
    return answer(
        "stuck",
        (Harm.TIME, min(1.0, seconds / epoch.steady_s)) if has_come else (Harm.NO_PROGRESS, seconds),
        f"{item.who} {'was held up' if has_come else 'is stuck'} while {item.doing}{at}.",
        f"The step waited {seconds:.0f} s for it, after {item.batches:,} batches of epoch {counters.epoch}."
        f"{naming.stack(item.stack)}",
        "Give the call on that line a time limit, or take the item out of the dataset. If it waits for a "
        "lock or a connection that was made before the workers started, make that in worker_init_fn.",
    )


def _no_batch_comes(epoch: EpochFigures) -> Answer | None:
    counters, seconds = epoch.counters, epoch.clues.open_wait_s
    usual_s = (counters.wait_seconds - seconds) / epoch.batches * max(1, counters.workers)
    if counters.complete or epoch.clues.deaths or seconds < max(_STUCK_AT_START_S, _STUCK_BATCHES * usual_s):
        return None
    return answer(
        "stuck",
        (Harm.NO_PROGRESS, seconds),
        "No batch comes. The cause is not known.",
        f"The step waited {seconds:.0f} s after {counters.batches:,} batches of epoch {counters.epoch}, and "
        "no worker on this machine was seen to stay on one item.",
        "Pass timeout, whose error says what the loader is waiting for.",
    )


def deaths(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    epoch = next((epoch for epoch in _since_the_last_whole(epochs) if epoch.clues.deaths), None)
    if epoch is None:
        return None
    found, total = epoch.clues.deaths, sum(len(one.clues.deaths) for one in epochs)
    how = Counter(death.how for death in found).most_common(1)[0][0]
    latest = [death for death in found if death.how == how][-1]
    alike = Counter((death.how, death.when) for death in found)
    listed = "; ".join(
        f"one {how} {when}{f' ({n} times)' * (n > 1)}" for (how, when), n in alike.most_common(_LISTED)
    )
    has_ended = any(death.is_fatal for death in found)
    outcome = "That ended the epoch." if has_ended else "They were replaced, and nothing was lost."
    return answer(
        "deaths",
        (Harm.NO_PROGRESS if has_ended else Harm.LOST_WORK, total),
        f"{'A worker has' if total == 1 else f'{total:,} workers have'} died. One {how}.",
        f"In epoch {epoch.counters.epoch}, {listed}{'; and more' * (len(alike) > _LISTED)}. {outcome}"
        f"{naming.stack(latest.stack)}",
        _against(latest, epoch, traits),
    )


def _against(death: Death, epoch: EpochFigures, traits: LoaderTraits) -> str:
    if "SIGKILL" in death.how:
        return (
            f"SIGKILL comes from outside. The worker's last memory reading was {format_size(death.memory)}. "
            f"If dmesg or the scheduler's log shows that memory ran out, {advice.free_memory(epoch)}."
        )
    change = "Repair that item or take it out of the dataset, or fix the call that ends the process."
    if traits.concurrency:
        return f"Some libraries crash on threads, so try without concurrency. If it stays: {change}"
    return f"{change} With num_workers=0 it runs in the training process, where a debugger can follow it."


def failed_samples(epochs: Sequence[EpochFigures]) -> Answer | None:
    found = (epoch.counters for epoch in _since_the_last_whole(epochs) if epoch.counters.failed_samples)
    if (counters := next(found, None)) is None:
        return None
    count = counters.failed_samples
    listed = [
        f"item {each.item} in {each.stage} ({textwrap.shorten(each.error, _ERROR_CHARS) or '...'})"
        for each in counters.failures[:_LISTED]
    ]
    first = f" The first: {'; '.join(listed)}." if listed else ""
    which = "them" if count <= len(counters.failures) else f"the first {len(counters.failures)}"
    return answer(
        "failed-samples",
        (Harm.LOST_WORK, count),
        "Some samples could not be loaded, so training did not see them.",
        f"{count:,} sample{'s' * (count != 1)} raised an error in epoch {counters.epoch}.{first}",
        "Repair those items or take them out of the dataset. The epoch's row in stats() lists "
        f"{which} under failures, and on_error='raise' gives the first one's traceback.",
    )
