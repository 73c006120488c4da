"""The soak itself: which epochs it runs, how it disturbs them, and what it checks."""

import dataclasses
import faulthandler
import itertools
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from benchmarks.soak import cases
from benchmarks.soak.cases import CASES, MORE_CASES, Case
from benchmarks.soak.processes import Killer, Levels
from torchdata_ext import WorkerError

SEEDS = 4  # each case's epochs are drawn from so many, whose right batches are worked out once
HANG_S = 120
BREAK_SHARE, RESUME_SHARE, NEW_LOADER_SHARE, KEEP_SHARE = 0.15, 0.25, 0.04, 0.02
FUSE_EPOCHS = 1.2  # above 1, so that kills also hit a release, idle workers and a shutdown


class SoakFailed(Exception):
    pass


class Right(NamedTuple):
    """An epoch of an undisturbed loader."""

    batches: list[Any]
    failed_samples: int


def fingerprint(batch: dict[str, Any]) -> tuple[tuple[int, ...], int]:
    return tuple(batch["index"].tolist()), hash(batch["data"].numpy().tobytes())


def undisturbed(case: Case, seeds: int) -> list[Right]:
    """The right epochs, from the calling process alone if the number of workers must not matter."""
    epochs, loader = [], case.loader(case.workers if case.plan.by_worker else 0)
    for seed in range(seeds):
        cases.seed(loader, seed)
        epochs.append(Right(list(map(fingerprint, loader)), loader.stats().epochs[-1].failed_samples))
        if not case.has_every_item([index for indices, _ in epochs[-1].batches for index in indices]):
            raise SoakFailed(f"{case} does not give each item once, even undisturbed")
    loader.shutdown()
    return epochs


