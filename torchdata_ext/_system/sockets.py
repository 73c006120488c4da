"""Calls on non-blocking sockets that keep the GIL.

Python's own socket methods release the GIL. While the training loop is busy in Python, getting it back takes
5 ms each time, so a scheduler that made two such calls for each worker would starve them all.
"""

import ctypes
import mmap
import os
import socket
import struct
import sys

SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_CMSGHDR = struct.Struct("Nii")
_NATIVE = sys.platform == "linux"  # other systems lay these structures out differently


class _IoVec(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("size", ctypes.c_size_t))


class _MsgHdr(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_size", ctypes.c_uint),
        ("vectors", ctypes.POINTER(_IoVec)),
        ("vector_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_size", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.PyDLL(None, use_errno=True)
_libc.send.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int]
_libc.recvmsg.argtypes = [ctypes.c_int, ctypes.POINTER(_MsgHdr), ctypes.c_int]
_libc.send.restype = _libc.recvmsg.restype = ctypes.c_ssize_t


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def send(sock: socket.socket, data: bytes) -> int:
    return _checked(_libc.send(sock.fileno(), data, len(data), SEND_FLAGS))


class Receiver:
    """One channel's ``recvmsg_into`` and its buffers; only a blocking socket releases the GIL."""

    def __init__(self, sock: socket.socket, size: int, control_size: int) -> None:
        self._socket, self._native = sock, _NATIVE and sock.gettimeout() == 0
        memory = mmap.mmap(-1, control_size + size, mmap.MAP_PRIVATE)  # only the pages in use take memory
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._control, self._view = memoryview(memory)[:control_size], memoryview(memory)[control_size:]
        self._vector = _IoVec(address + control_size, size)
        self._header = _MsgHdr(None, 0, ctypes.pointer(self._vector), 1, address)

    def receive(self) -> tuple[memoryview, list[bytes], int]:
        """Return the data, valid until the next call, each control message's payload, and the flags."""
        if not self._native:
            size, messages, flags, _ = self._socket.recvmsg_into([self._view], len(self._control))
            return self._view[:size], [payload for _, _, payload in messages], flags
        header, payloads = self._header, []
        header.control_size = len(self._control)
        size = _checked(_libc.recvmsg(self._socket.fileno(), header, 0))
        if header.control_size:  # a stream socket gives one message at most
            end = _CMSGHDR.unpack_from(self._control)[0]
            payloads.append(bytes(self._control[_CMSGHDR.size : end]))
        return self._view[:size], payloads, header.flags
