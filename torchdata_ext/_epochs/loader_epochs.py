"""The epochs of a torch-style DataLoader: their seeds, their samplers and their engines."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from torchdata_ext._compat import torch_compat
from torchdata_ext._compat.torch_compat import TorchIterator
from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import refuse_inexact, replay_differs
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.settings import Settings
from torchdata_ext._epochs import checkpoint, places, ranks, sampler_copies, torch_samplers
from torchdata_ext._epochs.checkpoint import LoaderCheckpoint, LoaderPosition, State
from torchdata_ext._epochs.epochs import EpochCount, Epochs, Progress
from torchdata_ext._epochs.loader_passes import LoaderPass, SampledPass
from torchdata_ext._epochs.loader_settings import OPTIONS, seeds_as_torch
from torchdata_ext._epochs.sampler_draws import SamplerDraws
from torchdata_ext._epochs.sampler_reader import SamplerReader
from torchdata_ext._epochs.sampler_state import SamplerState
from torchdata_ext._epochs.torch_passes import InlineStreamPass, TorchPass
from torchdata_ext._plan import torch_loader
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.parts import Rank
from torchdata_ext._plan.planner import Request
from torchdata_ext._plan.set_epoch_updates import Sender
from torchdata_ext._rng import seeding
from torchdata_ext._rng.generators import SavedStates
from torchdata_ext._rng.reseed_watch import ReseedWatch
from torchdata_ext._stages.epoch import Epoch

_KIND = "DataLoader"


class LoaderEpochs(Epochs[LoaderPosition, LoaderCheckpoint]):
    """Draws each epoch's seeds as torch would. The loader owns it, but its iterators own the engines."""

    def __init__(self) -> None:
        super().__init__()
        self.engine: Engine | None = None  # the latest
        self._sender: Sender | None = None  # it has watched the dataset since a state was loaded
        self._draws: SamplerDraws | None = None
        self._sampler: SamplerState | None = None
        self._seed: int | None = None  # the base seed, once it is drawn
        self._seed_at_start: int | None = None  # as the latest epoch found it
        self._dataset_epoch: int | None = None  # the dataset's ``epoch`` attribute, as last seen
        self._sampler_step = 1  # by how much the caller has raised the sampler's epoch between the last two
        self._sampler_epoch_at_guess: int | None = None
        self._reseeds, self._was_reseeded = ReseedWatch(), False

    def __getstate__(self) -> State:
        """A pickled loader keeps a checkpoint that it has not used yet, and an inherited mode."""
        return {"pending": self.pending and dataclasses.asdict(self.pending), "mode": self.inherited_mode}

    def __setstate__(self, state: State) -> None:
        LoaderEpochs.__init__(self)
        self.inherited_mode = state.get("mode")
        if state["pending"] is not None:
            self.pending = checkpoint.from_fields(LoaderCheckpoint, LoaderPosition, state["pending"])

    @property
    def taken(self) -> int:
        """The batches of the latest epoch that have been handed over in order."""
        return cast(LoaderPass, self._current).handed if self._current else 0

    def _sampler_draws(self, loader: DataLoader) -> SamplerDraws:
        self._draws = self._draws or SamplerDraws(
            (loader.generator, loader.sampler, loader.batch_sampler), loader.dataset
        )
        return self._draws

    def _sampler_state(self, loader: DataLoader) -> SamplerState:
        self._sampler = self._sampler or SamplerState(torch_compat.index_sampler(loader), self._deferred)
        return self._sampler

    def _keeps_objects(self, engine: Engine) -> bool:
        """Shards in the calling process are copied for each epoch, as workers that do not persist are."""
        return super()._keeps_objects(engine) and bool(engine.plan.workers or not engine.plan.num_shards)

    def new_engine(
        self, loader: DataLoader, settings: Settings, base_seed: int = 0, pipe_seed: int = 0
    ) -> Engine:
        rank, options = ranks.current() or Rank(), settings.for_plans(for_graphs=False)
        request = Request(settings.num_workers, rank=rank, deals_shards=settings.distributed, **options)
        engine = Engine(
            torch_loader.make_plan(loader, request, base_seed, pipe_seed),
            settings,
            self._deferred,
            self.history,
        )
        engine.sizer = self.engine.sizer if self.engine else None
        engine.choice = self.engine.choice if self.engine else None
        engine.sender = self._sender if self.pending else None
        if engine.sender is None and settings.keeps_workers:
            engine.sender = Sender()
        return engine

    def _base_seed(self, settings: Settings, first_seed: bool) -> int:
        """Each epoch's new workers get a new seed, as under torch, unless ``first_seed`` says otherwise."""
        seed, number = self._seed or 0, self._count.for_seeds
        return (
            seeding.mix(seed, ~number) >> 2
            if number > 0 and not (settings.keeps_workers or first_seed)
            else seed
        )

    def start(self, loader: DataLoader, settings: Settings, last: LoaderPass | None) -> LoaderPass:
        """``last`` is the latest epoch of an iterator whose workers may go on."""
        devices.require(settings.device)
        if settings.distributed:
            ranks.require_group()
        saved, draws, position = self.pending, self._sampler_draws(loader), self._next_position(settings)
        if last is not None:
            last.drop_iterators()
        if last is not None and (saved is not None or not _can_go_on(last.engine, settings)):
            last.stop(keep_workers=False)
            last = None
        self._follow_the_caller(loader, settings)
        if self._sampler_epoch_at_guess is not None and (now := _epoch_of(_with_epoch(loader))) is not None:
            self._sampler_step, self._sampler_epoch_at_guess = now - self._sampler_epoch_at_guess, None
        as_torch = seeds_as_torch(settings)
        if as_torch and last is None and saved is None:
            self._seed = None  # new workers draw their own
        draws_itself = as_torch and _is_stream(loader) and not settings.num_workers
        if draws_itself and not self._resumes_mid_epoch:
            draws.forget_copies()
        draws.before_epoch(resumed=saved is not None)
        seed, begin = self._seed, self._begin_as_torch if as_torch else self._begin
        current = begin(loader, settings, position, last)
        draws.after_start(only_the_sampler_draws=not draws_itself)
        self._reseeds.leave(_generator(loader))
        self._current, self._seed_at_start = current, seed
        self.pending = self._sender = None
        if settings.num_shards is not None:  # another rank may have drawn it
            self._seed_at_start = self._seed
        position.sampler_epoch = _epoch_of(_with_epoch(loader))
        self._dataset_epoch = _epoch_of(torch_loader.dataset_of(loader))
        self._deferred.flush()
        return current

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self.pending is not None and self.pending.position is not None

    def _next_position(self, settings: Settings) -> LoaderPosition:
        if self.pending is not None and self.pending.position is not None:
            return _for_this_rank(self.pending.position, settings, self._deferred)
        number, total = ranks.current() or Rank()
        return LoaderPosition(ranks=total, rank=number, unchecked=False, digests="whole")

    def _follow_the_caller(self, loader: DataLoader, settings: Settings) -> None:
        """Number the epoch, after whatever the caller has loaded, set or seeded since the last one."""
        generator, saved = _generator(loader), self.pending
        set_to = _epoch_of(torch_loader.dataset_of(loader))
        as_torch = seeds_as_torch(settings)
        reseeded = self._reseeds.reseeded(generator) and (as_torch or not loader.persistent_workers)
        self._count_epoch()
        if saved is not None:
            # A script may seed everything once after it has loaded the state, and then means no new start.
            again = saved.count is not None and (
                saved.reseeded or saved.initial_seed != generator.initial_seed()
            )
            reseeded, self._seed = reseeded and again and not saved.position, saved.seed
            if not reseeded:
                self._sampler_draws(loader).load(saved.random, bool(saved.position))
            sampler = _with_epoch(loader)
            if saved.position and saved.position.sampler_epoch is not None and sampler is not None:
                sampler.set_epoch(saved.position.sampler_epoch)
        elif set_to is not None and set_to not in (-1, self._dataset_epoch):
            self._count = EpochCount(set_to)
        self._was_reseeded = reseeded or bool(saved and saved.reseeded)
        if reseeded:
            self._sampler_draws(loader).forget_copies()
        if reseeded and not as_torch:  # torch's own iterator follows a new seed by itself
            self._seed = None
            self._count.restart_seeds(max(0, set_to or 0))

    def _begin(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition, last: LoaderPass | None
    ) -> LoaderPass:
        reader, group = self._draw_seed(loader, settings, position), self._agree(settings, position)
        self.engine = engine = (
            last.engine
            if last
            else self.new_engine(loader, settings, self._base_seed(settings, position.unchecked))
        )
        self._keep_stream_epochs(position, engine)
        seed = seeding.mix(self._seed or 0, self._count.for_seeds)
        if isinstance(loader.dataset, IterDataPipe) and position.ranks > 1 and group is None:
            with contextlib.closing(ranks.Ranks()) as once:  # torch shards a pipe by rank
                seed = once.gather(seed)[0]
        epoch, ledger = self._epoch(engine, seed, position), self._ledger_for(position, engine)
        if reader is None:
            stream = LoaderPass(engine, position, ledger)
            stream.group = group
            stream.begin(epoch)
            if group is not None and settings.even_ranks:
                stream.batches = ranks.PolledSteps(stream.batches, group, stream.start.counters, warns=True)
            return stream
        current = SampledPass(engine, position, loader, ledger)
        current.read_from(reader, torch_compat.index_sampler(loader))
        coming = 0 if settings.num_workers else 1
        if self._resumes_mid_epoch:
            current.reader.pass_over(position.batches)
            current.read_ahead(coming)
            current.reader.require_same_start()
        if engine.has_guess:
            current.read_ahead(coming)
        current.begin(epoch, current.feed)
        current.feed = current.start.sampler or current.feed  # a right guess brings its own
        current.read_ahead(coming)  # not sooner, or forked workers would inherit the sampler's indices
        current.feed.wake()
        return current

    def _epoch(self, engine: Engine, seed: int, position: LoaderPosition) -> Epoch:
        epoch = self._count.numbered(engine.settings.hooks, [seed], [seed])
        epoch = epoch._replace(unchecked=position.unchecked, digests=position.digests)
        # A shard has the same seeds on whichever rank it runs.
        return engine.with_updates(epoch.on_rank(0 if engine.settings.distributed else position.rank))

    def begin_early(self, loader: DataLoader, current: LoaderPass) -> None:
        """Start the next epoch from a guess at what the caller will do until then."""
        engine, count = current.engine, self._count.following()
        seed = seeding.mix(self._seed or 0, count.for_seeds)
        epoch = count.numbered(engine.settings.hooks, [seed], [seed])
        epoch = epoch.on_rank(0 if engine.settings.distributed else current.position.rank)
        if _is_stream(loader):
            engine.begin_early(epoch)
            return
        sampler = sampler_copies.stand_in(torch_compat.index_sampler(loader), torch_loader.dataset_of(loader))
        self._sampler_epoch_at_guess = _epoch_of(_with_epoch(loader))
        with self._sampler_draws(loader).rehearsal():
            feed = None if sampler is None else self._try_sampler(sampler, loader, engine)
        if feed is None:
            engine.no_guess_because = "the sampler cannot be tried out unnoticed"
        else:
            engine.begin_early(epoch, feed)

    def _try_sampler(self, sampler: Any, loader: DataLoader, engine: Engine) -> SamplerFeed | None:
        """The first entries of a stand-in. An exception is left for the real sampler to raise."""
        with contextlib.suppress(Exception):
            if self._sampler_epoch_at_guess is not None and self._sampler_step:
                numbered = sampler if _epoch_of(sampler) is not None else sampler.sampler
                numbered.set_epoch(self._sampler_epoch_at_guess + self._sampler_step)
            position, entries = LoaderPosition(ranks=1), torch_samplers.iterate(sampler)
            trial = SampledPass(engine, position, loader)
            trial.read_from(SamplerReader(sampler, entries, SamplerDraws(), position, lambda: None), sampler)
            trial.read_ahead(0)
            if not any(isinstance(group, Exception) for group in trial.feed.groups):
                return trial.feed
            trial.feed.groups.clear()  # or an error's traceback would hold the error, and with it the loader
        return None

    def _draw_seed(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition
    ) -> SamplerReader | None:
        """Use the sampler and the generator in torch's order. Return the sampler's reader, if any."""
        workers, samples, reader = settings.num_workers, not _is_stream(loader), None
        with self._sampler_draws(loader):
            # A state with shards holds the seed even if its own epoch has drawn that.
            has_drawn = settings.num_shards and self._resumes_mid_epoch and not self._count.for_seeds
            if self._seed is None or not workers or has_drawn:
                if samples and workers:  # torch drops this one
                    torch_samplers.iterate(torch_compat.index_sampler(loader))
                elif samples:
                    reader = self._read_sampler(loader, settings, position)
                drawn = seeding.draw_seed(loader.generator)
                # Only the first counts, since no checkpoint could tell the later ones.
                self._seed = drawn if self._seed is None else self._seed
            return self._read_sampler(loader, settings, position) if samples and workers else reader

    def _read_sampler(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition
    ) -> SamplerReader:
        sampler, state = torch_compat.index_sampler(loader), self._sampler_state(loader)
        problem = replay_differs("The sampler")
        differs = functools.partial(refuse_inexact, problem, settings.exact_resume, self._deferred.warn_once)
        entries, start = (
            state.iterate(position.sampler_state)
            if state.applies
            else (torch_samplers.iterate(sampler), None)
        )
        return SamplerReader(
            sampler,
            entries,
            self._sampler_draws(loader),
            position,
            differs,
            state if state.applies else None,
            start,
        )

    def _agree(self, settings: Settings, position: LoaderPosition) -> ranks.Ranks | None:
        """Under ``distributed``, take the first rank's seed, and return the group for this epoch."""
        if not settings.distributed or position.ranks == 1:
            return None
        group, place = ranks.Ranks(), (self._count.epoch, position.batches if settings.even_ranks else 0)
        seeds, stands = zip(*group.gather((self._seed, place)), strict=True)
        ranks.require_same_place(stands)
        self._seed = seeds[0]
        return group

    def _begin_as_torch(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition, last: LoaderPass | None
    ) -> LoaderPass:
        draws, sampler, readers = self._sampler_draws(loader), torch_compat.index_sampler(loader), []

        def read_sampler() -> Iterator[Any]:
            if not _is_stream(loader):
                readers.append(self._read_sampler(loader, settings, position))
            return iter(())

        with draws:
            torchs, is_reset = self._torchs_iterator(loader, settings, last, read_sampler)
        self.engine = engine = (
            last.engine if last else self.new_engine(loader, settings, torchs.base_seed, torchs.pipe_seed)
        )
        self._keep_stream_epochs(position, engine)
        epoch = self._epoch(engine, seeding.mix(torchs.base_seed, self._count.for_streams), position)
        current = self._torch_pass(loader, engine, position)
        current.torchs = torchs
        try:
            with draws if isinstance(current, InlineStreamPass) else contextlib.nullcontext():
                current.begin(epoch._replace(pipe_seed=torchs.pipe_seed), getattr(current, "feed", None))
            if not is_reset:  # torch does this once its workers have started
                with draws:
                    torchs.reset(loader, read_sampler)
            if isinstance(current, SampledPass):
                current.read_from(readers.pop(), sampler)
                current.go_to_position()
            elif isinstance(current, InlineStreamPass) and self._resumes_mid_epoch:
                current.replay()
        except BaseException:
            engine.close()
            raise
        return current

    def _torchs_iterator(
        self,
        loader: DataLoader,
        settings: Settings,
        last: LoaderPass | None,
        read_sampler: Callable[[], Iterator[Any]],
    ) -> tuple[TorchIterator, bool]:
        """Draw what torch draws before its workers start, and say whether that was all for this epoch."""
        saved = self.pending
        if last is not None and last.torchs is not None:
            last.torchs.reset(loader, read_sampler)
            return last.torchs, True
        if saved is None or self._seed is None or not settings.keeps_workers:
            unused = functools.partial(torch_samplers.iterate, torch_compat.index_sampler(loader))
            torchs = TorchIterator(loader, unused if settings.num_workers else read_sampler)
            self._seed = torchs.base_seed if self._seed is None else self._seed
            return torchs, not settings.num_workers
        # The saved run's workers had their seed already, so this epoch must not draw one.
        before = SavedStates([_generator(loader)])
        torchs = TorchIterator(loader, lambda: iter(()))
        before.restore()
        torchs.reset(loader, read_sampler)
        if not self._has_same_draws(saved, settings.num_workers, settings.policy(for_graphs=False)):
            self._seed = (
                seeding.mix(self._seed, self._count.epoch) >> 2
            )  # or they would repeat the first epoch's
        torchs.base_seed = torchs.fields["_base_seed"] = self._seed
        return torchs, True

    def _torch_pass(self, loader: DataLoader, engine: Engine, position: LoaderPosition) -> LoaderPass:
        ledger, workers = self._ledger_for(position, engine), engine.plan.workers
        if _is_stream(loader) and workers:
            return LoaderPass(engine, position, ledger)
        if _is_stream(loader):
            return InlineStreamPass(engine, position, ledger, self._sampler_draws(loader))
        if not workers:
            return SampledPass(engine, position, loader, ledger)
        return TorchPass(engine, position, loader, ledger, replays=_replays_indices(self.pending))

    def save(self, loader: DataLoader, settings: Settings, progress: Progress) -> State:
        current = cast(LoaderPass | None, self._unfinished(progress))
        read = (current.reader.count if current.reader else current.position.batches) if current else 0
        asks_sampler = not (current or _is_stream(loader))

        def make(**common: Any) -> LoaderCheckpoint:
            return LoaderCheckpoint(
                dataset=_signature(loader),
                mode=settings.mode,
                workers=current.engine.plan.workers if current else settings.num_workers,
                seed=self._seed_at_start if current else self._seed,
                random=self._sampler_draws(loader).save(current is not None, read),
                initial_seed=self._reseeds.seed,
                reseeded=self._was_reseeded,
                trainer_epoch=progress.trainer_epoch,
                shards=settings.num_shards,
                sampler_state=self._sampler_state(loader).saved_between_epochs() if asks_sampler else None,
                **common,
            )

        state = checkpoint.encode(_KIND, self._save(progress, settings.policy(for_graphs=False), make))
        self._deferred.flush()
        return state

    def load(self, loader: DataLoader, settings_in: Callable[[str | None], Settings], state: object) -> None:
        """``settings_in`` gives the loader's settings if it inherits that mode."""
        every = [
            checkpoint.from_fields(LoaderCheckpoint, LoaderPosition, one)
            for one in checkpoint.decode_all(_KIND, state)
        ]
        settings = settings_in(every[0].mode)
        for saved in every:
            checkpoint.require_same("loader", saved.dataset, _signature(loader))
            self._require_same_shards(saved, settings.num_shards)
            checkpoint.require_mode(saved, settings.passed_mode)
        saved, conflict = places.one_of(every), None
        least = (
            0 if seeds_as_torch(settings) else 1
        )  # otherwise a stream gives the same on no worker as on one
        by_workers = _replays_indices(saved) or (_is_stream(loader) and settings.num_shards is None)
        if by_workers and max(least, saved.workers) != max(least, loader.num_workers):
            conflict = checkpoint.other_value("num_workers", saved.workers, loader.num_workers)
        if saved.position and saved.shards and (ranks.current() or not settings.distributed):
            _for_this_rank(saved.position, settings, DeferredWarnings())  # it raises now rather than later
        is_foreign = saved.rank and saved.rank[0] != (ranks.current() or Rank()).number
        if saved.sampler_state and saved.rank and is_foreign and _with_epoch(loader) is None:
            refuse_inexact(
                places.only_of_rank(saved.rank[0], "sampler"), settings.exact_resume, self._deferred.warn_once
            )
        self._load(saved, conflict)
        if not _is_stream(loader):
            self._sampler_state(loader).load_between_epochs(saved.sampler_state)
        self._sender = Sender()
        self._sender.watch(UserObjectScan([torch_loader.dataset_of(loader)], nearby=True).with_epochs)
        self._reseeds = ReseedWatch()
        self._reseeds.leave(_generator(loader))
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.close()


