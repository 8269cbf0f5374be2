"""The folders and URL prefixes that a worker may read, and how Python opens a file in them."""

import errno
import os
import stat
from collections.abc import Sequence
from io import FileIO, RawIOBase
from pathlib import PurePath

from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError
from feedline_server.data.storage.retries import StoreError, with_retries
from feedline_server.data.storage.status import Status, local_status
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.pool import Stores, require_library
from feedline_server.data.storage.stores.remote_file import RemoteFile
from feedline_server.data.storage.stores.store import Read

OPEN_FILES = "/proc/self/fd"
# Linux opens no longer one, and resolving takes the square of the length.
_LONGEST_PATH = 4096


class Roots:
    """With no folders this allows everything, and relative paths start in the working directory.

    Making it starts no thread and opens no connection, so the process can still fork.
    """

    def __init__(self, folders: Sequence[str | os.PathLike[str]] = ()) -> None:
        self.folders = [_checked_root(os.fspath(folder)) for folder in folders]
        self.prefixes = tuple(os.path.join(folder, "") for folder in self.folders)
        self._base = self.folders[0] if self.folders else os.getcwd()
        self.can_name_open_files = os.path.isdir(OPEN_FILES)
        self.stores = Stores(self._holds)

    @staticmethod
    def join(folder: str, name: str) -> str:
        """As `os.path.join`, where either may be a URL."""
        if name.startswith("/") or urls.is_url(name):
            return name
        return urls.child(folder, name) if urls.is_url(folder) else os.path.join(folder, name)

    def resolve(self, path: str) -> str:
        """The real path or the canonical URL, once it is known to be allowed."""
        require_short(path)
        whole = self.join(self._base, path)
        try:
            real = urls.canonical(whole) if urls.is_url(whole) else os.path.realpath(whole)
        except UnicodeEncodeError:
            raise DataError(f"{path!a} cannot be spelled in this locale. Run with LC_ALL=C.UTF-8.") from None
        self._require_inside(path, real)
        return real

    def is_file(self, path: str) -> bool:
        """False outside the roots, so that nothing depends on what exists there. Raises if the storage fails."""
        try:
            real = self.resolve(path)
        except DataError:
            return False
        try:
            if urls.is_url(real):
                return bool(urls.split(real)[2]) and self.status(real).size >= 0
            return stat.S_ISREG(with_retries(os.stat, real).st_mode)
        except OSError as error:
            # Retries ran out, or a setting is wrong. For a name that it lacks, a store may well answer 400 or 403.
            if isinstance(error, StoreError) and error.errno in (errno.EIO, errno.EINVAL):
                raise DataError(f"cannot look for {real}: {error.strerror}.") from None
            return False

    def status(self, path: str) -> Status:
        """Of a file, given by its resolved path. Raises OSError if it cannot be opened."""
        if urls.is_url(path):
            self.stores.fetch([read := Read(self.resolve(path))])
            if read.error:
                raise read.error
            return read.status
        with self.open(path) as file:
            return local_status(os.fstat(file.fileno()))

    def open(self, path: str) -> RawIOBase:
        """Open a regular file, given by its absolute path or its URL. Raises OSError if it cannot be."""
        return (
            RemoteFile(self.stores, self.resolve(path)) if urls.is_url(path) else with_retries(self._open_local, path)
        )

    def _open_local(self, path: str) -> FileIO:
        # Without O_NONBLOCK, opening a pipe would wait for ever.
        file = FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
        try:
            if self.prefixes:
                # Ask about the open file, since a link can be swapped in between a check and the opening.
                named = self.can_name_open_files
                self._require_inside(
                    path, os.readlink(f"{OPEN_FILES}/{file.fileno()}") if named else self.resolve(path)
                )
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise DataError(f"{path} is not a regular file.")
        except BaseException:
            file.close()
            raise
        return file

    def _require_inside(self, path: str, real: str) -> None:
        if self._holds(real):
            return
        outside = f"'{path}' leads outside the worker's data roots ({', '.join(self.folders)})"
        if not urls.is_url(real) and (link := self._link_that_leaves(path)):
            raise DataError(
                f"{outside}: {link} is a link to {os.path.realpath(link)}. To read it, give the worker one more "
                "--data-root that holds the target."
            )
        raise DataError(f"{outside}. Move the data, or start the worker with another --data-root.")

    def _holds(self, real: str) -> bool:
        return not self.prefixes or (real + os.sep).startswith(self.prefixes)

    def _link_that_leaves(self, path: str) -> str | None:
        """Only one that itself lies in a root: where other links lead is not for the caller to learn."""
        whole = PurePath(self._base, path)
        for part in (*reversed(whole.parents), whole):
            is_ours = self._holds(os.path.realpath(part.parent)) and os.path.islink(part)
            if is_ours and not self._holds(os.path.realpath(part)):
                return str(part)
        return None


def require_short(path: str) -> None:
    if len(path) > _LONGEST_PATH:
        raise DataError(f"{brief(path)} is longer than the limit of {_LONGEST_PATH:,} characters for a path.")


def _checked_root(folder: str) -> str:
    if not urls.is_url(folder):
        if not os.path.isdir(real := os.path.realpath(folder)):
            raise ArgumentError(f"the data root {real} is not a folder.")
        return real
    try:
        require_library(url := urls.canonical(folder))
    except DataError as error:
        raise ArgumentError(f"a data root cannot be used: {error}") from None
    return url
