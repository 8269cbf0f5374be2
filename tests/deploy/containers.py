"""Stands in for a container engine with `unshare`.

A container has its own root, and its own mount, IPC, PID and UTS namespaces, in which its command is PID 1. It shares
the host's network, and borrows the host's system programs and Python in place of a base image's.
"""

import contextlib
import json
import os
import secrets
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.deploy.tools import tool
from tests.harness.service import Daemon

USER = 10001
CACHE = "/var/cache/feedline"
_SYSTEM = [path for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64", sys.base_prefix) if os.path.exists(path)]


@dataclass
class Image:
    root: Path
    environment: dict[str, str]
    entrypoint: list[str] = field(default_factory=list)
    user: int = 0
    folder: str = "/"

    def new_volume(self, path, target):
        """An empty folder that, like a named volume, takes the owner and the mode of the image's folder."""
        path.mkdir(0o755)
        with contextlib.suppress(FileNotFoundError):
            status = (self.root / target[1:]).stat()
            os.chown(path, status.st_uid, status.st_gid)
            path.chmod(status.st_mode)
        return path


class Container(Daemon):
    """Each of the `mounts` is a source, a target and whether it is writable."""

    def __init__(
        self, image, command, *, mounts=(), environment=(), tmpfs=("/tmp",), read_only=True, user=None, hostname=None
    ):
        user = image.user if user is None else user
        borrowed = [*((path, path, False) for path in _SYSTEM), ("/dev", "/dev", True), ("/proc", "/proc", True)]
        settings = {
            "root": image.root,
            "mounts": [*borrowed, *mounts],
            "tmpfs": tmpfs,
            "read_only": read_only,
            "hostname": hostname or secrets.token_hex(6),
            "user": user,
            "folder": image.folder,
            "environment": image.environment | {name: str(value) for name, value in dict(environment).items()},
            "command": [str(part) for part in command],
        }
        unshare = [tool("unshare"), "--mount", "--ipc", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        if os.getuid():
            # Only one id can be mapped, so a build runs as the image's user, with the rights of root.
            unshare += [f"--map-user={user or USER}", f"--map-group={user or USER}", "--keep-caps"]
        init = [sys.executable, "-I", "-S", str(Path(__file__).with_name("container_init.py"))]
        super().__init__(json.dumps(settings, default=str), program=[*unshare, *init])

    @property
    def first_process(self):
        (process,) = psutil.Process(self.process.pid).children()
        return process

    def wait(self):
        return self.process.wait(600)

    def stop(self, number=signal.SIGTERM):
        """Signals PID 1, since `unshare` passes nothing on. Returns the exit status."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.process.pid).children() if self.process.poll() is None else ():
                process.send_signal(number)
        return self.process.wait(60)

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        super().__exit__()


def run(image, command, *, status=0, **settings):
    """Returns all that the command has written."""
    with Container(image, command, **settings) as container:
        assert container.wait() == status, container.log
        return container.log
