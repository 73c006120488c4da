"""Small programs for the monitor to watch. None imports torch, so each starts at once."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager

_PRELUDE = """
import ctypes, mmap, os, signal, sys
MIB = 2**20

def ready(*words):
    os.write(1, " ".join(map(str, ["ready", *words, "\\n"])).encode())

def rename(name):
    ctypes.CDLL(None).prctl(15, name)

def idle_child():
    if not (pid := os.fork()):
        sys.stdin.read()
        os._exit(0)
    return pid

def anonymous(mib):  # unlike a bytes object on a free-threaded Python, it goes back as soon as it is deleted
    return mmap.mmap(-1, mib * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)

def memfd():
    return ctypes.CDLL(None).memfd_create(b"held", 0)

def fill(descriptor, mib):
    for _ in range(mib):
        os.write(descriptor, b"x" * MIB)
    return descriptor

def touch(descriptor):
    mapping = mmap.mmap(descriptor, 0)
    mapping[:: mmap.PAGESIZE]
    return mapping
"""


def program(source):
    """The command that runs `source`, and then waits for the end of its input."""
    return [sys.executable, "-S", "-c", f"{_PRELUDE}\n{textwrap.dedent(source)}\nsys.stdin.read()"]


@contextmanager
def running(source="ready()"):
    """Yield the process once it has called `ready`, with that call's arguments as `words`."""
    with subprocess.Popen(program(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        first, *process.words = process.stdout.readline().decode().split()
        assert first == "ready"
        yield process
