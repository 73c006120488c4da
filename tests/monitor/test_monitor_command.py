"""`torchdata-ext monitor` reports on a command or a pid, and stays out of the command's way.

Most tests fork and call `main`, which saves importing torch again.
"""

import csv
import json
import os
import re
import signal
import struct
import subprocess
import sys
import traceback
from contextlib import suppress

import pytest
from monitored import program, running

from torchdata_ext.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
termios = pytest.importorskip("termios")
fcntl = pytest.importorskip("fcntl")

REGION = r"\x1b\[1;(\d+)r"  # the rows that scroll
WHOLE_SCREEN = "\x1b[r"
REPORT_SIGNALS = """
numbers = {signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
ready(os.getpid())
while (info := signal.sigwaitinfo(numbers)).si_signo != signal.SIGTERM:
    ready(signal.Signals(info.si_signo).name, "passed on" if info.si_pid else "typed")
sys.exit(9)
"""


class Monitor:
    """The command line in a session of its own, on a terminal or with both outputs in one pipe."""

    def __init__(self, arguments, terminal):
        self.text = ""
        if terminal:
            self.input, stdin = os.openpty()
            self.output, stdout = os.dup(self.input), os.dup(stdin)
            self.resize(24)
        else:
            (stdin, self.input), (self.output, stdout) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            self._become_the_command_line(arguments, stdin, stdout, terminal)
        os.close(stdin)
        os.close(stdout)

    def _become_the_command_line(self, arguments, stdin, stdout, terminal):
        status = 99
        try:
            os.setsid()
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):  # a background job ignores some
                signal.signal(number, signal.SIG_DFL)
            for target, source in enumerate((stdin, stdout, stdout)):
                os.dup2(source, target)
            os.close(self.input)
            os.close(self.output)
            if terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.environ["TERM"] = "xterm"
            with open(1, "w") as sys.stdout, open(2, "w") as sys.stderr:
                try:
                    status = main(["monitor", *map(str, arguments)])
                except BaseException:
                    traceback.print_exc()
        finally:
            os._exit(status)

    def resize(self, rows):
        fcntl.ioctl(self.input, termios.TIOCSWINSZ, struct.pack("HHHH", rows, 80, 0, 0))

    def expect(self, pattern):
        while not (match := re.search(pattern, self.text)):
            assert self._read(), self.text
        return match

    def finish(self):
        while self._read():
            pass
        return self.wait()

    def wait(self):
        pid, self.pid = self.pid, None
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _read(self):
        with suppress(OSError):  # a terminal's end of file
            data = os.read(self.output, 65536)
            self.text += data.decode(errors="replace")
            return bool(data)
        return False


@pytest.fixture
def start():
    started = []

    def start(*arguments, terminal=False):
        started.append(Monitor(arguments, terminal))
        return started[-1]

    yield start
    for monitor in started:
        if monitor.pid:
            os.killpg(monitor.pid, signal.SIGKILL)
            monitor.wait()
        os.close(monitor.input)
        os.close(monitor.output)


