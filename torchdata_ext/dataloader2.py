"""DataLoader2, mended where a reading service cannot reach."""

from __future__ import annotations

import copy
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat import torchdata_compat
from torchdata_ext._epochs import checkpoint
from torchdata_ext._integrations import lightning
from torchdata_ext._plan import graph, planner
from torchdata_ext._stages.branch_runner import ErrorsAsResults, Raised
from torchdata_ext.monitor._diagnosis import Diagnosis

torchdata_compat.require_dataloader2("DataLoader2")

from torchdata.dataloader2 import dataloader2 as _stock  # noqa: E402

from torchdata_ext.reading_service import MemoryAwareReadingService  # noqa: E402


class DataLoader2(_stock.DataLoader2):
    """``torchdata.dataloader2.DataLoader2``, with the same arguments and the same batches.

    It copies the graph's pipes but not their data, takes lambdas, has a ``len()``, releases the epoch when
    a loop is left by ``break``, can be iterated again after an exception, and keeps the graph out of
    ``state_dict()``.
    """

    def __init__(self, datapipe: Any, datapipe_adapter_fn: Any = None, reading_service: Any = None) -> None:
        super().__init__(None, datapipe_adapter_fn, None)
        self._resumption = lightning.Resumption()
        if reading_service is not None and (
            isinstance(reading_service, type) or not hasattr(reading_service, "initialize_iteration")
        ):
            raise TypeError(
                f"reading_service={reading_service!r} is not a reading service. "
                "Pass an instance, such as MemoryAwareReadingService()."
            )
        self.reading_service = copy.deepcopy(reading_service)
        if datapipe is not None:
            self._adopt(graph.clone(planner.as_iterable(datapipe)))

    def _adopt(self, datapipe: Any) -> None:
        for adapter in self.datapipe_adapter_fns or ():
            datapipe = torchdata_compat.adapt(adapter, datapipe, graph.pipes)
        self.datapipe = datapipe
        self._datapipe_before_reading_service_adapt = graph.clone(datapipe)
        if isinstance(self.reading_service, MemoryAwareReadingService):
            # Planning starts nothing, and a graph that cannot run should fail here.
            self.datapipe, self._adapted = self.reading_service.initialize(datapipe), True

    def __iter__(self) -> Iterator[Any]:
        self._invalidate()  # first: the last iterator may be collected while this epoch starts
        self._resumption.before_epoch(self)
        number = super().__iter__().iterator_id
        if not isinstance(
            self._datapipe_iter, ErrorsAsResults
        ):  # torchdata's iterator shuts down at an exception
            self._datapipe_iter: Any = ErrorsAsResults(self._datapipe_iter)
        iterator = _Iterator(self, number)
        weakref.finalize(iterator, _dropped, weakref.ref(self), number).atexit = False  # type: ignore[misc]
        return iterator

    def _invalidate(self) -> None:
        self._is_paused = False
        if self.valid_iterator_id is not None:
            self.valid_iterator_id += 1

    def __len__(self) -> int:
        try:
            return len(self.datapipe)
        except NotImplementedError as error:
            raise TypeError(f"The graph has no length: {error}") from error

    def __bool__(self) -> bool:
        return True

    def shutdown(self) -> None:
        """Stop the workers, also when ending the epoch raises."""
        try:
            super().shutdown()
        except BaseException:
            self.reading_service.finalize()  # type: ignore[union-attr]
            raise

    def diagnose(self) -> Diagnosis:
        """Return the findings of the ``MemoryAwareReadingService``."""
        for service in getattr(self.reading_service, "reading_services", [self.reading_service]):
            if isinstance(service, MemoryAwareReadingService):
                return service.diagnose()
        raise TypeError(
            "diagnose() needs reading_service=MemoryAwareReadingService(), which keeps the counts."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was handed over, as small, plain data."""
        service: Any = self.reading_service
        saved = None if self._adapted else self.reading_service_state
        if saved is None and hasattr(service, "checkpoint"):
            saved = service.checkpoint()
        body = {
            "service": saved and saved.decode("latin-1"),
            "seed": None if self._seed is None else int(self._seed),
            "seed_is_new": self._reset_seed,
            "generator": torchdata_compat.generator_state(self._seed_generator),
        }
        return checkpoint.encode("DataLoader2", body)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next ``iter()`` go on from a state. This loader's own graph is kept."""
        if isinstance(state_dict, dict) and _stock.SERIALIZED_DATAPIPE_KEY_NAME in state_dict:
            saved = state_dict[_stock.READING_SERVICE_STATE_KEY_NAME]
            own = None, True, pickle.dumps(self._seed_generator)  # torchdata 0.6.1 saves no seed
            seed, seed_is_new, pickled, *_ = state_dict.get("randomness_state", own)
            generator = torchdata_compat.generator_state(pickle.loads(pickled))
            if self.datapipe is None:
                self._adopt(_stock.deserialize_datapipe(state_dict[_stock.SERIALIZED_DATAPIPE_KEY_NAME]))
        else:
            state = checkpoint.decode("DataLoader2", state_dict)
            seed, seed_is_new, generator = state["seed"], state["seed_is_new"], state["generator"]
            saved = state["service"] and state["service"].encode("latin-1")
        if self.datapipe is None:
            raise ValueError(
                "This state holds no graph. Build the loader with its graph, then call load_state_dict()."
            )
        self._restore(saved)
        self._seed, self._reset_seed = seed, seed_is_new
        torchdata_compat.set_generator_state(self._seed_generator, generator)

    def _restore(self, saved: bytes | None) -> None:
        service: Any = self.reading_service
        datapipe = graph.clone(self._datapipe_before_reading_service_adapt)
        if saved is not None and not hasattr(service, "restore"):
            raise TypeError(
                f"The state needs the reading service that saved it, not {type(service).__name__}."
            )
        if saved is not None and isinstance(service, MemoryAwareReadingService):
            self.datapipe = service.restore(datapipe, saved)
        else:
            if self._adapted:
                service.finalize()
            self.datapipe, self._adapted, self.reading_service_state = datapipe, False, saved
        self._reset_iter, self._datapipe_iter = True, None
        self._invalidate()

    @classmethod
    def from_state(cls, state: dict[str, Any], reading_service: Any) -> DataLoader2:
        """Make a loader from a state of torchdata's own DataLoader2, which holds its graph."""
        loader = cls(None, reading_service=reading_service)
        loader.load_state_dict(state)
        return loader


def _dropped(reference: weakref.ref[DataLoader2], number: int) -> None:
    """End an epoch that nothing can continue. One that is untouched is picked up by the next ``iter()``."""
    loader = reference()
    if loader is not None and loader.valid_iterator_id == number and loader._reset_iter:
        loader._is_paused = False
        if loader.reading_service is not None and not loader._terminated:
            loader.reading_service.finalize_iteration()


class _Iterator(_stock.DataLoader2Iterator):
    def __next__(self) -> Any:
        batch = super().__next__()
        if type(batch) is not Raised:
            return batch
        try:
            if self.dataloader.reading_service is not None:
                self.dataloader.reading_service.finalize_iteration()
            raise batch.error
        finally:
            del batch  # or the error's traceback would hold the error
