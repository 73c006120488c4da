"""Call a function on random numbers of its own, and leave every generator as it was."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from torchdata_ext._borrowing import Kept, guarded
from torchdata_ext._calls.pool import CallPool, running_pool
from torchdata_ext._objects.object_scan import NotUserData, UserObjectScan
from torchdata_ext._pipes import graph
from torchdata_ext._rng import draws, generators, seeding
from torchdata_ext._system import read_ahead


class Isolation(NotUserData):
    """For one function. Its generators are looked for in each process: a pickle would copy a module's."""

    def __init__(self, salt: int, owned_salts: list[int]) -> None:
        self._salt, self._owned_salts = salt, owned_salts
        self._owned: list[Any] | None = None
        self._draws_in_threads: bool | None = None

    @classmethod
    def of(cls, fn: Callable[[Any], Any]) -> Isolation:
        """Call this before a loader has reseeded the function's generators: their first states count."""
        name = hashlib.blake2b(graph.function_name(fn).encode(), digest_size=8).digest()
        salts = list(map(generators.state_digest, UserObjectScan([fn]).generators))
        return cls(int.from_bytes(name, "little"), salts)

    def __reduce__(self) -> Any:
        return Isolation, (self._salt, self._owned_salts)

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """To be held around ``call``, so that a ``bounded_prefetch``'s consumer draws nothing meanwhile."""
        return contextlib.nullcontext() if self._draws_in_threads is False else read_ahead.turn()

    @guarded
    def call(self, fn: Callable[[Any], Any], item: Any, seed: int) -> Any:
        if (pool := running_pool()) is not None:
            return self._call_beside_others(pool, fn, item, seed)
        if inspect.iscoroutinefunction(fn):
            raise TypeError(
                f"cached_map can await {graph.function_name(fn)} only on threads. Pass concurrency."
            )
        # Swapping the generators in the background could rewind the main thread's draws. There the first
        # call shows whether it is needed at all.
        background = threading.current_thread() is not threading.main_thread()
        if background and self._draws_in_threads is False:
            return fn(item)
        if self._owned is None:
            self._owned = UserObjectScan([fn]).generators
        owned = self._owned
        with Kept(generators.SavedStates(owned).restore):
            self._seed(seeding.mix(seed, self._salt), owned)
            if not background or self._draws_in_threads:
                return fn(item)
            watch = draws.DrawWatch(owned)
            result = fn(item)
            self._draws_in_threads = bool(watch.moved())
            return result

    def _call_beside_others(self, pool: CallPool, fn: Callable[[Any], Any], item: Any, seed: int) -> Any:
        """Under ``concurrency`` other samples share the generators, so only ``rng()`` can be isolated."""
        outer = generators.seed_rng(seeding.mix(seed, self._salt))
        try:
            result = fn(item)
            return pool.wait_for(result) if inspect.iscoroutine(result) else result
        finally:
            generators.seed_rng(outer)

    def _seed(self, seed: int, owned: list[Any]) -> None:
        generators.seed_globals(seed)
        for index, generator in enumerate(owned):
            salt = self._owned_salts[index] if index < len(self._owned_salts) else index
            generators.reseed(generator, seeding.mix(seed, salt))
