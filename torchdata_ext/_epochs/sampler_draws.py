"""The random generators that a sampler draws from, saved and put back so that it can be replayed.

Its own generators are simply set. The global ones are the caller's, so a resumed sampler gets private
copies of them: for the unfinished epoch and, unless the caller has restored the real ones, from then on.

A sampler that draws from a global generator in mid-epoch finds it wherever training has left it. Those
states are saved too, each with the number of the entry that it was used for.
"""

from __future__ import annotations

import base64
import json
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._rng import seeding
from torchdata_ext._rng.generators import GLOBALS, get_state, set_state

_NAMES = "python", "numpy", "torch"
_MOST_LATE_STATES = 512  # of about 3 KB each. A replay that needs more differs, and is warned of


class SamplerDraws:
    """``with`` this around every use of the sampler. The loader's epochs own it."""

    def __init__(self, *owners: object) -> None:
        self._own = {
            f"{index} {type(g).__name__}": g for index, g in enumerate(UserObjectScan(owners).generators)
        }
        self._generators = {**dict(zip(_NAMES, GLOBALS, strict=True)), **self._own}
        self._used = set(_NAMES)
        self._at_start: dict[str, Any] = {}
        self._copies: dict[str, Any] = {}
        self._copies_last_for: int | None = None  # torch's initial seed; None for this epoch alone
        self._late: dict[str, dict[str, str]] = {}  # by the entry's number, as in a checkpoint
        self._left_at: list[Any] = []  # where a replay would find each global generator
        self._real_from: int | None = None  # the entry from which a resumed epoch needs no copies

    def _swap(self, *_: object) -> None:
        for name, state in self._copies.items():
            self._copies[name] = get_state(self._generators[name])
            set_state(self._generators[name], state)

    __enter__ = __exit__ = _swap

    def _states(self) -> dict[str, Any]:
        with self:
            return {name: get_state(generator) for name, generator in self._generators.items()}

    def before_epoch(self, resumed: bool) -> None:
        if not resumed:
            self._late, self._real_from = {}, None
            if self._copies_last_for != torch.initial_seed():
                self._copies = {}
        self._at_start, self._left_at = self._states(), []

    def forget_copies(self) -> None:
        """The caller has seeded the real generators, and means the sampler to follow them."""
        self._copies = {}

    def after_start(self, only_the_sampler_draws: bool = True) -> None:
        """Call this before the caller's code runs again."""
        with self:
            self._left_at = self._left_at or list(seeding.SavedStates().marks())
            moved = {name for name in _NAMES if self._has_moved(name)}
        self._used = {*moved, *(name for late in self._late.values() for name in late)}
        self._used.update(() if only_the_sampler_draws else _NAMES)

    def _has_moved(self, name: str) -> bool:
        return _bytes(get_state(self._generators[name])) != _bytes(self._at_start[name])

    def read(self, read: Callable[[], Any], number: int, may_draw: bool) -> Any:
        """Return ``read()``, which takes the sampler's entry of this number."""
        if number == self._real_from:
            self._copies, self._left_at = {}, [None] * len(_NAMES)
        if not (may_draw or self._copies):
            return read()
        with self:
            for name, text in self._late.get(str(number), {}).items() if self._copies else ():
                set_state(self._generators[name], _state(self._generators[name], text))
            before = seeding.SavedStates()
            try:
                return read()
            finally:
                self._note_draws(before, number)

    def _note_draws(self, before: seeding.SavedStates, number: int) -> None:
        after = seeding.SavedStates()
        for index, (name, old, new) in enumerate(zip(_NAMES, before.marks(), after.marks(), strict=True)):
            if old == new or not self._left_at:
                continue
            self._used.add(name)
            moved_by_others, self._left_at[index] = old != self._left_at[index], new
            if moved_by_others and len(self._late) < _MOST_LATE_STATES:
                before.restore()
                self._late.setdefault(str(number), {})[name] = _text(get_state(self._generators[name]))
                after.restore()

    def save(self, mid_epoch: bool, entries_read: int = 0) -> dict[str, Any]:
        states = self._at_start if mid_epoch else self._states()
        used = self._used | {name for name in self._own if not self._at_start or self._has_moved(name)}
        apart = self._copies and self._copies_last_for is not None
        saved = {
            "states": {name: _text(states[name]) for name in used},
            "mark": None if apart else self._mark(used),
        }
        return {**saved, "late": self._late, "read": entries_read} if mid_epoch and self._late else saved

    def _mark(self, names: Any) -> int:
        used = sorted(set(_NAMES).intersection(names))
        return zlib.crc32(b"".join(_bytes(get_state(self._generators[name])) for name in used))

    def load(self, saved: dict[str, Any], mid_epoch: bool) -> None:
        restored, self._copies = saved["mark"] == self._mark(saved["states"]), {}
        self._copies_last_for = None if restored else torch.initial_seed()
        self._late, self._real_from = saved.get("late", {}), saved.get("read") if restored else None
        for name in self._generators.keys() & saved["states"].keys():
            generator = self._generators[name]
            state = _state(generator, saved["states"][name])
            if name in self._own:
                set_state(generator, state)
            elif mid_epoch or not restored:
                self._copies[name] = state


def _text(state: Any) -> str:
    return base64.b85encode(zlib.compress(_bytes(state))).decode()


def _bytes(state: Any) -> bytes:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return json.dumps(state, default=np.ndarray.tolist, separators=(",", ":")).encode()


def _state(generator: Any, text: str) -> Any:
    data = zlib.decompress(base64.b85decode(text))
    if isinstance(generator, torch.Generator):
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")
    state = json.loads(data)
    return (state[0], tuple(state[1]), state[2]) if isinstance(generator, random.Random) else state
