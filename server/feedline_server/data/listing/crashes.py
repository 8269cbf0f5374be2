"""Keeps a file that crashes a library from ending a listing. A listing has a process to itself, so one record serves.

The worker is told which files are being tried. If the process dies, those are suspects in the next one, which tries
each alone before all else. One that it then dies on is a bad sample.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from feedline_server.graph.hangs import HarmfulSampleError

_suspects: dict[str, str | None] = {}  # for each, what it does if that is known
_tell: Callable[[list[str]], None] | None = None
_trying: list[str] = []
_lock = threading.Lock()


def begin(suspects: dict[str, str | None], tell: Callable[[list[str]], None]) -> None:
    global _suspects, _tell
    _suspects, _tell = suspects, tell


def has_suspects() -> bool:
    return bool(_suspects)


def is_suspect(name: str) -> bool:
    return name in _suspects


@contextlib.contextmanager
def trying(name: str) -> Iterator[None]:
    """For a library's work on one file. Raises HarmfulSampleError if that is known to crash."""
    if reason := _suspects.get(name):
        raise HarmfulSampleError(0, reason)
    if not _tell:
        yield
        return
    with _lock:
        _trying.append(name)
        _tell(_trying)
    try:
        yield
    finally:
        with _lock:
            _trying.remove(name)
            if not _trying:
                _tell(_trying)
