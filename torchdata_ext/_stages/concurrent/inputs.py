"""Whether an item can wait for its turn while its source goes on."""

import io
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

_LOOKED_AT = 16  # elements of one container


def holds_a_file(item: Any, depth: int = 2) -> bool:
    """The members of an archive share one file, so each must be read before the next is asked for."""
    if isinstance(item, (tuple, list, dict)):
        values = zip(range(_LOOKED_AT), item.values() if isinstance(item, dict) else item, strict=False)
        return depth > 0 and any(holds_a_file(value, depth - 1) for _, value in values)
    return isinstance(item, (io.IOBase, StreamWrapper)) and type(item) is not io.BytesIO
