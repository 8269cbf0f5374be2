"""The service that one trainer has to itself. `feedline/plugin/_dataloader/private_service.py` starts it.

This process is the control plane, and keeps one worker running. The request comes as JSON on standard input, and the
answer goes to the descriptor that it names, so the token is in no command line and the output is the user's own.
Each process imports what it needs only once the other has been started, so that the two load side by side.
"""

import contextlib
import json
import logging
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from feedline._core.error_codes import encode_error
from feedline._core.settings import MAX_QUEUE_DEPTH
from feedline.errors import FeedlineError
from feedline_server.cli.logs import start_logging
from feedline_server.cli.supervisor import Supervisor
from feedline_server.native.collector import lasting_objects
from feedline_server.net.access import Access, hide_process
from feedline_server.user_code.pool.launching import preload

_LOOPBACK = "127.0.0.1"
_REQUEST = "FEEDLINE_PRIVATE_SERVICE"
_WATCH_SECONDS = 0.1
# A socket's whole path must fit in 107 bytes.
_LONGEST_FOLDER = 56


def _serve(request: dict[str, Any]) -> NoReturn:
    temporary = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="feedline-", dir=temporary if len(temporary) <= _LONGEST_FOLDER else "/tmp")
    listener = socket.create_server((_LOOPBACK, 0))
    url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
    workers = Supervisor(os.environ | {_REQUEST: json.dumps(request | {"folder": folder, "url": url})})
    signal.signal(signal.SIGTERM, lambda *_: _end(folder, workers.processes))
    threading.Thread(target=_watch_trainer, args=[request["parent"]], daemon=True).start()
    try:
        workers.add([sys.executable, "-P", "-m", __spec__.name])
        with open(request["answer"], "w") as answer:
            try:
                print(json.dumps(_start_control(request, folder, listener, workers)), file=answer)
            except FeedlineError as error:
                print(json.dumps({"error": encode_error(error)}), file=answer)
                raise SystemExit from None
        while True:
            time.sleep(_WATCH_SECONDS)
            workers.restart_dead()
    except Exception as error:
        if not isinstance(error, BrokenPipeError):
            logging.getLogger("feedline").exception("the DataLoader's own service has failed")
    finally:
        _end(folder, workers.processes)


def _start_control(request: dict[str, Any], folder: str, listener: socket.socket, workers: Supervisor) -> Any:
    with lasting_objects():
        from feedline_server.control.server import ControlServer
        from feedline_server.engine.machine import usable_cores

    control = ControlServer(Path(folder), _LOOPBACK, 0, Access(request["token"]), listener=listener)
    while not control.worker_ids():
        workers.require_all()
        time.sleep(0.02)
    return {"url": control.url, "threads": max(1, usable_cores() // request["ranks"])}


def _watch_trainer(pid: int) -> None:
    """Not by a pipe, which the trainer's forks would hold open."""
    while os.getppid() == pid:
        time.sleep(_WATCH_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _end(folder: str, workers: list[subprocess.Popen[bytes]]) -> NoReturn:
    """Nothing here is worth an orderly stop, and the trainer may be waiting to exit."""
    for worker in workers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
    while os.path.exists(folder):  # a request may still be writing
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _work(request: dict[str, Any]) -> NoReturn:
    if request["gpu"] is None:
        preload(request["libraries"], request["for_python"])
    with lasting_objects():
        from feedline_server.worker.daemon import Worker
        from feedline_server.worker.settings import WorkerSettings

    folder, gpu = request["folder"], request["gpu"]
    settings = WorkerSettings(
        "cpu" if gpu is None else "auto",
        socket_dir=Path(folder),
        batch_cache=0,
        allow_code=True,
        processes=MAX_QUEUE_DEPTH,  # they are forked only as a loader's num_workers needs them
    )
    worker = Worker(
        request["url"],
        ["/"],
        host=_LOOPBACK,
        port=0,
        tcp_port=0,
        advertise=None,
        device_id=gpu or 0,
        settings=settings.shared_by(request["ranks"], 1),
        access=Access(request["token"]),
    )
    # The control plane holds the other end of standard input, which closes if it is killed.
    while not select.select([0], [], [], _WATCH_SECONDS)[0]:
        worker.exit_if_broken()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
    raise SystemExit


if __name__ == "__main__":
    hide_process()
    start_logging("text", logging.ERROR)
    if _REQUEST in os.environ:
        _work(json.loads(os.environ.pop(_REQUEST)))
    _serve(json.loads(sys.stdin.readline()))
