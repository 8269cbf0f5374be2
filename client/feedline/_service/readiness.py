"""Asks the control plane when a pipeline is ready."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline._core.deadline import Deadline
from feedline._core.error_codes import decode_error
from feedline._service.rest import ControlPlane
from feedline.errors import UnavailableError

log = logging.getLogger("feedline")

POLL_SECONDS = 0.2
_REPORT_SECONDS = 10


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


def id_for_workers(description: Mapping[str, Any]) -> str:
    """A version with user code has another id for each registration, and a worker shares nothing between two ids.

    No version holds all that such code reads, so a job must get no batch or process from before it registered.
    """
    return description.get("registration") or description["version"]


def describe(control: ControlPlane, name: str, wanted: Wanted, graph: bool, timeout: float | None = None) -> Any:
    asked = {"version": wanted.version, "digest": wanted.digest, "graph": graph, "use": True}
    return control.json("GET", f"/v1/pipelines/{name}", timeout, params=asked) | (wanted.settings or {})


def wait_until_ready(
    control: ControlPlane,
    name: str,
    wanted: Wanted,
    timeout: float,
    progress: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    """Return the description, without its graph. The timeout runs from a listing's last progress."""
    listed, reported = 0, None
    deadline, silence = Deadline(timeout), Deadline(_REPORT_SECONDS)
    while True:
        found = describe(control, name, wanted, False, timeout)
        if found["status"] == "ready":
            return found
        if found["status"] == "failed":
            raise decode_error(found["error"], found["reason"])
        wanted, stalled = Wanted(found["version"]), found.get("stalled_seconds", 0)
        if is_listing := found["listed"] is not None:
            deadline = Deadline(max(deadline.left, timeout - stalled))
            if progress and found["listed"] != listed:
                progress(found["listed"])
            listed, reported = found["listed"], reported or found["reason"]  # a plain listing is no news
        if (stalled or not is_listing) and deadline.left < POLL_SECONDS:
            raise UnavailableError(
                f"pipeline '{name}' at {control.url} is registered, but not ready after {timeout:g} s: "
                f"{found['reason']}"
            )
        if found["reason"] != reported and not silence.left:
            reported, silence = found["reason"], Deadline(_REPORT_SECONDS)
            log.warning("pipeline '%s' is not ready yet: %s", name, reported)
        time.sleep(POLL_SECONDS)
