"""The saved history. Both formats are public: fields may be added, but never renamed, moved or removed."""

import csv
import dataclasses
import json
from pathlib import Path

from torchdata_ext._report.notebook import printable
from torchdata_ext.monitor._history import History
from torchdata_ext.monitor._records import PROCESS_SIZES, TREE_SIZES

_JSON_VERSION = 2  # it has added "job" and "estimated"; "loader" came later
_COLUMNS = ("time", "kind", "pid", "ppid", "name", *PROCESS_SIZES, *TREE_SIZES, "job", "estimated", "loader")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_json(history: History, path: Path) -> None:
    document = {
        "version": _JSON_VERSION,
        "pid": history.pid,
        "started": history.started,
        "snapshots": [dataclasses.asdict(snapshot) for snapshot in tuple(history.snapshots)],
        "marks": [mark._asdict() for mark in tuple(history.marks)],
    }
    path.write_text(json.dumps(document) + "\n", encoding="utf-8")


def write_csv(history: History, path: Path) -> None:
    rows: list[tuple[float, dict[str, object]]] = []
    for snapshot in tuple(history.snapshots):
        flag = {"estimated": int(snapshot.estimated)}
        rows.append((snapshot.time, {"kind": "tree"} | {n: getattr(snapshot, n) for n in TREE_SIZES} | flag))
        for process in snapshot.processes:
            fields = dataclasses.asdict(process) | {"kind": "process", "name": _as_text(process.name)}
            rows.append((snapshot.time, fields | flag))
    rows += [(mark.time, {"kind": "mark", "name": _as_text(mark.label)}) for mark in tuple(history.marks)]
    rows.sort(key=lambda row: row[0])
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows(fields | {"time": f"{time:.6f}"} for time, fields in rows)


def _as_text(name: str) -> str:
    """Keep a spreadsheet from running the cell as a formula."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name
