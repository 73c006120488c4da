"""Our loaders against the one that they replace. Each turn makes a new loader and reads it."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

import torchdata_ext
from benchmarks.benchmark import Figures, MedianRise, Rise
from benchmarks.consumer import closing
from benchmarks.turns import median_ratio, take_turns

# Each has the loader that is replaced first.
OF_DATASETS = "torch", "default", "pooled"
OF_GRAPHS = "stock", "service", "pooled service"

_SETTLE_S = 0.03  # for the runner to read the memory at rest
_PAGE = 4096


class Turn(NamedTuple):
    at_rest: float
    epochs: list[tuple[float, float]]  # start, end
    waits_s: list[float]

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.epochs)


@contextmanager
def of_dataset(name: str, dataset: Any, **arguments: Any) -> Iterator[Iterable[Any]]:
    if name in ("torch", "install()"):
        with torchdata_ext.install() if name == "install()" else nullcontext():
            yield torch.utils.data.DataLoader(dataset, **arguments)
    else:
        mode = "pooled" if name == "pooled" else None
        with closing(torchdata_ext.DataLoader(dataset, mode=mode, **arguments)) as loader:
            yield loader


@contextmanager
def of_graph(name: str, pipe: Callable[[], Any], workers: int) -> Iterator[Iterable[Any]]:
    ours = torchdata_ext.DataLoader2  # before torchdata, whose version differences it mends
    from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService

    if name == "stock":
        loader = DataLoader2(pipe(), reading_service=MultiProcessingReadingService(workers))
    else:
        service = torchdata_ext.MemoryAwareReadingService(
            workers, mode="pooled" if "pooled" in name else None
        )
        loader = ours(pipe(), reading_service=service)
    with closing(loader):
        yield loader


def _touch(batch: Any) -> None:
    """Read one byte from every page, as a copy to a GPU would."""
    if isinstance(batch, (dict, list, tuple)):
        for part in batch.values() if isinstance(batch, dict) else batch:
            _touch(part)
    elif isinstance(batch, (torch.Tensor, np.ndarray)) and batch.nbytes > _PAGE:
        np.asarray(batch).reshape(-1).view(np.uint8)[::_PAGE].sum()


def _turn(opened: Callable[[], Any], step_s: float, epochs: int) -> Turn:
    time.sleep(_SETTLE_S)
    turn = Turn(time.monotonic(), [], [])
    with opened() as loader:
        for _ in range(epochs):
            start = ready = time.monotonic()
            for batch in loader:
                turn.waits_s.append(time.monotonic() - ready)
                _touch(batch)
                if step_s:
                    time.sleep(step_s)
                ready = time.monotonic()
            turn.epochs.append((start, time.monotonic()))
    return turn


def race(
    opened: Callable[[str], Any], names: Iterable[str], turns: int, step_s: float = 0.0, epochs: int = 1
) -> Figures:
    """`opened` gives a context with the loader of a name. Ratios are to the first."""
    players = {name: partial(_turn, partial(opened, name), step_s, epochs) for name in names}
    results = take_turns(players, turns, warm_up=turns > 1)
    reference = [turn.seconds for turn in next(iter(results.values()))]
    if len({len(turn.waits_s) for each in results.values() for turn in each}) > 1:
        raise RuntimeError("the loaders gave different numbers of batches")
    figures: Figures = {}
    for name, each in results.items():
        own = {
            "ratio": median_ratio(reference, [turn.seconds for turn in each]),
            "speed": median(len(turn.waits_s) / turn.seconds for turn in each),
            "wait_share": median(sum(turn.waits_s) / turn.seconds for turn in each),
            "wait_p95_ms": 1000 * median(float(np.percentile(turn.waits_s, 95)) for turn in each),
            "peak_mib": MedianRise([Rise(turn.at_rest, turn.epochs) for turn in each]),
            "first_peak_mib": MedianRise([Rise(turn.at_rest, turn.epochs[:1]) for turn in each]),
        }
        figures |= {f"{name}.{figure}": value for figure, value in own.items()}
    return figures
