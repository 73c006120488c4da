"""Why does the step wait, and does loading compute or wait meanwhile?"""

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._questions import advice, naming, periods, storage
from torchdata_ext.monitor._questions.answers import Answer, answer
from torchdata_ext.monitor._questions.figures import EpochFigures

_BUSY_SHARE = 0.7
_IDLE_SHARE, _IDLE_SHARE_IN_TURN = 0.35, 0.6
_STORAGE_SHARE = 0.2
_UNEVEN_RATIO = 2.0
_TINY_BATCH_S = 0.002
_NO_STEP_S = 0.001


def why(epoch: EpochFigures, traits: LoaderTraits) -> Answer | None:
    """Only the most specific cause is given."""
    if not epoch.stalled:
        return None
    if traits.has_executor:
        return _limits(epoch, traits) or _remote(epoch)
    return _serial(epoch) or _limits(epoch, traits) or _idle_workers(epoch, traits) or _loading(epoch, traits)


def _remote(epoch: EpochFigures) -> Answer:
    evidence = (
        f"{epoch.waits()}. Its {epoch.counters.workers} calls were loading for {min(1, epoch.busy):.0%} of "
        f"the time.{epoch.slowest()}"
    )
    summary = "The step waits for the executor."
    return answer("bottleneck", epoch.wait_cost, summary, evidence, advice.more_calls(epoch))


def _serial(epoch: EpochFigures) -> Answer | None:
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
    return answer(
        "serial",
        epoch.wait_cost,
        "The expensive step comes before the sharding point, so it runs serially.",
        f"{epoch.waits()}. {where}{epoch.slowest(unsharded)}{naming.shares(epoch.spots(), 'Loading')}",
        change,
    )


def _limits(epoch: EpochFigures, traits: LoaderTraits) -> Answer | None:
    counters, depth = epoch.counters, traits.fixed_depth
    idle = f"{epoch.waits()} while the workers were busy only {epoch.busy:.0%} of the time."
    size = counters.bytes // epoch.batches
    if epoch.busy >= _BUSY_SHARE or not counters.workers:
        return None
    if counters.refused_batches > counters.batches / 4:
        wanted = size * (2 * max(counters.peak_batches_in_flight, counters.workers) + 2)
        return answer(
            "budget",
            epoch.wait_cost,
            "The memory budget is too small to keep the workers busy.",
            f"{idle} {counters.refused_batches} batches of about {format_size(size)} had to wait for room in "
            f"{format_size(counters.budget_bytes)}.",
            f"Raise memory_budget to {format_size(wanted)} or more."
            f"{advice.our_option('memory_budget', traits)} "
            "Or make batches smaller, for example by sending uint8 and converting on the device.",
        )
    if (
        depth is None
        or traits.has_executor
        or counters.peak_batches_in_flight < depth
        or _has_tiny_batches(epoch)
    ):
        return None
    if epoch.split.lacks_cores:  # more at once would only wait for a core
        return None
    if traits.has_prefetch_factor:
        change = (
            "Raise prefetch_factor." if traits.mode == "torch" else "Raise prefetch_factor, or leave it out."
        )
    elif traits.front == "stock":
        change = "Raise the service's worker_prefetch_cnt."
    elif traits.front == "service":
        change = "Raise prefetch_batches, or worker_prefetch_cnt if you gave the stock service's counts."
    else:
        change = "Raise prefetch_batches, or leave it at 'auto'."
    return answer(
        "budget",
        epoch.wait_cost,
        "Too few batches may load at once to keep the workers busy.",
        f"{idle} The limit of {depth} batches in flight was reached.",
        change,
    )


def _has_tiny_batches(epoch: EpochFigures) -> bool:
    return epoch.used.busy_s / epoch.batches <= _TINY_BATCH_S


def _figures(epoch: EpochFigures, periodic: str) -> str:
    spots = naming.shares(epoch.spots(), "Loading")
    no_step = " The loop does next to nothing with a batch, so it waits however fast loading is."
    return (
        f"{epoch.waits()}.{periodic}{spots or epoch.slowest()} With num_workers={epoch.counters.workers}, "
        f"loading went on for {min(1, epoch.busy):.0%} of the time. Of that, {epoch.split}."
        + no_step
        * (epoch.stepping_s / epoch.batches < _NO_STEP_S)
    )


def _idle_workers(epoch: EpochFigures, traits: LoaderTraits) -> Answer | None:
    used, workers, is_pooled = epoch.used, epoch.counters.workers, traits.mode == "pooled"
    if not workers or epoch.busy >= (_IDLE_SHARE if is_pooled else _IDLE_SHARE_IN_TURN):
        return None
    every, periodic = periods.describe(epoch, takes_turns=not is_pooled)
    evidence, mean_s = _figures(epoch, periodic), used.busy_s / epoch.batches
    if _has_tiny_batches(epoch):
        summary, change = "The step waits for many tiny batches to be handed over.", "Make batches larger."
        evidence += f" Loading one took only {1000 * mean_s:.2f} ms."
    elif traits.workers_read_streams and used.busiest_s > _UNEVEN_RATIO * used.busy_s / workers:
        summary = "The step waits for one worker, whose share of the stream costs more than the others'."
        change = "Give each worker a share of about the same cost, as with more and smaller files to divide."
        evidence += f" The busiest worker did {used.busiest_s / used.busy_s:.0%} of the work."
    elif (slow_s := used.busy_squares / used.busy_s) > _UNEVEN_RATIO * mean_s:
        summary = "The step waits for a few slow batches, and later ones wait behind them."
        change = f"Make the slow samples cheaper.{advice.pool(traits)}"
        evidence += f" Most of the time went on batches of {slow_s:.2g} s, and the mean is {mean_s:.2g} s."
    elif epoch.split.lacks_cores:
        return None
    else:
        summary = "The step waits while the workers are often idle. The cause is not known."
        change = "Run the job with torchdata-ext run --trace FILE, which shows when each worker is idle."
    return answer("idle-workers", epoch.wait_cost, summary + every, evidence, change)


def _loading(epoch: EpochFigures, traits: LoaderTraits) -> Answer:
    every, periodic = periods.describe(epoch, takes_turns=traits.mode != "pooled")
    cause, evidence, spot = "bottleneck", _figures(epoch, periodic), naming.main_spot(epoch.spots())
    split = epoch.split
    if split.on_storage >= max(_STORAGE_SHARE, split.on_others):
        cause, does = "storage", "waits on storage"
        evidence += f" {storage.reads(epoch)}." * bool(epoch.kernel.read_bytes)
        change = f"{advice.overlap_waits(epoch, traits)} Or move the data to faster storage."
        change += storage.read_better(epoch, traits)
    elif split.mostly_waits:
        does, change = "mostly waits", advice.overlap_waits(epoch, traits)
        change += advice.disk_cache(traits) * (epoch.clues.ordinal > 0)  # it has waited in a later epoch too
    else:
        does, change = "computes", advice.compute_faster(epoch, traits, spot)
    summary = f"The step waits for loading, which {does}{f' in {spot.name}' if spot else ''}.{every}"
    return answer(cause, epoch.wait_cost, summary, evidence, change)
