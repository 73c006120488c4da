"""All that our ``DataLoader2`` does with the private fields of torchdata's. This module imports torchdata."""

import pickle
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchdata_ext._compat import torchdata_compat
from torchdata_ext._compat.pipes_compat import ErrorsAsResults, Raised

torchdata_compat.require_dataloader2("DataLoader2")

from torchdata.dataloader2 import dataloader2 as _stock  # noqa: E402


class LoaderSeed(NamedTuple):
    """A loader's seed and generator, under the names that its checkpoint gives them."""

    seed: int | None
    seed_is_new: bool
    generator: torchdata_compat.SeedGeneratorState


class DataLoader2Base(_stock.DataLoader2):
    """Torchdata's loader, made to survive an exception and to end its epoch at a ``break``."""

    def __iter__(self) -> Iterator[Any]:
        number = super().__iter__().iterator_id
        self.reading_service_state: bytes | None = None  # it has been used
        if not isinstance(self._datapipe_iter, ErrorsAsResults):  # an exception would shut the loader down
            self._datapipe_iter: Any = ErrorsAsResults(self._datapipe_iter)
        iterator = _Iterator(self, number)
        weakref.finalize(iterator, _dropped, weakref.ref(self), number).atexit = False  # type: ignore[misc]
        return iterator

    def _invalidate(self) -> None:
        self._is_paused = False
        if self.valid_iterator_id is not None:
            self.valid_iterator_id += 1

    def _original_graph(self) -> Any:
        return self._datapipe_before_reading_service_adapt

    def _set_original_graph(self, datapipe: Any) -> None:
        self._datapipe_before_reading_service_adapt = datapipe

    def _run_service_output(self, datapipe: Any) -> None:
        """Have the next ``iter()`` read this pipe, which the service has made already."""
        self.datapipe, self._adapted, self._reset_iter, self._datapipe_iter = datapipe, True, True, None
        self._invalidate()

    def _run_graph(self, datapipe: Any, service_state: bytes | None) -> None:
        """Have the next ``iter()`` give this graph and this state to the service."""
        if self._adapted:
            self.reading_service.finalize()
        self._run_service_output(datapipe)
        self._adapted, self.reading_service_state = False, service_state

    def _is_unplanned(self) -> bool:
        return self.datapipe is not None and not self._adapted

    def _before_any_epoch(self, datapipe: Any, service: Any) -> dict[str, Any]:
        """The attributes of a copy that has yet to give this graph to this service."""
        unused = {"_adapted": False, "_reset_iter": True, "_datapipe_iter": None, "_is_paused": False}
        return {**vars(self), **unused, "datapipe": datapipe, "reading_service": service}

    def _unused_service_state(self) -> bytes | None:
        return None if self._adapted else self.reading_service_state

    def _seeding(self) -> LoaderSeed:
        seed = None if self._seed is None else int(self._seed)
        return LoaderSeed(seed, self._reset_seed, torchdata_compat.generator_state(self._seed_generator))

    def _set_seeding(self, seeding: LoaderSeed) -> None:
        self._seed: int | None = seeding.seed
        self._reset_seed: bool = seeding.seed_is_new
        torchdata_compat.set_generator_state(self._seed_generator, seeding.generator)

    def _read_stock_state(self, state: dict[str, Any]) -> tuple[bytes | None, LoaderSeed]:
        """The service's state and the seeds in a state of torchdata's own loader."""
        own = None, True, pickle.dumps(self._seed_generator)  # torchdata 0.6.1 saves no seed
        seed, seed_is_new, pickled, *_ = state.get("randomness_state", own)
        generator = torchdata_compat.generator_state(pickle.loads(pickled))
        return state[_stock.READING_SERVICE_STATE_KEY_NAME], LoaderSeed(seed, seed_is_new, generator)


def is_stock_state(state: object) -> bool:
    return isinstance(state, dict) and _stock.SERIALIZED_DATAPIPE_KEY_NAME in state


def graph_of_stock_state(state: dict[str, Any]) -> Any:
    return _stock.deserialize_datapipe(state[_stock.SERIALIZED_DATAPIPE_KEY_NAME])


def _dropped(reference: weakref.ref[DataLoader2Base], number: int) -> None:
    """End an epoch that nothing can continue. One that is untouched is picked up by the next ``iter()``."""
    loader = reference()
    if loader is not None and loader.valid_iterator_id == number and loader._reset_iter:
        loader._is_paused = False
        if loader.reading_service is not None and not loader._terminated:
            loader.reading_service.finalize_iteration()


class _Iterator(_stock.DataLoader2Iterator):
    """The caller's iterator, which raises the exceptions that the graph has given as results."""

    def __next__(self) -> Any:
        batch = super().__next__()
        if type(batch) is not Raised:
            return batch
        if self.dataloader.reading_service is not None:
            self.dataloader.reading_service.finalize_iteration()
        raise batch.take()

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer that holds it may be copied. The epoch stays here, so the copy is not valid."""
        return _Iterator, (self.dataloader, -1)
