"""All that the engine knows of what it runs. ``_plan`` has the two kinds of plan."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.order import Order, QueuedOrder
from torchdata_ext._engine.settings import Settings
from torchdata_ext._objects.places import Named
from torchdata_ext._pipes.user_streams import UserStreams
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Counters
from torchdata_ext._rng.policy import Policy
from torchdata_ext._state.cursor import OnReplay
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger


class Part(Protocol):
    """Some of the user's code, which one process runs."""

    policy: Policy
    followed: list[tuple[int, Any]]  # for ``set_epoch_updates``

    def roots(self) -> list[Any]:
        """The user's objects, from which a ``UserObjectScan`` finds the rest."""


def places_of(part: Part) -> list[Named]:
    """The same with names. A DataLoader's dataset has the one by which ``worker_init_fn`` can reach it."""
    setup = getattr(part, "setup", None)
    dataset = [Named("the dataset", setup.dataset, "dataset")] if setup else []
    return dataset + [Named("the dataset", root) for root in part.roots()]


class Job(NamedTuple):
    """What one process is given to run."""

    part: Part
    handler: Callable[..., Any]  # makes the ``TaskHandler`` there, of a ``Host``, the part and a ``Setup``
    streams: UserStreams
    is_head: bool = False
    loader: int = 1


class EpochStart(NamedTuple):
    """What an epoch is run with. The consumer makes it, and it stands for that epoch from then on."""

    epoch: Epoch
    counters: Counters
    ledger: Ledger  # it also says what an earlier run has delivered
    sampler: QueuedOrder | None = None
    on_replay: OnReplay = lambda _: None  # for streams in the calling process


class GuessCheck(NamedTuple):
    """What a plan says of starting its next epoch before the caller asks for it."""

    obstacle: str | None
    data_is_unchanged: Callable[[], bool]  # since this was made


@dataclasses.dataclass(kw_only=True)
class PlanInterface(abc.ABC):
    """Facts that the engine acts on, and the makers of all that differs between plans."""

    workers: int
    mode: str  # as ``stats()`` and ``explain()`` name it
    warnings: list[str] = dataclasses.field(default_factory=list)
    loader: int = 1  # the number of the one that runs it, which its engine sets
    remote_calls: int = 0  # that an executor has in flight, in the place of workers
    in_order: bool = True
    survives_errors: bool = False  # a batch's exception does not end the epoch
    interchangeable: bool = False  # any worker can do any other's work
    num_shards: int | None = None
    is_resized: bool = False  # the count changes as it runs, and ``workers`` is the most
    caches: bool = False  # the graph holds memory on purpose
    renews_workers: bool = False  # a worker that keeps growing is replaced between epochs, unasked
    most_ahead: int | None = None  # batches, as the loader that this one replaces would read ahead
    loads_on_by: int = 0  # as under torch, each worker that stays loads so many batches after a ``break``
    overlap: list[str] = dataclasses.field(default_factory=list)  # sentences on what ``concurrency`` reaches

    @property
    @abc.abstractmethod
    def parts(self) -> Sequence[Part]: ...

    @property
    def policy(self) -> Policy:
        return self.parts[-1].policy

    @property
    @abc.abstractmethod
    def is_fed(self) -> bool:
        """Whether one order gives the items of every batch. If not, each worker has items of its own."""

    @property
    def shards(self) -> range:
        """The copies of a stream that this rank runs. Worker n has every nth, and by default only its own."""
        return range(max(1, self.workers))

    @property
    @abc.abstractmethod
    def batches_for_all_workers(self) -> int:
        """How many batches must be in flight for every worker to have work."""

    @property
    @abc.abstractmethod
    def overlaps_samples(self) -> bool:
        """Whether a process loads the samples of several batches at once, within the budget."""

    @abc.abstractmethod
    def worker_job(self) -> Job: ...

    @abc.abstractmethod
    def head_job(self) -> Job | None:
        """That of a process which runs once and feeds the workers, if there is one."""

    @abc.abstractmethod
    def local_order(self) -> Order | None:
        """An order that the scheduler's thread can read by itself, if there is one."""

    @abc.abstractmethod
    def measurements(self, earlier: object, settings: Settings) -> Any:
        """Whatever the schedulers of some new workers share. ``earlier`` is that of the last workers."""

    @abc.abstractmethod
    def scheduler(self, context: Any, order: Order | None, logs: Any, measurements: Any) -> Any:
        """One epoch's ``Scheduler``, for a ``SchedulerContext`` and each worker's ``WorkerLog``."""

    @abc.abstractmethod
    def inline_runner(
        self, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> Any:
        """The ``Runner`` for no workers."""

    @abc.abstractmethod
    def check_for_guess(self) -> GuessCheck: ...
