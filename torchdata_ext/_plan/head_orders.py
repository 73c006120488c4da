"""The entries of a graph's head, in whichever process runs it."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CannotPool, WorkerError, unsendable, with_text_of_traceback
from torchdata_ext._engine.order import Order, Taken
from torchdata_ext._pipes import graph, pipes
from torchdata_ext._pipes.indices import items_from
from torchdata_ext._samples.concurrent_map import holds_a_file
from torchdata_ext._samples.meter import Reading
from torchdata_ext._samples.tail import Tail
from torchdata_ext._state.cursor import END
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import LimitReached, describe_item
from torchdata_ext._state.ledger import Ledger, Receipt
from torchdata_ext._streams.branch import Branch
from torchdata_ext._streams.branch_runner import BranchRunner
from torchdata_ext._streams.streams import Stream
from torchdata_ext._transport import items

_HOLDS_A_FILE = (
    "concurrency cannot read ahead of item {}, which holds an open file. Give the map paths or bytes, and "
    "open each file inside it."
)


def boxed_entries(
    source: Iterator[Any], size: int, drop_last: bool, stage: str, cheap: bool = False, attaches: bool = False
) -> Iterator[m.Entry]:
    """The entries for workers. Unless a head is cheap, it may reuse an item's memory for the next."""
    boxer = items.EntryBoxer(size)

    def box(item: Any) -> Any:
        if type(item) is int:
            return item
        try:
            return boxer.box(item) if attaches else items.box(item)
        except Exception as error:
            fix = (
                "Move sharding_filter() or sharding_round_robin_dispatch() before the stage that makes it, "
                "or use sharding_filter() with mode='replicas'."
            )
            raise CannotPool(unsendable(item, stage, error, fix)) from None

    for group in pipes.groups(source if cheap else map(box, source), size, drop_last):
        boxed = list(map(box, group)) if cheap and not items.all_ints(group) else group
        boxer.end_entry()
        yield m.Entry(boxed, items.size(boxed))


def _copied_entries(source: Iterator[Any], size: int, drop_last: bool) -> Iterator[m.Entry]:
    """Those for the calling process. The items are copied, as they would be on their way to a worker."""
    for group in pipes.groups(source, size, drop_last):
        yield m.Entry(group if items.all_ints(group) else list(map(pipes.copied, group)), 0)


class CheapOrder(Order):
    """Runs a head that only orders what it holds, on the thread that takes its entries."""

    def __init__(self, head: Branch, tail: Tail, for_workers: bool) -> None:
        self._runner, self._tail, self._for_workers = BranchRunner(head), tail, for_workers
        self._entries: Iterator[m.Entry] = iter(())

    def begin(self, epoch: Epoch, ledger: Ledger) -> None:
        super().begin(epoch, ledger)
        self._runner.prepare(epoch)
        root, size, drop_last = self._runner.root, self._tail.batch_size, self._tail.drop_last
        source = items_from(root, ledger.skipped * size, epoch.offset)
        if self._for_workers:
            with contextlib.suppress(TypeError, NotImplementedError):
                self.length = len(root) // size
            name = graph.name(graph.pipes(root)[-1])
            self._entries = boxed_entries(source, size, drop_last, name, cheap=True)
        else:
            self._entries = _copied_entries(source, size, drop_last)

    def _read(self) -> Taken:
        try:
            return next(self._entries, m.Exhausted())
        except Exception as error:
            error.__context__ = None  # frames hold their callers, which will hold the error
            return with_text_of_traceback(error)

    def reading(self) -> Reading:
        self._runner.look_at_buffers()
        return self._runner.meter.read()

    def end(self, release: bool) -> None:
        self._entries = iter(())
        self._runner.end(release)


class StreamOrder(Order):
    """Reads a head that has the user's code in it, in the calling process. Its owner begins the stream.

    A source may reuse an item's memory for the next. So each item is made only when the last has gone
    through the maps or, if the tail reads ahead, is copied.
    """

    def __init__(self, head: Stream, tail: Tail, is_read_ahead: bool) -> None:
        self._head, self._size, self._is_read_ahead = head, tail.batch_size, is_read_ahead
        self._least = tail.batch_size if tail.drop_last else 1  # items that make a batch
        self._count = 0  # of the latest entry's items
        # What has ended the order. As an entry, it would be held by the frames of its own traceback.
        self.failure: Raised | None = None
        self._at_limit: Receipt | None = None

    def begin(self, epoch: Epoch, ledger: Ledger) -> None:
        super().begin(epoch, ledger)
        self.failure = self._at_limit = None

    def _read(self) -> Taken:
        if self._head.ended or self.failure is not None:
            return m.Exhausted()
        try:
            self._head.catch_up()
            if not self._is_read_ahead:
                return m.Entry(cast(list[Any], self._items()), 0)
            found = list(map(_detached, self._items()))
        except WorkerError:
            raise
        except Exception as error:
            self.failure = Raised(error)
            return m.Exhausted()
        receipt = self._receipt()
        return m.Exhausted(receipt) if receipt.ended else m.Entry(found, 0, receipt)

    def _items(self) -> Iterator[Any]:
        head, self._count = self._head, 0
        while self._count < self._size:
            try:
                with head:
                    item = next(head.items, END)
            except LimitReached as limit:
                self._at_limit = head.receipt_at_limit(limit)
                return
            if item is END:
                return
            self._count += 1
            yield item

    def _receipt(self) -> Receipt:
        with self._head:
            return self._at_limit or self._head.receipt(ended=self._count < self._least)

    def receipt_of(self, entry: m.Entry) -> Receipt:
        return entry.receipt if self._is_read_ahead else self._receipt()

    def end(self, release: bool) -> None:
        self.failure = None


def _detached(item: Any) -> Any:
    if holds_a_file(item):
        raise CannotPool(_HOLDS_A_FILE.format(describe_item(item)))
    return pipes.copied(item)
