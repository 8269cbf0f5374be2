"""The process that daemons are forked from. It imports nothing of the tests, which a real daemon would not have."""

import contextlib
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from numba.core.registry import cpu_target

from feedline_server.ops import operators

_MODULES = [
    "feedline_server.cli.app",
    "feedline_server.cli.local_service",
    "feedline_server.control.server",
    "feedline_server.worker.daemon",
    # Libraries import these on first use.
    "anyio._backends._asyncio",
    "httpcore",
    "pydantic.v1",
    "sqlalchemy.dialects.sqlite",
]


def preload():
    for name in _MODULES:
        importlib.import_module(name)
    operators()
    cpu_target.target_context.refresh()
    gc.freeze()  # or each fork's collector would copy every page


def serve(requests):
    """Returns only in a fork, with its arguments and its environment."""
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request = fork_and_report(*descriptors)
            signal.signal(signal.SIGINT, on_interrupt)
            return request
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def fork_and_report(to_the_test, log):
    """Only a parent learns an exit status, so this process stays to pass it on."""
    with Connection(to_the_test) as test:
        request = test.recv()
        if child := os.fork():
            with contextlib.suppress(ConnectionError):
                test.send(child)
                test.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
    return request


def run(arguments, environment):
    """Do what the interpreter does with `-m` or `-c`, and with two of its variables."""
    os.environ.clear()
    os.environ.update(environment)
    sys.dont_write_bytecode = bool(environment.get("PYTHONDONTWRITEBYTECODE"))
    folders = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each and each not in sys.path]
    sys.path[:0] = [os.getcwd(), *folders]
    if any(Path(folder, "sitecustomize.py").exists() for folder in folders):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    option, program, *rest = arguments
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    preload()
    run(*serve(socket.socket(fileno=int(sys.argv[1]))))
