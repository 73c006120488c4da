"""Framed messages, with open files attached, over a socket that joins exactly two processes.

No lock is shared, so a process that dies halfway through a message harms nobody: the half is dropped
with the socket. The loader's end never blocks; a worker's end does.
"""

import array
import errno
import io
import os
import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from torchdata_ext._system import forks, sockets
from torchdata_ext._transport.item_file import ItemFile

_HEADER = struct.Struct("<QII")  # bytes, item files, other files
_TRUNCATED = int(socket.MSG_CTRUNC)  # an enum is slow
_READ_BYTES = 1 << 16
_WRITE_BYTES = 1 << 17
_MOST_FILES = 200  # for one system call; Linux allows 253

Files = list[io.FileIO]


class HasFileno(Protocol):
    def fileno(self) -> int: ...


class _StandIn(bytearray):
    """Takes a file's place among a pickle's out-of-band buffers. Any object may be passed back for it."""

    file: io.FileIO


def _reduce_item_file(item_file: ItemFile) -> tuple[Any, ...]:
    stand_in = _StandIn()
    stand_in.file = item_file.file
    return ItemFile, (pickle.PickleBuffer(stand_in),)


class _MessagePickler(pickle.Pickler):
    dispatch_table = {ItemFile: _reduce_item_file}  # noqa: RUF012


def _encode(message: object) -> tuple[memoryview, Files]:
    """The pickle, and the files of the items in it."""
    stream, files = io.BytesIO(), []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if not isinstance(owner := memoryview(buffer).obj, _StandIn):
            return True
        files.append(owner.file)
        return False

    _MessagePickler(stream, 5, buffer_callback=is_in_band).dump(message)
    return stream.getbuffer(), files


class Channel:
    """One end of the socket between two processes. One thread of that process owns it at a time."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(blocking)
        sock.set_inheritable(False)
        self.socket = sock
        self.ended = False  # the other end is gone, and all that it sent has been read
        self.is_busy = False  # the last read was so large that the other end may soon run out of room
        self.inbox: deque[tuple[Any, Files]] = deque()
        self._blocking = blocking
        self._receiver = sockets.Receiver(sock, _READ_BYTES, socket.CMSG_SPACE(4 * _MOST_FILES))
        self._unread = bytearray()
        self._files: deque[io.FileIO] = deque()
        self._unsent: deque[tuple[bytearray, Files]] = deque()
        forks.private(self)

    @property
    def backlog(self) -> bool:
        return bool(self._unsent)

    def put(self, message: object, files: Sequence[HasFileno] = ()) -> None:
        """Queue a message for ``flush``. The caller may close its files at once, but not a socket.

        macOS may shut down a socket that no process has open, so keep it until the receiver has answered.
        """
        body, attached = _encode(message)
        frame = bytearray(_HEADER.pack(len(body), len(attached), len(files))) + body
        files = [*attached, *files]
        if not files and self._unsent and len(self._unsent[-1][0]) < _READ_BYTES:
            self._unsent[-1][0].extend(frame)
            return
        copies = [io.FileIO(os.dup(file.fileno()), "r+") for file in files]
        while len(copies) > _MOST_FILES:  # each group of files needs a byte to travel with
            self._unsent.append((frame[:1], copies[:_MOST_FILES]))
            del frame[:1], copies[:_MOST_FILES]
        self._unsent.append((frame, copies))

    def flush(self) -> None:
        """Send what the socket takes. What is meant for a dead process is dropped."""
        while self._unsent:
            data, files = self._unsent[0]
            try:
                sent = self._write(data, files)
            except BlockingIOError:
                if not self._blocking:
                    return
                self._await_room()
                continue
            except ConnectionError:
                sent = len(data)
            close_all(files)
            del data[:sent]
            if not data:
                self._unsent.popleft()

    def _write(self, data: bytearray, files: Files) -> int:
        """Send the files and the start of the data, and return how many bytes went.

        Where Linux sends a part or waits, macOS may refuse the whole call with ``EMSGSIZE``. If it refuses
        even one byte, the socket has no room for the files until the other end has read.
        """
        size = min(len(data), _WRITE_BYTES)
        while size:
            try:
                return self._write_once(bytes(data[:size]), files)
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
            size //= 2
        raise BlockingIOError

    def _write_once(self, data: bytes, files: Files) -> int:
        if not (files or self._blocking):
            return sockets.send(self.socket, data)
        rights = array.array("i", [file.fileno() for file in files])
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if files else []
        return self.socket.sendmsg([data], control, sockets.SEND_FLAGS)

    def _await_room(self) -> None:
        poller = select.poll()
        poller.register(self.socket, select.POLLOUT)
        poller.poll()

    def send(self, message: object, files: Sequence[HasFileno] = ()) -> None:
        self.put(message, files)
        self.flush()

    def read(self) -> bool:
        """Read once, moving whole messages to ``inbox``. Return whether anything came."""
        try:
            data, extra, flags = self._receiver.receive()
        except BlockingIOError:
            return False
        except ConnectionError:
            data, extra, flags = memoryview(b""), [], 0
        for rights in extra:
            for fd in array.array("i", rights):
                os.set_inheritable(fd, False)
                self._files.append(io.FileIO(fd, "r+"))
        if flags & _TRUNCATED:
            raise OSError("A shared buffer could not be received: too many open files. Raise `ulimit -n`.")
        self.ended, self.is_busy = not data, len(data) >= _READ_BYTES // 2
        self._unread += data
        self._parse()
        return not self.ended

    def receive(self) -> tuple[Any, Files]:
        """Wait for the next message, on a blocking channel."""
        while not self.inbox:
            if not self.read():
                raise EOFError
        return self.inbox.popleft()

    def _parse(self) -> None:
        unread = self._unread
        while len(unread) >= _HEADER.size:
            size, item_files, count = _HEADER.unpack_from(unread)
            end = _HEADER.size + size
            if len(unread) < end:
                return
            message = pickle.loads(unread[_HEADER.size : end], buffers=self._take(item_files))
            del unread[:end]
            self.inbox.append((message, self._take(count)))

    def _take(self, count: int) -> Files:
        return [self._files.popleft() for _ in range(count)] if count else []

    def close(self) -> None:
        self.socket.close()
        for queue in (self.inbox, self._unsent):
            while queue:
                close_all(queue.pop()[1])
        while self._files:
            self._files.pop().close()


def close_all(files: Files) -> None:
    while files:
        files.pop().close()
