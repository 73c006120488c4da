"""A snapshot as a table, in text or HTML, or as one line."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torchdata_ext._report import notebook
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._records import PROCESS_SIZES, MemorySnapshot, ProcessMemory, column_sum, titles

_HEADER = ["pid", "MiB", "RSS", "PSS", "USS", "anon", "file", "shared", "swap"]
_NAME_COLUMN = 1  # its heading gives the unit of the other columns
_MAX_NAME_CHARS = 28
_MAX_INDENT = 4


class Table(str):
    """The text that ``render`` makes, which shows as a table at a prompt and in a notebook."""

    _html = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def render(snapshot: MemorySnapshot, places: Mapping[int, str]) -> Table:
    """``places`` says what each loader of the first process is."""
    numbers = sorted({process.loader for process in snapshot.processes if process.loader})
    named = [n for n in numbers if n in places] if len(numbers) > 1 else []
    legend = [notebook.printable(f"Loader {number}: {places[number]}") for number in named]
    table = Table("\n".join(lines(snapshot) + legend))
    header, *rows = _rows(snapshot)
    table._html = notebook.table(header, rows, text_columns=[_NAME_COLUMN]) + notebook.notes(
        _notes(snapshot) + legend
    )
    return table


def lines(snapshot: MemorySnapshot, max_lines: int | None = None) -> list[str]:
    """Return the table's lines. To fit ``max_lines``, the smallest processes are folded into one row."""
    notes = _notes(snapshot)
    rows = _rows(snapshot, None if max_lines is None else max(1, max_lines - len(notes) - 2))
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def pad(column: int, cell: str) -> str:
        space = " " * (widths[column] - _width(cell))
        return cell + space if column == _NAME_COLUMN else space + cell

    return ["  ".join(pad(*cell) for cell in enumerate(row)) for row in rows] + notes


def line(snapshot: MemorySnapshot) -> str:
    sizes = zip(PROCESS_SIZES, _sums(snapshot.processes), strict=True)
    figures = " ".join(f"{name}={mib}" for name, mib in [*sizes, ("unmapped", _mib(snapshot.unmapped))])
    return f"{snapshot.time:.1f} s: processes={len(snapshot.processes)} {figures} (MiB)"


def _rows(snapshot: MemorySnapshot, max_processes: int | None = None) -> list[list[str]]:
    shown, folded = _as_tree(snapshot.processes), []
    if max_processes is not None and len(shown) > max_processes:
        folded = sorted(snapshot.processes, key=lambda p: -(p.pss or p.rss or 0))[max_processes - 1 :]
        pids = {process.pid for process in folded}
        shown = [(depth, process) for depth, process in shown if process.pid not in pids]
    rows, names = [_HEADER], titles(snapshot.processes)
    for depth, process in shown:
        name = " " * min(depth, _MAX_INDENT) + notebook.printable(names[process.pid])
        rows.append([str(process.pid), name[:_MAX_NAME_CHARS], *_sums([process])])
    if folded:
        rows.append(["", f"{len(folded)} more", *_sums(folded)])
    return [*rows, ["", "total", *_sums(snapshot.processes)]]


def _as_tree(processes: tuple[ProcessMemory, ...]) -> list[tuple[int, ProcessMemory]]:
    children = defaultdict(list)
    seen = set()
    for process in processes:
        children[process.ppid if process.ppid in seen else None].append(process)
        seen.add(process.pid)
    ordered, stack = [], [(0, root) for root in reversed(children[None])]
    while stack:
        depth, process = stack.pop()
        ordered.append((depth, process))
        stack += [(depth + 1, child) for child in reversed(children[process.pid])]
    return ordered


def _sums(processes: Sequence[ProcessMemory]) -> list[str]:
    return [_mib(column_sum(processes, name)) for name in PROCESS_SIZES]


def _notes(snapshot: MemorySnapshot) -> list[str]:
    if not snapshot.processes:
        return ["The process has ended."]
    notes = []
    if snapshot.total_pss is None:
        notes.append("PSS cannot be read here. Summed RSS counts a shared page once for each process.")
    else:
        unmapped = snapshot.unmapped or 0
        notes.append(
            f"In RAM: {format_size(snapshot.total_pss + unmapped)} = {format_size(snapshot.total_pss)} PSS "
            f"+ {format_size(unmapped)} of shared buffers not mapped"
        )
        if snapshot.estimated:
            notes[-1] += " (estimated)"
        if unread := sum(process.pss is None for process in snapshot.processes):
            notes.append(f"That leaves out {unread} process(es) whose pages may not be read.")
    shm = _use(snapshot.shm_used, snapshot.shm_size) or "none"
    cgroup = _use(snapshot.cgroup_used, snapshot.cgroup_limit) or "no limit found"
    return [*notes, f"/dev/shm: {shm}; cgroup: {cgroup}"]


def _use(used: int | None, limit: int | None) -> str:
    return "" if used is None or limit is None else f"{format_size(used)} of {format_size(limit)}"


def _mib(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:.1f}"


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
