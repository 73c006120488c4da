"""Installs the engine in a process of ``torchdata-ext run``, and reports while it runs and when it ends."""

import contextlib
import math
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import util
from pathlib import Path
from typing import Any

from torchdata_ext import installation
from torchdata_ext._integrations import torch_patch
from torchdata_ext._integrations.entries import entries
from torchdata_ext._integrations.loader_log import LoaderLog
from torchdata_ext._report import trace
from torchdata_ext._run import files
from torchdata_ext._system import forks, signals
from torchdata_ext._system.termination import TerminationWatch
from torchdata_ext.monitor import _report

_FIRST_SAVE_S, _LONGEST_PAUSE_S = 1.0, 20.0  # the pause between two saves doubles from the one to the other
_LAST_WAIT_S = 30.0  # at the end, for a save that is under way


class Reporter:
    """Follows a program into its forks. Each process that runs a loader gets a ``_Process`` of its own."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._process: _Process | None = None
        self._log = LoaderLog(installation.checked(request["options"]), self._before_epoch)
        torch_patch.add(self._log)
        util.register_after_fork(self, Reporter._watch_child)
        if os.getpid() == request["pid"]:
            self._before_epoch()

    def _watch_child(self) -> None:
        """A forked child of multiprocessing's, such as a rank, exits without calling ``atexit``."""
        util.Finalize(None, self.end, exitpriority=-1)

    def _before_epoch(self) -> None:
        installation.PUBLISHER.start()
        if self._process is None or self._process.pid != os.getpid():
            self._process = _Process(self._request, self._log)
        self._process.watch_for_sigterm()

    def end(self) -> None:
        if self._process is not None and self._process.pid == os.getpid():
            self._process.end()


class _Process:
    """The outputs of one process. Until the end, its thread alone writes them."""

    def __init__(self, request: dict[str, Any], log: LoaderLog) -> None:
        self.pid, self._request, self._log = os.getpid(), request, log
        self._has_ended = False
        self._printed_batches: int | None = None
        self._names: dict[str, Path] = {}  # by option: the latest file
        self._complaints: set[str] = set()
        trace.recording = trace.Trace() if request["trace"] else None
        self._sigterm = TerminationWatch()
        self._stop_heard, self._stop_said = map(forks.private, socket.socketpair())
        self._thread = threading.Thread(target=self._main, name="torchdata_ext report", daemon=True)
        self._thread.start()

    def watch_for_sigterm(self) -> None:
        if not self._has_ended:
            self._sigterm.renew()

    def _main(self) -> None:
        signals.leave_to_other_threads()
        poller, every_s, pause_s = select.poll(), self._request["every"] or math.inf, _FIRST_SAVE_S
        poller.register(self._sigterm, select.POLLIN)
        poller.register(self._stop_heard, select.POLLIN)
        save_at = time.monotonic() if self._request["json"] or self._request["trace"] else math.inf
        print_at = time.monotonic() + every_s
        while True:
            wait_s = min(save_at, print_at) - time.monotonic()
            poller.poll(None if wait_s == math.inf else 1000 * max(0.0, wait_s))
            has_ended = self._has_ended
            if self._sigterm.has_fired():
                self._on_sigterm()
            if has_ended:
                return
            if time.monotonic() >= print_at:
                if self._log.records:
                    self._print()
                print_at = time.monotonic() + every_s
            if time.monotonic() >= save_at:
                self._save(is_last=False)
                save_at, pause_s = time.monotonic() + pause_s, min(2 * pause_s, _LONGEST_PAUSE_S)

    def _on_sigterm(self) -> None:
        try:
            self._save(is_last=self._sigterm.is_fatal)  # first, since nobody may be reading standard error
            self._print_if_new()
        finally:
            self._sigterm.take_usual_course()

    def end(self) -> None:
        if self._has_ended:
            return
        self._sigterm.stop()
        self._has_ended = True
        self._stop_said.send(b"\0")
        self._thread.join(_LAST_WAIT_S)
        with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
            sys.stdout.flush()
        self._save(is_last=True)
        self._print_if_new()

    def _print_if_new(self) -> None:
        """One SIGTERM may be heard several times, and the end may follow it at once."""
        records = self._log.records.copy().values()
        batches = sum(epoch.batches for record in records for epoch in record.epochs)
        if batches != self._printed_batches:
            self._printed_batches = batches
            self._print()

    def _print(self) -> None:
        _say(f"\n{installation.text_of(self._log)}")

    def _save(self, is_last: bool) -> None:
        self._save_one("json", lambda: _report.as_json(self._log), is_last)
        self._save_one("trace", self._trace, is_last)

    def _save_one(self, option: str, text: Callable[[], str], is_last: bool) -> None:
        if self._request[option] is None:
            return
        rank = os.environ.get("RANK") if self._log.rank is None else str(self._log.rank)
        path = files.own_name(self._request[option], rank, self.pid == self._request["pid"])
        try:
            if is_last or not files.is_stream(path):
                files.rewrite(path, text())
            earlier, self._names[option] = self._names.get(option, path), path
            if earlier != path and earlier.stem.endswith(f".pid{self.pid}"):  # it has got a rank since
                earlier.unlink(missing_ok=True)
        except Exception as error:  # the program goes on, and a later save may work
            complaint = f"could not write {str(path)!r}: {getattr(error, 'strerror', None) or repr(error)}"
            if is_last or complaint not in self._complaints:
                self._complaints.add(complaint)
                _say(f"torchdata-ext: {complaint}")

    def _trace(self) -> str:
        assert trace.recording is not None
        labels, waits = {}, []
        for entry in entries(self._log):
            for record in entry.records:
                for latest in record.history[-1:]:
                    labels[latest.loader] = f"{entry.label}: {record.description}"
                    if (since := latest.waiting_since) is not None:
                        since, now = latest.step_waits_since(since), time.perf_counter()
                        waits.append(trace.Span(latest.loader, trace.LOOP, "wait", since, now, latest.epoch))
        return trace.recording.as_json(labels, waits)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # one write, so that the ranks' reports do not mix
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
