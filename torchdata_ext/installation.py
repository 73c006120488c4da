"""``install()``: this engine under torch's own ``DataLoader``, for a program that is not changed."""

from __future__ import annotations

from typing import Any

import torch.utils.data

from torchdata_ext._integrations import torch_patch
from torchdata_ext._integrations.loader_log import LoaderLog, open_logs
from torchdata_ext._loader import loader_settings
from torchdata_ext._report.stats import Stats
from torchdata_ext.monitor import _report
from torchdata_ext.monitor._publishing import Publisher

_unscoped: list[LoaderLog] = []  # of the installations that no ``with`` block is going to end


def text_of(log: LoaderLog) -> str:
    """The report, for a thread or a moment in which an exception would harm the program."""
    try:
        return _report.as_text(log)
    except Exception as error:
        return f"torchdata-ext: the report could not be made ({error!r})."


# The earliest installation has seen all the loaders that a later one has.
PUBLISHER = Publisher(lambda: "".join(map(text_of, open_logs[:1])))


def _end(log: LoaderLog) -> None:
    torch_patch.remove(log)
    if not open_logs:
        PUBLISHER.stop()


class Installation:
    """What ``install()`` returns to its caller. Leaving a ``with`` block ends this one installation."""

    def __init__(self, log: LoaderLog) -> None:
        self._log = log

    def stats(self) -> tuple[Stats, ...]:
        """Return a ``stats()`` record for each loader that has run on the engine, the earliest first."""
        return tuple(record.stats() for record in list(self._log.records.values()) if record.epochs)

    def report(self) -> str:
        """Say for each loader where it was made, its waits, its peak memory, and what to change."""
        return _report.as_text(self._log)

    def uninstall(self) -> None:
        """Give later iterators back to torch, however often ``install()`` has been called.

        Another ``with`` block keeps the engine on, and so does ``torchdata-ext run``. Workers that are
        running stay, so that their batches do.
        """
        while _unscoped:
            _end(_unscoped.pop())
        _end(self._log)

    def __enter__(self) -> Installation:
        if self._log in _unscoped:
            _unscoped.remove(self._log)
        return self

    def __exit__(self, *exception: object) -> None:
        _end(self._log)


def install(**options: Any) -> Installation:
    """Make torch's ``DataLoader`` and torchdata's ``DataLoader2``, and their subclasses, run on this engine.

    The options are those that ``torchdata_ext.DataLoader`` has beside torch's arguments. ``mode`` is
    ``"torch"`` unless it is given, so that the program's batches stay the same to the last bit.
    """
    log = LoaderLog(checked(options), PUBLISHER.start)
    torch_patch.add(log)
    _unscoped.append(log)
    return Installation(log)


def checked(options: dict[str, Any]) -> dict[str, Any]:
    """All options, with their defaults. A wrong one raises an error that names it."""
    for name in options:
        if name not in loader_settings.OPTIONS:
            raise TypeError(
                f"install() has no option {name!r}. Choose from {', '.join(loader_settings.OPTIONS)}."
            )
    options = {**loader_settings.OPTIONS, "mode": "torch", **options}
    example = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(), num_workers=1, persistent_workers=True
    )
    loader_settings.checked(example, options, None)
    return options
