"""A control plane in this process, with its workers as child processes."""

import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from feedline._arrays.cuda_driver import cuda_device
from feedline.errors import DeviceError
from feedline_server.cli.logs import LogFormat
from feedline_server.cli.supervisor import Supervisor
from feedline_server.control.server import ControlServer
from feedline_server.data.storage.roots import Roots
from feedline_server.net.access import Access, hide_process
from feedline_server.worker.settings import WorkerSettings


@dataclasses.dataclass(frozen=True)
class LocalService:
    url: str
    workers: Supervisor


@contextlib.contextmanager
def local_service(
    data_roots: Sequence[str | Path],
    state_dir: Path,
    settings: WorkerSettings,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    workers: int | None = 1,
    access: Access | None = None,
    database_url: str | None = None,
    quiet: bool = False,
    log_format: LogFormat = "text",
) -> Iterator[LocalService]:
    """Entered once every worker has joined. With `workers` None, there is one for each GPU."""
    roots = Roots(data_roots)
    settings.check(access or Access())
    if settings.allow_code:
        hide_process()
    gpus = 1 if settings.device == "cpu" else _gpu_count()
    workers = workers or gpus
    with contextlib.ExitStack() as stack:
        control = ControlServer(state_dir, host, port, access, database_url)
        stack.callback(control.stop)
        # These variables are meant for the command that was typed: FEEDLINE_PORT is the control plane's.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("FEEDLINE_")}
        supervisor = Supervisor(environment | control.variables_for_own_workers())
        stack.callback(supervisor.stop, signal.SIGINT)
        command = [sys.executable, "-P", "-m", "feedline_server", "worker", "--child", *["--quiet"] * quiet]
        command += ["--host", host, *(f"--data-root={folder}" for folder in roots.folders)]
        command += ["--log-format", log_format]
        shared, earlier = settings.shared_by(workers, -(-workers // gpus)), control.worker_ids()
        for number in range(workers):
            own = dataclasses.replace(shared, metrics_port=shared.metrics_port and shared.metrics_port + number)
            supervisor.add([*command, *_flags_for(own), "--device-id", str(number % gpus)])
        while len(control.worker_ids() - earlier) < workers:
            supervisor.require_all()
            time.sleep(0.1)
        yield LocalService(control.url, supervisor)


def _flags_for(settings: WorkerSettings) -> Iterator[str]:
    for name, value in dataclasses.asdict(settings).items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            yield from [flag] * value
        elif value is not None:
            yield from (f"{flag}={each}" for each in (value if isinstance(value, tuple) else [value]))


def _gpu_count() -> int:
    try:
        return max(1, cuda_device(0).device_count())
    except DeviceError:
        return 1
