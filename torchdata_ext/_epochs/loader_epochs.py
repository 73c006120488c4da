"""The epochs of a torch-style DataLoader: their seeds, their engines, and where they stand."""

from __future__ import annotations

import contextlib
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from torchdata_ext._engine.engine import Engine
from torchdata_ext._engine.notices import Notices
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Tally
from torchdata_ext._epochs import checkpoint, ranks
from torchdata_ext._epochs.sampler_draws import SamplerDraws
from torchdata_ext._epochs.sampling import Reach, Sampling
from torchdata_ext._plan import seeding, torch_loader
from torchdata_ext._plan.sharding import Rank

_READ_AHEAD = 16  # batches for each worker. With 32, tiny samples load 10% faster, but peak above torch


class Pass:
    """One epoch, under way."""

    def __init__(self, engine: Engine, sampling: Sampling | None, skip: int, loader: DataLoader) -> None:
        self.engine, self.sampling, self.ended = engine, sampling, False
        self.facts: dict[str, Any] = {}  # for a checkpoint
        self._batches, self._tally, self._skip = engine.batches(), engine.tallies[-1], skip
        self._collate = loader.collate_fn

    @property
    def done(self) -> int:
        return self.sampling.done if self.sampling else self._skip + self._tally.batches

    def next(self) -> Any:
        sampling = self.sampling
        if sampling is None:
            return next(self._batches)
        sampling.read_ahead(coming=1)
        if sampling.next_is_empty():
            sampling.note_taken(sampling.done)
            sampling.supply.wake()
            return self._collate([])
        batch = next(self._batches)
        sampling.note_taken(self._tally.latest)
        return batch

    def stop(self, keep_workers: bool) -> None:
        if not keep_workers:
            self.engine.close()
        elif self.engine.tallies[-1] is self._tally:
            self.engine.end()


