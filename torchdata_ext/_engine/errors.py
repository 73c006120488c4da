"""Carry an exception from a worker to the caller."""

from __future__ import annotations

import pickle
import traceback
from typing import NamedTuple

from torchdata_ext._plan.tail import StageError
from torchdata_ext._transport import codec


class WorkerError(RuntimeError):
    """A worker died for good, timed out, or met an error that cannot be raised again as it was."""

    __module__ = "torchdata_ext"


class WorkerTraceback(Exception):
    """Where in a worker the exception that this causes was raised."""


class Unsendable(Exception):
    """A value could not be pickled for another process."""


class CannotPool(WorkerError):
    """The head's items do not pickle. In auto mode, replicas take over."""


class Failure(NamedTuple):
    pickled: bytes | None
    name: str
    report: str

    @staticmethod
    def capture(error: BaseException, where: str) -> Failure:
        if isinstance(error, StageError) and error.__cause__ is not None:
            where, error = f"{where}, {error}", error.__cause__
        report = f"Raised in {where}:\n" + "".join(traceback.format_exception(error)).rstrip()
        if "re-initialize" in report and "forked subprocess" in report:
            report += (
                "\nA forked worker cannot use the accelerator. Keep loading on the CPU, "
                "or pass multiprocessing_context='spawn' to the service."
            )
        try:
            # StopIteration would end the epoch in silence, and SystemExit the program.
            ordinary = isinstance(error, Exception) and not isinstance(error, (StopIteration, Unsendable))
            pickled = codec.dumps(error) if ordinary else None
        except Exception:
            pickled = None
        return Failure(pickled, type(error).__name__, report)

    def rebuild(self) -> Exception:
        try:
            error = pickle.loads(self.pickled or b"")
        except Exception:
            error = None
        if not isinstance(error, Exception):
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


def unsendable(value: object, stage: str, error: Exception, fix: str) -> str:
    return f"The {type(value).__name__} from {stage} cannot be sent to another process ({error}). {fix}"
