"""Notices the data files that a user's code reads, by Python's audit events. What native code opens is not seen."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from feedline._code.files import code_files, file_digest, is_users, locate
from feedline._core.error_codes import OtherCodeError

_MEANT_TO_CHANGE = ("/dev/", "/proc/", "/run/", "/sys/", "/var/run/")
# Each file is hashed whole, though the code may read only a part of it, or another file for each sample.
_MOST_BYTES, _MOST_FILES = 1 << 30, 1024


def watch_code(packages: Collection[str]) -> Callable[[list[str]], dict[str, str]]:
    """Returns what gives `code_files` for some modules, with all that was imported and read from now on.

    A data file outside the code's folders is there under its absolute path. Only for a process that will soon end.
    """
    began, before, opened, named = time.time(), set(sys.modules), set[str](), set[str]()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (path := _path_read(*arguments)):
            opened.add(path)
            if _is_named_by_user(path, packages):
                named.add(path)

    def files_of(modules: list[str]) -> dict[str, str]:
        files = code_files([*modules, *set(sys.modules) - before], packages, list(opened))
        outside = sorted(named - {str(locate(name)) for name in files})
        return files | {path: file_digest(Path(path)) for path in outside if _is_input(path, began)}

    sys.addaudithook(note)
    return files_of


class DataFiles:
    """Holds the files that a package reads in a worker to their version's digests, or else to what it first read."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}  # by path
        self._checked: dict[str, object] = {}  # what each file's status was when it last had its digest
        self._opened = set[str]()  # since the last check
        self._changed = ""  # for good, since the code may have kept what it read
        self._packages: Collection[str] = ()
        self._in_this_thread = threading.local()
        self._checking = threading.Lock()
        self._began = time.time()

    def watch(self, files: Mapping[str, str], packages: Collection[str]) -> None:
        """Take a version's files. Without this call nothing is noticed."""
        if not self._packages:
            sys.addaudithook(self._note)
        self._packages = packages
        for name, digest in files.items():
            # Modules are kept in memory, and only a traceback or a warning reads them again.
            if not name.endswith(".py") and (path := locate(name)):
                self._digests[str(path)] = digest

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """For a block that calls the code. Its error replaces the block's, so no sample is blamed and skipped."""
        self._in_this_thread.is_calling = True
        try:
            yield
        finally:
            self._in_this_thread.is_calling = False
            self._require_unchanged()

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not getattr(self._in_this_thread, "is_calling", False):
            return
        path, has_room = _path_read(*arguments), len(self._digests) < _MOST_FILES
        if path and (path in self._digests or (has_room and _is_named_by_user(path, self._packages))):
            self._opened.add(path)

    def _require_unchanged(self) -> None:
        with self._checking:
            while self._opened:
                path = self._opened.pop()
                if (path in self._digests or _is_input(path, self._began)) and not self._is_unchanged(path):
                    self._changed = path
        if self._changed:
            raise OtherCodeError(
                f"the code read {self._changed}, which has changed since the pipeline was registered. Restore that "
                "file or register again, and restart the workers."
            )

    def _is_unchanged(self, path: str) -> bool:
        try:
            found = os.stat(path)
            status = found.st_ino, found.st_size, found.st_ctime_ns
            if self._checked.get(path) == status:
                return True
            self._checked[path], digest = status, file_digest(Path(path))
        except OSError:
            return False
        return self._digests.setdefault(path, digest) == digest


def _path_read(file: object, mode: object, flags: int) -> str | None:
    return os.path.abspath(file) if isinstance(file, str) and flags & os.O_ACCMODE == os.O_RDONLY else None


def _is_named_by_user(path: str, packages: Collection[str]) -> bool:
    """For an audit hook: whether the user's code opens the file, or has given its path to what opens it.

    That leaves out what a library reads for itself, such as its modules, caches and credentials.
    """
    callee: FrameType = sys._getframe(1)
    while caller := callee.f_back:
        if is_users(str(caller.f_globals.get("__name__")), Path(caller.f_code.co_filename), packages):
            given = (value for value in callee.f_locals.values() if isinstance(value, str | os.PathLike))
            return path in map(os.path.abspath, given)
        callee = caller
    return False


def _is_input(path: str, began: float) -> bool:
    """Not a file that was written since `began`, which may be the code's own temporary one."""
    if path.startswith(_MEANT_TO_CHANGE) or not os.path.isfile(path):
        return False
    return os.path.getctime(path) < began and os.path.getsize(path) <= _MOST_BYTES
