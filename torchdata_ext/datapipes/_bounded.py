"""What the pipes that are limited by bytes have in common."""

from typing import Any, ClassVar

from torch.utils.data import get_worker_info

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes.pipes import SameLength
from torchdata_ext._pipes.resumable import Resumable
from torchdata_ext._system.sizes import format_size, parse_size


def check_source(source: object, name: str) -> None:
    if not isinstance(source, IterDataPipe):
        raise TypeError(
            f"{name} reads an IterDataPipe, but got {type(source).__name__}. Wrap a dataset with "
            "torchdata_ext.from_dataset(dataset), or an iterable with IterableWrapper."
        )


class Bounded(Resumable, SameLength):
    """Base of the pipes that hold up to ``max_bytes`` in ``_holder`` while iterated; copies start empty."""

    _name: ClassVar[str]

    def __init__(self, source: IterDataPipe, max_bytes: float | str) -> None:
        check_source(source, self._name)
        super().__init__(source)
        self.max_bytes = parse_size(max_bytes, "max_bytes")
        self._copies: int | None = None
        self._holder: Any = None

    @property
    def held_bytes(self) -> int:
        """The size of the items that this copy of the pipe holds now."""
        holder = self._holder
        return 0 if holder is None else holder.held

    def _share(self, copies: int | None) -> None:
        self._copies = copies

    def _limit(self) -> int:
        info = get_worker_info()
        return max(1, self.max_bytes // (self._copies or (info.num_workers if info else 1)))

    def _interrupted(self) -> RuntimeError:
        return RuntimeError(
            f"{self._name} was reset while this iterator was in use, which dropped the items that it held. "
            "Call iter() again."
        )

    def _describe(self) -> str:
        return f"{self._name}({format_size(self.max_bytes)})"

    def _attributes(self) -> dict[str, Any]:
        return {**vars(self), "_holder": None}
