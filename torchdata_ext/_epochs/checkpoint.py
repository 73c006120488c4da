"""The envelope of a saved state: plain data with a kind, a version and a checksum. See docs/resume.md."""

from __future__ import annotations

import itertools
import json
import zlib
from typing import Any

VERSION = 1
_ANEW = "Load another checkpoint, or start without the loader's state."


def _checksum(state: dict[str, Any]) -> int:
    body = {key: value for key, value in state.items() if key != "checksum"}
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def encode(kind: str, body: dict[str, Any]) -> dict[str, Any]:
    state = json.loads(json.dumps({"format": f"torchdata_ext.{kind}", "version": VERSION, **body}))
    return {**state, "checksum": _checksum(state)}


def decode(kind: str, state: Any) -> dict[str, Any]:
    """Check a state, given as a dict or as JSON, and return a copy of it."""
    try:
        state = json.loads(state if isinstance(state, (bytes, str)) else json.dumps(state))
        checksum = _checksum(state) if isinstance(state, dict) else None
    except RecursionError:
        raise ValueError(f"The state is damaged: it is nested too deeply to be read. {_ANEW}") from None
    except (TypeError, ValueError):
        state = None
    if not isinstance(state, dict) or not isinstance(state.get("format"), str):
        raise ValueError(f"The state is damaged, or was not saved by torchdata_ext.{kind}. {_ANEW}")
    if state["format"] != f"torchdata_ext.{kind}":
        raise ValueError(f"The state was saved by {state['format']}, not by torchdata_ext.{kind}. {_ANEW}")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"The state has format version {version}, which is newer than this release's {VERSION}. "
            "Run: pip install --upgrade torchdata-ext"
        )
    if state.get("checksum") != checksum:
        raise ValueError(f"The state is damaged: its checksum does not match. {_ANEW}")
    return state


def require_same(what: str, saved: list[str], present: list[str]) -> None:
    for old, new in itertools.zip_longest(saved, present, fillvalue="nothing"):
        if old != new:
            raise ValueError(
                f"The state is from a different {what}: it had {old} where this one has {new}. "
                f"Build the same {what}, or start without the loader's state."
            )


def other_count(name: str, saved: object, present: object) -> str:
    return (
        f"The state was saved with {name}={saved!r}, and this loader has {name}={present!r}, "
        "on which its order of batches depends."
    )
