"""Reads samples from local files with no Python for each, in four system calls: open, fstat, pread and close.

Samples that are parts of one file share all but the pread. One more fstat gives the status, where that counts.

The native loop accepts only what `Roots.open` would, and stops at any row that it cannot read. Python reads that row
again, which either succeeds, as after EINTR or a passing failure of a mount, or says what is wrong. Where the loop
cannot run, Python reads every row.
"""

import ctypes
import errno
import os
import time
from typing import Any

import numpy as np
from numba import int32, int64, types

from feedline.errors import DataError
from feedline_server.data.formats.tfrecord.crc32c import link_crc32c
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.retries import StoreError, passing, with_retries
from feedline_server.data.storage.roots import OPEN_FILES, Roots
from feedline_server.data.storage.status import Status, local_status
from feedline_server.data.storage.system_calls import FSTAT as _FSTAT
from feedline_server.data.storage.system_calls import SIZE, close_file, is_regular, open_file, syscall, write_status
from feedline_server.graph.context import MismatchError, MountAwayError, SampleError, StorageError
from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import copy_bytes, inner, native, pointer
from feedline_server.ops.readers.fetch.checksums import checksum_of

_OPENAT2, _AT_FDCWD, _RESOLVE_NO_SYMLINKS = 437, -100, 4
_RUSAGE_THREAD, _VOLUNTARY_SWITCHES = 1, 16
_CLOCK_MONOTONIC, _CLOCK_THREAD_CPUTIME = 1, 3
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_ONLY_NAME = 0o10000000 | os.O_CLOEXEC  # O_PATH, with which no device or pipe is opened
_PATH_MAX = 4096
_SLASH, _DOT, _ZERO = b"/.0"
_OPEN_FILES = np.frombuffer(f"{OPEN_FILES}/".encode(), np.uint8)

_pread = types.ExternalFunction("pread", int64(int32, int64, int64, int64))
_readlink = types.ExternalFunction("readlink", int64(int64, int64, int64))
_getrusage = types.ExternalFunction("getrusage", int32(int32, int64))
_clock_gettime = types.ExternalFunction("clock_gettime", int32(int32, int64))


class LocalFiles:
    """A Source for `listing`, whose relative paths start at the real path `folder`."""

    def __init__(self, roots: Roots, folder: str, listing: Listing) -> None:
        self._roots = roots
        self._folder = folder
        self._listing = listing
        self._files = files = listing.files
        self._is_native = _can_run_natively(roots)
        self._tables = *_path_tables(roots, folder), files.names, files.name_ends, files.sizes
        link_crc32c()

    def read(
        self,
        indices: np.ndarray,
        copies: np.ndarray,
        contents: Ragged,
        rows: slice | np.ndarray,
        leads: np.ndarray | None = None,
        seen: np.ndarray | None = None,
        found: np.ndarray | None = None,
    ) -> float:
        """A row of `leads` gets the bytes before its sample, at its end if the file has fewer.

        A row of `seen` gets the file's Status, taken after the read so that a write during it shows too.
        A row of `found` gets its checksum if the native loop reads it, while the bytes are in the processor's cache.
        """
        order, files = np.arange(len(indices))[rows], indices[rows]
        starts = np.zeros_like(order)
        if packing := self._listing.packing:
            order = order[np.argsort(files)]
            files, starts = packing.file[indices[order]], packing.offsets[indices[order]]
        targets = contents.addresses[order], contents.counts[order]
        # For each row: its number, its file, its start there, its copy, its target and size, its `seen` and `found`.
        wanted = np.stack([order, files, starts, copies[order], *targets, _at(seen, order), _at(found, order)], 1)
        if leads is not None:
            wanted = _with_leads(wanted, leads)
        done, room, waited = 0, np.empty(2 * _PATH_MAX, np.uint8), 0.0
        while done < len(wanted):
            if self._is_native:
                done, idle = _read_rows(*self._tables, room, wanted, done)
                waited += idle
            if done < len(wanted):
                began = time.perf_counter()
                self._read_row(*wanted[done, :-1].tolist())
                done, waited = done + 1, waited + time.perf_counter() - began
        return waited

    def _read_row(self, row: int, entry: int, start: int, copy: int, address: int, size: int, seen: int) -> None:
        if copy:
            ctypes.memmove(address, copy, size)
            return
        path = os.path.join(self._folder, self._files.name(entry))
        target = memoryview((ctypes.c_char * size).from_address(address))
        try:
            status = with_retries(self._read_file, path, self._files.sizes[entry], start, target)
        except OSError as error:
            raise unreadable(row, path, error) from None
        except DataError as error:
            raise MismatchError(row, str(error)) from None
        if seen:
            (ctypes.c_int64 * len(status)).from_address(seen)[:] = list(status)

    def _read_file(self, path: str, listed: int, start: int, target: memoryview) -> Status:
        with self._roots.open(path) as file:
            file.seek(start)
            done = 0
            count: int | None = 0
            while done < len(target) and (count := file.readinto(target[done:])):
                done += count
            if count is None:  # how Python reports EAGAIN
                raise passing(os.strerror(errno.EAGAIN))
            status = local_status(os.fstat(file.fileno()))
            if status.size != listed or done < len(target):
                raise DataError(resized(path, listed, status.size))
            return status


