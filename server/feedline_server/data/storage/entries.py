"""What one folder holds, on a disk or in a bucket. Hidden names are left out, and the rest sorted by code point."""

import concurrent.futures
import errno
import functools
import itertools
import os
import stat
from array import array
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from feedline.errors import DataError
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.retries import with_retries
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import Status, local_status
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.store import is_refusal

# How many names are looked at for a message: one page of a bucket's.
MOST_NAMES = 1000
_FOLDERS_AT_ONCE = 32
# What archivers and file systems leave beside real folders, without a leading dot.
SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


class Entries(NamedTuple):
    folder: str
    files: list[str]
    folders: list[str]
    status: Callable[[int], Status]  # of one of `files`, by its index. Raises DataError.


def is_folder(roots: Roots, folder: str) -> bool:
    """True also where a store cannot tell, or will not. Raises DataError if the storage has failed."""
    if urls.is_web(folder):
        return True
    try:
        if urls.is_url(folder):
            pages = roots.stores.bucket(folder).pages(folder)
            return any(objects or folders for objects, folders in pages) or not urls.split(folder)[2]
        return stat.S_ISDIR(with_retries(os.stat, folder).st_mode)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return False
        if is_refusal(error):
            return True
        raise DataError(f"cannot list {folder}: {error.strerror}.") from None


def entries_of(roots: Roots, folder: str) -> Entries:
    """Of a resolved folder. Raises DataError if it cannot be listed."""
    if urls.is_web(folder):
        raise DataError(
            f"cannot list {folder}: HTTP has no way to list a folder. Name the files instead: in a 'file_list' or a "
            "table or, for shards, with a pattern such as train-{000..099}.tar."
        )
    try:
        return _in_bucket(roots, folder) if urls.is_url(folder) else with_retries(_on_disk, roots, folder)
    except OSError as error:
        raise DataError(f"cannot list {error.filename or folder}: {error.strerror}.") from None


def entries_of_each(roots: Roots, parent: str, names: Sequence[str]) -> Generator[Entries, None, None]:
    """In order. Close it, so that a listing that has failed or was stopped asks for no more."""

    def one(name: str) -> Entries:
        return entries_of(roots, roots.resolve(roots.join(parent, name)))

    if not urls.is_url(parent):
        yield from map(one, names)
        return
    pool = concurrent.futures.ThreadPoolExecutor(_FOLDERS_AT_ONCE, "feedline-listing")
    try:
        yield from pool.map(one, names)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def first_names(roots: Roots, folder: str) -> list[str]:
    """Some of the files and folders, however many there are. None if it cannot be listed."""
    try:
        if urls.is_url(folder):
            objects, folders = next(roots.stores.bucket(folder).pages(folder))
            return sorted(filter(_is_visible, [*(name for name, _ in objects), *folders]))
        with os.scandir(folder) as found:
            return sorted(itertools.islice(filter(_is_visible, (entry.name for entry in found)), MOST_NAMES))
    except OSError:
        return []


def some(names: Sequence[str], most: int = 5, is_all: bool = True) -> str:
    """A list for a message."""
    more = f"{len(names) - most:,} more" if is_all else "many more"
    return ", ".join(names[:most]) + (f" and {more}" if len(names) > most else "")


def _is_visible(name: str) -> bool:
    # A bucket may hold an object that only marks a folder: under the folder's own prefix, or with Hadoop's suffix.
    return bool(name) and name[0] != "." and name not in SYSTEM_FOLDERS and not name.endswith("_$folder$")


def _on_disk(roots: Roots, folder: str) -> Entries:
    # Only the names are kept: a DirEntry and its status take ten times as much.
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as found:
        for entry in found:
            advance()
            if _is_visible(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    files.sort()
    status_of = functools.partial(_status_on_disk, roots, os.path.join(folder, ""), files)
    return Entries(folder, files, sorted(folders), status_of)


def _status_on_disk(roots: Roots, prefix: str, files: list[str], index: int) -> Status:
    path, what = prefix + files[index], "it"
    try:
        status = with_retries(os.lstat, path)
        if stat.S_ISLNK(status.st_mode):
            what = "the link's target"
            status = with_retries(os.stat, roots.resolve(path))
        return local_status(status)
    except OSError as error:
        raise DataError(f"{path}: cannot read {what}: {error.strerror}. Repair or remove it.") from None


def _in_bucket(roots: Roots, folder: str) -> Entries:
    files: list[str] = []
    folders: set[str] = set()
    sizes, times, tags = array("q"), array("q"), array("q")
    for objects, inner in roots.stores.bucket(folder).pages(folder):
        folders.update(os.fsdecode(name.encode()) for name in inner if _is_visible(name))
        for name, status in objects:
            if _is_visible(name):
                files.append(os.fsdecode(name.encode()))
                sizes.append(status.size)
                times.append(status.time)
                tags.append(status.tag)
    # Some tools mark a folder with an empty object of its name, and not every store lists in order.
    kept = (i for i, name in enumerate(files) if sizes[i] or name not in folders)
    is_sorted = all(one < other for one, other in itertools.pairwise(files))
    order = array("q", kept if is_sorted else sorted(kept, key=files.__getitem__))

    def status_of(index: int) -> Status:
        return Status(*(column[order[index]] for column in (sizes, times, tags)))

    return Entries(folder, [files[i] for i in order], sorted(folders), status_of)
