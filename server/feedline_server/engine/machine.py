"""The cores and the memory that this process may use, within the limits of its Linux control groups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, cpu_limits())])


def usable_memory() -> int:
    """In bytes."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])


def cpu_limits(proc: Path = _SELF) -> Iterator[float]:
    """In cores."""
    for quota, period in _limits(proc, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]):
        if quota > 0:  # version 1 has -1 for none
            yield quota / period


def memory_limits(proc: Path = _SELF) -> Iterator[int]:
    for (limit,) in _limits(proc, "memory", ["memory.limit_in_bytes"], ["memory.max"]):
        yield limit


def _limits(proc: Path, controller: str, version_1: list[str], version_2: list[str]) -> Iterator[list[int]]:
    """The numbers in these files of the process's own group, and of every visible one above it. All apply."""
    try:
        groups, mounts = ((proc / name).read_text(errors="replace").splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    # Version 2 lists no controller.
    paths = {name: path for _, names, path in (line.split(":", 2) for line in groups) for name in names.split(",")}
    for mount in mounts:
        _, _, _, root, mounted_at, *_, kind, _, options = mount.split(" ")
        if kind == "cgroup2" and "" in paths:
            own, files = PurePosixPath(paths[""]), version_2
        elif kind == "cgroup" and controller in options.split(",") and controller in paths:
            own, files = PurePosixPath(paths[controller]), version_1
        else:
            continue
        # A container may be shown only its own part of the tree.
        inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
        for group in (inside, *inside.parents):
            with contextlib.suppress(OSError, ValueError):  # a group without a limit says "max", or has no file
                yield [int(word) for file in files for word in Path(mounted_at, group, file).read_text().split()]
