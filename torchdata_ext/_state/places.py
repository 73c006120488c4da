"""The places of an epoch's streams in a checkpoint, as JSON. This is a stored format."""

import base64
from collections.abc import Mapping
from typing import Any

from torchdata_ext._state.checkpoint import Fields, Position
from torchdata_ext._state.failures import Failures, SampleFailure
from torchdata_ext._state.ledger import Delivered, Place, Unfinished
from torchdata_ext._state.snapshots import Snapshot


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def of_text(text: str) -> bytes:
    return base64.b64decode(text)


def snapshot_fields(snapshot: Snapshot) -> list[Any]:
    return [snapshot.at, snapshot.digest, as_text(snapshot.data)]


def snapshot_of(at: int, digest: int, text: str) -> Snapshot:
    return Snapshot(at, digest, of_text(text))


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


def _as_texts(by_worker: Mapping[int, bytes]) -> Fields | None:
    return {str(worker): as_text(data) for worker, data in by_worker.items()} or None


def _of_texts(texts: Fields | None) -> dict[int, bytes]:
    return {int(worker): of_text(text) for worker, text in (texts or {}).items()}


def stored(delivered: Delivered, shards: range | None = None) -> Fields:
    """The fields for ``from_stored``. Without a snapshot or ``shards``, a replay needs no ``streams``."""
    places = {**dict.fromkeys(shards or (), Place()), **delivered.places}
    is_needed = shards is not None or any(at.snapshot or at.before for at in places.values())
    streams = {str(shard): _fields(at) for shard, at in places.items()} if is_needed else None
    return {
        "streams": streams,
        "datasets": _as_texts(delivered.datasets),
        "draws": _as_texts(delivered.draws),
    }


def from_stored(streams: Fields | None, datasets: Fields | None, draws: Fields | None = None) -> Delivered:
    places = {int(shard): _place_of(*fields) for shard, fields in (streams or {}).items()}
    return Delivered(places=places, datasets=_of_texts(datasets), draws=_of_texts(draws))


def at_position(position: Position) -> Delivered:
    total, first = position.failures or (0, ())
    failures = Failures(total, tuple(SampleFailure(*one) for one in first))
    return from_stored(position.streams, position.datasets, position.draws)._replace(
        batches=position.batches, digest=position.digest, left_out=position.left_out, failures=failures
    )