def plain_sizes(roots: Roots, folder: str, names: np.ndarray, name_ends: np.ndarray) -> np.ndarray:
    """The size of each regular file that lies in the roots by a path without links. -1 leaves a name to Python."""
    sizes = np.full(len(name_ends), -1, np.int64)
    if _can_run_natively(roots):
        _find_sizes(*_path_tables(roots, folder), names, name_ends, np.empty(2 * _PATH_MAX, np.uint8), sizes)
    return sizes


def unreadable(row: int, path: str, error: OSError) -> SampleError:
    message = f"cannot read {path}: {error.strerror}."
    if not isinstance(error, StoreError):
        return MismatchError(row, message)
    return (MountAwayError if error.errno == errno.EIO else StorageError)(row, message)


def changed(path: str, how: str) -> str:
    return (
        f"{path} is not the file that was listed: {how}. Register the pipeline again or, in-process, build a new one."
    )


def resized(path: str, listed: int, size: int) -> str:
    return changed(path, f"it had {listed:,} bytes when it was listed and has {size:,} now")


def _at(table: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    """The addresses of some rows, or zeros."""
    return 0 * rows if table is None else table.ctypes.data + table.strides[0] * rows


def _with_leads(wanted: np.ndarray, leads: np.ndarray) -> np.ndarray:
    """Each row comes after one for its lead, which is empty for a copy."""
    both = np.repeat(wanted, 2, axis=0)
    rows, _, starts, copies, addresses, sizes, statuses, sums = both[::2].T
    statuses[:] = sums[:] = 0
    sizes[:] = np.minimum(starts, leads.shape[1]) * (copies == 0)
    addresses[:] = leads.ctypes.data + (rows + 1) * leads.shape[1] - sizes
    starts -= sizes
    return both


def _can_run_natively(roots: Roots) -> bool:
    return bool(_FSTAT) and roots.can_name_open_files


def _path_tables(roots: Roots, folder: str) -> tuple[np.ndarray, np.ndarray]:
    return _bytes_of("".join(f"{prefix}\0" for prefix in roots.prefixes)), _bytes_of(os.path.join(folder, ""))


def _bytes_of(text: str) -> np.ndarray:
    return np.frombuffer(os.fsencode(text), np.uint8)


@native
def _read_rows(
    prefixes: np.ndarray,
    folder: np.ndarray,
    names: np.ndarray,
    name_ends: np.ndarray,
    file_sizes: np.ndarray,
    room: np.ndarray,
    wanted: np.ndarray,
    first: int,
) -> tuple[int, float]:
    """Returns the first of `wanted` that was not read, and the seconds of waiting for storage if all were."""
    path = int64(room.ctypes.data)
    spare = path + _PATH_MAX
    sleeps, idle = _sleeps_so_far(spare), _idle_seconds(spare)
    # One link, or a kernel without openat2, suggests that trying it for the other rows would be a wasted call.
    without_links = len(prefixes) > 0
    file, opened, done = -1, -1, first
    while done < len(wanted):
        _, entry, start, copy, address, size, seen, found = wanted[done]
        if copy:
            copy_bytes(address, copy, size)
            done += 1
            continue
        if entry != opened:
            if file >= 0:
                close_file(file)
            file, opened = -1, entry
            length = _write_path(room, folder, names, name_ends, entry)
            if length < 0:
                break
            if without_links and _is_inside(prefixes, path, length):
                file = _open_without_links(path, _FLAGS, spare)
                without_links = file >= 0
            is_allowed = file >= 0 or not len(prefixes)
            if file < 0:
                file = open_file(path, _FLAGS)
            # Ask about the open file, since a link can be swapped in between a check and the opening.
            if file < 0 or not (is_allowed or _is_inside(prefixes, path, _real_path(file, path, spare))):
                break
            if not _is_as_listed(file, spare, file_sizes[entry]):
                break
        if not _read_range(file, start, address, size):
            break
        if seen and not _write_status(file, spare, seen):
            break
        if found:
            pointer(found, int64)[0] = checksum_of(address, size)
        done += 1
    if file >= 0:
        close_file(file)
    if done < len(wanted):
        return done, 0.0
    # A thread that never slept has waited only for a core.
    return done, max(0.0, _idle_seconds(spare) - idle) if _sleeps_so_far(spare) > sleeps else 0.0


@native
def _find_sizes(
    prefixes: np.ndarray, folder: np.ndarray, names: np.ndarray, ends: np.ndarray, room: np.ndarray, sizes: np.ndarray
) -> None:
    path = int64(room.ctypes.data)
    spare = path + _PATH_MAX
    for entry in range(len(sizes)):
        length = _write_path(room, folder, names, ends, entry)
        if length < 0 or (len(prefixes) and not _is_inside(prefixes, path, length)):
            continue
        file = _open_without_links(path, _ONLY_NAME, spare) if len(prefixes) else open_file(path, _ONLY_NAME)
        if file < 0:
            continue
        if not syscall(_FSTAT, file, spare, 0, 0) and is_regular(spare):
            sizes[entry] = pointer(spare, int64)[SIZE]
        close_file(file)


@inner
def _write_path(room: np.ndarray, folder: np.ndarray, names: np.ndarray, name_ends: np.ndarray, entry: int) -> int:
    """At the start of `room`, and ended by a zero. Returns its length, or -1 if it is too long."""
    name = names[name_ends[entry - 1] if entry else 0 : name_ends[entry]]
    before = 0 if len(name) and name[0] == _SLASH else len(folder)
    length = before + len(name)
    if length >= _PATH_MAX:
        return -1
    copy_bytes(int64(room.ctypes.data), int64(folder.ctypes.data), before)
    copy_bytes(int64(room.ctypes.data) + before, int64(name.ctypes.data), len(name))
    room[length] = 0
    return length


@inner
def _idle_seconds(spare: int) -> Any:
    # Not in Python: asking for CPU time invites the scheduler to switch, which must not happen under the GIL.
    _clock_gettime(_CLOCK_THREAD_CPUTIME, spare)
    _clock_gettime(_CLOCK_MONOTONIC, spare + 16)
    times = pointer(spare, int64)
    return times[2] - times[0] + (times[3] - times[1]) * 1e-9


@inner
def _sleeps_so_far(spare: int) -> Any:
    _getrusage(_RUSAGE_THREAD, spare)
    return pointer(spare, int64)[_VOLUNTARY_SWITCHES]


@inner
def _is_inside(prefixes: np.ndarray, address: int, length: int) -> bool:
    """Whether a path starts with one of the prefixes, each ended by a zero, and has no way up."""
    path = pointer(address, prefixes)
    for i in range(length - 2):
        if path[i] == _SLASH and path[i + 1] == path[i + 2] == _DOT and (i + 3 == length or path[i + 3] == _SLASH):
            return False
    matched = 0  # -1 once this prefix differs
    for byte in prefixes:
        if byte:
            matched = matched + 1 if 0 <= matched < length and path[matched] == byte else -1
        elif matched > 0:
            return True
        else:
            matched = 0
    return False


@inner
def _open_without_links(path: int, flags: int, spare: int) -> Any:
    how = pointer(spare, int64)
    how[0], how[1], how[2] = flags, 0, _RESOLVE_NO_SYMLINKS
    return syscall(_OPENAT2, _AT_FDCWD, path, spare, 24)


@inner
def _real_path(file: int, path: int, spare: int) -> Any:
    """Write the path of an open file to `path`, and return its length, or -1."""
    link, end, unit = pointer(spare, _OPEN_FILES), len(_OPEN_FILES), 1
    for i in range(end):
        link[i] = _OPEN_FILES[i]
    while file >= 10 * unit:
        unit *= 10
    while unit:
        link[end] = _ZERO + file // unit % 10
        end, unit = end + 1, unit // 10
    link[end] = 0
    return _readlink(spare, path, _PATH_MAX)


@inner
def _is_as_listed(file: int, status: int, size: int) -> bool:
    """Whether it is a regular file of this size."""
    if syscall(_FSTAT, file, status, 0, 0) or pointer(status, int64)[SIZE] != size:
        return False
    return is_regular(status)


@inner
def _write_status(file: int, spare: int, target: int) -> bool:
    if syscall(_FSTAT, file, spare, 0, 0):
        return False
    write_status(spare, target)
    return True


@inner
def _read_range(file: int, start: int, target: int, size: int) -> bool:
    done = 0
    while done < size:
        count = _pread(file, target + done, size - done, start + done)
        if count <= 0:
            return False
        done += count
    return True
