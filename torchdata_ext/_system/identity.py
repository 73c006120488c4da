"""Tells this process from every other, also from those of other machines."""

import os

_DRAWN = os.urandom(8).hex()  # a forked child inherits it, but has another pid


def of_this_process() -> str:
    return f"{_DRAWN}-{os.getpid()}"
