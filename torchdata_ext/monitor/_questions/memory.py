"""What grows, and what is copied into each worker?"""

import itertools
from collections.abc import Iterator, Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._objects.holders import Holder
from torchdata_ext._report.clues import Level
from torchdata_ext._report.worker_looks import COPIED_BYTES
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._questions import advice, naming
from torchdata_ext.monitor._questions.answers import Answer, Harm, answer
from torchdata_ext.monitor._questions.figures import EpochFigures

_LARGE_BYTES = 32 << 20
_STILL_RISING_BYTES = 2 << 20
_DECODED_BYTES = 16 << 10
_MUCH_SHARE, _MUCH_BYTES = 0.1, 1 << 30  # of the job's memory, or in any job
_RISING_EPOCHS = 3
_NOT_NAMED = "No attribute or variable that was looked at accounts for it, so the cause is not known."


def answers(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Iterator[Answer | None]:
    yield _worker_grows(epochs, traits)
    yield _training_grows(epochs, traits)
    yield _copied(epochs)
    yield _shuffle_buffer(epochs)
    yield _swap(epochs[-1])


def _cost(nbytes: int, epoch: EpochFigures) -> tuple[Harm, float]:
    """Of memory that does not grow."""
    own = max((level.total for level in epoch.clues.levels), default=0)
    job = own + epoch.counters.peak_bytes_in_flight + epoch.used.peak_growth + epoch.used.copied
    return Harm.MUCH_MEMORY if nbytes >= min(_MUCH_SHARE * job, _MUCH_BYTES) else Harm.SOME_MEMORY, nbytes


def _gains(holders: Sequence[Holder]) -> str:
    gains = (
        f"{naming.holder(one)}, {format_size(one.grown)} more than at the first look." for one in holders
    )
    return " ".join(gains) or _NOT_NAMED


def _limit(one: Holder, traits: LoaderTraits, may_be_a_cache: bool) -> str:
    if naming.is_cache(one):
        return f"Give {one.name} a small limit, as with @functools.lru_cache(maxsize=16)."
    if one.kind in ("list", "deque"):
        change = f"Stop adding to {one.name}, or make it a collections.deque(maxlen=16)."
    else:
        change = f"Stop adding to {one.name}, or remove its old entries."
    return change + f" If it is a cache of samples, {advice.shared_cache(traits)}" * may_be_a_cache


def _worker_grows(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    """The engine judges a worker at an epoch's end. An object that is seen to grow counts sooner."""

    def gained(epoch: EpochFigures) -> int:
        named = sum(one.grown for one in epoch.used.seen.grown)
        is_rising = max(epoch.counters.growing.copy().values(), default=0) > _STILL_RISING_BYTES
        is_seen = named > _LARGE_BYTES and is_rising and epoch in epochs[-2:]
        return max(epoch.counters.grown, named * is_seen)

    epoch = max(reversed(epochs), key=gained)
    if not (nbytes := gained(epoch)):
        return None
    holders = epoch.used.seen.grown
    change = (
        "If a library leaks it, new workers give it back: pass worker_memory_limit."
        f"{advice.our_option('worker_memory_limit', traits)} Otherwise look for what "
        "native code or another module keeps of each sample."
    )
    return answer(
        "growth",
        (Harm.MUCH_MEMORY, nbytes * epoch.counters.workers),
        f"{holders[0].name} grows in the workers." if holders else "A worker grows.",
        f"In epoch {epoch.counters.epoch} a worker gained {format_size(nbytes)} or more. {_gains(holders)}",
        _limit(holders[0], traits, may_be_a_cache=True) if holders else change,
    )


def _training_grows(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    """It must still be rising: in the latest epoch's second half, or since the epoch before."""
    epochs = [epoch for epoch in epochs if epoch.clues.levels]
    if not epochs:
        return None
    epoch, ends = epochs[-1], [one.clues.levels[-1] for one in epochs]
    levels, first, now = epoch.clues.levels, epochs[0].clues.levels[0], ends[-1]
    half = next((level for level in reversed(levels) if 2 * level.batches <= now.batches), levels[0])
    earlier = [half, *ends[-2:-1]]
    if not any(now.total - level.total > _STILL_RISING_BYTES for level in earlier):
        return None
    holders = [
        one for one in (epoch.clues.looks.grown if epoch.clues.looks else ()) if one.grown > _LARGE_BYTES / 2
    ]
    usual = 2 * epoch.counters.bytes // epoch.batches  # the loop's own batch, and the next
    kept = min(now.lent - usual, now.lent - min(first.lent, levels[0].lent))
    if kept > _LARGE_BYTES and any(
        now.lent - level.lent > max(usual, _STILL_RISING_BYTES) for level in earlier
    ):
        return _kept_batches(epoch, now, holders)
    recent = ends[-_RISING_EPOCHS - 1 :]
    rises = [later.total - level.total > _LARGE_BYTES for level, later in itertools.pairwise(recent)]
    gained = now.total - first.total
    if not ((holders and gained > _LARGE_BYTES) or sum(rises) == _RISING_EPOCHS):
        return None
    change = "Look for tensors that are kept with their graphs: add up loss.item(), and not loss."
    return answer(
        "training-growth",
        (Harm.MUCH_MEMORY, gained),
        f"{holders[0].name} grows in the training process." if holders else "The training process grows.",
        f"The process has gained {format_size(gained)} between its first steps and batch {now.batches:,} of "
        f"epoch {epoch.counters.epoch}. {_gains(holders)}",
        _limit(holders[0], traits, may_be_a_cache=not epoch.counters.workers) if holders else change,
    )


def _kept_batches(epoch: EpochFigures, now: Level, holders: Sequence[Holder]) -> Answer:
    where = f", in {holders[0].name}" if holders else ""
    return answer(
        "kept-batches",
        (Harm.MUCH_MEMORY, now.lent),
        f"The training loop keeps its batches{where}.",
        f"After batch {now.batches:,} of epoch {epoch.counters.epoch} it held {format_size(now.lent)} of "
        f"them, and that was rising. {_gains(holders) if holders else 'What holds them is not known.'}",
        "Keep only what you need of a batch: a number from .item(), or a .clone() of a small part. A view or "
        "a slice keeps its whole tensor, and so does a loss that still has its graph.",
    )


def _copied(epochs: Sequence[EpochFigures]) -> Answer | None:
    def copied(epoch: EpochFigures) -> int:
        """A worker that was not forked has no pages of its parent's, so only its objects tell."""
        named = sum(one.private_bytes for one in epoch.used.seen.copied)
        return epoch.used.copied or named * epoch.counters.workers

    epoch = max(epochs, key=lambda epoch: (bool(epoch.used.seen.copied), copied(epoch)))
    holders, nbytes = epoch.used.seen.copied, copied(epoch)
    if nbytes <= COPIED_BYTES * max(1, epoch.counters.workers):
        return None
    why = "Reading a Python object changes its reference count, which copies its page."
    if not epoch.used.copied:
        why = "A worker that is not forked gets a copy of the whole dataset."
    evidence = f"The workers have private copies of {format_size(nbytes)} in all."
    if not holders:
        return answer(
            "copy-on-read",
            _cost(nbytes, epoch),
            "Memory of the training process is being copied into each worker.",
            f"{evidence} {_NOT_NAMED}",
            "If the workers read many records in lists or dicts, keep those in a torchdata_ext.SharedList.",
        )
    for one in holders:
        evidence += f" {naming.holder(one)}, of which a worker has copied {format_size(one.private_bytes)}."
    change, *code = _share(holders[0], epoch)
    summary = f"{holders[0].name} is copied into each worker."
    return answer("copy-on-read", _cost(nbytes, epoch), summary, f"{evidence} {why}", change, *code)


def _share(one: Holder, epoch: EpochFigures) -> list[str]:
    owner, _, attribute = one.name.rpartition(".")
    name = f"self.{attribute}" if owner else one.name
    if one.of_pipe:
        return ["Give that pipe a torchdata_ext.SharedList of the records, in place of the list."]
    where = "Where it is made, and once it is complete, add the line below."
    if one.kind in ("ndarray", "Tensor"):
        if epoch.used.copied:
            return [f"Loading writes to {one.name}. Have it work on a copy of each row that it reads."]
        return [f"Save {one.name} with np.save, and read it through torchdata_ext.MemmapArray."]
    ranks = " With several ranks, save it once with .save(path), and have each use SharedList.open(path)."
    where += " It declares that the records are only read: a look-up gives a copy."
    where += ranks * (resources.local_ranks() > 1)
    if one.kind in ("list", "tuple"):
        return [where, f"{name} = torchdata_ext.SharedList({name})"]
    return [f"Keep the records of {one.name} in a torchdata_ext.SharedList, and look them up by number."]


def _shuffle_buffer(epochs: Sequence[EpochFigures]) -> Answer | None:
    epoch = max(epochs, key=lambda epoch: epoch.used.reading.shuffled)
    held, items = epoch.used.reading.shuffled
    if held <= max(_LARGE_BYTES, items * _DECODED_BYTES):
        return None
    return answer(
        "shuffle-buffer",
        _cost(held, epoch),
        "A shuffle buffer holds decoded samples.",
        f"It held {items:,} items of about {format_size(held / items)}, {format_size(held)} in all.",
        "Shuffle indices or paths before loading. For a stream, use .bounded_shuffle(max_bytes=...).",
    )


def _swap(epoch: EpochFigures) -> Answer | None:
    if (swapped := epoch.meanwhile.swapped_in_bytes) <= _LARGE_BYTES:
        return None
    return answer(
        "swap",
        (Harm.MUCH_MEMORY, swapped),
        "The machine is swapping.",
        f"It read {format_size(swapped)} back from swap during epoch {epoch.counters.epoch}.",
        f"Use less memory: {advice.free_memory(epoch)}.",
    )
