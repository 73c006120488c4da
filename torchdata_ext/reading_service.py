"""The reading service: arguments and lifecycle."""

from __future__ import annotations

import json
import pickle
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal

import cloudpickle
import torch

from torchdata_ext._compat import torchdata_compat
from torchdata_ext._engine import executors, settings
from torchdata_ext._graph.graph_epochs import GraphEpochs
from torchdata_ext._graph.planner import STOCK_PREFETCH
from torchdata_ext._graph.seed_chain import SeedChain
from torchdata_ext._integrations import lightning, loader_log, loader_traits
from torchdata_ext._report.explanation import Explanation
from torchdata_ext._report.stats import Stats
from torchdata_ext._state import checkpoint
from torchdata_ext._state.checkpoint import Fields, GraphCheckpoint
from torchdata_ext.monitor._diagnosis import diagnose
from torchdata_ext.monitor._findings import Diagnosis

torchdata_compat.require_dataloader2("MemoryAwareReadingService")

from torchdata.dataloader2 import CheckpointableReadingServiceInterface  # noqa: E402

_KIND = "MemoryAwareReadingService"
_PREFETCH_COUNTS = ("worker_prefetch_cnt", "main_prefetch_cnt")
_ARGUMENTS = (*settings.NAMES, *_PREFETCH_COUNTS)  # each becomes an attribute
_FUNCTIONS = ("worker_init_fn", "worker_reset_fn")


