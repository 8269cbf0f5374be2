"""The shared memory of one call: which row is running, then the request, then the reply."""

import mmap
import os
import struct
import weakref
from collections.abc import Sequence

import numpy as np

from feedline._code.encoding import ALIGNMENT, Buffer
from feedline._core.error_codes import BusyError
from feedline._transport.memfd import growing_memfd

# The row, and how many calls of the user's code have begun.
PROGRESS = struct.Struct("qq")
NOT_BEGUN = -9
REQUEST_START = ALIGNMENT


def write_at(descriptor: int, start: int, buffers: Sequence[Buffer]) -> int:
    """Returns where they end. A write maps no pages, so they are no part of the writer's resident memory."""
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.seek(start)
            file.writelines(buffers)  # type: ignore[arg-type]
            return file.tell()
    except OSError as error:
        raise BusyError(f"there is no shared memory for a batch: {error.strerror}. Use a smaller one.") from None


class SharedFile:
    """The pool's own end. It serves one call after another."""

    def __init__(self) -> None:
        self.descriptor = growing_memfd()
        weakref.finalize(self, os.close, self.descriptor)
        self._mapping: mmap.mmap | None = None

    @property
    def nbytes(self) -> int:
        return os.fstat(self.descriptor).st_size

    def progress(self) -> tuple[int, int]:
        return PROGRESS.unpack(os.pread(self.descriptor, PROGRESS.size, 0))

    def reset_progress(self) -> None:
        os.pwrite(self.descriptor, PROGRESS.pack(NOT_BEGUN, 0), 0)

    def view(self, start: int, end: int) -> np.ndarray:
        if self._mapping is None or len(self._mapping) < end:
            self._mapping = mmap.mmap(self.descriptor, 0)
        return np.frombuffer(self._mapping, np.uint8, end - start, start)
