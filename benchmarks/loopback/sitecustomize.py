"""Refuses every network address but loopback, in each Python process that has this folder on its path."""

import ipaddress
import sys

_WITH_ADDRESS = ("socket.bind", "socket.connect", "socket.sendmsg", "socket.sendto")
_WITH_HOST = ("socket.getaddrinfo", "socket.gethostbyaddr", "socket.gethostbyname", "socket.getnameinfo")

allowed: set[str] = set()  # the hosts that this process has used


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check(event: str, arguments: tuple) -> None:
    if event in _WITH_ADDRESS and isinstance(arguments[1], tuple):  # any other is a Unix socket's
        host = arguments[1][0]
    elif event in _WITH_HOST:
        host = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
    else:
        return
    if not _is_loopback(str(host)):
        problem = f"Refused {event} for {host!r}, which is not loopback."
        print(problem, file=sys.stderr, flush=True)  # also where a library swallows the error
        raise RuntimeError(problem)
    allowed.add(str(host))


sys.addaudithook(_check)
