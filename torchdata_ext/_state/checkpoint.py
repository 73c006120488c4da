"""What a checkpoint holds, and its envelope of kind, version and checksum.

The fields below are the stored format. Those with a default may be missing from an earlier version's state.
One of version 1 without ``count`` and ``digest`` ends its epoch unchecked, and as its run would have: with
every stream's ``set_epoch`` called and its generators reseeded.
"""

import dataclasses
import itertools
import json
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from torchdata_ext._compat.torchdata_compat import SeedGeneratorState
from torchdata_ext._rng.policy import Policy

Fields = dict[str, Any]  # JSON
SavedDraws = dict[str, Any]  # the ``random`` field of a ``LoaderCheckpoint``

VERSION = 3
_FIX = "Load another checkpoint, or start without the loader's state."


@dataclasses.dataclass(kw_only=True)
class Position:
    """Where an unfinished epoch stands. Its pass owns one, and a checkpoint holds a copy."""

    ranks: int  # the world size
    rank: int = 0  # the one whose batches the digest is of
    batches: int = 0  # handed over in order
    digest: int | None = None  # what a replay of those must give
    unchecked: bool = True  # the epoch began in a run that saved no digest
    left_out: int = 0  # a graph's batches whose samples all failed
    failures: list[Any] | None = None  # their number, and the first ten as item, stage and error
    streams: dict[str, list[Any]] | None = None  # each shard's ``Place``, or None to replay ``batches``
    datasets: dict[str, str] | None = None  # the state of each worker's map-style dataset
    redealt: bool = False  # its shards were on other ranks before, so ``batches`` is only their average
    overlapped: bool = False  # a stream's maps ran under ``concurrency``, so it was read ahead of them
    stream_epochs: list[int] | None = None  # what Hugging Face's streams were set to when it began
    draws: dict[str, str] | None = None  # each worker's global generators; a stream's as of its start
    digests: str = "sampled"  # "whole" is XXH3 of every byte. "sampled" and "torch" are CRC-32 of a sample

    @property
    def is_only_a_peek(self) -> bool:
        """Whether at most the first batch was taken, as by ``next(iter(loader))``."""
        return self.batches <= 1


@dataclasses.dataclass(kw_only=True)
class LoaderPosition(Position):
    """The position of a ``DataLoader``, with what checks that its sampler repeats."""

    also: list[int] = dataclasses.field(default_factory=list)  # later batches, handed over out of order
    sampler_epoch: int | None = None  # if the sampler has ``set_epoch``
    first: int | None = None  # CRC-32 of the sampler's first entry
    sampler: list[int] | None = None  # unless it is torch's own: how many entries were read, and their digest
    # The sampler's class, a number of entries, their digest, and its state there.
    sampler_state: list[Any] | None = None
    padding: list[Any] | None = None  # the batches left out, the number of entries, and those to repeat

    @property
    def taken(self) -> int:
        return self.batches + len(self.also)

    @property
    def is_only_a_peek(self) -> bool:
        return self.taken <= 1

    def note_taken(self, number: int) -> bool:
        """Say whether that is news."""
        if number == self.batches:
            self.batches += 1
        elif number < self.batches or number in self.also:
            return False
        else:
            self.also.append(number)
        while self.batches in self.also:
            self.also.remove(self.batches)
            self.batches += 1
        return True


@dataclasses.dataclass(kw_only=True)
class GraphPosition(Position):
    """The position of a graph under the service, with its epoch's seeds."""

    shared: Sequence[int]  # for the random pipes before the sharding point
    local: Sequence[int]  # for those after it
    offset: int = 0  # items that a run with another number of ranks has used before ``batches``
    # Under ``mode="torch"``, the generator as the epoch found it.
    stock_seeds: SeedGeneratorState | None = None

    @property
    def is_only_a_peek(self) -> bool:
        return super().is_only_a_peek and not self.offset


@dataclasses.dataclass(kw_only=True)
class Checkpoint:
    """What every front saves. ``Epochs`` makes one for the user, and keeps a loaded one until it is used."""

    mode: str | None = "auto"  # also an inherited one. Versions 1 and 2 have "torch", or else "auto"
    seeding: str | None = None  # that of the ``Policy``. None in versions 1 and 2
    workers: int
    epoch: int  # the unfinished one, or else the next
    count: dict[str, int] | None = None  # the other fields of a ``Numbering``
    position: Position | None  # None between epochs
    shards: int | None = None  # ``num_shards``
    rank: list[int] | None = None  # the one that saved it, and the world size
    # Between epochs: the ``streams``, ``datasets`` and ``draws`` that are left.
    carried: Fields | None = None


@dataclasses.dataclass(kw_only=True)
class LoaderCheckpoint(Checkpoint):
    """The checkpoint of a ``DataLoader``."""

    position: LoaderPosition | None
    dataset: list[str]  # its class, its length and the batch size
    seed: int | None  # the base seed, unless the epoch is yet to draw it
    random: SavedDraws  # see ``SamplerDraws.save``
    initial_seed: int | None = None  # of the loader's generator
    reseeded: bool = False  # the caller had seeded that again for the latest epoch
    trainer_epoch: int | None = None  # the number that Accelerate gives to ``set_epoch``
    sampler_state: str | None = None  # between epochs
    outstanding: str | None = None  # likewise: the entries that persistent workers had been given, pickled


