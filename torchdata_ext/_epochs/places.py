"""The places of an epoch's streams in a checkpoint: as JSON, and among the ranks."""

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import refuse_inexact
from torchdata_ext._engine.ledger import Place, Record, Unfinished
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


_OR_INEXACT = "To go on although items may be lost or repeated, pass exact_resume=False."


def only_of_rank(rank: int, what: str) -> str:
    return f"The state has the {what} of rank {rank} alone, and this is another. {_GIVE_ALL} {_OR_INEXACT}"


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def snapshot_fields(snapshot: Snapshot) -> list[Any]:
    return [snapshot.at, snapshot.digest, as_text(snapshot.data)]


def snapshot_of(at: int, digest: int, text: str) -> Snapshot:
    return Snapshot(at, digest, base64.b64decode(text))


def _fields(at: Place) -> list[Any]:
    fields = [at.results, at.digest, at.snapshot and snapshot_fields(at.snapshot), at.ended]
    earlier = [_fields(left.place) for left in at.before]
    return [*fields, at.origin and snapshot_fields(at.origin), earlier] if at.origin or earlier else fields


def _place_of(
    results: int, digest: int | None, snapshot: Any, ended: bool, origin: Any = None, earlier: Any = ()
) -> Place:
    place = Place(results, digest, snapshot and snapshot_of(*snapshot), ended)
    before = tuple(Unfinished(_place_of(*fields)) for fields in earlier)
    return place._replace(origin=origin and snapshot_of(*origin), before=before)


def _as_texts(by_worker: Mapping[int, bytes]) -> State | None:
    return {str(worker): as_text(data) for worker, data in by_worker.items()} or None


def _of_texts(texts: State | None) -> dict[int, bytes]:
    return {int(worker): base64.b64decode(text) for worker, text in (texts or {}).items()}


def stored(record: Record, shards: range | None = None) -> State:
    """The fields for ``record_of``. Without a snapshot or ``shards``, a replay needs no ``streams``."""
    places = {**dict.fromkeys(shards or (), Place()), **record.places}
    is_needed = shards is not None or any(at.snapshot or at.before for at in places.values())
    streams = {str(shard): _fields(at) for shard, at in places.items()} if is_needed else None
    return {"streams": streams, "datasets": _as_texts(record.datasets), "draws": _as_texts(record.draws)}


def record_of(streams: State | None, datasets: State | None, draws: State | None = None) -> Record:
    places = {int(shard): _place_of(*fields) for shard, fields in (streams or {}).items()}
    return Record(places=places, datasets=_of_texts(datasets), draws=_of_texts(draws))


def record_at(position: Position) -> Record:
    total, first = position.failures or (0, ())
    failures = Failures(total, tuple(SampleFailure(*one) for one in first))
    return record_of(position.streams, position.datasets, position.draws)._replace(
        batches=position.batches, digest=position.digest, left_out=position.left_out, failures=failures
    )


def for_rank(
    saved: _P, rank: Rank, shards: range | None, exact_resume: bool, deferred: DeferredWarnings
) -> _P:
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
        refuse_inexact(only_of_rank(saved.rank, "failed samples"), exact_resume, deferred.warn_once)
    elif any(fields[2] for fields in (saved.streams or {}).values()) or saved.datasets:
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
