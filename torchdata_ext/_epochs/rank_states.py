"""What one rank takes from the checkpoints that any number of ranks have saved."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from torchdata_ext._epochs import ranks
from torchdata_ext._state import checkpoint
from torchdata_ext._state.checkpoint import Checkpoint, Fields, Position
from torchdata_ext._state.cursor import Warn, refuse_inexact
from torchdata_ext._state.epoch import Rank
from torchdata_ext._state.failures import LISTED

_P = TypeVar("_P", bound=Position)
_C = TypeVar("_C", bound=Checkpoint)
_GIVE_ALL = (
    "Give load_state_dict() the list of all ranks' states, as from torch.distributed.all_gather_object()."
)
_OR_INEXACT = "To go on although items may be lost or repeated, pass exact_resume=False."


def only_of_rank(rank: int, what: str) -> str:
    return f"The state has the {what} of rank {rank} alone, and this is another. {_GIVE_ALL} {_OR_INEXACT}"


def for_rank(saved: _P, rank: Rank, shards: range | None, exact_resume: bool, warn: Warn) -> _P:
    """The position of this rank, from one that any has saved. ``shards`` are those that it is dealt."""
    if shards is not None and saved.ranks > 1 and len(saved.streams or ()) == shards.stop:
        raise ValueError(
            f"The state is from one of {saved.ranks} ranks that each ran all the shards, without "
            "distributed=True. Resume in the same way and with that world size, or from the end of an epoch."
        )
    if (saved.rank, saved.ranks) == rank:
        return saved
    own = dataclasses.replace(saved, rank=rank.number, ranks=rank.total, digest=None)
    if shards is not None and set(map(str, shards)) <= set(saved.streams or ()):
        total, first = saved.failures or (0, [])
        own.streams = {str(shard): (saved.streams or {})[str(shard)] for shard in shards}
        own.batches, own.redealt = saved.batches * saved.ranks // rank.total, True
        own.failures = [len(range(rank.number, total * saved.ranks, rank.total)), first] if total else None
        return own
    if shards is not None and (saved.ranks != rank.total or saved.redealt):
        raise ValueError(
            f"The state has the shards of rank {saved.rank} of {saved.ranks}, and this is rank {rank.number} "
            f"of {rank.total}. {_GIVE_ALL}"
        )
    # In a stream, the next sample takes a failed one's place. Among indices nothing shifts.
    if saved.left_out or (saved.failures and saved.digest is not None):
        refuse_inexact(only_of_rank(saved.rank, "failed samples"), exact_resume, warn)
    elif any(fields[2] for fields in (saved.streams or {}).values()) or saved.datasets:
        warn("rank", f"The state has rank {saved.rank}'s data, so the other ranks replay theirs. {_GIVE_ALL}")
    own.streams = own.datasets = own.failures = None
    own.left_out = 0
    return own


def one_of(states: Sequence[_C]) -> _C:
    """What this process needs of all ranks' states. Shards are put together as if one rank had all."""
    if len(states) == 1:
        return states[0]
    found = [one.rank or [number, len(states)] for number, one in enumerate(states)]
    if sorted(found) != [[number, len(states)] for number in range(len(states))]:
        raise ValueError(
            f"The list has the states of ranks {sorted(n for n, _ in found)} of {found[0][1]}. {_GIVE_ALL}"
        )
    states = [one for _, one in sorted(zip(found, states, strict=True), key=lambda pair: pair[0])]
    for other in states:
        if other.shards != states[0].shards:
            raise ValueError(checkpoint.other_value("num_shards", other.shards, states[0].shards))
    rank, unfinished = ranks.own(), [one for one in states if one.position]
    first = (unfinished or states)[0]
    if any(one.epoch - (bool(unfinished) and not one.position) != first.epoch for one in states):
        raise ValueError(
            f"The states are from different epochs, {[one.epoch for one in states]}. {_GIVE_ALL}"
        )
    if rank.total == len(states) and (first.shards is None or len(unfinished) in (0, len(states))):
        return states[rank.number]
    return first if first.shards is None else _merged(first, states, first.shards)


def _merged(first: _C, states: Sequence[_C], count: int) -> _C:
    streams: Fields = {}
    for number, one in enumerate(states):
        carried = (one.carried or {}).get("streams") or {}
        if first.position and not one.position:  # that rank has ended the epoch
            ends = {
                str(shard): carried.get(str(shard), [0, 0, None])
                for shard in range(number, count, len(states))
            }
            carried = {shard: [*place[:3], True] for shard, place in ends.items()}
        streams.update(one.position.streams or {} if one.position else carried)
    if first.position is None:
        return dataclasses.replace(first, rank=[0, 1], carried={"streams": streams, "datasets": None})
    failures = [one.position.failures for one in states if one.position and one.position.failures]
    position = dataclasses.replace(
        first.position, rank=0, ranks=1, digest=None, streams=streams, redealt=True
    )
    position.batches = sum(results for results, *_ in streams.values())
    listed = [failure for _, some in failures for failure in some][:LISTED]
    position.failures = [sum(total for total, _ in failures), listed] if failures else None
    return dataclasses.replace(first, rank=[0, 1], position=position)