class LoaderEpochs:
    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.pending: dict[str, Any] | None = None  # a state that the next epoch starts from
        self.tallies: list[Tally] = []
        self._notices = Notices()
        self._pass: Pass | None = None
        self._draws: SamplerDraws | None = None
        self._seed: int | None = None
        self._number = -1  # of the latest epoch
        self._dataset_epoch: int | None = None  # as last seen

    def _sampler_draws(self, loader: DataLoader) -> SamplerDraws:
        self._draws = self._draws or SamplerDraws(loader.generator, loader.sampler, loader.batch_sampler)
        return self._draws

    def new_engine(self, loader: DataLoader, settings: Settings) -> Engine:
        plan = torch_loader.make_plan(loader, settings.mode, self._seed or 0, ranks.current() or Rank())
        engine = Engine(plan, settings, self._notices)
        engine.tallies = self.tallies
        return engine

    def start(self, loader: DataLoader, settings: Settings, keep_workers: bool) -> Pass:
        state, draws, rank = self.pending, self._sampler_draws(loader), ranks.current() or Rank()
        position, dataset = state and state["position"], torch_loader.dataset_of(loader)
        if position and position["ranks"] != rank.total:
            problem = checkpoint.other_count("world size", position["ranks"], rank.total)
            raise ValueError(f"{problem} Resume with the saved one, or from the end of an epoch.")
        if state is not None:
            self._seed, self._number = state["seed"], state["epoch"] - 1
            draws.load(state["random"], bool(position))
            if position and position["sampler_epoch"] is not None and _with_epoch(loader) is not None:
                _with_epoch(loader).set_epoch(position["sampler_epoch"])
        elif _epoch_of(dataset) not in (None, -1, self._dataset_epoch):  # the caller has set it
            self._number = _epoch_of(dataset) - 1
        self._number += 1
        draws.before_epoch(resumed=state is not None)
        facts = {"seed": self._seed, "rank": rank.number, "ranks": rank.total}
        sampling = self._sample(loader, settings, position, rank)
        if self.engine is None or not keep_workers:
            self.engine = self.new_engine(loader, settings)
        skip = position["batches"] if position else 0
        self.engine.begin(self._epoch(dataset, rank), skip, sampling and sampling.supply)  # type: ignore[arg-type]
        if sampling is not None:  # only now, or forked workers would inherit the sampler's list of indices
            sampling.read_ahead(coming=0 if settings.num_workers else 1)
            sampling.supply.wake()
        draws.after_first_read()
        self._pass, self.pending = Pass(self.engine, sampling, skip, loader), None
        self._pass.facts = {**facts, "sampler_epoch": _epoch_of(_with_epoch(loader))}
        self._dataset_epoch = _epoch_of(dataset)
        return self._pass

    def _sample(self, loader: DataLoader, settings: Settings, position: Any, rank: Rank) -> Sampling | None:
        """Use the sampler and the generator in the order in which torch does."""
        workers, draws, sampling = settings.num_workers, self._sampler_draws(loader), None
        if not isinstance(loader.dataset, IterableDataset):
            torchs = max(1, loader.prefetch_factor or 2) * workers
            reach = Reach(max(torchs, settings.fixed_window() or _READ_AHEAD * workers), torchs)
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            whole = torch_loader.fetches_whole_batches(loader)
            sampling = Sampling(sampler, whole, bool(workers), reach, draws)
            if self._seed is None or not workers:
                sampling.open()
        if self._seed is None or not workers:
            with draws:
                drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
            self._seed = int(drawn) if self._seed is None else self._seed  # no state could tell later draws
        if sampling is None:
            return None
        if workers:
            sampling.open()
        if position:
            sampling.pass_over(position["batches"], position["also"])
            sampling.read_ahead(coming=0 if workers else 1)
        if position and position["rank"] == rank.number and position["first"] != sampling.first:
            raise ValueError(
                "The sampler gives other indices than when the state was saved. Make its order depend only "
                "on random generators and set_epoch(), or resume from the end of an epoch."
            )
        return sampling

    def _epoch(self, dataset: Any, rank: Rank) -> seeding.Epoch:
        seed = seeding.mix(self._seed or 0, self._number)
        if isinstance(dataset, IterDataPipe) and rank.total > 1:  # torch shards a pipe by rank
            with contextlib.closing(ranks.Ranks()) as group:
                seed = group.gather(seed)[0]
        return seeding.Epoch(self._number, (seed,), (seed,)).on_rank(rank.number)

    def save(self, loader: DataLoader, epoch_is_over: bool, unused: int) -> dict[str, Any]:
        if self.pending is not None:
            return checkpoint.seal("DataLoader", self.pending)
        current = None if epoch_is_over or self._pass is None or self._pass.ended else self._pass
        body = {
            "dataset": _signature(loader),
            "workers": loader.num_workers,
            "seed": self._seed,
            "epoch": self._number + (current is None),
            "random": self._sampler_draws(loader).save(current is not None),
            "position": None,
        }
        if current is not None:
            facts, sampling = dict(current.facts), current.sampling
            body["seed"] = facts.pop("seed")
            also, first = (sorted(sampling.also_done), sampling.first) if sampling else ([], None)
            done = max(0, current.done - (unused if current.engine.plan.in_order else 0))
            body["position"] = {**facts, "batches": done, "also": also, "first": first}
        return checkpoint.seal("DataLoader", body)

    def load(self, loader: DataLoader, saved: Any) -> None:
        state = checkpoint.unseal("DataLoader", saved)
        checkpoint.require_same("loader", state["dataset"], _signature(loader))
        workers = state["workers"], loader.num_workers
        if (
            state["position"]
            and isinstance(loader.dataset, IterableDataset)
            and max(1, workers[0]) != max(1, workers[1])
        ):
            raise ValueError(
                f"{checkpoint.other_count('num_workers', *workers)} Resume with the saved value."
            )
        self.close()
        self.pending = state

    def close(self) -> None:
        if self.engine is not None:
            self.engine.close()
        self.engine = None


def _epoch_of(owner: Any) -> Any:
    epoch = getattr(owner, "epoch", None) if hasattr(type(owner), "set_epoch") else None
    return epoch if type(epoch) is int else None


def _with_epoch(loader: DataLoader) -> Any:
    samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler
    return next((sampler for sampler in samplers if _epoch_of(sampler) is not None), None)


def _signature(loader: DataLoader) -> list[str]:
    dataset = torch_loader.dataset_of(loader)
    sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return [type(dataset).__name__, f"length={len(dataset) if sized else None}", f"batch_size={size}"]
