"""An interpreter that imports some libraries, and then only forks templates. `launching.py` is the other end."""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

from feedline_server.native.collector import rare_collections

# What Linux passes in one message.
_MOST_DESCRIPTORS = 253
_MOST_BYTES = 4096


def serve(requests: socket.socket, libraries: list[str], at_once: bool) -> None:
    if not at_once:
        select.select([requests], [], [])
    for name in ("feedline_server.user_code.pool.main", *libraries):
        with rare_collections(), contextlib.suppress(Exception):  # a template that needs it will say why
            importlib.import_module(name)
    sys.stdout.flush()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (request := socket.recv_fds(requests, _MOST_BYTES, _MOST_DESCRIPTORS))[0]:
        line, *descriptors = request[1]
        if not os.fork():
            try:
                requests.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _fork_template(socket.socket(fileno=line), dict(zip(json.loads(request[0]), descriptors, strict=True)))
            except (EOFError, ConnectionError):
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in request[1]:
            os.close(descriptor)


def _fork_template(line: socket.socket, renumbered: dict[int, int]) -> None:
    """It returns in both processes. This one stays only to tell how the template has ended."""
    from feedline_server.user_code.pool.launching import NUMBER
    from feedline_server.user_code.pool.main import main

    if not (template := os.fork()):
        os.setsid()
        with line:
            line.sendall(NUMBER.pack(os.getpid()))
        return main(Connection(next(iter(renumbered.values()))), renumbered)
    for descriptor in renumbered.values():
        os.close(descriptor)
    line.recv(1)
    line.sendall(NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(template, 0)[1])))


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), *json.loads(sys.argv[2]))
    os._exit(0)  # taking the libraries down is slow
