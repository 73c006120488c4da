"""PSS and USS between two page walks: the last walk's figures, moved by the kernel's counters.

The counters are those of RSS, so they count a page in full for each process that maps it. New heap belongs
to one process and is simply added. New pages of files and of shared memory may be the same ones in every
worker, so the tree gains only as much as is certain. An estimate may thus be low, but invents no peak.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from torchdata_ext._engine.process_names import Duty
from torchdata_ext._system.process_tree import Member
from torchdata_ext.monitor._reading import Surroundings, Walk, has_ended
from torchdata_ext.monitor._records import MemorySnapshot, ProcessMemory, column_sum


@dataclasses.dataclass
class _Base:
    """What was known of one process at the last walk, or when it was first seen."""

    counted: Member
    uss: int | None
    anonymous: int = 0  # this and the others are shares, as in PSS
    file: int = 0
    shared: int = 0
    swap: int = 0
    has_pss: bool = True


class Estimator:
    """Makes snapshots that need no page walk. Each walk starts a new one."""

    def __init__(self, walk: Walk) -> None:
        snapshot = walk.snapshot
        self.surroundings: Surroundings = walk.surroundings  # the sampler keeps them fresh
        self._has_pss, self._unmapped = snapshot.total_pss is not None, snapshot.unmapped or 0
        self._shared = (column_sum(snapshot.processes, "shared") or 0) + self._unmapped
        self._machine_shared = walk.surroundings.machine_shared
        self._bases: dict[int, _Base] = {}
        for row in snapshot.processes:
            if member := walk.counted.get(row.pid):
                shares = row.anonymous or 0, row.file or 0, row.shared or 0, row.swap or 0
                self._bases[row.pid] = _Base(member, row.uss, *shares, has_pss=row.pss is not None)

    def snapshot(
        self, members: Sequence[Member], jobs: Mapping[int, Duty], machine_shared: int, time: float
    ) -> MemorySnapshot:
        living = {member.pid: member for member in members if not has_ended(member)}
        self._follow(living)
        pairs = [(self._bases[pid], now) for pid, now in living.items() if self._bases[pid].has_pss]
        shared, unmapped = self._shared_shares(pairs, machine_shared)
        shares = zip(_anonymous_shares(pairs), _file_shares(pairs), shared, strict=True)
        parts = dict(zip((now.pid for _, now in pairs), shares, strict=True))
        rows = tuple(
            _row(self._bases[pid], now, parts.get(pid), jobs.get(pid, Duty())) for pid, now in living.items()
        )
        total = sum(map(sum, parts.values())) if parts or not rows else None
        limits = self.surroundings.limits
        return MemorySnapshot(time, rows, total, None if total is None else unmapped, *limits, estimated=True)

    def _follow(self, living: Mapping[int, Member]) -> None:
        """Take in the processes that have started, and pass on what those that have ended had shared."""
        for pid, base in reversed(list(self._bases.items())):  # children first
            now = living.get(pid)
            if now is None or (now.started, now.is_fork) != (base.counted.started, base.counted.is_fork):
                del self._bases[pid]
                if (heir := self._bases.get(base.counted.ppid)) is not None and base.counted.is_fork:
                    not_its_own = max(0, base.anonymous + base.file + base.shared - (base.uss or 0))
                    room = max(0, _heap(heir.counted) - heir.anonymous)
                    heir.anonymous += min(base.anonymous, not_its_own, room)
        for pid, now in living.items():
            if pid not in self._bases:
                self._bases[pid] = self._newcomer(now, living.get(now.ppid))

    def _newcomer(self, now: Member, parent: Member | None) -> _Base:
        """Count as its own only what it has beyond its parent, whose heap and libraries it may share."""
        parent = parent or now
        inherited = min(_heap(now), _heap(parent)) if now.is_fork or now.anonymous is None else 0
        start = now._replace(anonymous=inherited, file=parent.file, shared=0)
        return _Base(start, 0 if self._has_pss else None, has_pss=self._has_pss)

    def _shared_shares(self, pairs: Sequence[tuple[_Base, Member]], machine: int) -> tuple[list[int], int]:
        """Return each process's share of shared memory, and what the tree holds beyond their sum."""
        shares = [_moved(base.shared, base.counted.shared, now.shared) for base, now in pairs]
        around, mapped = self.surroundings, sum(shares)
        total = max(
            # Growth counts if the machine shows it too: it is then no second mapping of the same pages.
            min(mapped + self._unmapped, self._shared + machine - self._machine_shared),
            sum(around.files.values()) + min(0, machine - around.machine_shared),
            *(min(share, now.shared) for share, (_, now) in zip(shares, pairs, strict=True)),
            0,
        )
        if mapped > total:
            shares = [share * total // mapped for share in shares]
        return shares, max(0, total - mapped)


def _heap(member: Member) -> int:
    return member.rss if member.anonymous is None else member.anonymous


def _moved(share: int, before: int, now: int) -> int:
    """A share that gains each new page in full, and loses its part of each page that is gone."""
    return share + now - before if now >= before else share * now // before


def _anonymous_shares(pairs: Sequence[tuple[_Base, Member]]) -> list[int]:
    shares = [max(0, base.anonymous + _heap(now) - _heap(base.counted)) for base, now in pairs]
    heaps = [now.anonymous or 0 for _, now in pairs]
    if pairs and (missing := max(heaps) - sum(shares)) > 0:  # as after a fork in the middle of a walk
        shares[heaps.index(max(heaps))] += missing
    return shares


def _file_shares(pairs: Sequence[tuple[_Base, Member]]) -> list[int]:
    changes = [_moved(base.file, base.counted.file, now.file) - base.file for base, now in pairs]
    certain, gained = max(changes, default=0), sum(change for change in changes if change > 0)
    return [
        base.file + (change * certain // gained if change > 0 else change)
        for (base, _), change in zip(pairs, changes, strict=True)
    ]


def _row(base: _Base, now: Member, parts: tuple[int, int, int] | None, duty: Duty) -> ProcessMemory:
    uss = None if base.uss is None else max(0, base.uss + _heap(now) - _heap(base.counted))
    if parts is None:
        return ProcessMemory(now.pid, now.ppid, now.name, now.rss or None, None, uss, **duty._asdict())
    pss, swap = sum(parts), _moved(base.swap, base.counted.swap, now.swap)
    return ProcessMemory(now.pid, now.ppid, now.name, now.rss, pss, min(pss, uss or 0), *parts, swap, *duty)
