"""`serve`, `control` and `worker`: the commands that run until they are told to stop."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Annotated, NoReturn

import typer

from feedline._service.rest import DEFAULT_URL
from feedline.errors import FeedlineError
from feedline_server.cli import options
from feedline_server.cli.access_options import access_settings
from feedline_server.cli.logs import LogFormat, start_logging
from feedline_server.cli.options import DEFAULT_STATE_DIR, flag, flag_group
from feedline_server.cli.worker_options import worker_settings
from feedline_server.native.collector import lasting_objects
from feedline_server.net.access import Access
from feedline_server.worker.settings import WorkerSettings

log = logging.getLogger("feedline")

_LOOPBACK = "127.0.0.1"
_Logs = Annotated[LogFormat, flag("log-format", "json writes one object a line, for a log collector.")]


@flag_group("access", access_settings)
@flag_group("settings", worker_settings)
def serve(
    settings: WorkerSettings,
    access: Access,
    data_root: options.DataRoots,
    state_dir: options.StateDir = DEFAULT_STATE_DIR,
    database_url: options.DatabaseUrl = None,
    host: options.Host = _LOOPBACK,
    port: options.Port = 8400,
    workers: Annotated[
        int | None,
        flag("workers", "They share the cores and take GPUs in turn. [default: one for each GPU, or 1]", min=1),
    ] = None,
    log_format: _Logs = "text",
) -> None:
    """Run a control plane and its workers, and restart a worker that dies."""
    with _as_daemon(log_format) as stack:
        with lasting_objects():
            from feedline_server.cli.local_service import local_service

        service = stack.enter_context(
            local_service(
                data_root,
                state_dir,
                settings,
                host=host,
                port=port,
                workers=workers,
                access=access,
                database_url=database_url,
                log_format=log_format,
            )
        )
        with contextlib.suppress(_Terminated):
            log.info("serving at %s; Ctrl-C stops", service.url)
            _idle(service.workers.restart_dead)
        service.workers.stop(signal.SIGTERM, settings.drain_seconds)


@flag_group("access", access_settings)
def control(
    access: Access,
    state_dir: options.StateDir = DEFAULT_STATE_DIR,
    database_url: options.DatabaseUrl = None,
    host: options.Host = _LOOPBACK,
    port: options.Port = 8400,
    log_format: _Logs = "text",
) -> None:
    """Run a control plane, for workers to join."""
    with _as_daemon(log_format) as stack:
        with lasting_objects():
            from feedline_server.control.server import ControlServer

        server = ControlServer(state_dir, host, port, access, database_url)
        stack.callback(server.stop)
        log.info("serving at %s; Ctrl-C stops", server.url)
        _idle()


@flag_group("access", access_settings)
@flag_group("settings", worker_settings)
def worker(
    settings: WorkerSettings,
    access: Access,
    data_root: options.DataRoots,
    control: options.Control = DEFAULT_URL,
    host: options.Host = _LOOPBACK,
    port: options.Port = 0,
    tcp_port: Annotated[
        int, flag("tcp-port", "The port of the tcp transport; 0 takes any free one.", min=0, max=65535)
    ] = 0,
    advertise: Annotated[
        str | None,
        flag("advertise", "The address that trainers should use, if it differs.", metavar="HOST:PORT[,TCP_PORT]"),
    ] = None,
    device_id: Annotated[int, flag("device-id", "Which of the visible GPUs to use.", min=0)] = 0,
    log_format: _Logs = "text",
    child: Annotated[bool, typer.Option("--child", hidden=True)] = False,
    quiet: Annotated[bool, typer.Option("--quiet", hidden=True)] = False,
) -> None:
    """Run a worker, which joins a control plane and computes batches."""
    with _as_daemon(log_format, logging.ERROR if quiet else logging.INFO) as stack:
        with lasting_objects():
            from feedline_server.worker.daemon import Worker

        daemon = Worker(
            control,
            data_root,
            host=host,
            port=port,
            tcp_port=tcp_port,
            advertise=advertise,
            device_id=device_id,
            settings=settings,
            access=access,
        )
        stack.callback(daemon.stop)
        with contextlib.suppress(_Terminated):
            if child:
                threading.Thread(target=_stop_with_parent, daemon=True).start()
            _idle(daemon.exit_if_broken)
        daemon.drain(settings.drain_seconds)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unlike Ctrl-C lets workers drain."""


@contextlib.contextmanager
def _as_daemon(log_format: LogFormat, level: int = logging.INFO) -> Iterator[contextlib.ExitStack]:
    """Ctrl-C and SIGTERM unwind the block and end the command with status 0. A second one ends it at once."""

    def interrupt(received: int, _: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        raise _Terminated if received == signal.SIGTERM else KeyboardInterrupt

    start_logging(log_format, level)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            yield stack
    except FeedlineError as error:
        if log_format == "json":
            log.error("%(reason)s", {"reason": str(error), "error": type(error).__name__})
            sys.exit(1)
        raise


def _idle(check: Callable[[], None] = lambda: None) -> NoReturn:
    while True:
        time.sleep(0.2)
        check()


def _stop_with_parent() -> None:
    # The parent holds the other end of standard input, which closes even if the parent is killed.
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)
