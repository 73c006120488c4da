"""Torchdata's DataLoader2, with the fixes that a reading service cannot make."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat import dataloader2_compat, torchdata_compat
from torchdata_ext._compat.dataloader2_compat import LoaderSeed
from torchdata_ext._epochs import ranks
from torchdata_ext._graph import planner
from torchdata_ext._integrations import lightning
from torchdata_ext._pipes import graph
from torchdata_ext._report.stats import Stats
from torchdata_ext._state import checkpoint
from torchdata_ext.monitor._findings import Diagnosis
from torchdata_ext.reading_service import MemoryAwareReadingService


class DataLoader2(dataloader2_compat.DataLoader2Base):
    """``torchdata.dataloader2.DataLoader2``, with the same arguments and the same batches.

    It copies the graph's pipes but not their data, takes lambdas, has a ``len()``, releases the epoch when
    a loop is left by ``break``, can be iterated again after an exception, and keeps the graph out of
    ``state_dict()``.

    A pickle or a copy has the graph, the seeds and a state that is loaded and not yet used. It starts an
    epoch of its own, also if this loader is in the middle of one.
    """

    _given_service: Any = None  # one that has never run, for copies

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
        self.reading_service, self._given_service = (copy.deepcopy(reading_service) for _ in range(2))
        if datapipe is not None:
            self._adopt(graph.clone(planner.as_iterable(datapipe)))

    def _adopt(self, datapipe: Any) -> None:
        for adapter in self.datapipe_adapter_fns or ():
            datapipe = torchdata_compat.adapt(adapter, datapipe, graph.pipes)
        self.datapipe = datapipe
        self._set_original_graph(graph.clone(datapipe))
        self._plan()  # it starts nothing, and a graph that cannot run should fail here

    def _plan(self) -> None:
        """A copy does so only when it is used, since its graph may still be incomplete while it is made."""
        service, saved = self.reading_service, self._unused_service_state()
        if isinstance(service, MemoryAwareReadingService) and self._is_unplanned():
            root = self.datapipe
            self._run_service_output(service.restore(root, saved) if saved else service.initialize(root))

    def __getstate__(self) -> dict[str, Any]:
        is_ours = isinstance(self.reading_service, MemoryAwareReadingService)  # its copy has only arguments
        service = copy.deepcopy(
            self.reading_service if is_ours else self._given_service or self.reading_service
        )
        original = self._original_graph()
        return self._before_any_epoch(None if original is None else graph.clone(original), service)

    def __iter__(self) -> Iterator[Any]:
        if (stand_in := self._resumption.before_epoch(self)) is not None:
            return stand_in
        self._invalidate()  # first: the last iterator may be collected while this epoch starts
        return super().__iter__()

    def __len__(self) -> int:
        self._plan()
        try:
            return len(self.datapipe)
        except (NotImplementedError, RecursionError) as error:  # torch's takes four frames for a ``concat``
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

    def _our_services(self) -> list[MemoryAwareReadingService]:
        services = getattr(self.reading_service, "reading_services", [self.reading_service])
        return [service for service in services if isinstance(service, MemoryAwareReadingService)]

    def _take_generators(self) -> None:
        for service in self._our_services():
            service._take_generators()

    def _our_service(self, method: str) -> MemoryAwareReadingService:
        self._plan()
        for service in self._our_services():
            return service
        raise TypeError(
            f"{method}() needs reading_service=MemoryAwareReadingService(), which keeps the counts."
        )

    def explain(self) -> str:
        """Say which stage runs where, and why."""
        return self._our_service("explain").explain()

    def stats(self) -> Stats:
        """Return a frozen record of the workers, what is in flight, and each epoch so far."""
        return self._our_service("stats").stats()

    def diagnose(self) -> Diagnosis:
        """Return what slows the loader or takes its memory, each with its evidence and the change to make."""
        return self._our_service("diagnose").diagnose()

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was handed over, as small, plain data."""
        return self._resumption.saved(self, self._own_state)

    def _own_state(self) -> dict[str, Any]:
        self._plan()
        service: Any = self.reading_service
        saved = self._unused_service_state()
        if saved is None and hasattr(service, "checkpoint"):
            saved = service.checkpoint()
        body = {"service": saved and saved.decode("latin-1"), **self._seeding()._asdict()}
        return checkpoint.encode("DataLoader2", body)

    def load_state_dict(self, state_dict: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Make the next ``iter()`` go on from a state, or from all ranks' states. Its own graph is kept."""
        every: list[bytes] = []
        state_dict = self._resumption.loaded(state_dict)
        if isinstance(state_dict, dict) and dataloader2_compat.is_stock_state(state_dict):
            saved, seeding = self._read_stock_state(state_dict)
            if self.datapipe is None:
                self._adopt(dataloader2_compat.graph_of_stock_state(state_dict))
        else:
            states = checkpoint.decode_all("DataLoader2", state_dict)
            state = states[ranks.own_of(len(states))]
            every = [one["service"].encode("latin-1") for one in states if one["service"]]
            seeding = LoaderSeed(*(state[name] for name in LoaderSeed._fields))
            saved = state["service"] and state["service"].encode("latin-1")
        if self.datapipe is None:
            raise ValueError(
                "This state holds no graph. Build the loader with its graph, then call load_state_dict()."
            )
        service, datapipe = self.reading_service, graph.clone(self._original_graph())
        if saved is not None and not hasattr(service, "restore"):
            raise TypeError(
                f"The state needs the reading service that saved it, not {type(service).__name__}."
            )
        if saved is not None and isinstance(service, MemoryAwareReadingService):
            self._run_service_output(service.restore(datapipe, every or saved))
            self.reading_service_state = service.checkpoint()  # for copies
        else:
            self._run_graph(datapipe, saved)
        self._set_seeding(seeding)

    @classmethod
    def from_state(cls, state: dict[str, Any], reading_service: Any) -> DataLoader2:
        """Make a loader from a state of torchdata's own DataLoader2, which holds its graph."""
        loader = cls(None, reading_service=reading_service)
        loader.load_state_dict(state)
        return loader
