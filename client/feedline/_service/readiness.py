"""Asks the control plane when a pipeline is ready."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline._core.error_codes import decode_error
from feedline._service.rest import ControlPlane
from feedline.errors import UnavailableError

POLL_SECONDS = 0.2


class Wanted(NamedTuple):
    """A version, or the newest. Should it be gone, another with its digest will do."""

    version: str | None = None
    digest: str | None = None
    is_fixed: bool = False  # the user has named it, so the job's other ranks may not settle on another
    settings: Mapping[str, int] | None = None  # its seed and batch size, which the digest does not cover

    @classmethod
    def of(cls, description: Mapping[str, Any], is_fixed: bool = False) -> "Wanted":
        settings = {key: description[key] for key in ("seed", "batch_size")}
        return cls(description["version"], description["digest"], is_fixed, settings=settings)


def describe(control: ControlPlane, name: str, wanted: Wanted, graph: bool, timeout: float | None = None) -> Any:
    asked = {"version": wanted.version, "digest": wanted.digest, "graph": graph}
    return control.json("GET", f"/v1/pipelines/{name}", timeout, params=asked) | (wanted.settings or {})


def wait_until_ready(
    control: ControlPlane,
    name: str,
    wanted: Wanted,
    timeout: float,
    progress: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    """Return the description, without its graph. The timeout runs only while no worker is listing."""
    listed, deadline = 0, time.monotonic() + timeout
    while True:
        found = describe(control, name, wanted, False, timeout)
        if found["status"] == "ready":
            return found
        if found["status"] == "failed":
            raise decode_error(found["error"], found["reason"])
        wanted = Wanted(found["version"])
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
