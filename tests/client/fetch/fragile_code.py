"""A user's code that fails on the faulty worker alone."""

import errno
import os


def _fault():
    return os.readlink(path) if (path := os.environ.get("FAULT_FILE")) else ""


if _fault() == "import dies":
    os._exit(1)
if _fault() == "import raises":
    raise OSError("a library is missing")


def look_up(array):
    if _fault() == "call loses a file" and array[0] % 8 == 0:
        raise OSError(errno.ESTALE, "Stale file handle")
    return array
