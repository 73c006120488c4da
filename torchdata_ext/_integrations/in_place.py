"""Runs a ``DataLoader2`` that has no workers on the engine, and leaves its graph as it is.

Its service, if it has one, still shards and seeds the graph, and the program may still reach the pipes
through ``loader.datapipe``. The engine reads the iterator that the loader has made.
"""

import types
from collections.abc import Iterator
from typing import Any

import torch

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.settings import Settings
from torchdata_ext._loader.loader_epochs import LoaderEpochs
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.traits import PipeTraits
from torchdata_ext._plan.inline import InlineRunner
from torchdata_ext._plan.lanes.plan import LanePlan
from torchdata_ext._plan.plan import Plan
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._rng import generators, seeding
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import NO_RECEIPT, Ledger, Receipt
from torchdata_ext._streams.branch import Branch


class _Begun(IterDataPipe, PipeTraits):
    """Shows a graph's objects to the engine. The graph is no input of it, so nothing rewires or resets it."""

    def __init__(self, root: graph.Pipe, batches: Iterator[Any]) -> None:
        self.held = types.SimpleNamespace(root=root, batches=batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def _describe(self) -> str:
        return graph.name(self.held.root)


class _InPlaceRunner(InlineRunner):
    """Nothing resumes or replays its epoch, so a batch needs no digest, no receipt and no ledger."""

    def __init__(self, plan: Any, settings: Settings, deferred: DeferredWarnings) -> None:
        super().__init__(plan, plan.job, settings, deferred, None)
        self._batches, self._rng = plan.job.root.held.batches, generators.PrivateRng()

    def _make(self) -> tuple[Any, Receipt]:
        with self._rng:
            generators.seed_rng(self._start.epoch.rng_seed_of_batch(self._counters.batches, None))
            return next(self._batches), NO_RECEIPT

    def _count(self, receipt: Receipt, is_handed: bool = True) -> None:
        pass


class _InPlacePlan(LanePlan):
    def inline_runner(self, settings: Settings, deferred: DeferredWarnings, _: Accelerator | None) -> Any:
        return _InPlaceRunner(self, settings, deferred)


def prepare(
    epochs: LoaderEpochs, root: graph.Pipe, batches: Iterator[Any], settings: Settings
) -> Engine[Plan]:
    """End the last epoch, and make the engine for the next."""
    devices.require(settings.device)
    if epochs.engine is not None:
        epochs.engine.close()
    # Under the policy of torch's loader, a stream without workers is neither seeded nor sharded.
    stream = Branch(_Begun(root, batches), 1, policy=settings.policy(for_graphs=False), is_borrowed=True)
    plan: Plan = _InPlacePlan(reason="the loader has no workers", workers=0, job=stream, mode="torch")
    epochs.engine = Engine(plan, settings, DeferredWarnings(), epochs.history)
    return epochs.engine


class InPlace(Iterator[Any]):
    """Stands in for the iterator of a graph, whose other attributes it has too."""

    def __init__(self, engine: Engine[Plan], batches: Iterator[Any], number: int) -> None:
        self._engine, self._own = engine, batches
        seeds = (seeding.mix(torch.initial_seed(), number),)  # only for ``rng()``
        engine.begin(Epoch(number, seeds, seeds), Ledger())
        self._batches = engine.batches()

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except BaseException:
            self._batches = self._own  # the graph decides what follows its end or an error
            self._engine.end()
            raise
        return devices.moved(batch, self._engine.settings.device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)
