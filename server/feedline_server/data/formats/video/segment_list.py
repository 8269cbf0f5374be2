"""Reads a list of videos, whose lines are `path label [start [end]]`, and finds the frames that a line means."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.file_list import FileList
from feedline_server.data.formats.tables.csv.delimited import DelimitedFile
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.formats.video.index import Index
from feedline_server.data.storage.roots import Roots

_NUMBER = re.compile(r"""["']?[+-]?(?:[0-9]{1,20}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?["']?""")
_SEPARATORS = (",", ";", None)
_HEADERS = {
    "path": re.compile(r"((file|video|clip)[ _]?)?(path|name|file)|video|clip"),
    "label": re.compile(r"(label|class|target|category|action)([ _]?(id|idx|index))?"),
    "start": re.compile(r"(.*[ _])?(start|begin)([ _].*|time|frame)?"),
    "end": re.compile(r"(.*[ _])?(end|stop)([ _].*|time|frame)?"),
}


class SegmentList(FileList):
    """`bounds` has the start and the end of each entry that has been taken and states them, by where it is."""

    def __init__(self, roots: Roots, path: str, folder: str) -> None:
        self.bounds: dict[str, tuple[float, float]] = {}
        super().__init__(roots, path, folder)

    def _lines(self) -> Iterator[tuple[str, str]]:
        """Without their bounds."""
        for where, line in super()._lines():
            for separator in _SEPARATORS:
                fields = [field.strip() for field in line.rsplit(separator, 3)[1:]]
                numbers = list(itertools.takewhile(_NUMBER.fullmatch, fields[::-1]))[::-1]
                if len(numbers) > 1 and not self._names_a_file(line):  # as "take 2" may, with its label
                    self.bounds[where], line = _bounds(where, numbers[1:]), line.rsplit(separator, len(numbers) - 1)[0]
                    break
            yield where, line

    def _columns(self) -> Iterator[tuple[str, str, str, str]] | None:
        """Under a header, a third column is a start only if it says so."""
        where, header = self._top[self._first - 1] if self._first else ("", "")
        names = [cell.strip('"# ').lower() for cell in re.split("[,;\t]", header)]
        found = {role: list(filter(kind.fullmatch, names)) for role, kind in _HEADERS.items()}
        if len(names) < 3 or not any(found.values()):
            return super()._columns()
        if not (found["path"] and found["label"]) or max(map(len, found.values())) > 1:
            raise DataError(f"{where}: name one column 'path', one 'label', and any bounds 'start' and 'end'.")
        self.bounds.clear()
        return self._rows({role: own[0] for role, own in found.items() if own})

    def _rows(self, names: dict[str, str]) -> Iterator[tuple[str, str, str, str]]:
        path, *others = names.values()
        table = DelimitedFile(self._roots, self._text.path, Request(self._folder, path, list(map(Wanted, others))))
        for line, row in table:
            where, cells = self._text.where(line), dict(zip(names, row, strict=True))
            self.bounds[where] = _bounds(where, [cells.get("start") or "0", cells.get("end") or "0"])
            yield where, f"{cells['path']} {cells['label']}", cells["path"], cells["label"]


def _bounds(where: str, fields: list[str]) -> tuple[float, float]:
    for field in fields:
        if not _NUMBER.fullmatch(field):
            raise DataError(f"{where}: a start or an end must be a number such as 12.5, not {brief(field)}.")
    start, end, *_ = *(float(field.strip("\"'")) for field in fields), 0.0
    return start, end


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
