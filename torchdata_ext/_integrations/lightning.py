"""Where Lightning's fit loop and a loader disagree on how far training has come."""

import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torchdata_ext._compat import lightning_compat
from torchdata_ext._compat.lightning_compat import Fit
from torchdata_ext._epochs import ranks
from torchdata_ext._epochs.epochs import TrainerProgress
from torchdata_ext._loader.sampler_draws import on_real_generators
from torchdata_ext._state import checkpoint
from torchdata_ext._state.checkpoint import Fields

_END: Any = object()
# For the loader that is being saved. A reading service is asked for its state with no argument.
_first_step_of_pass = contextvars.ContextVar("first step of the pass", default=0)


class _Loader(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def state_dict(self) -> Fields: ...

    def load_state_dict(self, state_dict: Any) -> None: ...


def progress() -> TrainerProgress:
    """What Lightning knows, if it is saving a checkpoint.

    It counts batches instead of asking for one more, so the loader does not see an epoch end; and when it
    resumes, it takes the loader's first iterator for a new epoch. It reads a loader without a length one
    batch ahead, and repeats a step that was under way.
    """
    fit = lightning_compat.calling_fit()
    if fit is not None and fit.is_reading_ahead:
        return TrainerProgress(epoch_is_over=False, unused_at_end=1)
    if fit is None or fit.occasion != "save":
        return TrainerProgress()
    # Reading ahead of this step may have found one loader at its end, and taken a batch from another.
    used = fit.steps_in_epoch - _first_step_of_pass.get() if fit.is_in_step and fit.lacks_length else None
    return TrainerProgress(fit.epoch_is_over, fit.has_read_ahead + fit.is_in_step, used_batches=used)


class Resumption:
    """Keeps a loader where a fit expects it. The loader owns it, and passes its states through it."""

    # Each of these two is a step of the trainer's, and the loader's state for that step.
    _start: tuple[int, Fields] | None = None  # where a fit has resumed between epochs
    _last_of_pass: tuple[int, Fields] | None = None  # where reading ahead has begun the next pass
    _cycled_at = 0  # in an epoch without a length, the step for which Lightning has begun it again
    _only_seemed_to_end = False
    _busy = False

    def saved(self, loader: _Loader, make: Callable[[], Fields]) -> Fields:
        """Lightning stores only the first rank's checkpoint, so that gets the states of all."""
        fit = _fit_with(loader)
        if fit is None or fit.occasion != "save":
            return make()
        if self._start is not None and self._start[0] == fit.step:
            state = self._start[1]
        elif fit.is_in_step and self._last_of_pass is not None and self._last_of_pass[0] == fit.step:
            state = self._last_of_pass[1]
        else:
            state = self._marked(make)
        first, *later = ranks.gather_all(state) if fit.ranks_save_together else [state]
        return checkpoint.with_fields(first, later_ranks=later) if later else first

    def _marked(self, make: Callable[[], Fields]) -> Fields:
        token = _first_step_of_pass.set(self._cycled_at)
        try:
            return checkpoint.with_fields(make(), cycled_at=self._cycled_at) if self._cycled_at else make()
        finally:
            _first_step_of_pass.reset(token)

    def loaded(self, state: Any) -> Any:
        """This rank's part of what ``saved`` has given, or on another world size the list of all."""
        if isinstance(state, dict) and isinstance(state.get("later_ranks"), list):
            every = [state, *state["later_ranks"]]
            state = every[ranks.own_of(len(every))] if len(every) == ranks.total() else every
        self._start, self._cycled_at = None, state.get("cycled_at", 0) if isinstance(state, dict) else 0
        return state

    def before_epoch(self, loader: _Loader) -> Iterator[Any] | None:
        """Return what ``iter(loader)`` is to give in place of a new pass, if anything."""
        fit = None if self._busy else _fit_with(loader)
        if fit is None:
            return None
        if fit.occasion == "cycle":
            if fit.is_reading_ahead:
                self._last_of_pass = fit.step + 1, self._marked(loader.state_dict)
            if fit.lacks_length and not self._only_seemed_to_end:
                self._cycled_at = fit.steps_in_epoch + fit.is_reading_ahead
            self._only_seemed_to_end = False
            return None
        start, self._start, self._last_of_pass = self._start, None, None
        if start is not None and start[0] == fit.step:  # it dropped an iterator, perhaps with a batch
            loader.load_state_dict(start[1])
        if not (fit.occasion == "setup" and fit.is_resuming):
            self._cycled_at = 0
            return None
        self._busy = True
        try:
            if fit.goes_on:
                return self._resume_within(fit, loader)
            self._resume_between(fit, loader)
            return None
        except ValueError as error:  # Lightning would hide one that ``iter()`` raises behind its own
            return _raising(error)
        finally:
            self._busy = False

    def _resume_within(self, fit: Fit, loader: _Loader) -> Iterator[Any] | None:
        if sum(other is loader for other in fit.loaders) > 1:
            raise ValueError(
                "Lightning was given one loader twice, which has only one place to resume from. "
                "Give it two loaders, or resume from the end of an epoch."
            )
        _load_withheld(fit, loader)
        if not self._cycled_at:
            return None
        # Without lengths, Lightning ends an epoch once every loader has run out, and it forgets which have.
        # An empty iterator tells it again. It then asks for another, which must have a batch.
        state = self._marked(loader.state_dict)
        if next(iter(loader), _END) is not _END:
            loader.load_state_dict(state)
            self._only_seemed_to_end = True
        return iter(())

    def _resume_between(self, fit: Fit, loader: _Loader) -> None:
        try:
            is_loaded = not fit.reloads_loaders and _load_withheld(fit, loader)
        except ValueError as error:  # the loader may be changed between epochs
            warnings.warn(f"The loader starts anew, without the checkpoint's state. {error}", stacklevel=2)
            is_loaded = False
        if is_loaded and not fit.epoch_is_over:
            next(iter(loader), None)  # Lightning closed this epoch early, and goes on with the next
        _set_sampler_epoch(loader, fit.epochs_begun)
        state = loader.state_dict()
        if loader is not fit.loaders[0]:  # on equal copies of the global generators, all would shuffle alike
            loader.load_state_dict(state := on_real_generators(state))
        self._start, self._cycled_at = (fit.step, state), 0


def _fit_with(loader: _Loader) -> Fit | None:
    fit = lightning_compat.calling_fit()
    return fit if fit is not None and any(other is loader for other in fit.loaders) else None


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _load_withheld(fit: Fit, loader: _Loader) -> bool:
    """Lightning always saves the loaders' states, but does not always hand them back."""
    stateful = [one for one in fit.loaders if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")]
    if len(fit.withheld_states) != len(stateful):
        return False
    loader.load_state_dict(fit.withheld_states[list(map(id, stateful)).index(id(loader))])
    return True


def _set_sampler_epoch(loader: _Loader, epoch: int) -> None:
    """Lightning does this only after it has read ahead."""
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if callable(set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None)):
            set_epoch(epoch)
