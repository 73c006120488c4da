"""The engine's exceptions, and how the user's get from a worker to the caller."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import NamedTuple

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._samples.stages import StageError
from torchdata_ext._state.failures import Failures
from torchdata_ext._state.ledger import NO_RECEIPT, Receipt
from torchdata_ext._transport import codec, nesting


class WorkerError(RuntimeError):
    """A worker died for good or timed out, an error cannot be raised again, or too many samples failed."""

    __module__ = "torchdata_ext"


class WorkerTraceback(Exception):
    """The cause of an exception that came from a worker, which shows where it was raised there."""


class Unsendable(Exception):
    """A value could not be pickled for another process."""


class CannotPool(WorkerError):
    """The head's items do not pickle. In auto mode, replicas take over."""


class FailedBatch(Raised):
    """An exception that the consumer gets in the place of a batch, after which the epoch may go on."""

    def __init__(self, error: Exception, number: int, receipt: Receipt = NO_RECEIPT) -> None:
        """``number`` is the batch's, in its epoch."""
        super().__init__(nesting.explained(error))
        self.number, self.receipt = number, receipt


class ExceptionWrapper(NamedTuple):
    """An exception in a worker's message, in a form that always unpickles."""

    pickled: bytes | None
    pickled_class: bytes | None
    name: str
    report: str

    @staticmethod
    def capture(error: BaseException, where: str, as_torch: bool = False) -> ExceptionWrapper:
        if isinstance(error, StageError) and error.__cause__ is not None:
            where, error = f"{where}, {error}", error.__cause__
        report = f"Raised in {where}:\n" + "".join(traceback.format_exception(error)).rstrip()
        if "re-initialize" in report and "forked subprocess" in report:
            report += (
                "\nA forked worker cannot use the accelerator. Keep loading on the CPU, "
                "or pass multiprocessing_context='spawn' to the service."
            )
        # StopIteration would end the epoch in silence, as it does under torch, and SystemExit the program.
        ordinary = isinstance(error, Exception) and not isinstance(error, Unsendable)
        if not ordinary or (isinstance(error, StopIteration) and not as_torch):
            return ExceptionWrapper(None, None, type(error).__name__, report)
        return ExceptionWrapper(_pickled(error), _pickled(type(error)), type(error).__name__, report)

    def rebuild(self) -> Exception:
        try:
            error = pickle.loads(self.pickled or b"")
        except Exception:
            error = None
        if not isinstance(error, Exception):
            # Torch does this too, so that ``except ItsClass`` still catches it.
            with contextlib.suppress(Exception):
                return pickle.loads(self.pickled_class or b"")(self.report)
            return WorkerError(f"Loading failed with {self.name}. {self.report}")
        text = error.args[0] if len(error.args) == 1 else None if error.args else ""
        if isinstance(text, str) and not isinstance(error, KeyError):
            error.args = (f"{text}\n\n{self.report}",)
        try:
            shown = self.report in str(error)
        except Exception:
            shown = False
        if not shown:
            BaseException.__setattr__(error, "__cause__", WorkerTraceback(self.report))
        return error


def too_many_failures(failures: Failures, most: int) -> WorkerError:
    return WorkerError(
        f"{failures.total} samples of this epoch have failed, more than max_errors={most}. Fix the data, "
        f"raise max_errors, or pass None for no limit. This was the last failure. {failures.last}"
    )


def with_text_of_traceback(error: Exception) -> Exception:
    """An error to raise later, without the frames that would keep a batch's buffers and the loader alive."""
    text = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    if hasattr(error, "add_note"):
        error.add_note(f"Raised while the batch was put together:\n{text}")
    return error.with_traceback(None)


def _pickled(value: object) -> bytes | None:
    try:
        return codec.dumps(value)
    except Exception:
        return None


def unsendable(value: object, stage: str, error: Exception, fix: str) -> str:
    return f"The {type(value).__name__} from {stage} cannot be sent to another process ({error}). {fix}"
