"""What a pipeline wants of a table, and how a column's name is matched."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.listing.classes import are_numerals
from feedline_server.data.listing.filters import Filters

# What `group_by` means in a table that has no such column.
_BUILT_IN_KEYS = "size", "aspect_ratio"


@dataclass(frozen=True)
class Wanted:
    """A column of labels."""

    name: str
    type: str = "auto"  # or "text", or a NumPy name
    fill: float | None = None
    classes: list[str] | None = None

    @property
    def is_text(self) -> bool:
        """Whether even numbers are the names of classes, and not their places."""
        return self.type == "text" or are_numerals(self.classes or ())


@dataclass(frozen=True)
class Request:
    root: str | None  # resolved; None if the table's files lie in several folders and none was chosen
    data: str | None
    labels: list[Wanted]
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    skip_lines: int | None = None
    quoting: str = "auto"  # or "csv", or "none"
    texts: Sequence[str] = ()
    filters: Filters | None = None
    group: str | None = None

    @property
    def folder(self) -> str:
        """Where relative paths start."""
        if self.root is None:
            raise DataError("the table's files lie in several folders. Give 'file_root', to say where its paths start.")
        return self.root

    @property
    def names(self) -> list[str]:
        """The columns that the table must have."""
        names = [self.data, *(label.name for label in self.labels), *self.texts]
        names += [*(self.filters.columns if self.filters else ()), None if self.group in _BUILT_IN_KEYS else self.group]
        return [name for name in names if name]


def position(name: str) -> int | None:
    """The number in "#2", or None for a name."""
    return int(name[1:]) if re.fullmatch("#[0-9]{1,9}", name) else None


def matches(name: str, header: Sequence[str]) -> list[int]:
    """The columns of that name, or else those that differ only in case, padding or the form of an accent."""
    exact = [i for i, cell in enumerate(header) if cell == name]
    return exact or [i for i, cell in enumerate(header) if _loosely(cell) == _loosely(name)]


def find_column(name: str, header: Sequence[str], where: str) -> int:
    number = position(name)
    found = matches(name, header) if number is None else [number] * (number < len(header))
    if len(found) > 1:
        places = " and ".join(f"'#{i}'" for i in found)
        raise DataError(f"{where}: {len(found)} columns are named {brief(name)}. Choose by position: {places}.")
    if not found:
        there = ", ".join(brief(cell) for cell in header[:50]) + ", ..." * (len(header) > 50)
        raise DataError(
            f"{where}: there is no column {brief(name)}. The columns are {there}. "
            "Give one of those names, or a position such as '#0' for the first."
        )
    return found[0]


def _loosely(name: str) -> str:
    # NumPy writes a header as a comment.
    return " ".join(unicodedata.normalize("NFC", name).lstrip("# ").casefold().split())
