"""Torch's DataLoader on this package's engine. It needs nothing from torchdata."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any, Literal, TypeVar

import torch.utils.data

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._engine import executors
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.settings import Settings, as_number
from torchdata_ext._epochs.epochs import TrainerProgress
from torchdata_ext._integrations import accelerate, lightning, loader_log, loader_traits, newer
from torchdata_ext._loader import loader_settings, torch_loader
from torchdata_ext._loader.loader_epochs import LoaderEpochs
from torchdata_ext._loader.loader_iterator import LoaderIterator
from torchdata_ext._loader.loader_settings import OPTIONS
from torchdata_ext._pipes import graph
from torchdata_ext._plan.plan import Plan
from torchdata_ext._report.explanation import Explanation
from torchdata_ext._report.stats import Stats
from torchdata_ext._state import checkpoint
from torchdata_ext.monitor._diagnosis import diagnose
from torchdata_ext.monitor._findings import Diagnosis

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co], accelerate.Preparable):
    """``torch.utils.data.DataLoader``, with its batches, in less memory, and with checkpoints.

    Torch's arguments mean what they do there. The others are those of ``MemoryAwareReadingService``, except
    that ``between_epochs`` follows ``persistent_workers`` unless it is given: ``"release"`` with it, and
    without it ``"restart"``, where each epoch's workers see the dataset as it then is.

    By default the batches are torch's, bit for bit. ``mode="pooled"`` declares that a sample depends only on
    its index and its random draws, so that workers can share a batch. ``mode="torch"`` also keeps two faults
    of torch: persistent workers miss ``set_epoch``, and workers share the position in an open file.

    ``num_workers="auto"`` keeps to the fewest workers that feed the consumer. The attribute is then the most
    that there can be.

    An argument that a later torch has added is passed on. A loader that uses one runs on torch's iterator.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        memory_budget: float | str = "auto",
        prefetch_batches: int | Literal["auto"] = "auto",
        between_epochs: Literal["release", "restart", "keep", "prefetch"] | None = None,
        worker_memory_limit: float | str | None = "auto",
        mode: Literal["auto", "pooled", "replicas", "torch"] | None = None,
        max_restarts: int = 3,
        hooks: bool | None = None,
        device: torch.device | str | int | None = None,
        num_shards: int | None = None,
        distributed: bool = False,
        even_ranks: bool = True,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = 100,
        concurrency: int | None = None,
        exact_resume: bool = True,
        executor: Executor | None = None,
        **newer_arguments: Any,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in OPTIONS}
        # Torch says that it adds a shuffle to a pipe that has none, but keeps the pipe without it.
        is_pipe = isinstance(dataset, IterDataPipe)
        self.__lacks_shuffle = bool(shuffle and is_pipe and not graph.shuffles(dataset))
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            as_number(num_workers),
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **newer_arguments,
        )
        newer.note(self, newer_arguments)
        if newer.obstacle(self):
            newer.refuse_options(self, options)
        else:
            self.prefetch_factor = prefetch_factor  # None stays None, also when a trainer rebuilds the loader
        self.in_order = in_order
        self.__keep_options(options)
        self.__epochs, self.__resumption = LoaderEpochs(), lightning.Resumption()
        self.__engine()  # wrong arguments fail here

    def __keep_options(self, given: dict[str, Any]) -> None:
        self.__given = given
        vars(self).update({name: value for name, value in given.items() if not hasattr(self, name)})

    def __options(self) -> dict[str, Any]:
        """The arguments that torch's loader lacks. A subclass may use their names for its own ends."""
        return {name: getattr(self, name) for name in OPTIONS} if type(self) is DataLoader else self.__given

    def __settings_in(self, inherited_mode: str | None) -> Settings:
        if isinstance(self.num_workers, str):  # it was set after the loader was made
            self.num_workers = as_number(self.num_workers)
        settings = loader_settings.checked(self, self.__options(), self.prefetch_factor, inherited_mode)
        if self.__lacks_shuffle and not loader_settings.seeds_as_torch(settings):
            vars(self)["dataset"] = pipes_compat.wrap_pipe(torch_loader.dataset_of(self).shuffle())
            self.__lacks_shuffle = False
        return settings

    def __settings(self) -> Settings:
        return self.__settings_in(self.__epochs.inherited_mode)

    def __before_epoch(self) -> Settings:
        loader_log.note_loader(self, self.__epochs, settings := self.__settings())
        return settings

    def __engine(self) -> Engine[Plan]:
        return self.__epochs.engine or self.__epochs.new_engine(self, self.__settings())

    def check_worker_number_rationality(self) -> None:
        """More workers than CPUs cost little here, and hide slow storage."""

    def _get_iterator(self) -> Any:
        if newer.obstacle(self):
            return super()._get_iterator()
        return LoaderIterator(self, self.__epochs, DataLoader.__before_epoch)

    def __iter__(self) -> Any:
        if newer.obstacle(self):
            return super().__iter__()
        if (stand_in := self.__resumption.before_epoch(self)) is not None:
            return stand_in
        if not self.__settings().keeps_workers:
            self._iterator = None  # its workers were persistent until an attribute changed
            return self._get_iterator()
        iterator: Any = self._iterator
        if iterator is None:
            iterator = self._iterator = self._get_iterator()
        else:
            iterator._reset(self)
        return iterator.handle(self) if isinstance(iterator, LoaderIterator) else iterator

    def __len__(self) -> int:
        return self.__epochs.note_length(super().__len__())

    def explain(self) -> str:
        """Say which stage runs where, and why."""
        if obstacle := newer.obstacle(self):
            return Explanation(f"The loader runs on torch's own iterator. {obstacle}")
        return Explanation((engine := self.__engine()).plan.describe() + engine.describe_limits())

    def stats(self) -> Stats:
        """Return a frozen record of the workers, what is in flight, and each epoch so far."""
        return self.__engine().stats()

    def diagnose(self) -> Diagnosis:
        """Return what slows the loader or takes its memory, each with its evidence and the change to make."""
        return diagnose(self.__epochs.history, loader_traits.of_loader(self, self.__settings(), is_ours=True))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was handed over, as plain data."""
        return self.__resumption.saved(self, lambda: self._state_at(lightning.progress()))

    def load_state_dict(self, state_dict: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Make the next ``iter()`` go on from a state, or from the list of all ranks' states."""
        if obstacle := newer.obstacle(self):
            newer.refuse_state(obstacle, self.__settings().exact_resume)
        else:
            self.__epochs.load(self, self.__settings_in, self.__resumption.loaded(state_dict))

    def shutdown(self) -> None:
        """Stop the workers now, instead of when the loader is collected. A later epoch starts new ones."""
        if self.__epochs.engine is not None:
            self.__epochs.engine.shut_down()

    # ---- for trainers

    def _take_generators(self) -> None:
        self.__epochs.take_generators(self)

    @torch.utils.data.DataLoader.multiprocessing_context.getter  # type: ignore[attr-defined]
    def multiprocessing_context(self) -> Any:
        accelerate.notice_preparing()  # it reads this just before it builds a loader in this one's place
        return super().multiprocessing_context

    def _with_our_options(self, dataset: Any, **arguments: Any) -> Any:
        accelerate.refuse_distributed(self.__options())
        loader: DataLoader[Any] = DataLoader(dataset, **arguments, **self.__options())
        loader.__epochs.inherited_mode = self.__epochs.inherited_mode
        return loader

    def _our_epochs(self) -> LoaderEpochs:
        return self.__epochs

    def _state_at(self, progress: TrainerProgress) -> dict[str, Any]:
        if newer.obstacle(self):  # a trainer must still be able to save its model
            return checkpoint.encode("DataLoader on torch's iterator", {})
        return self.__epochs.save(self, self.__settings(), progress)

    # ---- copies

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_DataLoader__epochs": copy.copy(self.__epochs), "_iterator": None}
        return executors.by_reference({**state, "_DataLoader__given": executors.by_reference(self.__given)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(executors.resolved(state))
        if isinstance(own.get("_epochs"), LoaderEpochs):  # format version 1
            self.__epochs, self.__resumption = own.pop("_epochs"), own.pop("_resumption")
            self.__given = {name: own[name] for name in OPTIONS if name in own}
        own.setdefault("_DataLoader__lacks_shuffle", False)
        self.__keep_options({**OPTIONS, **executors.resolved(self.__given)})  # an older pickle has fewer
