"""Changes that several findings name, each in the words of the loader that the user has."""

import math

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._report.code_lines import Spot
from torchdata_ext._samples.stages import collates
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._questions.figures import EpochFigures

_MARGIN = 1.25  # of workers beyond those that would just keep up
_ONLY_COPIES = "MemmapArray[", "TensorDataset[", "collate(default_collate)"
_MANY_WORKERS = 32  # more are advised only by doubling, since a storage may not keep up with them
_MANY_THREADS = 64  # likewise
_INSTALLED = "installed", "stock", "unserviced"
_DECLARES = "declares that a sample depends only on its index and its random draws, and changes those draws"
_IDLE_CALLS_SHARE = 0.5
_USED_UP_SHARE = 0.6
_MANY_CALLS = 512  # more would be needed only by a loop without a step
_NETWORK_BYTES_A_S = 1 << 30
_NO_CORE = "Workers that wait need no core, so their waits overlap."


def _to_keep_up(work_s: float, epoch: EpochFigures) -> int:
    """How many must share this work for it to be done during the epoch's steps."""
    return math.ceil(_MARGIN * work_s / epoch.stepping_s)


def overlap_waits(epoch: EpochFigures, traits: LoaderTraits) -> str:
    """For loading that waits, on a disk or on anything else: how to have more of it wait at once."""
    threads, more = _more_concurrency(epoch, traits), more_workers(epoch, traits)
    if more is None:
        return threads or f"The cores allow no more workers. {_cheaper(epoch, traits, None)}"
    if traits.auto_workers or traits.concurrency:
        return threads or more
    return f"{more} {_NO_CORE}" + (f" Or, for less memory: {threads}" if threads else "")


def _more_concurrency(epoch: EpochFigures, traits: LoaderTraits) -> str | None:
    """Return None if it cannot reach the stage that waits, or if the threads would only wait for the GIL."""
    stage, present, workers = epoch.slowest_stage() or "", traits.concurrency or 1, epoch.counters.workers
    if collates(stage) or not stage.startswith(traits.overlappable):
        return None
    # Threads in the calling process also load during the steps, which its counters leave out.
    each_s = epoch.steady_s if traits.concurrency and not workers else epoch.work_s / max(1, workers)
    needed = max(present + 1, _to_keep_up(present * each_s, epoch))
    if (for_one_core := int(present / max(1 - epoch.blocked, 0.01))) <= present:
        return None
    number = min(needed, for_one_core, max(_MANY_THREADS, 2 * present))
    if traits.concurrency:
        return f"Raise concurrency to {number}."
    verb = "needs" if traits.front in _INSTALLED or traits.keeps_faults else "selects"
    needs_mode = f" It {verb} mode='auto', which {_DECLARES}." * (traits.mode in ("torch", "lanes"))
    return (
        f"Pass concurrency={number} to keep that many samples in flight{' in each worker' * bool(workers)}, "
        f"on threads.{our_option('concurrency', traits)}{needs_mode} Do so only if your code is safe for "
        "threads, shares no open file or decoder between samples, and draws from torchdata_ext.rng()."
    )


def more_workers(epoch: EpochFigures, traits: LoaderTraits) -> str | None:
    """Return None if the cores are used up."""
    workers, cpus = epoch.counters.workers, resources.cpu_share()
    needed = max(workers + 1, _to_keep_up(epoch.work_s, epoch))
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
        text = f"Raise num_workers to {most}, which uses up the {cores()}."
    else:
        text = f"Raise num_workers to {most}, and ask again."
    if traits.front == "unserviced":
        return (
            f"Pass reading_service=MultiProcessingReadingService(num_workers={min(needed, most)}). The graph "
            "then needs a .sharding_filter() before its expensive steps, or items will repeat."
        )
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


def compute_faster(epoch: EpochFigures, traits: LoaderTraits, spot: Spot | None) -> str:
    """For loading that computes. Threads would not help it, so ``concurrency`` is never advised."""
    workers, is_crowded = epoch.counters.workers, epoch.split.lacks_cores
    if not is_crowded and (more := more_workers(epoch, traits)):
        return f"{more} {_cheaper(epoch, traits, spot)}" if more.endswith(f"{cores()}.") else more
    if is_crowded and epoch.kernel.cpu_s < _USED_UP_SHARE * resources.cpu_share() * epoch.steady_s:
        used_up = f"Other work competes for the {cores()}, so more workers may not help."
    else:
        used_up = f"Loading uses up the {cores()}, so more workers will not help."
    if is_crowded and workers > 2 * resources.cpu_share() and not traits.workers_read_streams:
        used_up += f" num_workers={resources.cpu_share()} would take less memory."
    is_outgrown = workers >= resources.cpu_share() and traits.may_be_remote
    return f"{used_up} {_cheaper(epoch, traits, spot)}{_executor(epoch, traits) if is_outgrown else ''}"


