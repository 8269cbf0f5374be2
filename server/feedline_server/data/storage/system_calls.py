"""Asks Linux about local files from native loops. Elsewhere FSTAT is 0, and Python must do the asking."""

import os
import platform
import stat
import sys

import numpy as np
from numba import int32, int64, types

from feedline_server.data.storage.status import inode_hash
from feedline_server.native.primitives import inner, native, pointer

# The numbers of fstat and fstatat, which glibc exports only from 2.33 on, and the offset of st_mode in their result.
_ABIS = {("linux", "x86_64"): (5, 262, 24), ("linux", "aarch64"): (80, 79, 16)}
FSTAT, _FSTATAT, _MODE_OFFSET = _ABIS.get((sys.platform, platform.machine()), (0, 0, 0))
# Other fields of that result, counted in int64s.
_DEVICE, _INODE, SIZE, _MTIME, _CTIME, _FIELDS = 0, 1, 6, 11, 13, 18
_FILE_TYPE = 0o170000
_AT_SYMLINK_NOFOLLOW = 0x100
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC

syscall = types.ExternalFunction("syscall", int64(int64, int64, int64, int64, int64))
open_file = types.ExternalFunction("open", int32(int64, int32))
close_file = types.ExternalFunction("close", int32(int32))
_strlen = types.ExternalFunction("strlen", int64(int64))
_inode_hash = inner(inode_hash)


def fill_statuses(statuses: np.ndarray, folder: str, paths: bytes, prefix: int) -> None:
    """Each row is for a path, which has `prefix` bytes, the name of a file in the folder, and a zero.

    Only a regular file gets its Status. The row of a link stays as it is, and so does one that meets an error.
    """
    if _FSTATAT:
        texts = (np.frombuffer(text, np.uint8) for text in (os.fsencode(f"{folder}\0"), paths))
        _fill_statuses(statuses, *texts, prefix, np.empty(_FIELDS, np.int64))


@native
def _fill_statuses(statuses: np.ndarray, folder: np.ndarray, paths: np.ndarray, prefix: int, room: np.ndarray) -> None:
    # From the open folder, the kernel looks up one name and not a whole path.
    opened = open_file(int64(folder.ctypes.data), _FOLDER_FLAGS)
    if opened < 0:
        return
    name, result = int64(paths.ctypes.data) + prefix, int64(room.ctypes.data)
    for row in range(len(statuses)):
        if not syscall(_FSTATAT, opened, name, result, _AT_SYMLINK_NOFOLLOW) and is_regular(result):
            write_status(result, int64(statuses.ctypes.data) + row * statuses.strides[0])
        name += _strlen(name) + 1 + prefix
    close_file(opened)


@inner
def is_regular(result: int) -> bool:
    """By the result of an fstat, at this address."""
    return pointer(result + _MODE_OFFSET, int32)[0] & _FILE_TYPE == stat.S_IFREG


@inner
def write_status(result: int, target: int) -> None:
    """As `local_status` does."""
    found, status = pointer(result, int64), pointer(target, int64)
    status[0], status[1], status[2] = found[SIZE], found[_MTIME] * 10**9 + found[_MTIME + 1], 0
    status[3] = _inode_hash(found[_DEVICE], found[_INODE], found[_CTIME] * 10**9 + found[_CTIME + 1])
