"""Reads a list of videos, whose lines are `path label [start [end]]`, and finds the frames that a line means."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline_server.data.formats.file_list import FileList
from feedline_server.data.formats.video.index import Index
from feedline_server.data.storage.roots import Roots

_NUMBER = r"""["']?[+-]?(?:[0-9]{1,20}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?["']?"""
_SEPARATORS = (",", ";", None)
_HEADER_OF_A_BOUND = re.compile(r"(?<![a-z])(start|begin|end|stop)")


class SegmentList(FileList):
    """Attributes:
    bounds: For each line that has been taken and has them, by where it is: its start and its end.
    """

    def __init__(self, roots: Roots, path: str, folder: str) -> None:
        self.bounds: dict[str, tuple[float, float]] = {}
        super().__init__(roots, path, folder)

    def _lines(self) -> Iterator[tuple[str, str]]:
        """Without their bounds."""
        for where, line in super()._lines():
            for separator in _SEPARATORS:
                fields = [field.strip() for field in line.rsplit(separator, 3)]
                count = next(
                    (n for n, one in enumerate(fields[:0:-1]) if not re.fullmatch(_NUMBER, one)), len(fields) - 1
                )
                if count > 1 and not self._names_a_file(line):  # as "take 2" may, with its label
                    start, end, *_ = *(float(field.strip("\"'")) for field in fields[1 - count :]), 0.0
                    self.bounds[where], line = (start, end), line.rsplit(separator, count - 1)[0]
                    break
            yield where, line

    def _columns(self) -> Iterator[Any] | None:
        where, header = self._top[self._first - 1] if self._first else ("", "")
        names = re.split("[,;\t]", header.lower())
        bounds = [(place, found[1]) for place, name in enumerate(names) if (found := _HEADER_OF_A_BOUND.search(name))]
        if len(names) < 3 or not bounds:
            if (columns := super()._columns()) is not None:
                self.bounds.clear()
            return columns
        if [(place, word in ("end", "stop")) for place, word in bounds] != [(2, False), (3, True)][: len(names) - 2]:
            raise DataError(f"{where}: the columns must be the path, the label, the start and the end, in that order.")
        return None


@dataclass(frozen=True)
class Bounds:
    """How a line's start and end are read. One below 0 counts from the video's end, and an end of 0 is that end."""

    are_frames: bool = False
    start_rounds_up: bool = False
    end_rounds_up: bool = False

    def frames(self, index: Index, start: float, end: float) -> tuple[int, int]:
        """The first, and the one after the last."""
        last = self._frame(index, end, self.end_rounds_up) if end else index.frames
        return self._frame(index, start, self.start_rounds_up) if start else 0, last

    def _frame(self, index: Index, bound: float, rounds_up: bool) -> int:
        whole = index.frames if self.are_frames else index.duration
        bound = max(bound + whole, 0) if bound < 0 else bound
        if self.are_frames:
            return min(math.ceil(bound) if rounds_up else math.floor(bound), index.frames)
        return index.frames if bound + index.slack >= whole else int(index.frames_at(np.array([bound]), rounds_up)[0])
