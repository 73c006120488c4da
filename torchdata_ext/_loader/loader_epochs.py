"""The epochs of a torch-style DataLoader: their seeds, their samplers and their engines."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from torchdata_ext._borrowing import Kept, guarded
from torchdata_ext._compat import torch_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._compat.torch_compat import TorchIterator
from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.order import QueuedOrder
from torchdata_ext._engine.settings import Settings
from torchdata_ext._epochs import rank_states, ranks
from torchdata_ext._epochs.epochs import Epochs, Numbering, TrainerProgress
from torchdata_ext._epochs.passes import Pass
from torchdata_ext._loader import sampler_copies, sampler_order, torch_loader, torch_samplers
from torchdata_ext._loader.loader_settings import OPTIONS, seeds_as_torch
from torchdata_ext._loader.sampled_pass import SampledPass
from torchdata_ext._loader.sampler_cursor import SamplerCursor
from torchdata_ext._loader.sampler_draws import SamplerDraws
from torchdata_ext._loader.sampler_order import SamplerOrder
from torchdata_ext._loader.sampler_state import SamplerState
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._objects.set_epoch_updates import UpdateSender
from torchdata_ext._plan.choice import Request
from torchdata_ext._plan.plan import Plan
from torchdata_ext._rng import seeding
from torchdata_ext._rng.generators import SavedStates
from torchdata_ext._rng.reseed_watch import ReseedWatch
from torchdata_ext._state import checkpoint
from torchdata_ext._state.checkpoint import Fields, LoaderCheckpoint, LoaderPosition
from torchdata_ext._state.cursor import Warn, refuse_inexact
from torchdata_ext._state.epoch import Epoch, Rank
from torchdata_ext._state.ledger import Ledger

_KIND = "DataLoader"

LoaderPass = Pass[LoaderPosition]


class LoaderEpochs(Epochs[LoaderPosition, LoaderCheckpoint]):
    """Draws each epoch's seeds as torch would. The loader owns it, but its iterators own the engines."""

    def __init__(self) -> None:
        super().__init__()
        self.engine: Engine[Plan] | None = None  # the latest
        self._sender: UpdateSender | None = None  # it has watched the dataset since a state was loaded
        self._draws: SamplerDraws | None = None
        self._sampler: SamplerState | None = None
        self._seed: int | None = None  # the base seed, once it is drawn
        self._seed_at_start: int | None = None  # as the latest epoch found it
        self._dataset_epoch: int | None = None  # the dataset's ``epoch`` attribute, as last seen
        self._sampler_step = 1  # by how much the caller has raised the sampler's epoch between the last two
        self._sampler_epoch_at_guess: int | None = None
        self._reseeds, self._was_reseeded = ReseedWatch(), False
        self._has_taken_generators = False  # from the pending checkpoint
        self._loader: Callable[[], DataLoader | None] = lambda: None  # weakly, since it owns this

    def __getstate__(self) -> Fields:
        """A pickled loader keeps a checkpoint that it has not used yet, and an inherited mode."""
        return {"pending": self.pending and dataclasses.asdict(self.pending), "mode": self.inherited_mode}

    def __setstate__(self, state: Fields) -> None:
        LoaderEpochs.__init__(self)
        self.inherited_mode = state.get("mode")
        if state["pending"] is not None:
            self.pending = checkpoint.from_fields(LoaderCheckpoint, state["pending"])

    def _sampler_draws(self, loader: DataLoader) -> SamplerDraws:
        self._draws = self._draws or SamplerDraws(
            (loader.generator, loader.sampler, loader.batch_sampler), loader.dataset
        )
        return self._draws

    def _sampler_state(self, loader: DataLoader) -> SamplerState:
        self._sampler = self._sampler or SamplerState(torch_compat.index_sampler(loader), self._deferred)
        return self._sampler

    def _keeps_objects(self, engine: Engine[Plan]) -> bool:
        """Shards in the calling process are copied for each epoch, as workers that do not persist are."""
        return super()._keeps_objects(engine) and bool(engine.plan.workers or not engine.plan.num_shards)

    def new_engine(
        self, loader: DataLoader, settings: Settings, base_seed: int = 0, pipe_seed: int = 0
    ) -> Engine[Plan]:
        policy, rank = settings.policy(for_graphs=False), ranks.own()
        request = Request(settings, policy, settings.num_workers, rank)
        plan = torch_loader.make_plan(loader, request, base_seed, pipe_seed)
        engine = Engine(plan, settings, self._deferred, self.history)
        if self.engine is not None:
            engine.learn_from(self.engine)
        engine.sender = self._sender if self.pending else None
        if engine.sender is None and settings.keeps_workers:
            engine.sender = UpdateSender()
        return engine

    def _base_seed(self, settings: Settings, first_seed: bool) -> int:
        """Each epoch's new workers get a new seed, as under torch, unless ``first_seed`` says otherwise."""
        seed, number = self._seed or 0, self._count.for_seeds
        return (
            seeding.mix(seed, ~number) >> 2
            if number > 0 and not (settings.keeps_workers or first_seed)
            else seed
        )

    @guarded
    def start(self, loader: DataLoader, settings: Settings, last: LoaderPass | None) -> LoaderPass:
        """``last`` is the latest epoch of an iterator whose workers may go on."""
        devices.require(settings.device)
        if settings.distributed:
            ranks.require_group()
        saved, draws = self.pending, self._sampler_draws(loader)
        position = self._resumed_position(settings) or _at_start()
        self._loader = weakref.ref(loader)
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
        self._pass_on_length()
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

    def take_generators(self, loader: DataLoader) -> None:
        """Set them from the pending checkpoint. Loaders that share one must all do so before any starts."""
        if self.pending is not None:
            self._sampler_draws(loader).load(self.pending.random, bool(self.pending.position))
            self._reseeds.leave(_generator(loader))
            self._has_taken_generators = True

    def _follow_the_caller(self, loader: DataLoader, settings: Settings) -> None:
        """Number the epoch, after whatever the caller has loaded, set or seeded since the last one."""
        generator, saved = _generator(loader), self.pending
        set_to = _epoch_of(torch_loader.dataset_of(loader))
        as_torch = seeds_as_torch(settings)
        reseeded = self._reseeds.reseeded(generator) and (as_torch or not loader.persistent_workers)
        self._count_epoch()
        if saved is not None:
            # A script may seed everything once after it has loaded the state, and then means no new start.
            has_other_seed = saved.initial_seed != generator.initial_seed()
            seeds_each_epoch = saved.count is not None and (saved.reseeded or has_other_seed)
            reseeded = reseeded and seeds_each_epoch and not saved.position
            self._seed = saved.seed
            if not (reseeded or self._has_taken_generators):
                self.take_generators(loader)
            self._has_taken_generators = False
            sampler = _with_epoch(loader)
            if saved.position and saved.position.sampler_epoch is not None and sampler is not None:
                sampler.set_epoch(saved.position.sampler_epoch)
        elif set_to is not None and set_to not in (-1, self._dataset_epoch):
            self._count = Numbering(set_to)
        self._was_reseeded = reseeded or bool(saved and saved.reseeded)
        if reseeded:
            self._sampler_draws(loader).forget_copies()
        if reseeded and not as_torch:  # torch's own iterator follows a new seed by itself
            self._seed = None
            self._count.restart_seeds(max(0, set_to or 0))

    def _begin(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition, last: LoaderPass | None
    ) -> LoaderPass:
        cursor, group = self._draw_seed(loader, settings, position), self._agree(settings, position)
        current = self._new_pass(
            loader, settings, position, last, self._base_seed(settings, position.unchecked)
        )
        engine, seed = current.engine, seeding.mix(self._seed or 0, self._count.for_seeds)
        if isinstance(loader.dataset, IterDataPipe) and position.ranks > 1 and group is None:
            with contextlib.closing(ranks.Ranks()) as once:  # torch shards a pipe by rank
                seed = once.gather(seed)[0]
        epoch = engine.with_updates(_epoch(self._count, engine.settings, seed, position))
        current.own_group = group
        if not isinstance(current, SampledPass):
            current.begin(epoch)
            if group is not None and settings.even_ranks:
                current.batches = ranks.PolledSteps(current.batches, group, self.history[-1], warns=True)
            return current
        assert cursor is not None
        current.order.read_from(cursor)
        if self._resumes_mid_epoch or engine.has_guess:
            current.order.seek(reads_ahead=True)
        current.begin(epoch)
        current.order.fill()  # not sooner, or forked workers would inherit the sampler's indices
        current.order.queue.wake()
        return current

    def _new_pass(
        self,
        loader: DataLoader,
        settings: Settings,
        position: LoaderPosition,
        last: LoaderPass | None,
        *seeds: int,
    ) -> LoaderPass:
        """On the engine of ``last``, or else on a new one with these seeds."""
        self.engine = engine = last.engine if last else self.new_engine(loader, settings, *seeds)
        self._keep_stream_epochs(position, engine)
        ledger = self._ledger_for(position, engine)
        if _is_stream(loader):
            return Pass(engine, position, ledger, self._begin_early)
        replays = bool(engine.plan.workers) and engine.plan.policy.as_torch and _replays_indices(self.pending)
        current = SampledPass(engine, position, Ledger() if replays else ledger, self._begin_early, loader)
        current.order.skips_delivered = not replays
        return current

    def _begin_early(self, current: LoaderPass) -> None:
        """Start the next epoch from a guess at what the caller will do until then."""
        if (loader := self._loader()) is None:
            return
        engine, count = current.engine, self._count.following()
        epoch = _epoch(count, engine.settings, seeding.mix(self._seed or 0, count.for_seeds), _at_start())
        if _is_stream(loader):
            engine.begin_early(epoch)
            return
        sampler = sampler_copies.stand_in(torch_compat.index_sampler(loader), torch_loader.dataset_of(loader))
        self._sampler_epoch_at_guess = _epoch_of(_with_epoch(loader))
        trial = functools.partial(self._try_sampler, sampler, loader, engine)
        queue = None if sampler is None else self._sampler_draws(loader).rehearse(trial)
        if queue is None:
            engine.no_guess_because = "the sampler cannot be tried out unnoticed"
        else:
            engine.begin_early(epoch, queue)

    def _try_sampler(self, sampler: Any, loader: DataLoader, engine: Engine[Plan]) -> QueuedOrder | None:
        """The first entries of a stand-in. An exception is left for the real sampler to raise."""
        with contextlib.suppress(Exception):
            if self._sampler_epoch_at_guess is not None and self._sampler_step:
                numbered = sampler if _epoch_of(sampler) is not None else sampler.sampler
                numbered.set_epoch(self._sampler_epoch_at_guess + self._sampler_step)
            position = _at_start()
            trial = SamplerOrder(loader, engine, position)
            trial.read_from(SamplerCursor(sampler, SamplerDraws(), position, False, lambda *_: None))
            trial.fill()
            if not any(isinstance(entry, Exception) for entry in trial.queue.entries):
                return trial.queue
            trial.queue.entries.clear()  # or an error's traceback would hold it, and with it the loader
        return None

    def _draw_seed(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition
    ) -> SamplerCursor | None:
        """Use the sampler and the generator in torch's order. Return the sampler's cursor, if any."""
        workers, samples, cursor = settings.num_workers, not _is_stream(loader), None
        with self._sampler_draws(loader):
            # A state with shards holds the seed even if its own epoch has drawn that.
            has_drawn = settings.num_shards and self._resumes_mid_epoch and not self._count.for_seeds
            if self._seed is None or not workers or has_drawn:
                if samples and workers:  # torch drops this one
                    torch_samplers.iterate(torch_compat.index_sampler(loader))
                elif samples:
                    cursor = self._read_sampler(loader, settings, position)
                drawn = seeding.draw_seed(loader.generator)
                # Only the first counts, since no checkpoint could tell the later ones.
                self._seed = drawn if self._seed is None else self._seed
            return self._read_sampler(loader, settings, position) if samples and workers else cursor

    def _read_sampler(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition
    ) -> SamplerCursor:
        sampler, state = torch_compat.index_sampler(loader), self._sampler_state(loader)
        draws, warn = self._sampler_draws(loader), self._deferred.warn_once
        return SamplerCursor(
            sampler, draws, position, settings.exact_resume, warn, state if state.applies else None
        )

    def _agree(self, settings: Settings, position: LoaderPosition) -> ranks.Ranks | None:
        """Under ``distributed``, take the first rank's seed, and return the group for this epoch."""
        if not settings.distributed or position.ranks == 1:
            return None
        group, place = ranks.Ranks(), (self._count.epoch, position.batches if settings.even_ranks else 0)
        self._seed, _ = group.agree(self._seed, place)
        return group

    def _begin_as_torch(
        self, loader: DataLoader, settings: Settings, position: LoaderPosition, last: LoaderPass | None
    ) -> LoaderPass:
        draws, cursors = self._sampler_draws(loader), []

        def read_sampler() -> Iterator[Any]:
            if not _is_stream(loader):
                cursors.append(self._read_sampler(loader, settings, position))
            return iter(())

        with draws:
            torch_iterator, is_reset = self._torchs_iterator(loader, settings, last, read_sampler)
        base_seed, pipe_seed = torch_iterator.base_seed, torch_iterator.pipe_seed
        current = self._new_pass(loader, settings, position, last, base_seed, pipe_seed)
        engine, seed = current.engine, seeding.mix(base_seed, self._count.for_streams)
        epoch = engine.with_updates(_epoch(self._count, engine.settings, seed, position))
        epoch = epoch._replace(pipe_seed=pipe_seed)
        current.torch_iterator = torch_iterator
        try:
            self._load_on(current, epoch)
            if _is_stream(loader) and not engine.plan.workers:
                self._begin_on_callers_generators(current, epoch, draws)
            else:
                current.begin(epoch)
            if not is_reset:  # torch does this once its workers have started
                with draws:
                    torch_iterator.reset(loader, read_sampler)
            if isinstance(current, SampledPass):
                current.order.read_from(cursors.pop())
                current.order.seek(reads_ahead=bool(engine.plan.workers))
        except BaseException:
            engine.close()
            raise
        return current

    def _load_on(self, current: LoaderPass, epoch: Epoch) -> None:
        """Have new workers load and drop what the saved run's had been given when its last epoch was left."""
        saved, engine = self.pending, current.engine
        if not (saved and saved.outstanding and engine.settings.keeps_workers):
            return
        if self._has_same_draws(saved, engine.plan.workers, engine.plan.policy):
            earlier = epoch._replace(number=max(0, epoch.number - 1), updates=())
            engine.begin(earlier, Ledger(current.ledger.start), sampler_order.left_with(saved.outstanding))
            self.history.pop()

    def _outstanding(self) -> str | None:
        """What workers that stay go on to load, if the latest epoch is left now."""
        last = self._current
        if not isinstance(last, SampledPass) or last.has_lost_workers:
            return None
        return last.order.outstanding() if last.engine.settings.keeps_workers else None

    def _begin_on_callers_generators(self, current: LoaderPass, epoch: Epoch, draws: SamplerDraws) -> None:
        """For a stream without workers, which draws from them as a sampler does."""
        with draws:
            current.begin(epoch, on_replay=draws.set_as_at)
        current.batches = draws.around_stream(current.batches, current.position, current.ledger)
        if self._resumes_mid_epoch:
            current.engine.replay(functools.partial(draws.read, may_draw=True))
            draws.after_replay_of_stream()

    def _torchs_iterator(
        self,
        loader: DataLoader,
        settings: Settings,
        last: LoaderPass | None,
        read_sampler: Callable[[], Iterator[Any]],
    ) -> tuple[TorchIterator, bool]:
        """Draw what torch draws before its workers start, and say whether that was all for this epoch."""
        saved = self.pending
        if last is not None and last.torch_iterator is not None:
            last.torch_iterator.reset(loader, read_sampler)
            return last.torch_iterator, True
        if saved is None or self._seed is None or not settings.keeps_workers:
            unused = functools.partial(torch_samplers.iterate, torch_compat.index_sampler(loader))
            torch_iterator = TorchIterator(loader, unused if settings.num_workers else read_sampler)
            self._seed = torch_iterator.base_seed if self._seed is None else self._seed
            return torch_iterator, not settings.num_workers
        # The saved run's workers had their seed already, so this epoch must not draw one.
        with Kept(SavedStates([_generator(loader)]).restore):
            torch_iterator = TorchIterator(loader, lambda: iter(()))
        torch_iterator.reset(loader, read_sampler)
        if not self._has_same_draws(saved, settings.num_workers, settings.policy(for_graphs=False)):
            # Or they would repeat the first epoch's draws.
            self._seed = seeding.mix(self._seed, self._count.epoch) >> 2
        torch_iterator.base_seed = torch_iterator.fields["_base_seed"] = self._seed
        return torch_iterator, True

    @guarded
    def save(self, loader: DataLoader, settings: Settings, progress: TrainerProgress) -> Fields:
        current = self._unfinished(progress)
        asks_sampler = not (current or _is_stream(loader))
        saved = self.pending or LoaderCheckpoint(
            **self._common_fields(progress, settings.policy(for_graphs=False)),
            dataset=_signature(loader),
            mode=settings.mode,
            workers=current.engine.plan.workers if current else settings.num_workers,
            seed=self._seed_at_start if current else self._seed,
            random=self._sampler_draws(loader).save(
                current is not None, current.entries_read if current else 0
            ),
            initial_seed=self._reseeds.seed,
            reseeded=self._was_reseeded,
            trainer_epoch=progress.trainer_epoch,
            shards=settings.num_shards,
            outstanding=None if current else self._outstanding(),
            sampler_state=self._sampler_state(loader).saved_between_epochs() if asks_sampler else None,
        )
        state = checkpoint.encode(_KIND, dataclasses.asdict(saved))
        self._deferred.flush()
        return state

    def load(self, loader: DataLoader, settings_in: Callable[[str | None], Settings], state: object) -> None:
        """``settings_in`` gives the loader's settings if it inherits that mode."""
        every = [checkpoint.from_fields(LoaderCheckpoint, one) for one in checkpoint.decode_all(_KIND, state)]
        self._loader = weakref.ref(loader)
        settings = settings_in(every[0].mode)  # first, since a mode may add a shuffle to the dataset
        saved = self._load(every, _signature(loader), settings)
        if not _is_stream(loader):
            self._sampler_state(loader).load_between_epochs(saved.sampler_state)
        self._sender = UpdateSender()
        self._sender.watch(UserObjectScan([torch_loader.dataset_of(loader)], nearby=True).with_epochs)
        self._reseeds, self._has_taken_generators = ReseedWatch(), False
        self._reseeds.leave(_generator(loader))
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.close()

    def _adapted(self, saved: LoaderCheckpoint, settings: Settings) -> tuple[LoaderCheckpoint, str | None]:
        loader = cast(DataLoader, self._loader())
        is_foreign = saved.rank and saved.rank[0] != ranks.own().number
        if is_foreign:  # its sampler may draw at another pace, so only a replay finds its generators
            saved = dataclasses.replace(saved, random={**saved.random, "now": {}}, outstanding=None)
        if saved.sampler_state and saved.rank and is_foreign and _with_epoch(loader) is None:
            problem = rank_states.only_of_rank(saved.rank[0], "sampler")
            refuse_inexact(problem, settings.exact_resume, self._deferred.warn_once)
        if _replays_indices(saved) or (_is_stream(loader) and settings.num_shards is None):
            return saved, checkpoint.other_workers(
                saved, loader.num_workers, settings.policy(for_graphs=False)
            )
        return saved, None

    def _share(self, settings: Settings) -> tuple[Rank, range | None]:
        rank = ranks.own()
        if settings.num_shards is None or not (settings.distributed or rank.total == 1):
            return rank, None
        return rank, range(rank.number, settings.num_shards, rank.total)

    def _forget_other_rank(self, position: LoaderPosition, rank: int, settings: Settings, warn: Warn) -> None:
        if position.sampler_state and position.sampler_epoch is None:  # or its order follows from that epoch
            refuse_inexact(rank_states.only_of_rank(rank, "sampler"), settings.exact_resume, warn)
        if position.padding and position.padding[0]:  # it has read more entries than it took steps
            refuse_inexact(rank_states.only_of_rank(rank, "failed samples"), settings.exact_resume, warn)
        position.first = position.sampler = position.sampler_state = position.padding = None


def _at_start() -> LoaderPosition:
    rank = ranks.own()
    return LoaderPosition(ranks=rank.total, rank=rank.number, unchecked=False, digests="whole")


def _epoch(count: Numbering, settings: Settings, seed: int, position: LoaderPosition) -> Epoch:
    epoch = count.numbered(settings.hooks, [seed], [seed])
    epoch = epoch._replace(unchecked=position.unchecked, digests=position.digests)
    # A shard has the same seeds on whichever rank it runs.
    return epoch.on_rank(0 if settings.distributed else position.rank)


def _replays_indices(saved: LoaderCheckpoint | None) -> bool:
    """Format version 2 lacks the workers' generators, so its earlier batches are loaded again."""
    return saved is not None and saved.seeding is None and saved.mode == "torch"


def _can_go_on(engine: Engine[Plan], settings: Settings) -> bool:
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
