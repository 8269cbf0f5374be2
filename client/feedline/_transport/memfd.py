"""Shared memory that has no name, so that nothing is left of it after a crash.

It comes from the C library, since a Python built against old headers, as conda's is, lacks the call and its constants.
"""

import ctypes
import fcntl
import os

from feedline.errors import LimitError

_libc = ctypes.CDLL(None, use_errno=True)
# From linux/memfd.h and linux/fcntl.h. They are the same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4


def has_memfd() -> bool:
    return hasattr(_libc, "memfd_create")


def memfd(name: str) -> int:
    """An empty file's descriptor, which the caller must close."""
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def growing_memfd() -> int:
    """An empty file that cannot shrink, so that a mapping of it never gets a bus error."""
    descriptor = memfd("feedline-python")
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)
    return descriptor


def sealed_memfd(size: int, owner: str) -> int:
    """A descriptor that the caller must close. `owner` is the subject of an error's message."""
    descriptor = None
    try:
        descriptor = memfd("feedline-batch")
        # Allocated in full and sealed, so that neither side can ever get a bus error from it.
        os.posix_fallocate(descriptor, 0, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError as error:
        if descriptor is not None:
            os.close(descriptor)
        raise LimitError(f"{owner} cannot get {size:,} bytes of shared memory: {error.strerror}.") from None
    return descriptor
