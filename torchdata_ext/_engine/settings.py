"""The user's arguments, checked."""

import dataclasses
import multiprocessing
import numbers
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import torch

from torchdata_ext._engine import executors
from torchdata_ext._rng.policy import OF_GRAPHS, OF_LOADERS, SEEDS_ALL, Policy
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import parse_size

MODES = [None, "auto", "pooled", "replicas", "torch"]
_START_METHODS = [None, *multiprocessing.get_all_start_methods()]
# Each of these takes memory or time before the first batch. docs/api.md lists them.
MOST = {"num_workers": 4096, "concurrency": 65_536, "num_shards": 65_536, "prefetch_batches": 1 << 20}
MOST |= dict.fromkeys(("prefetch_factor", "worker_prefetch_cnt", "main_prefetch_cnt"), 65_536)
_MOST_AUTO_WORKERS = 32  # unless there are more CPUs
_AUTO_BUDGET_SHARE = 0.25
_AUTO_GROWTH_SHARE = 0.5
_LEAST_AUTO_GROWTH_BYTES = 512 << 20


def count(value: object, name: str, least: int, otherwise: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} is not valid. Give a whole number of {least} or more{otherwise}.")
    if name in MOST and int(value) > MOST[name]:
        raise ValueError(f"{name}={value!r} is too many. Give at most {MOST[name]}.")
    return int(value)


def choice(value: object, name: str, allowed: Sequence[object]) -> None:
    if not any(type(value) is type(option) and value == option for option in allowed):
        raise ValueError(f"{name}={value!r} is not valid. Choose from {', '.join(map(repr, allowed))}.")


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


class AutoWorkers(int):
    """``num_workers="auto"`` as the number that code written for torch expects: the most that there can be.

    Libraries that rebuild a loader from its attributes pass this on, so the new loader is automatic too.
    """

    def __new__(cls) -> "AutoWorkers":
        return super().__new__(cls, max(_MOST_AUTO_WORKERS, resources.cpu_share()))

    def __reduce__(self) -> tuple[Any, ...]:
        return AutoWorkers, ()


def as_number(num_workers: Any) -> Any:
    """Turn ``"auto"`` into its number, and refuse any other text more clearly than torch would."""
    if isinstance(num_workers, str):
        return AutoWorkers() if _is_auto(num_workers) else count(num_workers, "num_workers", 0, ", or 'auto'")
    return num_workers


