"""Where Lightning's fit loop and a loader disagree on how far training has come."""

import contextvars
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

from torchdata_ext._compat import lightning_compat, torch_compat
from torchdata_ext._compat.lightning_compat import Fit
from torchdata_ext._epochs import ranks
from torchdata_ext._epochs.epochs import TrainerProgress
from torchdata_ext._loader import sampler_draws
from torchdata_ext._loader.loader_iterator import LoaderIterator, PersistentIterator
from torchdata_ext._state import checkpoint
from torchdata_ext._state.checkpoint import Fields

_END: Any = object()
# For the loader that is being saved. A reading service is asked for its state with no argument.
_progress = contextvars.ContextVar[TrainerProgress | None]("progress", default=None)


class _Loader(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def state_dict(self) -> Fields: ...

    def load_state_dict(self, state_dict: Any) -> None: ...

    def _take_generators(self) -> None:
        """Set its own from the state that is loaded, and take the global ones as they are now."""


def progress() -> TrainerProgress:
    """What Lightning knows, if it is saving a checkpoint."""
    return _progress.get() or _progress_of(lightning_compat.calling_fit())


def _progress_of(fit: Fit | None, first_step_of_pass: int = 0) -> TrainerProgress:
    """Lightning counts batches instead of asking for one more, so the loader does not see an epoch end.

    When it resumes, it takes the loader's first iterator for a new epoch. It reads a loader without a length
    one batch ahead, and repeats a step that was under way.
    """
    if fit is not None and fit.is_reading_ahead:
        return TrainerProgress(epoch_is_over=False, unused_at_end=1)
    if fit is None or fit.occasion != "save":
        return TrainerProgress()
    # Reading ahead of this step may have found one loader at its end, and taken a batch from another.
    used = fit.steps_in_epoch - first_step_of_pass if fit.is_in_step and fit.lacks_length else None
    return TrainerProgress(fit.epoch_is_over, fit.has_read_ahead + fit.is_in_step, used_batches=used)


class Resumption:
    """Keeps a loader where a fit expects it. The loader owns it, and passes its states through it."""

    # Each of these two is a step of the trainer's, and the loader's state for that step.
    _start: tuple[int, Fields] | None = None  # where a fit has resumed between epochs
    _last_of_pass: tuple[int, Fields] | None = None  # where reading ahead has begun the next pass
    _cycled_at = 0  # in an epoch without a length, the step for which Lightning has begun it again
    _rest_of_pass: Iterator[Any] | None = None  # for when Lightning begins it again, after a resume
    _generators: dict[str, str] | None = None  # the global ones in the loaded state, if it is this rank's
    _has_started = False  # the pass that begins at ``_start``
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
            state = self._state_at(_progress_of(fit, self._cycled_at), make)
        state = checkpoint.with_fields(state, global_generators=[_rank(), sampler_draws.global_states()])
        first, *later = ranks.gather_all(state) if fit.ranks_save_together else [state]
        return checkpoint.with_fields(first, later_ranks=later) if later else first

    def _state_at(self, progress: TrainerProgress, make: Callable[[], Fields]) -> Fields:
        token = _progress.set(progress)
        try:
            return checkpoint.with_fields(make(), cycled_at=self._cycled_at) if self._cycled_at else make()
        finally:
            _progress.reset(token)

    def loaded(self, state: Any) -> Any:
        """This rank's part of what ``saved`` has given, or on another world size the list of all."""
        if isinstance(state, dict) and isinstance(state.get("later_ranks"), list):
            every = [state, *state["later_ranks"]]
            state = every[ranks.own_of(len(every))] if len(every) == ranks.own().total else every
        fields = state if isinstance(state, dict) else {}
        self._start, self._cycled_at = None, fields.get("cycled_at", 0)
        match fields.get("global_generators"):
            case [rank, states] if rank == _rank():
                self._generators = states
            case _:
                self._generators = None
        return state

    def before_epoch(self, loader: _Loader) -> Iterator[Any] | None:
        """Return what ``iter(loader)`` is to give in place of a new pass, if anything."""
        fit = None if self._busy else _fit_with(loader)
        if fit is None:
            return None
        rest, self._rest_of_pass = self._rest_of_pass, None
        if fit.occasion == "cycle":
            if rest is None:
                self._note_cycle(fit, loader)
            return rest
        start, self._start, self._last_of_pass = self._start, None, None
        self._busy = True
        try:
            if start is not None and start[0] == fit.step:
                return self._resume_again(fit, loader, start)
            if not (fit.occasion == "setup" and fit.is_resuming):
                self._cycled_at = 0
                return None
            return self._resume_within(fit, loader) if fit.goes_on else self._resume_between(fit, loader)
        except ValueError as error:  # Lightning would hide one that ``iter()`` raises behind its own
            return _raising(error)
        finally:
            self._busy = False

    def _note_cycle(self, fit: Fit, loader: _Loader) -> None:
        if fit.is_reading_ahead:
            self._last_of_pass = fit.step + 1, self._state_at(_progress_of(fit), loader.state_dict)
        if fit.lacks_length:
            self._cycled_at = fit.steps_in_epoch + fit.is_reading_ahead

    def _resume_within(self, fit: Fit, loader: _Loader) -> Iterator[Any]:
        if sum(other is loader for other in fit.loaders) > 1:
            raise ValueError(
                "Lightning was given one loader twice, which has only one place to resume from. "
                "Give it two loaders, or resume from the end of an epoch."
            )
        _load_withheld(fit, loader)
        generators, has_more = self._generators, True
        if self._cycled_at:
            state = self._state_at(TrainerProgress(), loader.state_dict)
            if has_more := next(iter(loader), _END) is not _END:
                loader.load_state_dict(state)
        rest = iter(loader) if has_more else None
        _restore_generators(loader, generators)
        if rest is not None and not self._cycled_at:
            return rest
        # Without lengths, Lightning ends an epoch once every loader has run out, and it forgets which have.
        # An empty iterator tells it again. It then asks for another, which must have a batch.
        self._rest_of_pass = rest
        return iter(())

    def _resume_between(self, fit: Fit, loader: _Loader) -> Iterator[Any]:
        try:
            is_loaded = not fit.reloads_loaders and _load_withheld(fit, loader)
        except ValueError as error:  # the loader may be changed between epochs
            warnings.warn(f"The loader starts anew, without the checkpoint's state. {error}", stacklevel=2)
            is_loaded, self._generators = False, None
        generators, self._cycled_at = self._generators, 0
        if is_loaded and not fit.epoch_is_over:
            next(iter(loader), None)  # Lightning closed this epoch early, and goes on with the next
        _set_sampler_epoch(loader, fit.epochs_begun)
        state = self._state_at(TrainerProgress(epoch_is_over=True), loader.state_dict)
        if loader is not fit.loaders[0] and generators is None:
            state = sampler_draws.on_real_generators(state)  # on equal copies, all would shuffle alike
            loader.load_state_dict(state)
        _restore_generators(loader, generators)
        self._start, self._has_started = (fit.step, state), False
        return _Unstarted(loader, self, fit.loaders)

    def _resume_again(self, fit: Fit, loader: _Loader, start: tuple[int, Fields]) -> Iterator[Any]:
        """Lightning has dropped the iterator that it got for this epoch, perhaps with a batch."""
        if self._has_started:
            generators = self._generators
            loader.load_state_dict(start[1])
            _restore_generators(loader, generators)
            self._generators = generators
        self._start, self._has_started = start, False
        return _Unstarted(loader, self, fit.loaders)

    def start_pass(self, loader: _Loader) -> Iterator[Any]:
        self._busy = self._has_started = True
        try:
            batches = iter(loader)
        finally:
            self._busy = False
        if isinstance(batches, (LoaderIterator, PersistentIterator)):
            batches.start()
        return batches


class _Unstarted(torch_compat.BASE_ITERATOR):
    """The first pass of a fit that has resumed between epochs. Lightning leaves its type out of a pickle.

    An unbroken fit runs its hooks, then starts all its loaders, and then reads them. Since they may share
    generators, a resumed one must keep that order, although it asks for its iterators before the hooks.
    """

    _latest: ClassVar["weakref.WeakValueDictionary[int, _Unstarted]"] = weakref.WeakValueDictionary()

    def __init__(self, loader: _Loader, resumption: Resumption, all_loaders: list[Any]) -> None:
        self._loader, self._resumption, self._all_loaders = loader, resumption, all_loaders
        self._batches: Iterator[Any] | None = None
        self._latest[id(loader)] = self

    def __next__(self) -> Any:
        if self._batches is None:
            for loader in self._all_loaders:
                if (other := self._latest.get(id(loader))) is not None:
                    other._started()
        return next(self._started())

    def _started(self) -> Iterator[Any]:
        if self._batches is None:
            self._batches = self._resumption.start_pass(self._loader)
        return self._batches


def _rank() -> int:
    return ranks.own().number


def _restore_generators(loader: _Loader, generators: dict[str, str] | None) -> None:
    """Lightning does not restore the global ones, on which the order of later epochs may depend."""
    if generators is not None:
        sampler_draws.set_global_states(generators)
    loader._take_generators()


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
