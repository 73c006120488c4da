"""How often ``VideoFrames`` has had to open a video in this process, for the report."""

import dataclasses
from typing import NamedTuple


class DecoderUse(NamedTuple):
    reads: int = 0
    opened: int = 0
    max_open: int = 0

    def plus(self, other: "DecoderUse", sign: int = 1) -> "DecoderUse":
        most = max(self.max_open, other.max_open) if sign > 0 else self.max_open
        return DecoderUse(self.reads + sign * other.reads, self.opened + sign * other.opened, most)


@dataclasses.dataclass
class _Tally:
    now: DecoderUse = dataclasses.field(default_factory=DecoderUse)

    def note_read(self, has_opened: bool, max_open: int) -> None:
        self.now = DecoderUse(self.now.reads + 1, self.now.opened + has_opened, max_open)


tally = _Tally()
