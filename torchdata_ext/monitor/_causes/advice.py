"""Changes that several findings name, each in the words of the loader that the user has."""

import math

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._samples.stages import collates
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._causes.figures import EpochFigures

_MARGIN = 1.25  # of workers beyond those that would just keep up
_ONLY_COPIES = "MemmapArray[", "TensorDataset[", "collate(default_collate)"
_MANY_WORKERS = 32  # more are advised only by doubling, since a storage may not keep up with them
_MANY_THREADS = 64  # likewise
_NO_CORE = "Workers that wait need no core, so their waits overlap."


def overlap_waits(epoch: EpochFigures, traits: LoaderTraits) -> str:
    """For loading that waits, on a disk or on anything else: how to have more of it wait at once."""
    threads, more = _more_concurrency(epoch, traits), more_workers(epoch, traits)
    if more is None:
        return threads or f"The cores allow no more workers. {cheaper_stage(epoch, traits)}"
    if traits.auto_workers:
        return threads or more
    return f"{threads} Or use processes, which take more memory: {more}" if threads else f"{more} {_NO_CORE}"


def _more_concurrency(epoch: EpochFigures, traits: LoaderTraits) -> str | None:
    """Return None if it cannot reach the stage that waits, or if the threads would only wait for the GIL."""
    stage, present, workers = epoch.slowest_stage() or "", traits.concurrency or 1, epoch.counters.workers
    if collates(stage) or not stage.startswith(traits.overlappable):
        return None
    # Threads in the calling process also load during the steps, which its counters leave out.
    each_s = epoch.steady_s if traits.concurrency and not workers else epoch.work_s / max(1, workers)
    needed = max(present + 1, math.ceil(_MARGIN * present * each_s / epoch.stepping_s))
    if (for_one_core := int(present / max(1 - epoch.blocked, 0.01))) <= present:
        return None
    number = min(needed, for_one_core, max(_MANY_THREADS, 2 * present))
    if traits.concurrency:
        return f"Raise concurrency to {number}."
    needs_mode = " It needs mode='auto'" if traits.front == "installed" else " It selects mode='auto'"
    needs_mode = (
        f"{needs_mode}, which declares that samples are independent and changes the random draws."
        * (traits.mode in ("torch", "lanes"))
    )
    return (
        f"Pass concurrency={number} to keep that many samples in flight{' in each worker' * bool(workers)}, "
        f"on threads.{our_option('concurrency', traits)}{needs_mode} Your code must then be safe for "
        "threads, and draw its random numbers from torchdata_ext.rng()."
    )


def more_workers(epoch: EpochFigures, traits: LoaderTraits) -> str | None:
    """Return None if the cores are used up."""
    workers, cpus = epoch.counters.workers, resources.cpu_share()
    needed = max(workers + 1, math.ceil(_MARGIN * epoch.work_s / epoch.stepping_s))
    for_the_cores = max(1, int(cpus / max(1 - epoch.blocked, 0.01) + 0.5))
    most = min(for_the_cores, max(_MANY_WORKERS, cpus, 2 * workers))
    if workers >= most:
        return None
    if traits.refuses_workers:
        return "Move the pipe that cannot be replicated to the graph's end, so that workers can run the rest."
    if traits.auto_workers:
        return f"num_workers='auto' has used {workers} on average in this epoch, and explain() says why."
    if needed <= most:
        text = f"num_workers={needed} would suffice."
    elif most == for_the_cores:
        text = f"Raise num_workers to {most}, which uses up the {cores()}. Then make that stage cheaper."
    else:
        text = f"Raise num_workers to {most}, and ask again."
    if traits.num_shards is not None:
        return text + _more_shards(min(needed, most) * traits.shard_ranks, traits.num_shards)
    if traits.front == "service" or traits.data == "indexed":
        return text
    if workers > 1:
        return f"{text} The dataset needs at least as many parts, such as files, as there are workers."
    share = (
        "it needs a .sharding_filter()"
        if traits.data == "pipe"
        else "it must take its share by get_worker_info()"
    )
    return f"{text} Each worker iterates the whole dataset, so {share}, or items will repeat."


def _more_shards(wanted: int, num_shards: int) -> str:
    if wanted <= num_shards:
        return ""
    return (
        f" Each worker needs a shard, so also raise num_shards from {num_shards} to {wanted}, if the data "
        "has that many parts. That changes the order of batches, and earlier checkpoints no longer load."
    )


def cheaper_stage(epoch: EpochFigures, traits: LoaderTraits) -> str:
    """A cache would freeze random draws, so the advice says what the user would be declaring."""
    stage, counters = epoch.slowest_stage(), epoch.counters
    if stage is not None and stage.startswith(_ONLY_COPIES):
        return "That stage only copies data, so make samples smaller, as by converting uint8 on the device."
    fits = counters.complete and counters.bytes < resources.memory().available / 2
    if stage in traits.cacheable and fits:
        return (
            f"If the result of {stage} depends on its input alone, with no random draw, replace it with "
            f".cached_{stage[:-1]}, max_bytes=...), so that only the first epoch pays for it."
        )
    return (
        "Make that stage cheaper. Do the part that gives the same result in every epoch, such as decoding "
        "and resizing, once before training, and save it, for example in a .npy file that MemmapArray reads. "
        "Whatever is random must still run in every epoch, in the loader or on the device."
    )


def cores() -> str:
    return f"{(cpus := resources.cpu_share())} core{'s' * (cpus > 1)}"


def our_option(name: str, traits: LoaderTraits) -> str:
    """A sentence on where to give an option that torch's own loader lacks, or nothing."""
    flag = f"--{name.replace('_', '-')}"
    return f" Give it to install(), or as {flag} to torchdata-ext run." if traits.front == "installed" else ""


def free_memory(epoch: EpochFigures) -> str:
    """What of the loader's own could be given up. Options that would free next to nothing are left out."""
    counters, ways = epoch.counters, []
    if counters.workers > 1:
        ways.append("lower num_workers")
    if counters.workers and counters.peak_batches_in_flight > 2 and counters.peak_bytes_in_flight > 64 << 20:
        ways.append(
            f"set memory_budget below the {format_size(counters.peak_bytes_in_flight)} that batches took"
        )
    return ", or ".join([*ways, "free what else holds memory, which MemoryMonitor shows"])
