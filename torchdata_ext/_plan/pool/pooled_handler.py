"""What a worker of a pooled plan does with a task: load samples, or make a batch of them."""

import functools
import pickle
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any, cast

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import ExceptionWrapper, Unsendable
from torchdata_ext._engine.worker.handler import Answer, Cancelled, Host, TaskHandler, pack
from torchdata_ext._plan.worker_tail import WorkerTail
from torchdata_ext._rng.generators import AnyGenerator
from torchdata_ext._samples.ordered_map import Work
from torchdata_ext._samples.tail import Tail
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import FAILED
from torchdata_ext._transport import codec, delivery, items, payloads, rows
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice, RowBuffer
from torchdata_ext._transport.measure import added_size
from torchdata_ext._transport.payloads import BufferRange, Payload

_LONGEST_BUNDLE_S = 0.05  # then the batches that are done are sent, and the rest declined
_LATE_GENERATOR = (
    "Loading has made a random generator and kept it, so its draws depend on which worker gets which sample, "
    "not on the seed. Make it in __init__, use torchdata_ext.rng(), or leave mode out."
)


def _no_rows(row: int, sample: Any) -> None:
    return None


class PooledHandler(TaskHandler[m.Load | m.LoadSeveral | m.Finish]):
    """Runs a tail on whichever items it is sent, and holds nothing between tasks."""

    def __init__(self, host: Host, tail: Tail, setup: m.Setup) -> None:
        self._host, self._tail, self._loader = host, tail, WorkerTail(host, tail, setup.slot)
        self._runner, self.meter, self._serial = self._loader.runner, self._loader.runner.meter, 0
        self._halted = -1  # the revision of the task that went over its allowance
        # The generators that loading has made, or None until they have been looked for after the first task.
        self._made: list[AnyGenerator] | None = None if setup.workers > 1 else []
        self._has_loaded = False
        self._last_stage = tail.last_stage
        self._last_item_stage = tail.item_stages[-1].name if tail.item_stages else "the source"

    def begin(self, epoch: Epoch, start: m.Places) -> None:
        self._halted = -1
        self._runner.begin(epoch)

    def look_ahead(self) -> None:
        if self._made is None and self._has_loaded:
            self._made = self._runner.randomness.unknown_generators()

    def close(self) -> None:
        self._loader.close()

    def end(self, release: bool) -> None:
        self.close()
        if self._made:  # a generator that is still there at the end was not made for a single sample
            made, self._made = self._made, []
            if set(map(id, made)) & set(map(id, self._runner.randomness.unknown_generators())):
                self._host.warn("generator", _LATE_GENERATOR)
        if release:
            self._runner.release()

    def run(self, task: m.Load | m.LoadSeveral | m.Finish) -> Answer:
        self._serial = task.serial
        try:
            return self._load_several(task) if isinstance(task, m.LoadSeveral) else self._attempt(task)
        finally:
            self._loader.finish(id(task))

    def _declines(self, task: m.Load | m.Finish) -> bool:
        return bool(self._host.page.recalled) or (
            task.allowance is not None and task.revision <= self._halted
        )

    def _attempt(self, task: m.Load | m.Finish, samples: Iterator[Any] | None = None) -> Answer:
        if self._declines(task):
            return m.Declined(), []
        try:
            result, files = self._load(task, samples) if isinstance(task, m.Load) else self._finish(task)
        except Cancelled:
            raise
        except BaseException as error:
            return ExceptionWrapper.capture(error, self._host.name), []
        finally:
            failures = self._runner.failures.take()
        if failures and isinstance(result, m.Loaded):
            result = result._replace(failures=failures)
        if isinstance(result, (m.Loaded, m.Finished)) and result.halted:
            self._halted = task.revision
        return result, files

    def _work(self, task: m.Load) -> Work:
        position = self._tail.start_of(task.batch, task.size) + task.start
        return Work(task.items, position, len(task.items), task.others or task.items)

    def _work_of(self, message: object) -> tuple[int, Work] | None:
        if isinstance(message, m.Load) and message.serial == self._serial and not self._declines(message):
            return id(message), self._work(message)
        return None

    def _load_several(self, task: m.LoadSeveral) -> Answer:
        size, limits = self._tail.batch_size, (task.allowance, task.revision, False)
        # Boxed items are left to their own batch, since opening one can fail.
        in_one_go = items.all_ints(task.items) and self._runner.select(task.items[:1]) is None
        in_one_go = in_one_go and not self._tail.replaces_within_batch
        samples = (
            self._runner.samples(Work(task.items, task.batch * size, len(task.items))) if in_one_go else None
        )
        leaves: list[bytes] = []
        others: list[m.Result] = []
        largest, overdue_at = 0, time.monotonic() + _LONGEST_BUNDLE_S
        for number, buffer in enumerate(task.buffers):
            chunk, target = task.items[number * size : (number + 1) * size], RowBuffer(task.layout, buffer)
            load = m.Load(task.serial, task.batch + number, size, 0, chunk, target, None, False, *limits)
            result, files = self._attempt(load, samples)
            is_usual = isinstance(result, m.Loaded) and not (result.halted or result.failures)
            part = cast(m.Loaded, result).content if is_usual else None
            if not isinstance(part, BatchSlice) or part.loose or part.payload.spans:
                others.append(result)
                break
            leaves.append(part.payload.stream)
            largest = max(largest, cast(m.Loaded, result).sample_bytes)
            if time.monotonic() > overdue_at:
                break
        others += [m.Declined()] * (len(task.buffers) - len(leaves) - len(others))
        return m.LoadedSeveral(leaves, largest, others), files

    def _load(self, task: m.Load, samples: Iterator[Any] | None) -> Answer:
        host, tail = self._host, self._tail
        target = None if task.rows is None else host.buffers.rows_of(task.rows, task.size)
        plain_bytes = target and target.layout.plain_bytes
        if task.rows is not None and target is not None:
            for offset, each in target.large_fields:
                host.buffers.prepare(task.rows.buffer, offset + task.start * each, len(task.items) * each)
        base, grain, self._has_loaded = tail.start_of(task.batch, task.size), tail.grain, True
        not_counted = self._runner.scan.objects if task.finish else ()
        entries: list[Any] = []
        loose, missing, held, largest, halted = [], [], 0, 0, False
        check, write = host.check, _no_rows if target is None else target.write
        allowance = sys.maxsize if task.allowance is None else task.allowance
        check(base + task.start)
        selection = self._runner.select(task.items) if samples is None and target is not None else None
        if selection is not None and target is not None and selection.write(target.fields, task.start):
            payload = Payload(pickle.dumps([[]] * len(task.items), 5), payloads.NO_BUFFER, [])
            part = BatchSlice(task.start, len(task.items), payload, frozenset())
            return m.Loaded(part, plain_bytes or 0, False, None), []
        samples = samples or self._loader.samples(id(task), self._work(task), self._work_of)
        for row in range(task.start, task.start + len(task.items)):
            check(base + row)
            sample = next(samples)
            if sample is FAILED:
                entries.append(None)
                missing.append(row)
                if halted and not task.whole and len(entries) % grain == 0:
                    break
                continue
            entry, size = write(row, sample), plain_bytes
            if entry is None:
                entry, size = sample, None
                loose.append(row)
            del sample  # before the next one is made
            entries.append(entry)
            size = size or added_size(entry, not_counted)
            held += size
            if size > largest:
                largest = size
            if held > allowance:
                halted = True
                if not task.whole and len(entries) % grain == 0:
                    break
        described = rows.describe(entries[loose[0] - task.start]) if loose and tail.stacks else None
        per_sample = largest if halted else -(-held // len(entries))
        if task.finish and len(entries) == task.size:
            host.check(status.finishing(task.batch))
            if not (kept := _without(entries, missing)):
                return m.Loaded(None, 0, False, None), []
            payload, files = self._send(self._runner.join(kept, task.batch), task.space)
            return m.Loaded(payload, per_sample, halted or _is_over(payload, task), described), files
        try:
            if plain_bytes and not loose:  # numbers alone, for which plain pickle is quicker
                packed = codec.Packed(pickle.dumps(entries, 5), [])
            else:
                packed = pack(entries, self._last_item_stage, entries[0])
        except Unsendable:
            if tail.only_joins:
                raise
            return m.Indivisible("its samples cannot be pickled"), []
        payload, files = host.buffers.place(packed, task.space)
        part = BatchSlice(task.start, len(entries), payload, frozenset(loose), frozenset(missing))
        return m.Loaded(part, max(per_sample, -(-payload.extent // len(entries))), halted, described), files

    def _send(self, batch: Any, space: BufferRange | None) -> tuple[Payload, Files]:
        return self._host.buffers.place(pack(batch, self._last_stage, batch), space)

    def _finish(self, task: m.Finish) -> Answer:
        buffers = self._host.buffers
        self._host.check(status.finishing(task.batch))
        # The user's functions may keep what they are given, and these buffers will be used again.
        read: payloads.Read = buffers.read if self._tail.only_joins else lambda *at: buffers.read(*at).copy()
        entries = delivery.entries(task.slices, read)
        loose = {row for part in task.slices for row in part.loose}
        missing = {row for part in task.slices for row in part.missing}
        if task.rows is None:
            batch = self._runner.join(_without(entries, missing), task.batch)
        else:
            target = buffers.rows_of(task.rows, len(entries))
            for row in sorted(loose):  # loaded before the layout was known
                if (plain := target.write(row, entries[row])) is not None:
                    entries[row] = plain
                    loose.remove(row)
            if apart := loose | missing:
                samples = [e if row in apart else target.sample(row, e) for row, e in enumerate(entries)]
                batch = self._runner.join(_without(samples, missing), task.batch)
            elif self._tail.batch_stages:
                collated = target.layout.batch(functools.partial(read, task.rows.buffer), entries)
                batch = self._runner.transform(collated, task.batch)
            else:
                payload, files = self._send(entries, None)
                return m.Finished(BatchSlice(0, len(entries), payload, frozenset())), files
        payload, files = self._send(batch, task.space)
        return m.Finished(payload, _is_over(payload, task)), files


def _without(samples: list[Any], missing: Collection[int]) -> list[Any]:
    return [sample for row, sample in enumerate(samples) if row not in missing] if missing else samples


def _is_over(payload: Payload, task: m.Load | m.Finish) -> bool:
    return task.allowance is not None and payload.extent > task.allowance
