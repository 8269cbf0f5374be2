"""How much memory one batch may take, so that an outsize one is refused before anything is allocated."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from feedline.errors import LimitError


def memory_limits(proc: Path = Path("/proc/self")) -> Iterator[int]:
    """Those of the process's Linux control group, of either version, and of every visible one above it. All apply."""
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


def usable_memory() -> int:
    """The machine's memory in bytes, or less if this process's container has a limit."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])


class BatchLimit:
    """What one batch has claimed of one kind of memory."""

    def __init__(self, memory: int, kind: str) -> None:
        # At least two batches exist at once: one that a trainer holds, and the next.
        self._limit = memory // 2
        self._kind = kind
        self._claimed = 0

    def claim(self, nbytes: int) -> None:
        self._claimed += nbytes
        if self._claimed > self._limit:
            raise LimitError(
                f"its {nbytes / 2**20:,.0f} MiB bring one batch to {self._claimed / 2**20:,.0f} MiB, and the budget is "
                f"{self._limit / 2**20:,.0f} MiB, half of the {self._kind}. Use smaller samples or a smaller batch."
            )
