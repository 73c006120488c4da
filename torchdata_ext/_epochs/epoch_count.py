"""The numbers of a DataLoader's epochs."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class EpochCount:
    """Counts passes over the loader. A checkpoint stores its fields."""

    epoch: int = (
        -1
    )  # the latest pass's; it follows the dataset's ``epoch`` attribute when the caller sets that
    looks: int = 0  # the earlier passes that took at most the first batch, and so were no epochs
    seeded_at: int = 0  # the pass from which the base seed counts
    looks_when_seeded: int = 0

    def jump_to(self, number: int) -> None:
        """Have the next pass get this number."""
        self.epoch, self.looks, self.seeded_at, self.looks_when_seeded = number - 1, 0, 0, 0

    def restart_seeds(self, number: int) -> None:
        """Seed the latest pass as a new loader would seed a first pass of this number."""
        self.seeded_at, self.looks_when_seeded = self.epoch - number, self.looks

    def for_hooks(self, hooks: bool | None) -> int:
        return self.epoch if hooks else self.epoch - self.looks

    @property
    def for_seeds(self) -> int:
        return self.epoch - self.seeded_at

    @property
    def for_streams(self) -> int:
        """Ranks may count on a stream's generators being alike, even if only one of them has had a look."""
        return self.for_seeds - (self.looks - self.looks_when_seeded)
