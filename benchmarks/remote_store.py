"""The samples of `remote_store`: 16 KB each, after 40 ms of a sleep or of an HTTP server on loopback.

Run as a program, this is that server. It prints its port, and ends when its standard input does.
"""

import asyncio
import contextlib
import http.client
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

LATENCY_S = 0.04
_BYTES = 16_000
_HOST = "127.0.0.1"
_HEADER = f"HTTP/1.1 200 OK\r\nContent-Length: {_BYTES}\r\n\r\n".encode()

_thread = threading.local()
_idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []


def _body(index: int) -> bytes:
    return np.full(_BYTES // 4, index, np.int32).tobytes()


def _sample(body: bytes) -> dict[str, Any]:
    data = np.frombuffer(body, np.int32).copy()
    return {"data": data, "index": int(data[-1])}


def sleep(index: int) -> dict[str, Any]:
    time.sleep(LATENCY_S)
    return _sample(_body(index))


async def sleep_async(index: int) -> dict[str, Any]:
    await asyncio.sleep(LATENCY_S)
    return _sample(_body(index))


def get(port: int, index: int) -> dict[str, Any]:
    """Each thread keeps a connection."""
    if not hasattr(_thread, "connection"):
        _thread.connection = http.client.HTTPConnection(_HOST, port)
    _thread.connection.request("GET", f"/{index}")
    return _sample(_thread.connection.getresponse().read())


async def get_async(port: int, index: int) -> dict[str, Any]:
    reader, writer = _idle.pop() if _idle else await asyncio.open_connection(_HOST, port)
    writer.write(f"GET /{index} HTTP/1.1\r\nHost: {_HOST}\r\n\r\n".encode())
    _, _, headers = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
    body = await reader.readexactly(int(headers.partition(b"Content-Length:")[2].split()[0]))
    _idle.append((reader, writer))
    return _sample(body)


@contextlib.contextmanager
def server() -> Iterator[int]:
    """Start the server in a process of its own, and give its port."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
            await asyncio.sleep(LATENCY_S)
            writer.write(_HEADER + _body(int(path[1:])))


async def _serve() -> None:
    listening = await asyncio.start_server(_answer, _HOST, 0, backlog=1024)
    print(listening.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)  # cancelling the connections that are still open would print an error for each


if __name__ == "__main__":
    asyncio.run(_serve())