@dataclasses.dataclass(kw_only=True)
class GraphCheckpoint(Checkpoint):
    """The checkpoint of a ``MemoryAwareReadingService``."""

    position: GraphPosition | None
    graph: list[str]  # its ``signature``. Before the service has one, a state has None, and only ``seeds``
    seeds: SeedGeneratorState  # for later epochs
    plan: str | None = None  # "pooled" if a head feeds the workers, else "replicas"


_C = TypeVar("_C", bound=Checkpoint)


def from_fields(cls: type[_C], state: Fields) -> _C:
    position = GraphPosition if cls is GraphCheckpoint else LoaderPosition
    known = {field.name: state[field.name] for field in dataclasses.fields(cls) if field.name in state}
    saved = cls(**{**known, "position": state["position"] and position(**state["position"])})
    if saved.seeding is None and saved.mode == "torch" and saved.position:
        saved.position.digests = "torch"
    if isinstance(saved, GraphCheckpoint) and saved.plan is None:  # the plan was stored as the mode
        saved.plan, saved.mode = saved.mode, "replicas" if saved.mode == "replicas" else "auto"
    return saved


def require_fit(saved: Checkpoint, signature: list[str], num_shards: int | None, mode: str | None) -> None:
    """Raise unless the data and these arguments were the same. ``mode`` is the one that was passed."""
    if isinstance(saved, GraphCheckpoint):
        _require_same("graph", saved.graph, signature)
    else:
        _require_same("loader", cast(LoaderCheckpoint, saved).dataset, signature)
    if saved.shards != num_shards:
        problem = other_value("num_shards", saved.shards, num_shards)
        raise ValueError(f"{problem} Resume with the saved value, or start without the loader's state.")
    # Versions 1 and 2 did not store the mode itself, but whether it was "torch".
    is_same = mode == saved.mode if saved.seeding else (mode == "torch") == (saved.mode == "torch")
    if mode is not None and not is_same:
        problem = other_value("mode", saved.mode, mode)
        raise ValueError(f"{problem} Leave mode out, and the state selects its own.")


def other_workers(saved: Checkpoint, workers: int, policy: Policy) -> str | None:
    """Words for another number of workers. Unless torch seeds them, none gives the same batches as one."""
    least = 0 if policy.as_torch else 1
    is_same = max(least, saved.workers) == max(least, workers)
    return None if is_same else other_value("num_workers", saved.workers, workers)


def _checksum(state: Fields) -> int:
    body = {key: value for key, value in state.items() if key != "checksum"}
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def encode(kind: str, body: Fields) -> Fields:
    return with_fields(
        json.loads(json.dumps({"format": f"torchdata_ext.{kind}", "version": VERSION, **body}))
    )


def with_fields(state: Fields, **fields: Any) -> Fields:
    state = {**state, **fields}
    return {**state, "checksum": _checksum(state)}


def decode(kind: str, state: object) -> Fields:
    """Check a state, given as a dict or as JSON, and return a copy of it."""
    try:
        state = json.loads(state if isinstance(state, (bytes, str)) else json.dumps(state))
        checksum = _checksum(state) if isinstance(state, dict) else None
    except RecursionError:
        raise ValueError(f"The state is damaged: it is nested too deeply to be read. {_FIX}") from None
    except (TypeError, ValueError):
        state = None
    if not isinstance(state, dict) or not isinstance(state.get("format"), str):
        raise ValueError(f"The state is damaged, or was not saved by torchdata_ext.{kind}. {_FIX}")
    if state["format"] != f"torchdata_ext.{kind}":
        raise ValueError(f"The state was saved by {state['format']}, not by torchdata_ext.{kind}. {_FIX}")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"The state has format version {version}, which is newer than this release's {VERSION}. "
            "Upgrade torchdata_ext to open it."
        )
    if state.get("checksum") != checksum:
        raise ValueError(f"The state is damaged: its checksum does not match. {_FIX}")
    return state


def decode_all(kind: str, given: object) -> list[Fields]:
    """As ``decode``, for one state or for a list of those of all ranks."""
    return [
        decode(kind, state) for state in (given if isinstance(given, (list, tuple)) and given else [given])
    ]


def _require_same(what: str, saved: list[str], present: list[str]) -> None:
    for old, new in itertools.zip_longest(saved, present, fillvalue="nothing"):
        if old != new:
            raise ValueError(
                f"The state is from a different {what}: it had {old} where this one has {new}. "
                f"Build the same {what}, or start without the loader's state."
            )


def other_value(name: str, saved: object, present: object) -> str:
    return (
        f"The state was saved with {name}={saved!r}, and this loader has {name}={present!r}, "
        "on which its order of batches depends."
    )
