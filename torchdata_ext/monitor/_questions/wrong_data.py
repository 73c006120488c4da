"""Is the data wrong, as it would be under torch too?"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._report.clues import COMPARED_ITEMS
from torchdata_ext._report.worker_looks import Draws
from torchdata_ext.monitor._questions.answers import Answer, Harm, answer
from torchdata_ext.monitor._questions.figures import EpochFigures

_LISTED = 3
_SEED = "torch.initial_seed() % 2**32"
_RESEEDING = {
    "random.Random": "{0}.seed({1})",
    "numpy.RandomState": "{0}.seed({1})",
    "numpy.Generator": "{0}.bit_generator.state = type({0}.bit_generator)({1}).state",
    "torch.Generator": "{0}.manual_seed({1})",
}
_LEAVE_MODE = "Use torchdata_ext's loader or service without mode='torch', which mends that."


def answers(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Iterator[Answer | None]:
    yield _alike_generators(epochs, traits)
    yield _shared_files(epochs)
    yield _repeated_stream(epochs, traits)
    yield _repeated_epochs(epochs, traits)
    yield _short_epoch(epochs, traits)


def _alike_generators(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    """A stream may shuffle its parts alike in all workers before it divides them, and is right to."""
    alike: dict[tuple[str, str | None], Draws] = {}
    for epoch in epochs:
        slots = defaultdict(set)
        for one in epoch.used.seen.draws:
            if one.goes_on or not traits.workers_read_streams:
                slots[one.name, one.path, one.state].add(one.slot)
                if len(slots[one.name, one.path, one.state]) > 1:
                    alike[one.name, one.path] = one
    if not alike:
        return None
    names = list(dict.fromkeys(name for name, _ in alike))
    change = "Draw from torchdata_ext.rng() in its place, which no two samples share."
    code = [
        _RESEEDING[one.kind].format(one.path, f"{_SEED} ^ {n}" if n else _SEED)
        for n, one in enumerate(alike.values())
        if one.path
    ]
    if len(code) == len(alike) and traits.data != "pipe":
        change = (
            "Give each worker a seed of its own, by passing this as worker_init_fn or adding it to yours:"
        )
        dataset = ["dataset = torch.utils.data.get_worker_info().dataset"] * any("dataset" in c for c in code)
        code = ["def seed_worker(worker_id):", *(f"    {line}" for line in (*dataset, *code))]
    else:
        code = []
    if traits.workers_read_streams:
        change = f"If it decides which worker gets an item, it must stay alike. Otherwise: {change}"
    return answer(
        "same-draws",
        (Harm.WRONG_DATA, len(alike)),
        f"All workers draw the same random numbers from {', '.join(names[:_LISTED])}.",
        f"Workers 0 and 1 had {'it' if len(alike) == 1 else f'{len(alike)} generators'} in the same state, "
        "and both have drawn since. So their batches get the same noise or augmentation.",
        change,
        *code,
    )


def _shared_files(epochs: Sequence[EpochFigures]) -> Answer | None:
    names = list(dict.fromkeys(name for epoch in epochs for name in epoch.used.seen.shared_files))
    if not names:
        return None
    return answer(
        "shared-file",
        (Harm.WRONG_DATA, len(names)),
        f"All workers read {', '.join(names[:_LISTED])} at one position, and can get each other's bytes.",
        "The file was opened before the workers started, and its position has moved since.",
        f"Open it in each worker, on first use or in worker_init_fn. Or: {_LEAVE_MODE}",
    )


def _repeated_stream(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    evidence = (
        next(filter(None, map(_signs_of_repeats, epochs)), None) if traits.workers_read_streams else None
    )
    if evidence is None:
        return None
    change = "Put .sharding_filter() after the pipe that lists the items, and after any shuffle of those."
    code = []
    if traits.data == "stream":
        change = "In __iter__, have each worker take its share of the files or rows, before any shuffle:"
        code = [
            "info = torch.utils.data.get_worker_info()",
            "items = itertools.islice(items, info.id, None, info.num_workers) if info else items",
        ]
    summary = "Each worker gives the whole stream, so an epoch has every item once for each worker."
    return answer(
        "repeated-stream", (Harm.WRONG_DATA, epochs[-1].counters.workers), summary, evidence, change, *code
    )


def _signs_of_repeats(epoch: EpochFigures) -> str | None:
    counters, digests, stated = epoch.counters, epoch.clues.first_batches, epoch.clues.stated_length
    if counters.workers < 2:
        return None
    # A stream whose batches are all equal, such as one of zeros, shows nothing.
    if len(set(digests[: counters.workers])) == 1 and len(set(digests)) > 1:
        return f"In epoch {counters.epoch}, the first batches of all {counters.workers} workers were equal."
    if (
        counters.complete
        and stated
        and stated > counters.workers
        and counters.batches == stated * counters.workers
    ):
        return f"Epoch {counters.epoch} had {counters.batches:,} batches, and len(loader) is {stated:,}."
    return None


def _repeated_epochs(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    """The latest two epochs that can be compared decide."""
    epochs = [epoch for epoch in epochs if not (epoch.counters.only_peeked or epoch.clues.is_resumed)]
    if traits.data == "indexed" and traits.shuffler:
        orders = [
            (e, tuple(e.clues.first_items)) for e in epochs if len(e.clues.first_items) >= COMPARED_ITEMS
        ]
        what, owner, has_set_epoch = "indices", traits.shuffler, traits.sampler_path is not None
    elif traits.shuffler or traits.with_set_epoch:
        orders = [(e, e.clues.first_batches) for e in epochs if len(set(e.clues.first_batches)) > 2]
        owner = traits.shuffler or traits.with_set_epoch or ""
        what, has_set_epoch = "batches", not traits.shuffler
    else:
        return None
    pairs = list(itertools.pairwise(orders))
    if not pairs or pairs[-1][0][1] != pairs[-1][1][1]:
        return None
    later, digests = pairs[-1][1]
    code = []
    if not has_set_epoch and traits.front in ("service", "stock"):
        # Unseeded, a DataLoader2 takes the same seed from torch's generator until something draws from that.
        change = "Give each epoch its own seed. Call this before each, in place of any other loader.seed():"
        code = ["loader.seed(epoch)"]
    elif not has_set_epoch:
        change = "Seed once, before the first epoch, and not before each. Or give each epoch another seed."
    elif what == "batches" and traits.keeps_faults and traits.keeps_workers and later.counters.workers:
        change = f"Workers that stay do not see set_epoch. Pass persistent_workers=False. Or: {_LEAVE_MODE}"
    else:
        change = "Unless the epochs are meant to be alike, as for validation, call this before each:"
        code = [f"{traits.sampler_path if what == 'indices' else 'dataset'}.set_epoch(epoch)"]
    return answer(
        "repeated-epochs",
        (Harm.WRONG_DATA, 0),
        f"The epochs repeat, although {owner} {'shuffles' if traits.shuffler else 'has a set_epoch'}.",
        f"Epoch {later.counters.epoch} began with the same {len(digests)} {what} as the one before it.",
        change,
        *code,
    )


def _short_epoch(epochs: Sequence[EpochFigures], traits: LoaderTraits) -> Answer | None:
    whole = (epoch for epoch in reversed(epochs) if epoch.counters.complete and epoch.clues.stated_length)
    if (epoch := next(whole, None)) is None:
        return None
    counters, stated = epoch.counters, epoch.clues.stated_length or 0
    is_explained = epoch.clues.is_resumed or counters.failed_samples or counters.dropped_batches
    if is_explained or (missing := stated - 1 - max(counters.latest, counters.batches - 1)) <= 0:
        return None
    if traits.data == "indexed":
        change = "Make the sampler's __len__ return as many as its __iter__ gives."
    elif missing < counters.workers:
        change = "Under drop_last each worker drops a short batch. Have __len__ count only the whole ones."
    else:
        change = (
            "Have __len__ count what this process gets, after any filter and any division among ranks. If it "
            "does, items are lost: check that the workers' shares cover them all."
        )
    return answer(
        "short-epoch",
        (Harm.WRONG_DATA, missing / stated),
        "An epoch has fewer batches than len(loader) says, so schedules and means that use it are off.",
        f"Epoch {counters.epoch} ended after {counters.batches:,} batches, and len(loader) was {stated:,}.",
        change,
    )
