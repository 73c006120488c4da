"""The engine's entrance: it begins a plan's epochs, gives their batches, and ends them, in any order."""

import dataclasses
import itertools
import os
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torchdata_ext._borrowing import guarded
from torchdata_ext._calls.event_loop import LoopLease
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.guess import Guess
from torchdata_ext._engine.consumer.parallel import ParallelRunner
from torchdata_ext._engine.consumer.runner import NOT_STARTED, STOPPED, Runner
from torchdata_ext._engine.consumer.uploader import Uploader
from torchdata_ext._engine.coordinator.resizer import memory_room
from torchdata_ext._engine.coordinator.thread import Experience
from torchdata_ext._engine.errors import CannotPool, FailedBatch
from torchdata_ext._engine.executors import BATCHES_FOR_EACH_CALL
from torchdata_ext._engine.order import QueuedOrder
from torchdata_ext._engine.plan_interface import EpochStart, Part, PlanInterface, places_of
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.scheduling.worker_count import ShardWorkerCount, WorkerCount
from torchdata_ext._engine.settings import Settings, free_memory
from torchdata_ext._objects.object_scan import NotUserData, UserObjectScan
from torchdata_ext._objects.places import Named
from torchdata_ext._objects.set_epoch_updates import UpdateSender
from torchdata_ext._report import caller_looks, trace
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Counters, Stats
from torchdata_ext._state.cursor import OnReplay
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger, LeftOut
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size

_BRIEF_EPOCH_S = 2.0
_NOT_PINNED = "pin_memory=True, but no accelerator was found, so nothing is pinned."
_loader_numbers = itertools.count(1)

_Plan = TypeVar("_Plan", bound=PlanInterface)