def _for_this_rank(saved: LoaderPosition, settings: Settings, deferred: DeferredWarnings) -> LoaderPosition:
    rank = ranks.current() or Rank()
    is_dealt = settings.num_shards is not None and (settings.distributed or rank.total == 1)
    if saved.ranks != rank.total and not is_dealt:
        problem = checkpoint.other_value("world size", saved.ranks, rank.total)
        raise ValueError(f"{problem} Resume with the saved one, or from the end of an epoch.")
    shards = range(rank.number, settings.num_shards or 0, rank.total) if is_dealt else None
    own = copy.deepcopy(places.for_rank(saved, rank, shards, settings.exact_resume, deferred))
    if saved.rank != rank.number:  # another rank's batches say nothing of ours
        own.first = own.sampler = own.sampler_state = None
        if saved.sampler_state and saved.sampler_epoch is None:  # or its order follows from that epoch
            refuse_inexact(
                places.only_of_rank(saved.rank, "sampler"), settings.exact_resume, deferred.warn_once
            )
    return own


def _replays_indices(saved: LoaderCheckpoint | None) -> bool:
    return saved is not None and saved.seeding is None and saved.mode == "torch"


def _can_go_on(engine: Engine, settings: Settings) -> bool:
    """Torch's persistent workers ignore a change of torch's own attributes. Any other starts new workers."""
    if not (seeds_as_torch(settings) and seeds_as_torch(engine.settings)):
        return engine.running and engine.settings == settings
    names = [name for name in OPTIONS if name != "prefetch_batches" or not settings.prefetch_each]
    return engine.running and all(getattr(settings, name) == getattr(engine.settings, name) for name in names)


def _generator(loader: DataLoader) -> torch.Generator:
    return torch.default_generator if loader.generator is None else loader.generator


def _is_stream(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _epoch_of(owner: object) -> int | None:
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
