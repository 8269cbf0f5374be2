"""How a listing has a column of text: the short texts themselves, and where the long ones are written.

For text column N, `text.N` and `text.N.ends` hold the short texts. If any is long, these columns have zeros for the
short ones:

- `text.N.size` and `text.N.sum`: its bytes in UTF-8, and their CRC-32C;
- `text.N.offset` and `text.N.written`: where it is in its table, once that is out of any gzip, and its bytes there;
- if any lies in a compressed page, `text.N.run.codec` and the others that `runs` describes.

`facts["texts"]` counts the columns. With long texts, `facts["spellings"]` has a Spelling for each of the table's files,
and `facts["table_sizes"]` their sizes.
"""

from array import array
from typing import NamedTuple

import google_crc32c
import numpy as np

from feedline._core.schema import brief
from feedline_server.data.formats.tables.runs import RUN_COLUMNS, Place, runs_are_sound, slowness
from feedline_server.data.formats.text import Text
from feedline_server.data.listing.listing import Listing, ListingBuilder, Packing

# A place takes about 32 bytes of the listing, and in a bucket a request for each read.
SHORT_BYTES = 128
PLAIN, JSON, CSV = range(3)
ONE_A_ROW = "Write a row for each text of a list, as explode does in pandas, or choose another"
_LONG_COLUMNS = {"size": "int32", "sum": "uint32", "offset": "int64", "written": "int32"}


class Spelling(NamedTuple):
    """How one file writes its texts."""

    escapes: int = PLAIN
    encoding: str = "utf-8"
    is_zipped: bool = False


class TextBuilder:
    def __init__(self, name: str) -> None:
        self.name = name
        self._short, self._ends = bytearray(), array("q")
        self._long = array("q")  # for each: its sample, then _LONG_COLUMNS, then RUN_COLUMNS
        self._unplaced = ""

    def add_short(self, text: bytes) -> None:
        self._short += text
        self._ends.append(len(self._short))

    def add_spelled(self, text: bytes, file: Text, offset: int, line: str, start: int, end: int) -> None:
        """For a long text that is written from `start` to `end` of a line of a text file, which is at `offset`."""
        if not file.is_seekable:
            return self.add_unplaced(text, f"{file.path} is in {file.encoding}. Save it as UTF-8")
        written = file.size_of(line[start:end])
        self._add_long(text, Place(offset + file.size_of(line[:start]), 0, written, written, 0), written)

    def add_stored(self, text: bytes, place: Place) -> None:
        """For a long text that lies as it is in a page."""
        self._add_long(text, place, len(text))

    def add_unplaced(self, text: bytes, why: str) -> None:
        """For a long text that cannot be read alone."""
        self._unplaced = self._unplaced or why
        self.add_short(text)

    def sizes(self) -> np.ndarray:
        sizes, long = np.diff(self._ends, prepend=0), self._long_rows()
        sizes[long[:, 0]] = long[:, 1]
        return sizes

    def finish(self, number: int, rewrite: str) -> tuple[dict[str, np.ndarray], list[str]]:
        """The columns, and warnings. `rewrite` says how to make the table quick to read."""
        columns = {
            f"text.{number}": np.frombuffer(self._short, np.uint8),
            f"text.{number}.ends": np.asarray(self._ends),
        }
        warnings = [
            f"the long texts of {brief(self.name)} are kept in the listing: {why}" for why in [self._unplaced] if why
        ]
        if not len(long := self._long_rows()):
            return columns, warnings
        named = dict(zip([*_LONG_COLUMNS, *RUN_COLUMNS], long.T[1:], strict=True))
        for name, dtype in (_LONG_COLUMNS | (RUN_COLUMNS if named["run.codec"].any() else {})).items():
            columns[f"text.{number}.{name}"] = column = np.zeros(len(self._ends), dtype)
            column[long[:, 0]] = named[name]
        return columns, warnings + slowness(self.name, named["written"], named["run.size"], rewrite)

    def _add_long(self, text: bytes, place: Place, written: int) -> None:
        self._long.extend((len(self._ends), len(text), google_crc32c.value(text), place.offset, written, *place[1:]))
        self._ends.append(len(self._short))

    def _long_rows(self) -> np.ndarray:
        return np.asarray(self._long).reshape(-1, 1 + len(_LONG_COLUMNS) + len(RUN_COLUMNS))


def has_long_texts(listing: Listing, number: int) -> bool:
    return f"text.{number}.size" in listing.columns


def text_sizes(listing: Listing, number: int) -> np.ndarray:
    return np.diff(listing.columns[f"text.{number}.ends"], prepend=0) + listing.columns.get(f"text.{number}.size", 0)


def written_texts(listing: Listing, number: int, tables: np.ndarray) -> Listing:
    """With the long texts as they are written as its samples. `tables` has each sample's file."""
    files, prefix = ListingBuilder(), f"text.{number}."
    for name, size in zip(listing.facts["tables"], listing.facts["table_sizes"], strict=True):
        files.add(name, None, size)
    columns = {name: listing.columns[prefix + name] for name in RUN_COLUMNS if prefix + name in listing.columns}
    packing = Packing(files.finish(), tables.astype(np.int32), listing.columns[prefix + "offset"])
    empty, sizes = ListingBuilder().finish(), listing.columns[prefix + "written"].astype(np.int64)
    return Listing(empty.names, empty.name_ends, empty.labels, sizes, [], [], packing, columns=columns)


def texts_are_sound(listing: Listing, number: int) -> bool:
    """Native loops copy by these numbers. Raises KeyError for a column that is not there."""
    columns, shape = listing.columns, listing.sizes.shape
    short, ends = columns[f"text.{number}"], columns[f"text.{number}.ends"]
    if short.dtype != np.uint8 or ends.dtype != np.int64 or ends.shape != shape or short.shape != (ends[-1],):
        return False
    if (np.diff(ends, prepend=0) < 0).any():
        return False
    if not has_long_texts(listing, number):
        return True
    for name, dtype in _LONG_COLUMNS.items():
        column = columns[f"text.{number}.{name}"]
        if column.dtype != dtype or column.shape != shape or column.min() < 0:
            return False
    if not len(listing.facts["tables"]) == len(listing.facts["spellings"]) == len(listing.facts["table_sizes"]):
        return False
    written = written_texts(listing, number, np.zeros(shape, np.int32))
    return not written.columns or runs_are_sound(written)
