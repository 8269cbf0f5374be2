"""Ports that stay free until a test uses them, and while its daemon restarts."""

import contextlib
import functools
import itertools
import socket

# Linux hands out only ports from 32768 up by itself.
_FIRST, _END, _BLOCK = 20_000, 32_000, 200
_claims = []


def free_port():
    """The next port is free too."""
    for port in itertools.islice(_own_ports(), _BLOCK):
        with contextlib.suppress(OSError), _listen(port), _listen(port + 1):
            return port
    raise OSError("all of this process's ports are in use")


def _listen(port):
    return socket.create_server(("127.0.0.1", port))


@functools.cache
def _own_ports():
    """An abstract socket's name claims a block for as long as this process lives."""
    _claims.append(claim := socket.socket(socket.AF_UNIX))
    for first in range(_FIRST, _END, _BLOCK):
        with contextlib.suppress(OSError):
            claim.bind(f"\0feedline-test-ports-{first}")
            return itertools.cycle(range(first, first + _BLOCK, 2))
    raise OSError("too many test processes are running")
