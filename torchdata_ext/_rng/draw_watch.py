"""Notices that samples which run at the same time draw from a generator that they share."""

from collections.abc import Sequence

from torchdata_ext._rng import generators
from torchdata_ext._rng.generators import AnyGenerator

_GLOBALS = "Python's global generator", "NumPy's global generator", "torch's global generator"
_MOST_OWNED = 32  # reading one's state takes up to 30 microseconds


class DrawWatch:
    """Compares the generators' states between ``start`` and ``look``, until it has seen one draw."""

    def __init__(self, owned: Sequence[AnyGenerator]) -> None:
        self._owned = owned[:_MOST_OWNED]
        self._before: list[object] | None = None
        self.warning: str | None = None
        self.is_global = False  # the generator that it names

    def _marks(self) -> list[object]:
        owned = (generators.plain(generators.get_state(generator)) for generator in self._owned)
        return [*generators.SavedStates().marks(), *owned]

    def start(self) -> None:
        """From here on, nothing but the samples draws."""
        self._before = None if self.warning else self._marks()

    def look(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        names = [*_GLOBALS, *(f"a {type(generator).__name__} that it keeps" for generator in self._owned)]
        for name, old, new in zip(names, before, self._marks(), strict=True):
            if old != new:
                self.is_global = name in _GLOBALS
                self.warning = (
                    f"Loading has drawn from {name} while several samples were in flight. Such a generator "
                    "cannot be seeded for each of them, so the draws depend on timing and differ from run to "
                    "run. Draw from torchdata_ext.rng(), which is the sample's own."
                )
                return
