"""What a branch's types say of the state that it may keep from one epoch to the next."""

from typing import Any, NamedTuple

from torchdata_ext._compat import datasets_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes import graph, resumable, savable
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import Junction
from torchdata_ext._state.snapshots import has_state

_PIPE_PACKAGES = "torch", "torchdata", "torchdata_ext"


class UserStreams(NamedTuple):
    """A summary of the user's own iterables and pipes in one branch."""

    exist: bool = False  # if not, the branch only orders and maps what can be indexed
    all_have_state: bool = False
    may_go_on: bool = False  # one with a state may begin an epoch where the last was left
    is_dispatched: bool = False  # the branch reads what a head deals to it


def summary(root: Pipe) -> UserStreams:
    pipes = graph.pipes(root)
    iterables = [owner for pipe in pipes if (owner := savable.iterated_by(pipe)) is not None]
    found = [*(one for one in iterables if not isinstance(one, (set, frozenset))), *filter(_is_users, pipes)]
    # A stream of Hugging Face's starts each pass anew.
    goes_on = (
        has_state(one) and all(one is not hub for hub in datasets_compat.streams_in(one)) for one in found
    )
    is_dispatched = any(isinstance(pipe, Junction) for pipe in pipes)
    return UserStreams(bool(found), bool(found) and all(map(has_state, found)), any(goes_on), is_dispatched)


def _is_users(pipe: Pipe) -> bool:
    return isinstance(pipe, IterDataPipe) and type(pipe).__module__.partition(".")[0] not in _PIPE_PACKAGES


def of_hugging_face(root: Pipe) -> list[Any]:
    return [hub for obj in resumable.keeper_for(root, 0).objects for hub in datasets_compat.streams_in(obj)]
