"""Gives up on a file that hangs FFmpeg while it is scanned. Each packet has the whole time limit."""

import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from feedline_server.graph.hangs import limited, run_watched, unlimited

_Result = TypeVar("_Result")


def watched(row: int, file: np.ndarray, work: Callable[[], _Result]) -> _Result:
    """Raises HarmfulSampleError. `file` has its bytes, or others that tell it from every other file."""
    results = []

    def run() -> None:
        with limited(row, file):
            results.append(work())

    run_watched(run)
    return results[0]


class UnwatchedFile(io.RawIOBase):
    """The wait for its bytes does not count, so that slow storage makes no bad samples."""

    def __init__(self, file: io.RawIOBase) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int | None:
        with unlimited():
            return self._file.readinto(buffer)
