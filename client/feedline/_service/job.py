"""Which job this process is part of, so that the control plane can hold its ranks to one version."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from feedline._core.warning import warn_once
from feedline._service.ranks import torch_distributed
from feedline._service.rest import ControlPlane
from feedline.errors import NotFoundError, UnavailableError

log = logging.getLogger("feedline")

JOB_HEADER = "feedline-job"
RANKS_PATH = "/v1/ranks"

# A loader has opened, has loaded a state, or is reading on after either.
Stage = Literal["open", "resume", "read"]

# A trainer is waiting for its batch, which must not depend on the control plane.
_READ_SECONDS = 1.0
_TORCHRUN = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_SLURM = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1?\]?)(:\d+)?")
_NO_JOB = (
    "nothing says which job this rank belongs to, so nothing checks that its ranks read the same version and "
    "seed. Set FEEDLINE_JOB to one name on all of them."
)
_IMPORTED_AT = time.monotonic()
_inherited_stores: list[Any] = []


def claimant(rank: int | None, world_size: int | None) -> dict[str, Any] | None:
    """How this process introduces itself, or None if nothing names its job."""
    if not (signs := _signs_of_the_job()):
        return None
    job = hashlib.sha256(json.dumps(signs).encode()).hexdigest()
    return {"job": job, "process": _token(os.getpid()), "age": _age(), "rank": rank, "world_size": world_size}


def agree(
    control: ControlPlane,
    stage: Stage,
    description: Mapping[str, Any],
    ranks: tuple[int, int],
    settings: Mapping[str, int | str],
    is_fixed: bool = True,
    place: tuple[int, int] | None = None,
) -> str:
    """The version that the job's ranks read. Raises StateError if this one cannot go along with those before it.

    `settings` must be equal on all ranks, and `place`, an epoch and an offset, ought to be.
    """
    if ranks[1] == 1:
        return description["version"]
    if not (who := claimant(*ranks)):
        warn_once(_NO_JOB)
        return description["version"]
    reading = {"pipeline": description["name"], "version": description["version"], "digest": description["digest"]}
    reading |= {"stage": stage, "settings": settings, "is_fixed": is_fixed, "place": place}
    try:
        first = control.json("POST", RANKS_PATH, _READ_SECONDS if stage == "read" else None, json=who | reading)
    except (UnavailableError, NotFoundError) as error:  # neither a full disk nor a deletion stops a loader
        log.warning("could not check that the ranks of this job read the same version and seed: %s", error)
        return description["version"]
    # Only a warning, since one rank may have looked at some batches and will then set its epoch.
    if place and tuple(first["place"]) != place:
        log.warning(
            "rank %d began to read '%s' in epoch %d at %d, and rank %d in epoch %d at %d, so samples are lost and "
            "repeated. Call load_state_dict and set_epoch on every rank.",
            *(first["rank"], description["name"], *first["place"], ranks[0], *place),
        )
    return first["version"]


def _signs_of_the_job() -> list[object]:
    """All that its processes have in common and another job's may not. Too much only loses the check."""
    environment = os.environ
    if name := environment.get("FEEDLINE_JOB"):
        return [name]
    run, by_torchrun = environment.get("TORCHELASTIC_RUN_ID", "none"), "TORCHELASTIC_RUN_ID" in environment
    if mark := _mark_of_torch_group():
        return [mark, environment.get("TORCHELASTIC_RESTART_COUNT")]
    coordinator = _jax_coordinator()
    address = coordinator or environment.get("MASTER_ADDR")
    if not (address or run != "none" or environment.get("SLURM_JOB_ID")):
        return []
    # Each node's torchrun may be a Slurm step of its own.
    names = *_TORCHRUN, *_SLURM, *([] if by_torchrun else ["SLURM_STEP_ID"])
    signs: list[object] = [coordinator, *map(environment.get, names)]
    if address and _LOOPBACK.fullmatch(address):
        signs.append(socket.gethostname())
    if address and "KUBERNETES_SERVICE_HOST" in environment:  # a short name means another pod in each namespace
        with contextlib.suppress(OSError):
            signs += re.findall(r"^search\s+(\S+)", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
    return signs


def _mark_of_torch_group() -> str | None:
    """Whichever rank comes first leaves it in the group's store. Unlike a collective, that makes nobody wait."""
    if (store := _torch_store()) is not None and store not in _inherited_stores:
        with contextlib.suppress(RuntimeError):
            return store.compare_set("feedline/job", "", secrets.token_hex(16)).decode()
    return None


def _torch_store() -> Any:
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # not every backend has a store
        if distributed := torch_distributed():
            return distributed.distributed_c10d._get_default_store()
    return None


# Forks such as a DataLoader's workers share the parent's connection to the store, and would read each other's answers.
os.register_at_fork(after_in_child=lambda: _inherited_stores.append(_torch_store()))


def _jax_coordinator() -> str | None:
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "coordinator_address", None)


@functools.cache
def _token(pid: int) -> str:
    return secrets.token_hex(16)


def _age() -> float:
    """Since the process began. With heavy imports, its peers may open their loaders before it gets this far."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return time.monotonic() - _IMPORTED_AT
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))
