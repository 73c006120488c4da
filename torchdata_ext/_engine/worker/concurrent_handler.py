"""A pooled worker under ``concurrency``."""

from collections.abc import Iterator

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.worker.handler import Answer, Host
from torchdata_ext._engine.worker.pooled_handler import PooledHandler
from torchdata_ext._engine.worker.sample_starter import SampleStarter, Wanted
from torchdata_ext._plan.tail import Tail
from torchdata_ext._stages.concurrent.tail_runner import ConcurrentTailRunner


class ConcurrentHandler(PooledHandler):
    """Takes each task's samples from a ``SampleStarter``."""

    def __init__(self, host: Host, tail: Tail, setup: m.Setup) -> None:
        super().__init__(host, tail, setup, runner := ConcurrentTailRunner(tail, setup.slot))
        self._starter, self._serial = SampleStarter(host, runner), 0

    def run(self, task: m.Load | m.LoadSeveral | m.Finish) -> Answer:
        self._serial = task.serial
        try:
            return super().run(task)
        finally:
            self._starter.finish(id(task))

    def _wanted(self, task: m.Load) -> Wanted:
        position = self._tail.start_of(task.batch, task.size) + task.start
        return Wanted(id(task), task.items, position, task.others or task.items)

    def _wanted_by(self, message: object) -> Wanted | None:
        is_due = (
            isinstance(message, m.Load) and message.serial == self._serial and not self._declines(message)
        )
        return self._wanted(message) if is_due and isinstance(message, m.Load) else None

    def _load(self, task: m.Load, samples: Iterator[object] | None) -> Answer:
        return super()._load(task, self._starter.samples(self._wanted(task), self._wanted_by))

    def end(self, release: bool) -> None:
        self.close()
        super().end(release)

    def close(self) -> None:
        self._starter.close()
