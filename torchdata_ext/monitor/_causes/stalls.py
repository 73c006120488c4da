"""Why the consumer waits in the course of an epoch."""

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._causes import advice, storage
from torchdata_ext.monitor._causes.figures import EpochFigures
from torchdata_ext.monitor._findings import Finding

_BUSY_SHARE = 0.7
_IDLE_SHARE, _IDLE_SHARE_IN_TURN = 0.35, 0.6
_BLOCKED_SHARE = 0.5
_TINY_BATCH_S = 0.002
_NO_STEP_S = 0.001


def cause_of(epoch: EpochFigures, traits: LoaderTraits) -> Finding | None:
    """Only the most specific cause is given."""
    if not epoch.stalled:
        return None
    return (
        _serial(epoch)
        or _limits(epoch, traits)
        or storage.waited_for(epoch, traits)
        or _bottleneck(epoch, traits)
    )


def _serial(epoch: EpochFigures) -> Finding | None:
    used, unsharded = epoch.used, epoch.used.reading.unsharded
    head, in_maps_s = used.head_busy_s / epoch.steady_s, sum(epoch.stages[name] for name in unsharded)
    repeated = in_maps_s / max(1e-9, used.busy_s)
    if head > _BUSY_SHARE > epoch.busy:
        where = (
            f"The one process that runs it was busy {min(1, head):.0%} of the time, and the workers "
            f"{epoch.busy:.0%}."
        )
    elif not head and epoch.counters.workers > 1 and repeated > 0.5:
        where = f"Every worker repeats it for every item, which took {repeated:.0%} of their time."
    else:
        return None
    change = "Put .sharding_filter() before that step, on indices or paths, and keep only maps after it."
    if in_maps_s < used.head_busy_s / 2:
        unsharded = ()
        change = (
            "The time is not spent in a map, but in the source or in a pipe such as a filter. Have those "
            "handle only indices or paths, and load the items in a .map() after .sharding_filter()."
        )
    return Finding(
        "serial",
        "The expensive step comes before the sharding point, so it runs serially.",
        f"{epoch.waits()}. {where}{epoch.slowest(unsharded)}",
        change,
    )


def _limits(epoch: EpochFigures, traits: LoaderTraits) -> Finding | None:
    counters, depth = epoch.counters, traits.fixed_depth
    idle = f"{epoch.waits()} while the workers were busy only {epoch.busy:.0%} of the time."
    size = counters.bytes // epoch.batches
    if epoch.busy >= _BUSY_SHARE or not counters.workers:
        return None
    if counters.refused_batches > counters.batches / 4:
        wanted = size * (2 * max(counters.peak_batches_in_flight, counters.workers) + 2)
        return Finding(
            "budget",
            "The memory budget is too small to keep the workers busy.",
            f"{idle} {counters.refused_batches} batches of about {format_size(size)} had to wait for room in "
            f"{format_size(counters.budget_bytes)}.",
            f"Raise memory_budget to {format_size(wanted)} or more."
            f"{advice.our_option('memory_budget', traits)} "
            "Or make batches smaller, for example by sending uint8 and converting on the device.",
        )
    if depth is None or counters.peak_batches_in_flight < depth or _has_tiny_batches(epoch):
        return None
    if traits.has_prefetch_factor:
        change = (
            "Raise prefetch_factor." if traits.mode == "torch" else "Raise prefetch_factor, or leave it out."
        )
    elif traits.front == "service":
        change = "Raise prefetch_batches, or worker_prefetch_cnt if you gave the stock service's counts."
    else:
        change = "Raise prefetch_batches, or leave it at 'auto'."
    return Finding(
        "budget",
        "Too few batches may load at once to keep the workers busy.",
        f"{idle} The limit of {depth} batches in flight was reached.",
        change,
    )


def _has_tiny_batches(epoch: EpochFigures) -> bool:
    return epoch.used.busy_s / epoch.batches <= _TINY_BATCH_S


def _bottleneck(epoch: EpochFigures, traits: LoaderTraits) -> Finding:
    workers, summary = epoch.counters.workers, "Loading is the bottleneck."
    if workers and epoch.busy < (_IDLE_SHARE if traits.mode == "pooled" else _IDLE_SHARE_IN_TURN):
        change = (
            f"The workers are often idle, so more of them will not help. {_for_idle_workers(epoch, traits)}"
        )
    elif epoch.blocked >= _BLOCKED_SHARE:
        summary += " It mostly waits, as for remote storage or a lock."
        change = advice.overlap_waits(epoch, traits)
    else:
        used_up = f"Loading uses up the {advice.cores()}, so more workers will not help."
        change = advice.more_workers(epoch, traits) or f"{used_up} {advice.cheaper_stage(epoch, traits)}"
    no_step = " The loop does next to nothing with a batch, so it waits however fast loading is."
    return Finding(
        "bottleneck",
        summary,
        f"{epoch.waits()}. With num_workers={workers}, loading went on for {min(1, epoch.busy):.0%} of the "
        f"time, {1 - epoch.blocked:.0%} of that on a CPU.{epoch.slowest()}"
        + no_step
        * (epoch.stepping_s / epoch.batches < _NO_STEP_S),
        change,
    )


def _for_idle_workers(epoch: EpochFigures, traits: LoaderTraits) -> str:
    if _has_tiny_batches(epoch):
        return "The cost lies in handing batches over. Make them larger."
    if traits.workers_read_streams:
        return "Give each worker a share of about the same cost, as with more and smaller files to divide."
    text = (
        "Some samples take far longer than the rest, and later batches wait behind them. Make those cheaper."
    )
    if traits.mode in ("torch", "lanes"):
        text += (
            " If a sample depends only on its index and its random draws, mode='auto' lets workers share each"
        )
        text += f" batch.{advice.our_option('mode', traits)} That changes the random draws."
    return text