@dataclasses.dataclass
class Soak:
    epochs: int
    kills: int
    seed: int
    method: str

    def __post_init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._random = random.Random(self.seed)
        self._killer = Killer(self.seed)
        self._seeds = min(SEEDS, 1 + self.epochs // 50)
        chosen = [*CASES, *(MORE_CASES if self.epochs >= 100 else ())]
        self._right = {case: undisturbed(case, self._seeds) for case in chosen}
        self._kept: list[tuple[Any, Any]] = []
        self._epoch_s = 0.05  # a running mean
        self._loader: Any = None

    def _shut_down(self) -> None:
        loader, self._loader = self._loader, None
        if loader is not None:
            self.counts["workers replaced during an epoch"] += loader.stats().restarts
            loader.shutdown()

    def _new_loader(self, case: Case) -> None:
        self._shut_down()
        pick = self._random.choice
        workers = case.workers if case.plan.by_worker else pick([0, 1, 2, 3, 4, "auto", "auto"])
        self.counts['loaders with num_workers="auto"'] += workers == "auto"
        self._loader = case.loader(
            workers,
            self.method,
            between_epochs=pick(["release", "release", "keep", "restart"]),
            prefetch_batches=pick(["auto", 1, 3, 16]),
            memory_budget=pick(["auto", "300KiB", "2MiB"]),
            **({"concurrency": pick([2, 6, 32])} if "concurrency" in case.plan.options else {}),
        )
        self.counts["loaders"] += 1

    def _cases(self) -> Iterator[Case]:
        while True:
            yield from self._random.sample(list(self._right), len(self._right))

    def _check(self, batches: Iterable[Any], right: list[Any], what: str) -> None:
        for step, (batch, expected) in enumerate(itertools.zip_longest(batches, right)):
            found = batch and fingerprint(batch)
            if found != expected:
                raise SoakFailed(f"{what}, batch {step}: expected {expected}, got {found}")
            self.counts["batches checked"] += 1
            if hash(found) % 1000 < 1000 * KEEP_SHARE:
                self._kept = [*self._kept[-7:], (batch, expected)]
        if any(fingerprint(batch) != expected for batch, expected in self._kept):
            raise SoakFailed(f"{what}: a batch that was kept has changed")

    def _with_resumes(self, case: Case, stops: list[int]) -> Iterator[Any]:
        """An epoch's batches. After each of these numbers of them, a new loader goes on from a checkpoint."""
        for start, stop in itertools.pairwise([0, *stops]):
            yield from itertools.islice(self._loader, stop - start)
            state = json.dumps(self._loader.state_dict())
            self._new_loader(case)
            self._loader.load_state_dict(json.loads(state))
            self.counts["resumes"] += 1
        yield from self._loader

    def _epoch(self, case: Case, number: int) -> None:
        seed, what = self._random.randrange(self._seeds), f"Epoch {number}, {case}"
        right, failed = self._right[case][seed]
        steps = self._random.randrange(1, len(right)) if self._random.random() < BREAK_SHARE else None
        resumes = self._random.randint(1, 2) if self._random.random() < RESUME_SHARE else 0
        stops = sorted(self._random.sample(range(1, len(right) + 1), resumes))
        self.counts["breaks"] += steps is not None
        self.counts[f"epochs {case.name}"] += 1
        cases.seed(self._loader, seed)
        try:
            self._check(itertools.islice(self._with_resumes(case, stops), steps), right[:steps], what)
        except WorkerError as error:
            if "killed two workers" not in str(error):
                raise
            self.counts["epochs given up, as two kills hit one item"] += 1
            return
        if steps is None and (found := self._loader.stats().epochs[-1].failed_samples) != failed:
            raise SoakFailed(f"{what}: expected {failed} failed samples, got {found}")
        self.counts["failed samples counted"] += failed if steps is None else 0

    def _levels_with_a_loader(self) -> Levels:
        self._kept = []
        with CASES[0].loader(2, self.method) as loader:
            loader.seed(0)
            self._check(loader, self._right[CASES[0]][0].batches, "A quiet epoch")
            self._kept = []
            return Levels.read()

    def _stretch(self, number: int, case: Case) -> int:
        """Run one case from epoch ``number``. Return the number of the next epoch."""
        self._new_loader(case)
        try:
            for _ in range(max(1, self.epochs // len(self._right))):
                faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.__stderr__)
                self._killer.join()
                owed, left = self.kills - self._killer.kills, max(1, self.epochs - number)
                count = sum(self._random.random() < owed / left / 3 for _ in range(3))
                self._killer.light(min(owed, count), FUSE_EPOCHS * self._epoch_s)
                started = time.monotonic()
                self._epoch(case, number)
                self._epoch_s += (time.monotonic() - started - self._epoch_s) / 4
                number += 1
                if self._random.random() < NEW_LOADER_SHARE or self._finished(number):
                    break
        finally:
            self._shut_down()
        return number

    def _finished(self, number: int) -> bool:
        return number >= self.epochs and self._killer.kills >= self.kills

    def run(self) -> list[str]:
        """Return the report, or raise. The watchdog would end the process, so it must not outlast this."""
        faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.__stderr__)
        try:
            return self._run()
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _run(self) -> list[str]:
        started, number, order = time.monotonic(), 0, self._cases()
        levels = {"start, with a loader": self._levels_with_a_loader(), "start, without": Levels.read()}
        while not self._finished(number):
            number = self._stretch(number, next(order))
        self._killer.join()
        levels |= {"end, with a loader": self._levels_with_a_loader(), "end, without": Levels.read()}
        report = [
            f"{number} epochs and {self._killer.kills} kills in {time.monotonic() - started:.0f} s "
            f"(seed {self.seed}, {self.method}): no wrong, lost or repeated batch, and no hang",
            *(f"  {name}: {count}" for name, count in sorted(self.counts.items())),
            *(
                f"{name + ':':22}{levels[name]}"
                for name in sorted(levels, key=lambda name: "without" in name)
            ),
        ]
        if any(
            levels[f"end, {how}"].exceeds(levels[f"start, {how}"]) for how in ("with a loader", "without")
        ):
            raise SoakFailed("\n".join(["Something has grown.", *report]))
        return report
