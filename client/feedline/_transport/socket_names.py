"""The name of a worker's socket, from which a loader that cannot reach it can tell whether they share a machine.

Host names and process ids say nothing in containers, but all containers on one kernel see the same boot id.
"""

import base64
import functools
import hashlib
import os
import secrets
from pathlib import Path

# Of each half of a name, at six bits a character. A socket's whole path must fit in 107 bytes.
_CHARACTERS = 6


def new_socket_name() -> str:
    """Partly random, so that any number of workers can share a folder."""
    return f"{_prefix()}{secrets.token_urlsafe()[:_CHARACTERS]}.sock"


def made_on_this_machine(socket_path: str) -> bool:
    return os.path.basename(socket_path).startswith(_prefix())


@functools.cache
def _prefix() -> str:
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        boot_id = secrets.token_bytes()  # which no other process will match
    return "feedline-" + base64.urlsafe_b64encode(hashlib.sha256(boot_id).digest()).decode()[:_CHARACTERS]
