"""The places of an epoch's streams in a checkpoint: as JSON, and among the ranks."""

import base64
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.ledger import Place, Record
from torchdata_ext._epochs import checkpoint, ranks
from torchdata_ext._epochs.checkpoint import Checkpoint, Position, State
from torchdata_ext._plan.parts import Rank
from torchdata_ext._stages.failures import LISTED, Failures, SampleFailure
from torchdata_ext._state.snapshots import Snapshot

_P = TypeVar("_P", bound=Position)
_C = TypeVar("_C", bound=Checkpoint)
_GIVE_ALL = (
    "Give load_state_dict() the list of all ranks' states, as from torch.distributed.all_gather_object()."
)


OTHER_SAMPLER = (
    "The state has the sampler of rank {} alone, so on other ranks items may be lost or repeated. "
    + _GIVE_ALL
)


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def snapshot_fields(snapshot: Snapshot) -> list[Any]:
    return [snapshot.at, snapshot.digest, as_text(snapshot.data)]


def snapshot_of(at: int, digest: int, text: str) -> Snapshot:
    return Snapshot(at, digest, base64.b64decode(text))


def stored(record: Record, shards: range | None = None) -> State:
    """The ``streams`` and ``datasets`` fields. Without a snapshot or ``shards``, a replay does as well."""
    places = {**dict.fromkeys(shards or (), Place()), **record.places}
    streams = {
        str(shard): [at.results, at.digest, at.snapshot and snapshot_fields(at.snapshot), at.ended]
        for shard, at in places.items()
    }
    is_needed = shards is not None or any(at.snapshot for at in places.values())
    datasets = {str(worker): as_text(data) for worker, data in record.datasets.items()}
    return {"streams": streams if is_needed else None, "datasets": datasets or None}


def record_of(streams: State | None, datasets: State | None) -> Record:
    places = {
        int(shard): Place(results, digest, snapshot and snapshot_of(*snapshot), ended)
        for shard, (results, digest, snapshot, ended) in (streams or {}).items()
    }
    return Record(
        places=places, datasets={int(n): base64.b64decode(text) for n, text in (datasets or {}).items()}
    )


def record_at(position: Position) -> Record:
    total, first = position.failures or (0, ())
    failures = Failures(total, tuple(SampleFailure(*one) for one in first))
    counts = position.batches, position.digest, position.left_out
    return Record(*counts, *record_of(position.streams, position.datasets)[3:5], failures)


def for_rank(saved: _P, rank: Rank, shards: range | None, deferred: DeferredWarnings) -> _P:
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
    if saved.left_out or saved.failures:
        deferred.warn_once(
            "rank",
            f"The state has the failed samples of rank {saved.rank} alone, so on other ranks items may be "
            f"lost or repeated. {_GIVE_ALL}",
        )
    elif any(snapshot for _, _, snapshot, _ in (saved.streams or {}).values()) or saved.datasets:
        deferred.warn_once(
            "rank", f"The state has rank {saved.rank}'s data, so the other ranks replay theirs. {_GIVE_ALL}"
        )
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
    rank, unfinished = ranks.current() or Rank(), [one for one in states if one.position]
    first = (unfinished or states)[0]
    if any(one.epoch - (bool(unfinished) and not one.position) != first.epoch for one in states):
        raise ValueError(
            f"The states are from different epochs, {[one.epoch for one in states]}. {_GIVE_ALL}"
        )
    if rank.total == len(states) and (first.shards is None or len(unfinished) in (0, len(states))):
        return states[rank.number]
    return first if first.shards is None else _merged(first, states, first.shards)


def _merged(first: _C, states: Sequence[_C], count: int) -> _C:
    streams: State = {}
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
