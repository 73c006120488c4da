"""The random generators that a sampler draws from, saved and put back so that it can be replayed.

Its own generators are simply set. The global ones are the caller's, so a resumed sampler gets private
copies of them: for the unfinished epoch and, unless the caller has restored the real ones, from then on.
"""

from __future__ import annotations

import base64
import json
import random
import zlib
from typing import Any

import numpy as np
import torch

from torchdata_ext._plan import seeding
from torchdata_ext._plan.scope import Scope


class SamplerDraws:
    """``with`` this around every use of the sampler."""

    def __init__(self, *owners: object) -> None:
        own = {f"{index} {type(g).__name__}": g for index, g in enumerate(Scope(owners).generators)}
        self._generators = {**dict(zip(("python", "numpy", "torch"), seeding.GLOBALS, strict=True)), **own}
        self._globals = set(self._generators) - set(own)
        self._used = set(self._generators)
        self._at_start: dict[str, Any] = {}
        self._copies: dict[str, Any] = {}
        self._copies_last_for: int | None = None  # torch's initial seed; None for this epoch alone

    def _swap(self, *_: object) -> None:
        for name, state in self._copies.items():
            self._copies[name] = seeding.get_state(self._generators[name])
            seeding.set_state(self._generators[name], state)

    __enter__ = __exit__ = _swap

    def _states(self) -> dict[str, Any]:
        with self:
            return {name: seeding.get_state(generator) for name, generator in self._generators.items()}

    def before_epoch(self, resumed: bool) -> None:
        if not resumed and self._copies_last_for != torch.initial_seed():
            self._copies = {}
        self._at_start = self._states()

    def after_first_read(self) -> None:
        now = self._states()
        self._used = {name for name in now if _bytes(now[name]) != _bytes(self._at_start[name])}

    def save(self, mid_epoch: bool) -> dict[str, Any]:
        states = self._at_start if mid_epoch else self._states()
        texts = {name: base64.b85encode(zlib.compress(_bytes(states[name]))).decode() for name in self._used}
        apart = self._copies and self._copies_last_for is not None
        return {"states": texts, "mark": None if apart else self._mark(self._used)}

    def _mark(self, names: Any) -> int:
        used = sorted(self._globals.intersection(names))
        return zlib.crc32(b"".join(_bytes(seeding.get_state(self._generators[name])) for name in used))

    def load(self, saved: dict[str, Any], mid_epoch: bool) -> None:
        restored, self._copies = saved["mark"] == self._mark(saved["states"]), {}
        self._copies_last_for = None if restored else torch.initial_seed()
        for name in self._generators.keys() & saved["states"].keys():
            generator = self._generators[name]
            state = _state(generator, zlib.decompress(base64.b85decode(saved["states"][name])))
            if name not in self._globals:
                seeding.set_state(generator, state)
            elif mid_epoch or not restored:
                self._copies[name] = state


def _bytes(state: Any) -> bytes:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return json.dumps(state, default=np.ndarray.tolist, separators=(",", ":")).encode()


def _state(generator: Any, data: bytes) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")
    state = json.loads(data)
    return (state[0], tuple(state[1]), state[2]) if isinstance(generator, random.Random) else state
