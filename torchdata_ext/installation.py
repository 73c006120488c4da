"""``install()``: this engine under torch's own ``DataLoader``, for a program that is not changed."""

from __future__ import annotations

from typing import Any

import torch.utils.data

from torchdata_ext._integrations import torch_patch
from torchdata_ext._integrations.loader_log import LoaderLog
from torchdata_ext._loader import loader_settings
from torchdata_ext._report.stats import Stats
from torchdata_ext.monitor import _report


class Installation:
    """What ``install()`` returns to its caller. Leaving a ``with`` block calls ``uninstall()``."""

    def __init__(self, log: LoaderLog) -> None:
        self._log = log

    def stats(self) -> tuple[Stats, ...]:
        """Return a ``stats()`` record for each loader that has run on the engine, the earliest first."""
        return tuple(record.stats() for record in list(self._log.records.values()) if record.epochs)

    def report(self) -> str:
        """Say for each loader where it was made, its waits, its peak memory, and what to change."""
        return _report.as_text(self._log)

    def uninstall(self) -> None:
        """Give later iterators back to torch. Workers that are running stay, so that their batches do."""
        torch_patch.remove(self._log)

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


def install(**options: Any) -> Installation:
    """Make torch's ``DataLoader``, with its subclasses and wrappers, iterate on this engine.

    The options are those that ``torchdata_ext.DataLoader`` has beside torch's arguments. ``mode`` is
    ``"torch"`` unless it is given, so that the program's batches stay the same to the last bit.
    """
    log = LoaderLog(checked(options))
    torch_patch.add(log)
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
