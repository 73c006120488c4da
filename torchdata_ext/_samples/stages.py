"""One of the user's functions, and the error that says on which item it has failed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchdata_ext._state.failures import describe_item


class Stage(NamedTuple):
    """One of the user's functions in a tail, under the name that reports and errors give it."""

    name: str
    fn: Callable[[Any], Any]
    many: Callable[[list[Any]], Sequence[Any]] | None = None

    def apply(self, value: Any) -> Any:
        return apply_stages([self], value, "input", value)


class StageError(Exception):
    """Raised from a stage's exception, to say in which stage and on which item that happened."""

    stage = subject = ""
    is_covered = False  # by ``on_error``


def stage_error(stage: str, noun: str, subject: Any, is_covered: bool = False) -> StageError:
    text = describe_item(subject)
    error = StageError(f"in {stage}, on {noun} {text}")
    error.stage, error.subject, error.is_covered = stage, text, is_covered
    return error


def apply_stages(stages: list[Stage], value: Any, noun: str, subject: Any) -> Any:
    for stage in stages:
        try:
            value = stage.fn(value)
        except (Exception, SystemExit) as error:
            raise stage_error(stage.name, noun, subject) from error
    return value


def collates(stage: str) -> bool:
    """Without batching, a collate function is among the stages of each item. ``on_error`` leaves it out."""
    return stage.startswith("collate(")


def raised_here(error: BaseException, as_torch: bool = False) -> BaseException:
    """The user's own exception, with a note of its stage, for code that has run in the calling process."""
    if not isinstance(error, StageError) or error.__cause__ is None:
        return error
    cause = error.__cause__
    if isinstance(cause, StopIteration) and not as_torch:  # it would end the epoch in silence
        wrapped = RuntimeError(f"StopIteration was raised {error}")
        wrapped.__cause__ = cause
        return wrapped
    if hasattr(cause, "add_note"):
        cause.add_note(f"Raised {error}")
    return cause
