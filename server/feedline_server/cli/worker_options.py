"""The flags that `serve` and `worker` share."""

from pathlib import Path
from typing import Annotated, Any

from feedline._graph.user_code import packages_in
from feedline_server.cli.options import Device, flag, size_flag
from feedline_server.worker.settings import WorkerSettings


def worker_settings(
    device: Device = "auto",
    threads: Annotated[
        int | None, flag("threads", "CPU threads for each worker. [default: the usable cores]", min=1)
    ] = None,
    socket_dir: Annotated[
        Path | None,
        flag(
            "socket-dir",
            "For the shared-memory socket; trainers must see it at the same path. [default: the temporary folder]",
            metavar="DIR",
        ),
    ] = None,
    file_cache: Annotated[
        int | None,
        size_flag(
            "file-cache",
            "Memory in each worker for files that it has read, such as 20GiB. For slow storage. [default: none]",
        ),
    ] = None,
    batch_cache: Annotated[
        int | None,
        size_flag(
            "batch-cache",
            "Memory in each worker for batches that several trainers want; 0 for none. "
            "[default: a quarter of the budget, up to 2GiB]",
        ),
    ] = None,
    memory: Annotated[
        int | None,
        size_flag(
            "memory",
            "Each worker's budget for batches, caches and listings. [default: 3/4 of the container's or the machine's]",
        ),
    ] = None,
    gpu_memory: Annotated[
        int | None, size_flag("gpu-memory", "Each worker's budget on its GPU. [default: 3/4 of the GPU's]")
    ] = None,
    workers_on_gpu: Annotated[
        int, flag("workers-on-gpu", "How many workers divide the default --gpu-memory.", min=1, hidden=True)
    ] = WorkerSettings.workers_on_gpu,
    idle_seconds: Annotated[
        float, flag("idle-seconds", "Unload a pipeline that has had no loader for this long.", min=0)
    ] = WorkerSettings.idle_seconds,
    burst: Annotated[
        int,
        flag("burst", "Start this many batches at once for a trainer that is behind. For a shared GPU.", min=1, max=32),
    ] = WorkerSettings.burst,
    drain_seconds: Annotated[
        float, flag("drain-seconds", "After SIGTERM, how long a worker goes on for loaders that still need it.", min=0)
    ] = WorkerSettings.drain_seconds,
    allow_package: Annotated[
        list[str] | None,
        flag(
            "allow-package",
            "An installed package whose functions and operators pipelines may run. Repeat for more. [default: none]",
            metavar="NAME",
        ),
    ] = None,
    allow_code: Annotated[
        bool, flag("allow-code", "Run the Python that is sent with a pipeline, such as a data set. Needs a token.")
    ] = False,
    processes: Annotated[
        int | None, flag("processes", "The most processes for one version's Python. [default: --threads]", min=1)
    ] = None,
    metrics_port: Annotated[
        int | None,
        flag(
            "metrics-port",
            "A worker's HTTP port for /metrics, /healthz and /readyz. Further workers of `serve` take the next ones. "
            "[default: none]",
            min=0,
            max=65535,
        ),
    ] = None,
) -> WorkerSettings:
    given: dict[str, Any] = locals() | {"allow_package": packages_in(allow_package or [])}
    return WorkerSettings(**given)
