"""Notices that samples which run at the same time draw from a generator that they share."""

from collections.abc import Sequence

from torchdata_ext._rng import draws
from torchdata_ext._rng.generators import AnyGenerator

_GLOBALS = "Python's global generator", "NumPy's global generator", "torch's global generator"
_MOST_OWNED = 32  # reading one's state takes up to 30 microseconds
_WARNING = (
    "Loading has drawn from {} while several samples were in flight. Such a generator cannot be seeded for "
    "each of them, so the draws depend on timing and differ from run to run. Draw from torchdata_ext.rng(), "
    "which is the sample's own."
)


class SharedDrawCheck:
    """Watches from each ``start`` to the next ``look``, until it has seen one draw."""

    def __init__(self, owned: Sequence[AnyGenerator]) -> None:
        self._owned = owned[:_MOST_OWNED]
        self._watch: draws.DrawWatch | None = None
        self.warning: str | None = None
        self.is_global = False  # the generator that the warning names

    def start(self) -> None:
        """From here on, nothing but the samples draws."""
        self._watch = None if self.warning else draws.DrawWatch(self._owned)

    def look(self) -> None:
        watch, self._watch = self._watch, None
        if watch is None:
            return
        names = dict(enumerate(_GLOBALS))
        for number, generator in enumerate(self._owned, len(draws.COMMON)):
            names[number] = f"a {type(generator).__name__} that it keeps"
        if moved := [names[number] for number in watch.moved() if number in names]:
            self.warning, self.is_global = _WARNING.format(moved[0]), moved[0] in _GLOBALS
