"""One pass over a torch sampler, read so that a resumed run can repeat it and check that it has."""

import functools
import zlib
from typing import Any

from torchdata_ext._loader import torch_samplers
from torchdata_ext._loader.sampler_draws import SamplerDraws
from torchdata_ext._loader.sampler_state import SamplerState
from torchdata_ext._objects.digest import digest
from torchdata_ext._rng.seeding import mix
from torchdata_ext._state.checkpoint import LoaderPosition
from torchdata_ext._state.cursor import END, CannotResume, Cursor, Warn
from torchdata_ext._state.ledger import Place


class SamplerCursor(Cursor):
    """Gives the sampler's entries, on the consumer's thread.

    It is read ahead of the batches. So its digest is checked when it has come as far as the saved one had.
    """

    noun = "The sampler"

    def __init__(
        self,
        sampler: Any,
        draws: SamplerDraws,
        saved: LoaderPosition,
        exact_resume: bool,
        warn: Warn,
        state: SamplerState | None = None,
    ) -> None:
        """``saved`` has what the entries must agree with, if the epoch is resumed."""
        super().__init__(exact_resume, warn)
        entries, start = (
            state.iterate(saved.sampler_state) if state else (torch_samplers.iterate(sampler), None)
        )
        self.sampler = sampler
        self.count = 0  # of the entries read, exceptions included
        self.first: int | None = None  # a fingerprint of the first
        self._next, self._draws = functools.partial(next, entries, END), draws
        self._is_known, self._digest = torch_samplers.draws_only_at_first(sampler), 0
        self._expected_first, self._expected = saved.first, saved.sampler
        self._position, self._state, self._start = saved, state, start
        if start is not None:
            self.count, self._digest, self.first = start.at, start.digest, saved.first
            self._expected = self._expected if start.at < saved.batches else None

    @property
    def digest(self) -> int:
        return self._digest

    def next(self) -> Any:
        """The next entry, or ``END``."""
        number, self.count = self.count, self.count + 1
        entry = self._draws.read(self._next, number, may_draw=not (self._is_known and number))
        if entry is END:
            self.count = number
            self.note_all_read()
            if self._expected is not None and number < self._expected[0]:
                self._differs()
            return END
        if not number:
            self.first = _fingerprint(entry)
        if not self._is_known:
            self._digest = mix(self._digest, digest(entry))
            if self._expected and self._expected[0] == self.count and self._expected[1] != self._digest:
                self._differs()
        if (
            self._state is not None
            and self._draws.has_drawn
            and number > (self._start.at if self._start else 0)
        ):
            self._state.give_up()
        elif self._state is not None:
            self._state.note(self.count, self._digest, self._position.batches)
        return entry

    @property
    def has_state(self) -> bool:
        return self._state is not None

    def note_all_read(self) -> None:
        if self._state is not None:
            self._state.is_between_passes = True

    def save(self, position: LoaderPosition) -> None:
        """Fill in the sampler's fields of a position."""
        position.first = self.first
        position.sampler = None if self._is_known else [self.count, self._digest]
        position.sampler_state = self._state.saved_at(position.batches) if self._state else None

    def seek(self, entries: int) -> None:
        """Go past the entries that the saved position has used."""
        self._replay(Place(entries, snapshot=self._start))

    def _make_again(self, place: Place, number: int) -> bool:
        try:
            return self.next() is not END
        except CannotResume:
            raise
        except Exception:  # it has taken its entry's place in the run that is resumed, too
            return True

    def close(self) -> None:
        """Drop the sampler's iterator, so that its ``finally`` clauses run when they do under torch."""
        self._next, self._expected = functools.partial(next, iter(()), END), None
        if self._state is not None:
            self._state.close()

    def require_same_start(self) -> None:
        if None not in (self._expected_first, self.first) and self._expected_first != self.first:
            self._differs()

    def _differs(self) -> None:
        self._expected = None
        self._refuse()


def _fingerprint(entry: Any) -> int:
    def plain(key: Any) -> Any:
        key = key.tolist() if hasattr(key, "tolist") else key
        if isinstance(key, (list, tuple)):
            return list(map(plain, key))
        return key if isinstance(key, (int, str)) else None

    return zlib.crc32(repr(plain(entry)).encode())
