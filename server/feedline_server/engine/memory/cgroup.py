"""The memory limit that Linux control groups, of either version, put on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def memory_limits(proc: Path = Path("/proc/self")) -> Iterator[int]:
    """Those of the process's own group and of every visible group above it, all of which apply."""
    for folder, file in _memory_groups(proc):
        with contextlib.suppress(OSError, ValueError):  # a group without a limit says "max", or has no file
            yield int((folder / file).read_text())


def _memory_groups(proc: Path) -> Iterator[tuple[Path, str]]:
    try:
        groups, mounts = ((proc / name).read_text(errors="replace").splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    # Version 2 lists no controller.
    paths = {name: path for _, names, path in (line.split(":", 2) for line in groups) for name in names.split(",")}
    for mount in mounts:
        _, _, _, root, mounted_at, *_, kind, _, options = mount.split(" ")
        if kind == "cgroup2" and "" in paths:
            own, file = PurePosixPath(paths[""]), "memory.max"
        elif kind == "cgroup" and "memory" in options.split(",") and "memory" in paths:
            own, file = PurePosixPath(paths["memory"]), "memory.limit_in_bytes"
        else:
            continue
        # A container may be shown only its own part of the tree.
        inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
        for group in (inside, *inside.parents):
            yield Path(mounted_at, group), file
