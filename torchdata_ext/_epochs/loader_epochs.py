"""The epochs of a torch-style DataLoader: their seeds, their engines, and where they stand."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from torchdata_ext._compat import torch_compat
from torchdata_ext._compat.torch_compat import TorchIterator
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._epochs import checkpoint, ranks, torch_samplers
from torchdata_ext._epochs.epoch_count import EpochCount
from torchdata_ext._epochs.passes import Pass, Reach, SampledPass
from torchdata_ext._epochs.sampler_draws import SamplerDraws
from torchdata_ext._epochs.sampler_reader import SamplerReader
from torchdata_ext._epochs.torch_passes import TorchInlinePass, TorchPass
from torchdata_ext._plan import torch_loader
from torchdata_ext._plan.sharding import Rank
from torchdata_ext._rng import seeding

_READ_AHEAD = 16  # batches for each worker. With 32, tiny samples load 10% faster, but peak above torch

Position = dict[str, Any] | None  # of a checkpoint; None between epochs


class LoaderEpochs:
    """Starts each epoch, and saves and loads checkpoints. The loader owns it; iterators own the workers."""

    def __init__(self) -> None:
        self.engine: Engine | None = None  # the latest
        self.pending: dict[str, Any] | None = None  # a state that the next epoch starts from
        self.history: list[EpochCounters] = []
        self._deferred = DeferredWarnings()
        self._pass: Pass | None = None
        self._draws: SamplerDraws | None = None
        self._seed: int | None = None
        self._count = EpochCount()
        self._dataset_epoch: int | None = None  # as last seen
        self._reseeds = seeding.ReseedWatch()
        self._was_reseeded = False
        self._watching: Engine | None = None  # it keeps the record of the caller's ``set_epoch`` alive

    def _sampler_draws(self, loader: DataLoader) -> SamplerDraws:
        self._draws = self._draws or SamplerDraws(loader.generator, loader.sampler, loader.batch_sampler)
        return self._draws

    def new_engine(self, loader: DataLoader, settings: Settings, first_seed: bool = False) -> Engine:
        """Each epoch's new workers get a new seed, as under torch, unless ``first_seed`` says otherwise."""
        seed, number = self._seed or 0, self._count.for_seeds
        if number > 0 and not (settings.keeps_workers or first_seed):
            seed = seeding.mix(seed, ~number) >> 2
        plan = torch_loader.make_plan(loader, settings.mode, seed, ranks.current() or Rank())
        self._watching = engine = Engine(plan, settings, self._deferred)
        engine.history = self.history
        return engine

    def start(self, loader: DataLoader, settings: Settings, last: Pass | None) -> Pass:
        """``last`` is the latest epoch of an iterator whose workers may go on."""
        state, draws, rank = self.pending, self._sampler_draws(loader), ranks.current() or Rank()
        position = state and state["position"]
        if position and position["ranks"] != rank.total:
            problem = checkpoint.other_count("world size", position["ranks"], rank.total)
            raise ValueError(f"{problem} Resume with the saved one, or from the end of an epoch.")
        if last is not None:
            last.drop_iterators()
        if last is not None and (state is not None or not _can_go_on(last.engine, settings)):
            last.stop(keep_workers=False)
            last = None
        self._count_epoch(loader, settings, state)
        if settings.mode == "torch" and last is None and state is None:
            self._seed = None  # these workers draw their own
        draws.before_epoch(resumed=state is not None)
        facts: dict[str, Any] = {"seed": self._seed, "rank": rank.number, "ranks": rank.total}
        facts["unchecked"] = bool(position and position.get("unchecked", True))
        if position and position["rank"] != rank.number:  # another rank's batches say nothing of ours
            position = {**position, "first": None, "digest": None, "sampler": None}
        begin = self._begin_as_torch if settings.mode == "torch" else self._begin
        current = begin(loader, settings, position, last, facts["unchecked"])
        draws.after_start(not isinstance(current, TorchInlinePass) or not _is_stream(loader))
        self._reseeds.leave(_generator(loader))
        self._pass, self.pending = current, None
        current.facts = {**facts, "sampler_epoch": _epoch_of(_with_epoch(loader))}
        self._dataset_epoch = _epoch_of(torch_loader.dataset_of(loader))
        self._deferred.flush()
        return current

    def _count_epoch(self, loader: DataLoader, settings: Settings, state: dict[str, Any] | None) -> None:
        generator, set_to = _generator(loader), _epoch_of(torch_loader.dataset_of(loader))
        # Torch's persistent workers keep their first seed, and its own iterator follows a new one by itself.
        reseeded = (
            self._reseeds.reseeded(generator) and not loader.persistent_workers and settings.mode != "torch"
        )
        if state is not None:
            position, saved = state["position"], state.get("count")
            # A script may seed everything once after it has loaded the state, and then means no new start.
            again = saved is not None and (
                state["reseeded"] or state["initial_seed"] != generator.initial_seed()
            )
            reseeded = reseeded and again and not position
            self._seed, self._count = state["seed"], EpochCount(state["epoch"] - 1, **(saved or {}))
            if not reseeded:
                self._sampler_draws(loader).load(state["random"], bool(position))
            if position and position["sampler_epoch"] is not None and _with_epoch(loader) is not None:
                _with_epoch(loader).set_epoch(position["sampler_epoch"])
        elif set_to not in (None, -1, self._dataset_epoch):  # the caller has set it
            self._count.jump_to(set_to)
        elif self._pass is not None and self._pass.only_peeked:
            self._count.looks += 1
        self._count.epoch += 1
        self._was_reseeded = reseeded or bool(state and state.get("reseeded"))
        if reseeded:
            self._seed = None
            self._count.restart_seeds(max(0, set_to or 0))
            self._sampler_draws(loader).forget_copies()

    def _epoch(self, settings: Settings, shared: int, local: int) -> seeding.Epoch:
        number = self._count.for_hooks(settings.hooks)
        return seeding.Epoch(number, (shared,), (local,), stream_number=self._count.for_streams)

    def _reader(self, loader: DataLoader, entries: Any, position: Position) -> SamplerReader:
        reader = SamplerReader(
            torch_compat.index_sampler(loader), entries, self._sampler_draws(loader), self._deferred
        )
        reader.expect(position.get("sampler") if position else None)
        return reader

    def _begin(
        self, loader: DataLoader, settings: Settings, position: Position, last: Pass | None, unchecked: bool
    ) -> Pass:
        entries, rank = self._draw_seed(loader, settings), ranks.current() or Rank()
        self.engine = engine = (
            last.engine if last else self.new_engine(loader, settings, first_seed=unchecked)
        )
        seed = seeding.mix(self._seed or 0, self._count.for_seeds)
        if isinstance(loader.dataset, IterDataPipe) and rank.total > 1:  # torch shards a pipe by rank
            with contextlib.closing(ranks.Ranks()) as group:
                seed = group.gather(seed)[0]
        epoch = engine.with_hooks(
            self._epoch(settings, seed, seed)._replace(unchecked=unchecked).on_rank(rank.number)
        )
        if _is_stream(loader):
            stream = Pass(engine, position)
            engine.begin(epoch, stream.done, None, position.get("digest") if position else None)
            stream.attach()
            return stream
        workers, torchs = settings.num_workers, _torchs_reach(loader)
        current = SampledPass(
            engine,
            position,
            self._reader(loader, entries, position),
            torch_compat.index_sampler(loader),
            torch_loader.fetches_whole_batches(loader),
            Reach(max(torchs, settings.fixed_window() or _READ_AHEAD * workers), torchs),
            loader.collate_fn,
        )
        if position:
            current.reader.pass_over(current.done)
            current.read_ahead(coming=0 if workers else 1)
            _require_same_start(position, current.reader)
        engine.begin(epoch, current.done, current.supply)
        current.attach()
        # Only now, or forked workers would inherit the sampler's list of indices.
        current.read_ahead(coming=0 if workers else 1)
        current.supply.wake()
        return current

    def _draw_seed(self, loader: DataLoader, settings: Settings) -> Any:
        """Use the sampler and the generator in torch's order. Return the sampler's iterator."""
        workers, samples, entries = settings.num_workers, not _is_stream(loader), None
        with self._sampler_draws(loader):
            if self._seed is None or not workers:
                entries = torch_samplers.iterate(torch_compat.index_sampler(loader)) if samples else None
                drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
                self._seed = (
                    int(drawn) if self._seed is None else self._seed
                )  # no state could tell later draws
            return (
                torch_samplers.iterate(torch_compat.index_sampler(loader)) if samples and workers else entries
            )

    def _begin_as_torch(
        self, loader: DataLoader, settings: Settings, position: Position, last: Pass | None, unchecked: bool
    ) -> Pass:
        draws, lost_seed = self._sampler_draws(loader), None
        with draws:
            if isinstance(last, TorchPass):
                torchs = last.torchs
                torchs.reset(loader)
            elif self.pending and self._seed is not None and settings.keeps_workers:
                # The saved run's workers had their seed already, so this epoch must not draw one.
                lost_seed, before = (
                    seeding.mix(self._seed, self._count.epoch) >> 2,
                    seeding.SavedStates([_generator(loader)]),
                )
                torchs = TorchIterator(loader)
                before.restore()
                torchs.reset(loader)
            else:
                torchs = TorchIterator(loader)
        self.engine = engine = last.engine if last else self.new_engine(loader, settings)
        epoch = self._epoch(
            settings, torchs.base_seed if lost_seed is None else lost_seed, torchs.shared_seed
        )
        self._seed = torchs.base_seed if self._seed is None else self._seed
        expected = position.get("digest") if position else None
        if not engine.plan.workers:
            inline = TorchInlinePass(engine, position, torchs, epoch)
            inline.reader = self._reader(loader, _entries(loader, torchs), position)
            if position:
                inline.replay(expected, draws, self._deferred)
                _require_same_start(position, inline.reader)
            return inline
        reach = last.reach if isinstance(last, TorchPass) else _torchs_reach(loader)
        current = TorchPass(engine, position, torchs, reach, self._deferred)
        engine.begin(epoch, 0, current.supply)
        current.attach()
        try:
            if last is None and lost_seed is None:  # torch does this once its workers have started
                with draws:
                    torchs.reset(loader)
            current.reader, current.expected = (
                self._reader(loader, _entries(loader, torchs), position),
                expected,
            )
            for _ in range(current.reach):
                current.send_entry()
            if position:
                _require_same_start(position, current.reader)
        except BaseException:
            engine.close()
            raise
        return current

    def save(
        self, loader: DataLoader, settings: Settings, epoch_is_over: bool, unused: int
    ) -> dict[str, Any]:
        if self.pending is not None:
            return checkpoint.encode("DataLoader", self.pending)
        current = None if epoch_is_over or self._pass is None or self._pass.ended else self._pass
        reader, count = current and current.reader, dataclasses.asdict(self._count)
        body = {
            "dataset": _signature(loader),
            "workers": current.engine.plan.workers if current else loader.num_workers,
            "as_torch": settings.mode == "torch",
            "seed": self._seed,
            "initial_seed": self._reseeds.seed,
            "reseeded": self._was_reseeded,
            "epoch": count.pop("epoch") + (current is None),
            "count": count,
            "random": self._sampler_draws(loader).save(current is not None, reader.count if reader else 0),
            "position": None,
        }
        if current is not None:
            facts, engine = dict(current.facts), current.engine
            body["seed"] = facts.pop("seed")
            unused = min(current.done, unused if engine.plan.in_order else 0)
            is_replayed = _is_stream(loader) or isinstance(current, TorchPass)
            body["position"] = {
                **facts,
                "batches": current.done - unused,
                "also": sorted(current.also_done),
                "first": reader.first if reader and not _is_stream(loader) else None,
                "sampler": reader and reader.saved(),
                "digest": engine.delivered.digest_after(current.done - unused) if is_replayed else None,
            }
        return checkpoint.encode("DataLoader", body)

    def load(self, loader: DataLoader, settings: Settings, saved: Any) -> None:
        state = checkpoint.decode("DataLoader", saved)
        checkpoint.require_same("loader", state["dataset"], _signature(loader))
        workers, as_torch = (state["workers"], loader.num_workers), settings.mode == "torch"
        problem = None
        if state.get("as_torch", False) != as_torch:
            problem = checkpoint.other_count("mode", "auto" if as_torch else "torch", settings.mode)
        elif (as_torch and workers[0] != workers[1]) or (
            _is_stream(loader) and max(1, workers[0]) != max(1, workers[1])
        ):
            problem = checkpoint.other_count("num_workers", *workers)
        if problem and state["position"]:
            raise ValueError(f"{problem} Resume with the saved value.")
        self.close()
        self.pending = state
        self._reseeds = seeding.ReseedWatch()
        self._reseeds.leave(_generator(loader))

    def close(self) -> None:
        if self.engine is not None:
            self.engine.close()
        self.engine = None


def _can_go_on(engine: Engine, settings: Settings) -> bool:
    """Torch's persistent workers ignore a change of the loader's attributes. Ours start anew."""
    return engine.running and (
        engine.settings == settings or engine.settings.mode == settings.mode == "torch"
    )


def _generator(loader: DataLoader) -> torch.Generator:
    return torch.default_generator if loader.generator is None else loader.generator


def _is_stream(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _torchs_reach(loader: DataLoader) -> int:
    return max(1, loader.prefetch_factor or 2) * loader.num_workers


def _entries(loader: DataLoader, torchs: TorchIterator) -> Any:
    sampler = torch_compat.index_sampler(loader)
    return torch_samplers.iterate(sampler) if torch_samplers.is_large(sampler) else torchs.entries


def _require_same_start(position: dict[str, Any], reader: SamplerReader) -> None:
    if None not in (position["first"], reader.first) and position["first"] != reader.first:
        raise ValueError(
            "The sampler gives other indices than when the state was saved. Make its order depend only "
            "on random generators and set_epoch(), or resume from the end of an epoch."
        )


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