class MemoryAwareReadingService(CheckpointableReadingServiceInterface):
    """Loads a graph in worker processes, under one memory limit, and releases memory between epochs.

    A ``DataLoader2`` runs a copy of the service: call ``explain()`` and ``stats()`` on
    ``loader.reading_service``.

    Args:
        num_workers: Worker processes. By default, this rank's share of the CPUs. 0 loads in this process.
            ``"auto"`` keeps to the fewest that feed the consumer.
        multiprocessing_context: ``"fork"``, ``"spawn"``, ``"forkserver"``, or None for Python's default.
        worker_prefetch_cnt: With ``main_prefetch_cnt``, sets ``prefetch_batches`` to what
            ``MultiProcessingReadingService`` would hold.
        main_prefetch_cnt: See ``worker_prefetch_cnt``.
        worker_init_fn: ``fn(pipe, worker_info) -> pipe``, called once in each worker. With this or
            ``worker_reset_fn``, each worker runs a shard of the graph.
        worker_reset_fn: ``fn(pipe, worker_info, seed_generator) -> pipe``, called in each worker at the start
            of each epoch.
        memory_budget: The most bytes of batches that are loading or waiting: a number, ``"512MiB"``,
            ``"10%"``, or ``"auto"`` for a quarter of this rank's free memory at each epoch's start.
        prefetch_batches: The most batches that are loading or waiting, for all workers together.
        between_epochs: ``"release"`` frees buffers and heaps, ``"restart"`` ends the workers,
            ``"keep"`` keeps everything, and ``"prefetch"`` also loads the next epoch's first batches.
        worker_memory_limit: The growth at which a worker is replaced, or None for no limit.
        mode: By default one worker loads each batch, and your generators are left alone. ``"pooled"``
            declares that a sample depends only on its index and its random draws, so that workers can share
            a batch. ``"auto"`` pools where it can, ``"replicas"`` gives each worker a shard of the graph, and
            ``"torch"`` gives the batches of ``MultiProcessingReadingService`` bit for bit.
        pin_memory: Hand batches over in pinned memory.
        timeout: Seconds to wait for a batch before raising ``WorkerError``.
        max_restarts: Worker deaths to survive in one epoch.
        distributed: Share one seed among the ranks of ``torch.distributed``, and give each its shard.
        even_ranks: With ``distributed``, drop batches so that all ranks end an epoch on the same step.
        hooks: With True, call ``set_epoch`` and ``release`` on pipes, datasets and transforms.
        device: Hand batches over on this device. To a CUDA device they are copied one step ahead.
        num_shards: Run this many copies of the graph on any number of workers and ranks, so that the batches
            depend on neither.
        on_error: ``"skip"`` leaves out a sample whose look-up or map raises, and ``"replace"`` loads another.
        max_errors: The most samples that may fail in one epoch, or None for no limit.
        concurrency: Samples that each worker loads at once: on threads, or on an event loop for an
            ``async def`` look-up or map.
        exact_resume: With False, go on with a warning where a resume or a worker's replacement could lose or
            repeat items.
        executor: Load each batch in a call to this ``concurrent.futures.Executor``, such as Dask's, and start
            no workers. ``num_workers`` is then the number of calls in flight.

    ``concurrency``, an ``async def``, ``executor``, ``num_workers="auto"``, ``num_shards`` and
    ``between_epochs="prefetch"`` each select ``mode="auto"``, unless a mode is given.
    """

    _epochs: GraphEpochs | None = None
    _seeds: SeedChain | None = None
    # DataLoader2.__del__ may call in after Python has emptied the modules, when no global name can be used.
    _exiting = staticmethod(sys.is_finalizing)

    def __init__(
        self,
        num_workers: int | Literal["auto"] | None = None,
        multiprocessing_context: Any = None,
        worker_prefetch_cnt: int | None = None,
        main_prefetch_cnt: int | None = None,
        worker_init_fn: Callable[..., Any] | None = None,
        worker_reset_fn: Callable[..., Any] | None = None,
        *,
        memory_budget: float | str = "auto",
        prefetch_batches: int | Literal["auto"] = "auto",
        between_epochs: Literal["release", "restart", "keep", "prefetch"] = "release",
        worker_memory_limit: float | str | None = "auto",
        mode: Literal["auto", "pooled", "replicas", "torch"] | None = None,
        pin_memory: bool = False,
        timeout: float | None = None,
        max_restarts: int = 3,
        distributed: bool = False,
        even_ranks: bool = True,
        hooks: bool | None = None,
        device: torch.device | str | int | None = None,
        num_shards: int | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = 100,
        concurrency: int | None = None,
        exact_resume: bool = True,
        executor: Executor | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name in _ARGUMENTS})
        checked = self._settings()
        self.num_workers = "auto" if checked.auto_workers else checked.num_workers
        self.multiprocessing_context = checked.multiprocessing_context

    def _settings(self) -> settings.Settings:
        checked = settings.Settings(**{name: getattr(self, name) for name in settings.NAMES})
        counts = {name: getattr(self, name) for name in _PREFETCH_COUNTS}
        if any(value is not None for value in counts.values()):
            if checked.fixed_prefetch() is not None:
                raise ValueError(
                    f"prefetch_batches={checked.prefetch_batches!r} conflicts with worker_prefetch_cnt and "
                    "main_prefetch_cnt, which set the same limit. Give prefetch_batches alone."
                )
            each, main = (STOCK_PREFETCH if n is None else settings.count(n, k, 0) for k, n in counts.items())
            checked.prefetch_batches = max(1, max(1, each) * checked.num_workers + main)
            checked.prefetch_each = max(1, each)
        return checked

    # ---- ReadingServiceInterface

    def initialize(self, datapipe: Any) -> Any:
        """Plan the graph, and return the pipe that gives its batches. No process starts yet."""
        self.finalize()
        self._epochs = GraphEpochs(datapipe, self._settings(), self._seed_chain())
        return self._epochs.output()

    def initialize_iteration(
        self, seed_generator: Any, iter_reset_fn: Callable[[Any], Any] | None = None
    ) -> None:
        """End the last epoch if it was left early, and start the next."""
        if self._epochs is None:
            raise RuntimeError("initialize_iteration() was called before initialize(datapipe).")
        self._epochs.update(self._settings())
        loader_log.note_service(self._epochs)
        self._epochs.start(seed_generator, iter_reset_fn and cloudpickle.dumps(iter_reset_fn))

    def finalize_iteration(self) -> None:
        """End the epoch, and return once its buffers and heap are released."""
        if self._epochs and not self._exiting() and not torchdata_compat.called_by_stale_iterator():
            self._epochs.end()

    def finalize(self) -> None:
        """Stop every process and thread. Batches that were handed over stay valid."""
        if self._epochs is not None and not self._exiting():
            self._epochs.close()

    def _seed_chain(self) -> SeedChain:
        self._seeds = self._seeds or SeedChain()
        return self._seeds

    def _take_generators(self) -> None:
        self._seed_chain().watch_anew()

    def checkpoint(self) -> bytes:
        """Return the place after the last batch that was handed over, as JSON."""
        if self._epochs is None:
            state: Fields = {"graph": None, "seeds": self._seed_chain().saved()}
        else:
            state = self._epochs.save(lightning.progress())
        return json.dumps(checkpoint.encode(_KIND, state)).encode()

    def restore(self, datapipe: Any, serialized_state: bytes | list[bytes]) -> Any:
        """As ``initialize``, but go on from a ``checkpoint``, or from the list of all ranks' checkpoints.

        A state that is refused changes nothing.
        """
        states = checkpoint.decode_all(_KIND, serialized_state)
        seeds = SeedChain(states[0]["seeds"])
        # A state has no graph if the loader had not yet shown the service one.
        every = [checkpoint.from_fields(GraphCheckpoint, one) for one in states if one["graph"]]
        epochs = GraphEpochs(datapipe, self._settings(), seeds, every[0].mode if every else None)
        if every:
            epochs.load(every)
        self.finalize()
        self._epochs, self._seeds = epochs, seeds
        return epochs.output()

    # For the iterator's ``limit`` and ``resume``. Workers need no pause, since the prefetch depth stops them.

    def _pause(self, pause_fn: Any = None) -> Any:
        if self._epochs is not None:
            self._epochs.each_caller_pipe("pause", sources_first=False)
        return pause_fn

    def _resume(self, resume_fn: Any = None) -> Any:
        if self._epochs is not None:
            self._epochs.each_caller_pipe("resume", sources_first=True)
        return resume_fn

    def _limit(self, num_batches: int | None, limit_fn: Any = None) -> Any:
        return limit_fn

    # ---- reports

    def explain(self) -> str:
        """Say which stage runs where, and why."""
        if self._epochs is None:
            return (
                "No plan yet. A loader runs a copy of its service: call loader.reading_service.explain(), "
                "and with torchdata's own DataLoader2 call iter(loader) first."
            )
        return Explanation(self._epochs.explain())

    def stats(self) -> Stats:
        """Return a frozen record of the workers, what is in flight, and each epoch so far."""
        return Stats() if self._epochs is None else self._epochs.engine.stats()

    def diagnose(self) -> Diagnosis:
        """Return what slows the loader or takes its memory, each with its evidence and the change to make."""
        if self._epochs is None:
            return diagnose((), loader_traits.LoaderTraits())
        engine = self._epochs.engine
        return diagnose(self._epochs.history, loader_traits.of_service(engine.plan, engine.settings))

    # ---- copies: the arguments alone

    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_epochs", "_seeds")}

    def __deepcopy__(self, memo: dict[int, Any]) -> MemoryAwareReadingService:
        twin = object.__new__(type(self))
        twin.__dict__.update(self._arguments())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = executors.by_reference(self._arguments())
        functions = [state.pop(name) for name in _FUNCTIONS]
        try:
            return {**state, "_functions": pickle.dumps(functions)}
        except (pickle.PicklingError, AttributeError):  # a lambda or a local function
            return {**state, "_functions": cloudpickle.dumps(functions)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An older pickle lacks some arguments, and format version 2 keeps some under other names.
        older = {"device": state.pop("_device", None), **state.pop("_options", {})}
        self.__dict__.update({name: getattr(settings.Settings, name) for name in settings.NAMES}, **older)
        self.__dict__.update(executors.resolved(state))
        self.__dict__.update(zip(_FUNCTIONS, pickle.loads(self.__dict__.pop("_functions")), strict=True))
