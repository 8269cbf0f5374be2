"""Starts the service that a process has to itself. `feedline_server/cli/private.py` is the other end."""

import atexit
import contextlib
import importlib.util
import json
import logging
import os
import secrets
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import torch

from feedline._client import Client
from feedline._code.files import is_users
from feedline._core.error_codes import decode_error
from feedline.errors import ArgumentError, UnavailableError

log = logging.getLogger("feedline")

_STOP_SECONDS = 10

# By the GPU that it computes on. Python data sets always get the one without, which needs no CUDA context.
_services: dict[int | None, "PrivateService"] = {}
_starting = threading.Lock()


class Started(NamedTuple):
    client: Client
    threads: int  # this rank's share of the cores


class PrivateService:
    """It starts in the background, and ends with the process that made it."""

    def __init__(self, gpu: int | None, for_python: bool) -> None:
        if not importlib.util.find_spec("feedline_server"):
            raise ArgumentError(
                "without service=URL the DataLoader starts a service of its own, and only Feedline's client is "
                "installed. Install the whole package, or pass the address of a service."
            )
        self._token, self._owner, self._gpu = secrets.token_hex(32), os.getpid(), gpu
        self._started: Started | None = None
        self._waiting = threading.Lock()
        answers, theirs = os.pipe()
        self._answers = open(answers, "rb")  # noqa: SIM115
        request = {"token": self._token, "parent": self._owner, "answer": theirs, "gpu": gpu, "ranks": _local_ranks()}
        request |= {"libraries": _large_libraries(), "for_python": for_python}
        try:
            # In its own session, Ctrl-C does not reach it.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "feedline_server.cli.private"],
                stdin=subprocess.PIPE,
                env=_environment(),
                pass_fds=[theirs],
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        atexit.register(self.stop)
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as stream:
            stream.write(json.dumps(request).encode() + b"\n")

    def started(self) -> Started:
        """Once its worker is up."""
        with self._waiting:
            self._started = self._started or self._await_start()
            return self._started

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self._answers.close()
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_STOP_SECONDS)

    def _await_start(self) -> Started:
        answer = json.loads(self._answers.readline() or b"{}")
        if "url" not in answer:
            status = self.process.wait()
            if "error" in answer:
                raise decode_error(*answer["error"])
            raise UnavailableError(
                f"the DataLoader's own service ended with status {status} as it started. Its output may say why, and "
                "`feedline doctor` tests this machine."
            )
        client = Client(answer["url"], token=self._token, ca_cert="", client_cert="", client_key="")
        client._control.waiting = "briefly"  # nothing starts it again at this address
        for worker in client.workers() if self._gpu is not None else ():
            if worker["device"] == "cpu":
                log.warning("the DataLoader's native path runs on %s", worker["device_reason"])
        return Started(client, answer["threads"])


def private_service(gpu: int | None = None, for_python: bool = True) -> PrivateService:
    """One that has ended is replaced. One that starts `for_python` imports its libraries meanwhile."""
    with _starting:
        if gpu not in _services or _services[gpu].process.poll() is not None:
            _services[gpu] = PrivateService(gpu, for_python)
        return _services[gpu]


def own_gpu(device: str | None) -> int | None:
    """The GPU of this rank, if a worker could use it. It starts no CUDA context, which a later fork could not use."""
    if not (importlib.util.find_spec("cupy") and (count := torch.cuda.device_count())):
        return None
    if number := (device or "").partition(":")[2]:
        return int(number)
    if torch.cuda.is_initialized():
        return torch.cuda.current_device()
    return _number("LOCAL_RANK", 0) % count


def _large_libraries() -> list[str]:
    """Those that this process has imported. A program may have a `datasets` of its own, which is sent with its data."""
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in ("torch", "torchvision", "datasets")}
    return [name for name, file in files.items() if file and not is_users(name, Path(file), ())]


def _local_ranks() -> int:
    return max(1, _number("LOCAL_WORLD_SIZE", 1))


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def _environment() -> dict[str, str]:
    kept = {key: value for key, value in os.environ.items() if not key.startswith("FEEDLINE_")}
    script = getattr(sys.modules["__main__"], "__file__", None)
    own = {os.getcwd(), os.path.dirname(os.path.realpath(script)) if script else None}
    # The program's own folder comes last, so that none of its modules hides one that only the server imports.
    folders = sorted(map(os.path.abspath, sys.path), key=own.__contains__)
    return kept | {"PYTHONPATH": os.pathsep.join(folders)}


def _forget_services() -> None:
    """A fork starts its own, which has its GPU and lasts as long as it does."""
    global _starting
    _inherited.extend(_services.values())
    _services.clear()
    _starting = threading.Lock()


_inherited: list[PrivateService] = []  # a Popen that is dropped warns of its running process
os.register_at_fork(after_in_child=_forget_services)
