"""`torchdata-ext monitor`: the main thread samples, draws, and waits for signals in between.

A command stays in our process group, so it keeps the terminal and its place in the shell's job control. It
follows that it gets Ctrl-C from the terminal itself, and that passing that one on would deliver it twice.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil

from torchdata_ext._system import signals, syscalls
from torchdata_ext._system.pacing import Metronome
from torchdata_ext._system.process_tree import UNREADABLE, ProcessTree
from torchdata_ext.monitor._display import LineDisplay, display_for
from torchdata_ext.monitor._history import History
from torchdata_ext.monitor._outputs import CommandError, Outputs
from torchdata_ext.monitor._sampler import Sampler

_FIRST_SAMPLE_S = 0.1  # a command that has just started holds nothing yet
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_JOB_CONTROL = (signal.SIGTSTP, signal.SIGCONT)
_FORWARDED = (*_ENDING, *_JOB_CONTROL, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)

# These exit statuses follow the shell's convention.
_EXIT_CANNOT_RUN = 126
_EXIT_NOT_FOUND = 127
_EXIT_SIGNAL_BASE = 128


def watch_command(command: list[str], outputs: Outputs, interval_s: float) -> int:
    with signals.SignalQueue((*_FORWARDED, signal.SIGWINCH)) as caught:
        caught.set_handler(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would lose the exit status
        child = _start(command)
        # Catch SIGCHLD only now. That of a failed start could reach another thread while the handler is being
        # removed, which Python reports as an error.
        caught.catch(signal.SIGCHLD)

        def forward(received: signals.ReceivedSignal) -> None:
            with suppress(ProcessLookupError, PermissionError):
                delivered = received.from_terminal and os.getpgid(child.pid) == os.getpgrp()
                if received.number in _FORWARDED and not delivered:
                    child.send_signal(received.number)

        tree, display = ProcessTree(child.pid), display_for(sys.stderr)
        history = _sample(tree, interval_s, display, caught.wait, forward, lambda: child.poll() is None)
        saved = _report(history, display, outputs)
    status = child.returncode if child.returncode >= 0 else _EXIT_SIGNAL_BASE - child.returncode
    return status or int(not saved)


def watch_pid(pid: int, outputs: Outputs, interval_s: float) -> int:
    tree = ProcessTree(pid)
    if not tree.root_is_alive():
        raise CommandError(f"no running process has pid {pid}; look the number up with `ps`")
    endings = []

    def note(received: signals.ReceivedSignal) -> None:
        if received.number in _ENDING:
            endings.append(received.number)

    with signals.SignalQueue((*_ENDING, *_JOB_CONTROL, signal.SIGWINCH)) as caught:
        exited = None  # without a pidfd, the exit is noticed when the next sample is due
        with suppress(OSError):
            exited = caught.enter_context(syscalls.pidfd_open(pid)).fileno()
        display = display_for(sys.stdout)
        history = _sample(
            tree,
            interval_s,
            display,
            lambda timeout_s: caught.wait(timeout_s, exited),
            note,
            lambda: not endings and not display.broken and tree.root_is_alive(),
        )
        saved = _report(history, display, outputs)
    return _EXIT_SIGNAL_BASE + endings[0] if endings else int(not saved)


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    environment = None
    with suppress(*UNREADABLE):  # pass on the original environment, without variables that imports added
        environment = psutil.Process().environ() or None
    try:
        # Descriptors that the shell opened are meant for the command.
        return subprocess.Popen(command, env=environment, close_fds=False)
    except FileNotFoundError:
        message = f"command {command[0]!r} was not found; check its spelling and the PATH"
        raise CommandError(message, _EXIT_NOT_FOUND) from None
    except OSError as error:
        message = f"cannot run {command[0]!r}: {error.strerror}; for a script, put its interpreter first"
        raise CommandError(message, _EXIT_CANNOT_RUN) from None


def _sample(
    tree: ProcessTree,
    interval_s: float,
    display: LineDisplay,
    wait: Callable[[float], list[signals.ReceivedSignal]],
    on_signal: Callable[[signals.ReceivedSignal], None],
    keep_going: Callable[[], bool],
) -> History:
    """Take and show snapshots while ``keep_going()``, and handle signals in the pauses between them."""
    history, clock = History(tree.pid), Metronome(interval_s, _FIRST_SAMPLE_S)
    sampler = Sampler(tree, history)
    with ExitStack() as stack:
        stack.callback(display.clear)
        stack.callback(sampler.stop)
        while keep_going():
            for received in wait(clock.pause_s()):
                on_signal(received)
                if received.number == signal.SIGTSTP:
                    display.clear()
                    signals.suspend()
                if received.number in (*_JOB_CONTROL, signal.SIGWINCH) and history.snapshots:
                    display.show(history.snapshots[-1])
            if clock.tick():
                snapshot = sampler.estimate() if sampler.is_recording else sampler.start(interval_s)
                if snapshot.processes:
                    display.show(snapshot)
    return history


def _report(history: History, display: LineDisplay, outputs: Outputs) -> bool:
    """Write the files and the summary, and return whether every file was written."""
    failures = outputs.write(history)
    display.summarise(history.snapshots)
    for failure in failures:
        with suppress(OSError):
            print(f"torchdata-ext: {failure}", file=sys.stderr)
    return not failures