@dataclasses.dataclass
class Settings:
    """A loader's arguments, checked when it is made. Each engine has one."""

    num_workers: int = 0
    multiprocessing_context: str | None = None  # a context that is given becomes its name
    worker_init_fn: Callable[..., Any] | None = None
    worker_reset_fn: Callable[..., Any] | None = None
    memory_budget: float | str = "auto"
    prefetch_batches: int | str = "auto"
    between_epochs: str = "release"
    worker_memory_limit: float | str | None = "auto"
    mode: str | None = None
    pin_memory: bool = False
    timeout: float | None = None
    max_restarts: int = 3
    distributed: bool = False
    even_ranks: bool = True
    hooks: bool | None = None
    device: Any = None  # a name that is given becomes a ``torch.device``
    num_shards: int | None = None
    on_error: str = "raise"
    max_errors: int | None = 100
    concurrency: int | None = None
    exact_resume: bool = True
    executor: Executor | None = None
    mode_because: str | None = dataclasses.field(init=False, default=None)  # unless it was passed

    auto_workers: bool = dataclasses.field(init=False)  # then ``num_workers`` is the most that there can be
    prefetch_each: int = dataclasses.field(init=False, default=0)  # of ``prefetch_batches``, for each worker

    def __post_init__(self) -> None:
        if self.num_workers is None:
            self.num_workers = resources.cpu_share()
        workers = as_number(self.num_workers)
        self.auto_workers = isinstance(workers, AutoWorkers)
        self.num_workers = count(workers, "num_workers", 0, ", 'auto', or None for one on each CPU")
        if isinstance(self.multiprocessing_context, multiprocessing.context.BaseContext):
            self.multiprocessing_context = self.multiprocessing_context.get_start_method()
        choice(self.multiprocessing_context, "multiprocessing_context", _START_METHODS)
        for name in ("worker_init_fn", "worker_reset_fn"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name}={getattr(self, name)!r} is not callable. Give a function, or None.")
        self.budget_bytes(0)
        self.growth_limit_bytes(0, caches=False, workers=1)
        if not _is_auto(self.prefetch_batches):
            count(self.prefetch_batches, "prefetch_batches", 1, ", or 'auto'")
        choice(self.between_epochs, "between_epochs", ["release", "restart", "keep", "prefetch"])
        choice(self.mode, "mode", MODES)
        choice(self.hooks, "hooks", [None, False, True])
        for name in ("pin_memory", "distributed", "even_ranks", "exact_resume"):
            choice(getattr(self, name), name, [False, True])
        seconds: Any = self.timeout
        is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and float(seconds) > 0):
            raise ValueError(
                f"timeout={seconds!r} is not valid. Give seconds above 0, or None to wait for ever."
            )
        self.timeout = None if seconds is None else float(seconds)
        count(self.max_restarts, "max_restarts", 0)
        choice(self.on_error, "on_error", ["raise", "skip", "replace"])
        if self.max_errors is not None:
            self.max_errors = count(self.max_errors, "max_errors", 0, ", or None for no limit")
        if self.concurrency is not None:
            self.concurrency = count(self.concurrency, "concurrency", 1, ", or None to load without threads")
        if self.num_shards is not None:
            self.num_shards = count(self.num_shards, "num_shards", 1, ", or None for one in each worker")
            if self.mode in ("pooled", "torch"):
                raise ValueError(
                    f"num_shards conflicts with mode={self.mode!r}, which runs no shards. Give one of them."
                )
        try:
            self.device = None if self.device is None else torch.device(self.device)
        except (RuntimeError, TypeError):
            raise ValueError(
                f"device={self.device!r} is not valid. Give a torch.device, a name such as 'cuda:0', or None."
            ) from None
        if self.executor is not None:
            self._check_executor()
        declaring = {
            f"concurrency={self.concurrency}": self.concurrency is not None,
            "num_workers='auto'": self.auto_workers,
            f"num_shards={self.num_shards}": self.num_shards is not None,
            "between_epochs='prefetch'": self.between_epochs == "prefetch",
        }
        for argument in (argument for argument, is_given in declaring.items() if is_given):
            self.select_auto(argument)
            if self.mode == "torch":
                raise ValueError(
                    f"{argument} conflicts with mode='torch', whose samples draw from each worker's "
                    "generators one after another. Leave mode out, which then selects mode='auto'."
                )
        if self.mode == "torch" and self.on_error != "raise":
            raise ValueError(
                f"on_error={self.on_error!r} conflicts with mode='torch', which gives torch's batches and "
                "errors. Pass mode=None."
            )

    def _check_executor(self) -> None:
        executors.check(self.executor)
        calls = "Give the number of calls to keep in flight"
        conflicts = {
            f"mode={self.mode!r}": self.mode in ("torch", "replicas") and "Leave mode out",
            "num_workers=0": not self.num_workers and calls,
            "num_workers='auto'": self.auto_workers and calls,
            "num_shards": self.num_shards and "It is for streams, which an executor cannot run",
            "worker_memory_limit": self.limits_growth and "Let the executor limit its own processes",
            "between_epochs='prefetch'": self.between_epochs == "prefetch" and "Leave between_epochs out",
        }
        for argument, fix in conflicts.items():
            if fix:
                raise ValueError(f"{executors.name_of(self.executor)} conflicts with {argument}. {fix}.")
        self.select_auto("executor")

    def select_auto(self, cause: str) -> None:
        """For something that cannot work without that mode, unless the user has chosen one."""
        if self.mode is None:
            self.mode = "auto"
            self.mode_because = (
                f"{cause} selects mode='auto', which declares that a sample depends only on its index and "
                "its random draws."
            )

    def inherit(self, mode: str | None) -> None:
        """Take the mode of a checkpoint, unless one was passed, or another argument needs ours."""
        if mode is not None and (self.mode is None or (self.mode_because and mode != "torch")):
            self.mode, self.mode_because = mode, f"The state that was loaded selects mode={mode!r}."

    @property
    def is_declared(self) -> bool:
        """Whether the user has said that a sample depends only on its index and its random draws."""
        return self.mode in ("auto", "pooled")

    @property
    def passed_mode(self) -> str | None:
        return None if self.mode_because else self.mode

    def policy(self, for_graphs: bool) -> Policy:
        """``for_graphs`` is for the service, which replaces torchdata's own and not torch's DataLoader."""
        of_mode = (OF_GRAPHS if for_graphs else OF_LOADERS).get(self.mode, SEEDS_ALL)
        return of_mode._replace(hooks=self.hooks, exact_resume=self.exact_resume)

    @property
    def keeps_workers(self) -> bool:
        return bool(self.num_workers) and self.between_epochs != "restart"

    def fixed_prefetch(self, workers: int | None = None) -> int | None:
        """``workers`` is the present count, where that changes."""
        if _is_auto(self.prefetch_batches):
            return None
        absent = self.num_workers - workers if workers and self.auto_workers else 0
        return max(1, int(self.prefetch_batches) - absent * self.prefetch_each)

    def budget_bytes(self, free: float) -> int:
        """The budget for an epoch that starts with this much of ``free_memory``."""
        if _is_auto(self.memory_budget):
            return max(1, int(free * _AUTO_BUDGET_SHARE))
        return parse_size(self.memory_budget, "memory_budget")

    @property
    def limits_budget(self) -> bool:
        """Whether a ``memory_budget`` was passed."""
        return not _is_auto(self.memory_budget)

    @property
    def limits_growth(self) -> bool:
        """Whether a ``worker_memory_limit`` was passed."""
        return not (self.worker_memory_limit is None or _is_auto(self.worker_memory_limit))

    def growth_limit_bytes(self, free: float, caches: bool, workers: int) -> int | None:
        """By how much a worker may grow. A graph that keeps memory on purpose has no automatic limit."""
        if not _is_auto(self.worker_memory_limit):
            limit = self.worker_memory_limit
            return None if limit is None else parse_size(limit, "worker_memory_limit")
        if caches or self.between_epochs == "keep":
            return None
        share = free * _AUTO_GROWTH_SHARE / max(1, workers)
        return max(_LEAST_AUTO_GROWTH_BYTES, int(share))


def free_memory() -> float:
    """This rank's share of the memory that is free now."""
    return resources.memory().available / resources.local_ranks()


NAMES = [field.name for field in dataclasses.fields(Settings) if field.init]
