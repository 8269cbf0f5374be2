"""Which job this process is part of, so that the control plane can hold its ranks to one version."""

import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
import socket
import sys
import time
from pathlib import Path
from typing import Any, Literal

from feedline._service.ranks import torch_distributed

JOB_HEADER = "feedline-job"
RANKS_PATH = "/v1/ranks"

# A loader has opened, has loaded a state, is reading on after either, has finished an epoch, or is well into the next.
Stage = Literal["open", "resume", "read", "finish", "continue"]

_TORCHRUN = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_SLURM = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1?\]?)(:\d+)?")
_IMPORTED_AT = time.monotonic()
_inherited_stores: list[Any] = []


def claimant(rank: int | None, world_size: int | None, job_name: str | None = None) -> dict[str, Any] | None:
    """How this process introduces itself in one call, or None if nothing names its job."""
    if not (signs := [job_name] if job_name else _signs_of_the_job()):
        return None
    job = hashlib.sha256(json.dumps(signs).encode()).hexdigest()
    process = {"process": _token(os.getpid()), "age": _age()}
    return {"job": job, **process, "rank": rank, "world_size": world_size, "call": secrets.token_hex(8)}


def _signs_of_the_job() -> list[object]:
    """All that its processes have in common and another job's may not. Too much only loses the check."""
    environment = os.environ
    if name := environment.get("FEEDLINE_JOB"):
        return [name]
    run, by_torchrun = environment.get("TORCHELASTIC_RUN_ID", "none"), "TORCHELASTIC_RUN_ID" in environment
    if mark := _mark_of_torch_group():
        return [mark, environment.get("TORCHELASTIC_RESTART_COUNT")]
    coordinator = _jax_coordinator() or _tensorflow_chief()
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
    if (store := group_store()) is not None:
        with contextlib.suppress(RuntimeError):
            return store.compare_set("feedline/job", "", secrets.token_hex(16)).decode()
    return None


def group_store() -> Any:
    """The store of torch.distributed's group, or None if this process has none of its own."""
    return None if (store := _torch_store()) in _inherited_stores else store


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


def _tensorflow_chief() -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        cluster = json.loads(os.environ["TF_CONFIG"])["cluster"]
        return str(cluster["chief" if "chief" in cluster else "worker"][0])
    return None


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
