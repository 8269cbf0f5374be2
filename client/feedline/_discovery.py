"""Asks the control plane when a pipeline is ready, and which workers can serve it."""

import socket
import time
from collections.abc import Callable
from typing import Any

from feedline._rest import ControlPlane
from feedline._status import decode_error
from feedline.errors import UnavailableError

POLL_SECONDS = 0.2


def wait_until_ready(
    control: ControlPlane,
    name: str,
    version: str | None,
    timeout: float,
    progress: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    """Return the description, without its graph. The timeout runs only while no worker is listing."""
    listed, deadline = 0, time.monotonic() + timeout
    while True:
        found = control.json("GET", f"/v1/pipelines/{name}", timeout, params={"version": version, "graph": False})
        if found["status"] == "ready":
            return found
        if found["status"] == "failed":
            raise decode_error(found["error"], found["reason"])
        version = found["version"]
        if found["listed"] is not None:
            deadline = time.monotonic() + timeout
            if progress and found["listed"] != listed:
                progress(listed := found["listed"])
        elif time.monotonic() + POLL_SECONDS > deadline:
            raise UnavailableError(
                f"pipeline '{name}' at {control.url} is registered, but not ready after {timeout:g} s: "
                f"{found['reason']}"
            )
        time.sleep(POLL_SECONDS)


def rank_workers(
    workers: list[dict[str, Any]], kind: str | None, gpu_uuid: str | None, rank: int
) -> list[dict[str, Any]]:
    """The workers of one kind, best first: on the trainer's GPU, on its host, then a different one for each rank.

    CPU and GPU workers differ in the last bit, so a loader never mixes them.
    """
    kind = kind or ("gpu" if any(worker["device"] == "gpu" for worker in workers) else "cpu")
    host = socket.gethostname()
    tiers: dict[tuple[bool, bool], list[dict[str, Any]]] = {}
    for worker in workers:
        if worker["device"] == kind:
            same_gpu = gpu_uuid is not None and worker["gpu_uuid"] == gpu_uuid
            tiers.setdefault((not same_gpu, worker["host"] != host), []).append(worker)
    return [tier[(rank + i) % len(tier)] for _, tier in sorted(tiers.items()) for i in range(len(tier))]