def test_a_piped_command_keeps_its_arguments_environment_streams_and_status(tmp_path):
    source = """
    import json
    heap = b"x" * (64 * MIB)
    print(json.dumps([sys.argv[1:], sys.stdin.readline(), open("/proc/self/environ").read()]))
    sys.exit(3)
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KMP_")}
    arguments = ["--csv", "a b", "--", "-h"]
    command = [sys.executable, "-m", "torchdata_ext", "monitor", "--json", "m.json", "--csv", "m.csv", "--"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*command, *program(source), *arguments], cwd=tmp_path, env=environment, text=True, **pipes
    ) as process:
        for line in process.stderr:
            match = re.fullmatch(r"memory at [\d.]+ s: processes=1 .* anonymous=(\d+).* \(MiB\)\n", line)
            if int(match[1]) >= 64:
                break
        output, errors = process.communicate("typed\n")
    assert process.returncode == 3
    assert json.loads(output) == [arguments, "typed\n", "".join(f"{n}={v}\0" for n, v in environment.items())]
    assert "Highest sample" in errors
    assert "\x1b" not in errors
    totals = [each["total_pss"] for each in json.loads((tmp_path / "m.json").read_text())["snapshots"]]
    assert max(totals) > 64 * 2**20
    with (tmp_path / "m.csv").open(newline="") as file:
        assert [int(row["total_pss"]) for row in csv.DictReader(file) if row["kind"] == "tree"] == totals


def test_each_signal_is_passed_on(start):
    monitor = start("--", *program(REPORT_SIGNALS))
    monitor.expect("ready")
    for name in ("SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        os.kill(monitor.pid, signal.Signals[name])
        monitor.expect(f"{name} passed on")
    os.kill(monitor.pid, signal.SIGTERM)
    assert monitor.finish() == 9


def test_a_killed_command_gives_the_shells_status_and_still_its_plot(start, tmp_path):
    pytest.importorskip("matplotlib.figure")
    monitor = start("--plot", tmp_path / "m.png", "--", *program("ready(os.getpid())"))
    monitor.expect("memory at")
    os.kill(int(monitor.expect(r"ready (\d+) ")[1]), signal.SIGKILL)
    assert monitor.finish() == 137
    assert (tmp_path / "m.png").read_bytes().startswith(b"\x89PNG")


def test_a_command_that_ends_at_once_gets_its_files(start, tmp_path):
    pytest.importorskip("matplotlib.figure")
    monitor = start("--plot", tmp_path / "m.svg", "--json", tmp_path / "m.json", "true")
    assert monitor.finish() == 0
    assert {path.name for path in tmp_path.iterdir()} == {"m.svg", "m.json"}


def test_ctrl_c_reaches_the_command_once(start):
    monitor = start("--", *program(REPORT_SIGNALS), terminal=True)
    monitor.expect("ready")
    monitor.expect("total")
    os.kill(monitor.pid, signal.SIGSTOP)  # or the kernel might merge a second signal with the first
    os.waitpid(monitor.pid, os.WUNTRACED)
    os.write(monitor.input, b"\x03")
    monitor.expect("SIGINT typed")
    os.kill(monitor.pid, signal.SIGCONT)
    os.kill(monitor.pid, signal.SIGTERM)
    assert monitor.finish() == 9
    assert monitor.text.count("SIGINT") == 1


def test_a_terminal_gets_a_live_table_below_the_command_and_is_given_back(start):
    monitor = start("--", *program("rename(b'trainer'); ready(input().upper())"), terminal=True)
    monitor.expect(r"\d+ +trainer")
    top = int(monitor.expect(REGION)[1])
    assert min(map(int, re.findall(r"\x1b\[(\d+);1H", monitor.text))) == top + 1
    monitor.resize(40)
    monitor.expect(rf"\x1b\[1;{top + 16}r")
    os.write(monitor.input, b"hello\n\x04")
    assert monitor.finish() == 0
    assert "ready HELLO" in monitor.text
    last = monitor.text.rpartition(WHOLE_SCREEN)[2]
    assert "Highest sample" in last
    assert not re.search(REGION, last)


def test_stop_and_continue_are_passed_on(start):
    # The kernel drops a stop signal for a group with no shell, so the command catches it.
    source = """
    numbers = {signal.SIGTSTP, signal.SIGCONT}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    ready()
    for _ in numbers:
        ready(signal.Signals(signal.sigwait(numbers)).name)
    sys.exit()
    """
    monitor = start("--", *program(source))
    monitor.expect("ready")
    for name in ("SIGTSTP", "SIGCONT"):
        os.kill(monitor.pid, signal.Signals[name])
        monitor.expect(name)
    assert monitor.finish() == 0


def test_a_reader_that_leaves_costs_neither_the_command_nor_the_files(start, tmp_path):
    monitor = start("--json", tmp_path / "m.json", "--", *program("input(); sys.exit(4)"))
    monitor.expect("memory at")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), monitor.output)
    os.write(monitor.input, b"\n")
    assert monitor.wait() == 4
    assert json.loads((tmp_path / "m.json").read_text())["snapshots"]


def test_a_file_that_fails_at_the_end_is_reported_and_the_others_are_written(start, tmp_path):
    (tmp_path / "gone").mkdir()
    monitor = start(
        "--csv", tmp_path / "gone/m.csv", "--json", tmp_path / "m.json", "rmdir", tmp_path / "gone"
    )
    assert monitor.finish() == 1
    assert re.search("could not write .*m.csv", monitor.text)
    assert (tmp_path / "m.json").exists()


def test_a_pid_is_watched_until_it_ends(start):
    with running("ready(idle_child())") as process:
        monitor = start("--pid", process.pid)
        monitor.expect("processes=2")
        process.terminate()
        assert monitor.finish() == 0
    assert re.search(rf"Highest sample.*\n.*\n *{process.pid} ", monitor.text)


def test_ctrl_c_ends_only_the_watching_of_a_pid(start, tmp_path):
    with running() as process:
        monitor = start("--pid", process.pid, "--json", tmp_path / "m.json", terminal=True)
        monitor.expect("total")
        os.write(monitor.input, b"\x03")
        assert monitor.finish() == 130
    assert process.returncode == 0
    assert json.loads((tmp_path / "m.json").read_text())["pid"] == process.pid


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--pid 4194305", 1, "no running process has pid 4194305"),
        ("-- no-such-command", 127, "'no-such-command' was not found"),
        ("-- ./script.py", 126, "put its interpreter first"),
        ("--csv missing/m.csv -- touch ran", 1, "there is no folder"),
        ("--json . -- touch ran", 1, "it is a folder"),
        ("--csv m --json m -- touch ran", 1, "give each its own"),
        ("--plot m.txt -- touch ran", 1, "use .png"),
        ("--pid 1 -- touch ran", 2, "either a command"),
        ("", 2, "either a command"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_runs(
    arguments, status, message, tmp_path, monkeypatch, capfd
):
    if "--plot" in arguments:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").touch()
    assert main(["monitor", *arguments.split()]) == status
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert os.listdir() == ["script.py"]


def test_a_plot_without_matplotlib_gets_the_pip_command(tmp_path, monkeypatch, capfd):
    monkeypatch.delitem(sys.modules, "torchdata_ext.monitor._figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert main(["monitor", "--plot", str(tmp_path / "m.png"), "--", "true"]) == 1
    assert "pip install 'torchdata-ext[plot]'" in capfd.readouterr().err