def _executor(epoch: EpochFigures, traits: LoaderTraits) -> str:
    """Sentences, or nothing if the network would be the next limit."""
    needed, rate = _to_keep_up(epoch.work_s, epoch), epoch.counters.bytes / epoch.stepping_s
    if rate > _NETWORK_BYTES_A_S or not resources.cpu_share() < needed <= _MANY_CALLS:
        return ""
    where = " to torchdata_ext's own loader or service" * (traits.front in _INSTALLED)
    return (
        f" Or load on other machines: pass executor= and num_workers={needed}{where}, with as many cores "
        f"behind it, as in a Dask cluster whose network carries {format_size(rate)} a second."
    ) + f" That {_DECLARES}." * (traits.mode in ("torch", "lanes"))


def more_calls(epoch: EpochFigures) -> str:
    """Under an executor, whose processes report only how long they take."""
    workers = epoch.counters.workers
    needed = min(max(workers + 1, _to_keep_up(epoch.used.busy_s, epoch)), 4 * workers)
    if epoch.busy < _IDLE_CALLS_SHARE:
        return "Give the executor as many processes as num_workers, or make batches smaller for the network."
    return f"Raise num_workers to {needed}, and give the executor as many processes."


def _cheaper(epoch: EpochFigures, traits: LoaderTraits, spot: Spot | None) -> str:
    """A cache would freeze random draws, so the advice says what the user would be declaring."""
    stage, counters = epoch.slowest_stage(), epoch.counters
    if stage is not None and stage.startswith(_ONLY_COPIES):
        return "That stage only copies data, so make samples smaller, as by converting uint8 on the device."
    if spot is not None and spot.is_transform:
        return (
            f"Make {spot.name} cheaper: apply it after any resize or crop, to fewer samples, or to whole "
            "batches on the device."
        )
    fits = counters.complete and counters.bytes < resources.memory().available / 2
    if stage in traits.cacheable and fits:
        return (
            f"If the result of {stage} depends on its input alone, with no random draw, replace it with "
            f".cached_{stage[:-1]}, max_bytes=...), so that only the first epoch pays for it."
        )
    once = (
        " If it gives the same result in every epoch, as decoding does, do it once before training and save "
        "that, for example in a .npy file that MemmapArray reads. Whatever is random must still run in every "
        "epoch."
    )
    cache = disk_cache(traits) if traits.data == "indexed" or stage in traits.cacheable else ""
    return f"Make {spot.name if spot else 'that stage'} cheaper.{cache or once}"


def shared_cache(traits: LoaderTraits) -> str:
    cache = "torchdata_ext.CachedDataset(dataset, max_bytes=...)"
    cache = cache if traits.data == "indexed" else ".cached_map(fn, max_bytes=...)"
    return f"use {cache}, which keeps one bounded copy for all workers."


def disk_cache(traits: LoaderTraits) -> str:
    """Sentences, or nothing for a stream, which has no keys."""
    if traits.data == "indexed":
        cache = "wrap the dataset in torchdata_ext.CachedDataset(dataset, max_bytes=..., folder=...)"
    elif traits.cacheable:
        (stage,) = traits.cacheable
        cache = f"replace {stage} with .cached_{stage[:-1]}, max_bytes=..., folder=...)"
    else:
        return ""
    return (
        f" To pay for it only once, {cache}, on a local disk. That declares that a result depends only on "
        "its item, so do whatever is random after it."
    )


def block_shuffle(traits: LoaderTraits, arguments: str = "block_size=256, window=32") -> str:
    """Sentences, or nothing if there is no shuffle that it can replace."""
    if not traits.shuffles_indices:
        return ""
    if traits.data == "pipe":
        change = f"Replace .shuffle() with .block_shuffle({arguments})"
    else:
        by_rank = traits.sampler_path is not None
        old = traits.shuffler if by_rank else "shuffle=True"
        arguments += ", num_replicas=world_size, rank=rank" * by_rank
        change = f"Replace {old} with sampler=torchdata_ext.BlockShuffleSampler(dataset, {arguments})"
    return (
        f" {change}, which reads neighbours together. That mixes less, which matters if the data is sorted."
    )


def pool(traits: LoaderTraits) -> str:
    """Sentences on letting workers share each batch, or nothing."""
    if traits.mode not in ("torch", "lanes") or traits.workers_read_streams:
        return ""
    return (
        f" Or pass mode='auto', under which workers share each batch.{our_option('mode', traits)} "
        f"That {_DECLARES}."
    )


def cores() -> str:
    return f"{(cpus := resources.cpu_share())} core{'s' * (cpus > 1)}"


def our_option(name: str, traits: LoaderTraits) -> str:
    """A sentence on where to give an option that torch's own loader lacks, or nothing."""
    flag = f"--{name.replace('_', '-')}"
    return f" Give it to install(), or as {flag} to torchdata-ext run." * (traits.front in _INSTALLED)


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