class Engine(NotUserData, Generic[_Plan]):
    """Runs one plan for its owner, a ``LoaderIterator`` or ``GraphEpochs``, from the first epoch on."""

    def __init__(
        self,
        plan: _Plan,
        settings: Settings,
        deferred: DeferredWarnings,
        history: list[Counters],
        caller: Part | None = None,
        without_pooling: Callable[[], _Plan | None] = lambda: None,
    ) -> None:
        """``caller`` runs after the plan. ``without_pooling`` gives a plan to fall back on, if any."""
        self._deferred, self._history = deferred, history
        self._caller, self._without_pooling = caller, without_pooling
        self.current: EpochStart | None = None  # the latest epoch
        self._measurements: Any = None  # the latest workers', which the next ones start from
        self.choice: WorkerCount | None = None  # likewise, under ``num_workers="auto"``
        self.is_last_stage = True  # no pipe of the caller's works on its batches, so it may move them
        self.uploads = False  # its batches are on the device already
        self.sender: UpdateSender | None = (
            None  # if workers or copies outlast what the caller does to its objects
        )
        self._runner: Runner | None = None
        self._guess: Guess | None = None
        self._guessed_after: EpochStart | None = None
        self.no_guess_because: str | None = None
        self._pid, self._interrupted = os.getpid(), False
        self.plan = plan
        self.configure(plan, settings)

    def configure(self, plan: _Plan, settings: Settings) -> None:
        """Take another plan or other settings."""
        if plan is not self.plan:
            self._close_runner()
        self.plan, self.settings = plan, settings
        self._is_watching = False
        self._hold_loop()

    def learn_from(self, earlier: "Engine[Any]") -> None:
        """Start from what the workers of the same loader's last engine have shown."""
        self._measurements, self.choice = earlier._measurements, earlier.choice

    def _hold_loop(self) -> None:
        """A loader's next engine is made before its last is dropped, so all its epochs share one loop."""
        self._lease = LoopLease.take() if self.plan.overlap and not self.plan.workers else None

    def watch_objects(self) -> None:
        """From now on, notice what the caller's ``set_epoch`` does."""
        policy = self.plan.policy
        if self.sender is not None and not self._is_watching and policy.mends and not policy.hooks:
            self._is_watching = True
            for part in (*self.plan.parts, *filter(None, [self._caller])):
                part.followed += self.sender.watch(UserObjectScan(part.roots(), nearby=True).with_epochs)

    def with_updates(self, epoch: Epoch) -> Epoch:
        self.watch_objects()
        return epoch._replace(updates=self.sender.updates()) if self.sender and self._is_watching else epoch

    @property
    def detached(self) -> bool:
        """Whether this is a forked child's copy, or the interpreter is past its exit handlers."""
        return self._pid != os.getpid() or sys.is_finalizing()

    # ---- epochs

    def finish_last(self) -> None:
        """End the last epoch, and wait for that even if it was interrupted."""
        self._check_process()
        self._interrupted = False
        self.end()

    @guarded
    def begin(
        self,
        epoch: Epoch,
        ledger: Ledger,
        sampler: QueuedOrder | None = None,
        on_replay: OnReplay = lambda _: None,
    ) -> EpochStart:
        """Start an epoch, without the batches that ``ledger`` says were delivered by an earlier run."""
        self.finish_last()
        guess, self._guess = self._guess, None
        is_sound = self._runner is not None and not self._runner.guess_has_failed
        if guess is not None and is_sound and guess.is_right(epoch, ledger, sampler):
            start = guess.start._replace(ledger=ledger)
            start.counters.started, start.counters.prefetched = time.perf_counter(), True
        else:
            start = EpochStart(epoch, Counters(epoch.number, self.plan.workers), ledger, sampler, on_replay)
        counters = start.counters
        counters.loader = self._history[-1].loader if self._history else next(_loader_numbers)
        self._history.append(counters)
        caller_looks.begin(self._history, ledger.is_resumed)
        self.current = start
        try:
            counters.waiting_since = counters.started
            self._start(start)
            counters.waiting_since = None
        except BaseException as error:
            self._abort(start, error)
            raise
        finally:
            if trace.recording is not None:
                trace.recording.note_wait(counters.loader, counters.epoch, counters.started, "start")
        counters.start_seconds = counters.seconds
        return start

    @property
    def has_guess(self) -> bool:
        return self._guess is not None

    def wants_guess(self) -> bool:
        """True once in an epoch, when all of it is loaded and it can no longer turn out to be a peek."""
        current, runner = self.current, self._runner
        if self.settings.between_epochs != "prefetch" or current is self._guessed_after:
            return False
        if current is None or runner is None or not runner.is_loaded or current.counters.only_peeked:
            return False
        self._guessed_after = current
        return True

    def begin_early(self, epoch: Epoch, sampler: QueuedOrder | None = None) -> None:
        """Start what is probably the next epoch. The caller is taken to leave its objects alone."""
        assert self.current is not None and self._runner is not None
        updates = tuple(update._replace(is_new=False) for update in self.current.epoch.updates)
        guess = Guess(self.plan, epoch._replace(updates=updates), sampler)
        self.no_guess_because = guess.obstacle
        if guess.obstacle is None:
            self._runner.begin_early(guess.start)
            self._guess = guess

    def _check_process(self) -> None:
        if self._pid != os.getpid() and self._runner is not None and self.plan.workers:
            raise RuntimeError("This loader was started in another process. Make a new one in this process.")
        self._pid = os.getpid()

    def _start(self, start: EpochStart) -> None:
        if self._runner is None:
            self.plan.loader = start.counters.loader
            self.watch_objects()
            for warning in self.plan.warnings:
                self._deferred.warn_once(warning, warning)
            uploader = Uploader.to(self.settings.device) if self.plan.workers and self.is_last_stage else None
            self.uploads = uploader is not None
            device = (
                Accelerator.current(self.settings.device) if self.settings.pin_memory or uploader else None
            )
            # Under torch's seeding, torch's own iterator gives this warning.
            if self.settings.pin_memory and device is None and not self.plan.policy.as_torch:
                self._deferred.warn_once("pin", _NOT_PINNED)
            if self.plan.workers:
                past = self._experience()
                runner: Runner = ParallelRunner(
                    self.plan, self.settings, self._deferred, device, past, uploader
                )
            else:
                runner = self.plan.inline_runner(self.settings, self._deferred, device)
            try:
                runner.start()
                self._runner = runner
            except BaseException:
                runner.close()
                raise
            self._hold_loop()
        self._runner.begin(start)
        self._deferred.flush()

    @guarded
    def replay(self, around: Callable[[Callable[[], Any], int], Any]) -> None:
        """Have a resumed epoch make its earlier batches again now, and not when its first is wanted."""
        assert self._runner is not None
        self._runner.replay(around)

    def _experience(self) -> Experience:
        self._measurements = self.plan.measurements(self._measurements, self.settings)
        brief = any(last.complete and last.seconds < _BRIEF_EPOCH_S for last in self._history[-2:-1])
        self.choice = self._next_choice()
        return Experience(self._measurements, brief, self.choice)

    def _next_choice(self) -> WorkerCount | None:
        """What the last workers have shown, within the memory that is free now."""
        if not self.plan.is_resized:
            return None
        most, shards = self.plan.workers, len(self.plan.shards) if self.plan.num_shards else 0
        if self.choice is None or (self.choice.most, self.choice.shards) != (most, shards):
            cpus = resources.cpu_share()
            return ShardWorkerCount(most, cpus, shards) if shards else WorkerCount(most, cpus)
        choice = self.choice.copy()
        if choice.memory is not None:
            choice.fit(memory_room(resources.memory(), choice.memory.each, resources.local_ranks()))
        choice.note_new_workers()
        return choice

    def batches(self) -> Iterator[Any]:
        """The latest epoch's batches. Unlike a generator, this can still be asked after it has raised."""
        if self.current is None:
            raise RuntimeError(NOT_STARTED)
        return map(self._next, itertools.repeat(self.current))

    @guarded
    def _next(self, start: EpochStart) -> Any:
        counters, runner = start.counters, self._runner
        if counters.complete:
            raise StopIteration
        if start is not self.current or runner is None or counters.ended is not None:
            raise RuntimeError(STOPPED)
        self._check_process()
        asked_at = time.perf_counter()
        try:
            try:
                counters.waiting_since = asked_at
                batch = runner.next()
                while type(batch) is LeftOut and start.sampler is None:  # a sampler's pass must read on first
                    batch = runner.next()
                counters.batches += type(batch) not in (FailedBatch, LeftOut)
                if counters.batches >= counters.clues.note_at:
                    caller_looks.note_batch(counters, batch, self._own_places)
                return batch
            except CannotPool:
                untouched = not start.ledger.skipped and not any(other.batches for other in self._history)
                if not (untouched and (plan := self._without_pooling())):
                    raise
            self.configure(plan, self.settings)
            self._start(start)
            return self._next(start)
        except StopIteration:
            counters.complete = True
            caller_looks.note_level(counters, self._own_places, at_end=True)
            raise
        except BaseException as error:
            if start is self.current:
                self._abort(start, error)
            raise
        finally:
            counters.waiting_since = None
            if trace.recording is not None:
                trace.recording.note_wait(
                    counters.loader, counters.epoch, counters.step_waits_since(asked_at)
                )

    def _own_places(self) -> list[Named]:
        """The user's objects that load in this process."""
        parts = [*filter(None, [self._caller]), *(() if self.plan.workers else self.plan.parts)]
        return [place for part in parts for place in places_of(part)]

    def _abort(self, start: EpochStart, error: BaseException) -> None:
        """End an epoch that may have lost a batch. After an interrupt, nothing is waited for."""
        self._interrupted = self._interrupted or not isinstance(error, Exception)
        start.counters.note_end()
        if self._runner is not None and self.plan.workers:
            self._runner.end(wait=False)

    @guarded
    def end(self) -> None:
        """End the epoch, if there is one, and release what it held."""
        if self.current is None or self.detached:
            return
        counters = self.current.counters
        counters.note_end()
        error = self._runner.end(wait=not self._interrupted) if self._runner else None
        if error is not None and not counters.complete:
            self._deferred.warn(f"Releasing an epoch failed: {error}")
        self._deferred.flush()
        try:
            if error is not None and counters.complete:
                raise error
        finally:
            del error  # or its traceback would hold it, and with it the loader

    @guarded
    def close(self) -> None:
        """Stop every process and thread. A later epoch starts new ones."""
        if self.detached:
            return
        try:
            if self._runner is not None:
                self._runner.prepare_to_close()
            self.end()
        finally:
            self._close_runner()

    def shut_down(self) -> None:
        """As ``close``, for a loader whose user has asked for it. The event loop goes too."""
        try:
            self.close()
        finally:
            self._lease = None

    def _close_runner(self) -> None:
        runner, self._runner, self._guess = self._runner, None, None
        if runner is not None:
            runner.close()  # if this is interrupted, dropping the runner stops the workers

    @guarded
    def take_states(self) -> None:
        """For a checkpoint. A pipe of the caller's may be reading from another thread."""
        if self._runner is not None and self.is_last_stage and not self.detached:
            self._runner.take_states()

    # ---- reports

    @property
    def running(self) -> bool:
        return self._runner is not None

    def workers(self) -> list[WorkerHandle]:
        return self._runner.workers() if self._runner else []

    def stats(self) -> Stats:
        now, epochs = self._runner.stats() if self._runner else Stats(), self._history
        budget = epochs[-1].budget_bytes if epochs else 0
        rows = tuple(counters.so_far().freeze() for counters in epochs)
        return dataclasses.replace(now, mode=self.plan.mode, memory_budget=budget, epochs=rows)

    def describe_limits(self) -> str:
        """The lines of ``explain()`` that follow the plan."""
        if not (self.plan.workers or self.plan.overlaps_samples):
            return ""
        settings, choice = self.settings, self.plan.is_resized and (self.choice or self._next_choice())
        depth = settings.fixed_prefetch(choice.running if choice else self.plan.workers)
        workers = ""
        if choice:
            workers = "\n" + textwrap.fill(
                choice.describe(settings.keeps_workers), 100, subsequent_indent="  "
            )
        depth = depth or self.plan.remote_calls * BATCHES_FOR_EACH_CALL
        batches = f"{depth} batches" if depth else "the fewest batches that keep the consumer fed"
        budget = format_size(self.stats().memory_budget or settings.budget_bytes(free_memory()))
        between = settings.between_epochs
        if self.no_guess_because:
            between += f", but nothing is loaded early, because {self.no_guess_because}"
        return f"{workers}\nIn flight: at most {budget} and {batches}.\nBetween epochs: {between}."
