"""Carries the modes that torch keeps for each thread to the threads that load in its place."""

import contextlib
import types
from collections.abc import Awaitable, Coroutine, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import overrides


def _autocast_dtype(device: str) -> torch.dtype | None:
    """None while it is off."""
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4 on
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


class ThreadModes(NamedTuple):
    """The defaults are those of a new thread."""

    grad: bool = True
    inference: bool = False
    cpu_autocast: torch.dtype | None = None
    cuda_autocast: torch.dtype | None = None
    function_modes: tuple[Any, ...] = ()  # a default device is one

    @staticmethod
    def of_this_thread() -> "ThreadModes":
        return ThreadModes(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            _autocast_dtype("cpu"),
            _autocast_dtype("cuda"),
            tuple(overrides._get_current_function_mode_stack()),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in (("cpu", self.cpu_autocast), ("cuda", self.cuda_autocast)):
                if dtype is not None:
                    stack.enter_context(torch.autocast(device, dtype))
            for mode in self.function_modes:  # its own ``with`` may change it, and threads share it
                overrides._push_mode(mode)
                stack.callback(overrides._pop_mode)
            yield

    def around(self, coroutine: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        """The coroutine with these modes while it runs. Others share its thread while it waits."""
        return coroutine if self == _OF_NEW_THREADS else _in_steps(self, coroutine)


_OF_NEW_THREADS = ThreadModes()


@types.coroutine
def _in_steps(modes: ThreadModes, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    resume: Any = coroutine.send
    given = [None]  # in no variable, since the traceback of an exception that is given holds this frame
    while True:
        with modes.applied():
            try:
                awaited = resume(given.pop())
            except StopIteration as finished:
                return finished.value
        try:
            given.append((yield awaited))
            resume = coroutine.send
        except BaseException as error:
            given.append(error)  # type: ignore[arg-type]
            resume = coroutine.throw
