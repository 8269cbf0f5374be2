"""Finds where each value of a Parquet column of bytes lies in its file. This module needs pyarrow.

pyarrow decodes the values, and each is then looked for in the pages. So no encoding is interpreted here, and a place
is listed only if it holds the very bytes.
"""

import io
import itertools
import os
from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables import snappy
from feedline_server.data.formats.tables.arrow_columns import TEXT
from feedline_server.data.formats.tables.pages import Page, read_pages
from feedline_server.data.formats.tables.parquet_file import ParquetFile
from feedline_server.data.formats.tables.runs import CODECS, PAGE_CACHE_BYTES, RUN_COLUMNS, SNAPPY
from feedline_server.data.listing.listing import Listing, ListingBuilder, Packing, Progress
from feedline_server.data.storage.roots import Roots

_REWRITE = "Write the table with compression='snappy' or 'none'"
# From this many bytes for each that is wanted, decompressing costs more than decoding a JPEG does.
_TOLERABLE_WASTE = 8


class _Place(NamedTuple):
    offset: int
    codec: int
    stored: int
    size: int
    start: int


class EmbeddedBuilder:
    def __init__(self, roots: Roots, column: str, progress: Progress) -> None:
        self._roots, self._column = roots, column
        self._samples = ListingBuilder(progress)
        self._counts: list[int] = []
        self._offsets, self._runs = array("q"), array("i")

    def add(self, table: ParquetFile) -> None:
        leaf = table.find(self._column, "bytes")
        if not table.is_bytes(leaf):
            raise DataError(
                f"{table.path}: the column {brief(self._column)} holds no bytes here. Write all files alike."
            )
        sibling = table.names[leaf].removesuffix("bytes") + "path"
        names = self._names(table, sibling) if sibling.endswith(".path") else itertools.repeat("")
        row = 0
        with io.BufferedReader(self._roots.open(table.path), 1 << 20) as file:
            for chunk, values in table.chunks(leaf):
                if chunk.compression not in CODECS:
                    raise DataError(f"{table.path}: its compression, {chunk.compression}, is not read. {_REWRITE}.")
                finder = _Finder(read_pages(file, chunk), table.metadata.schema.column(leaf).length)
                for value in values:
                    if value is None or not (place := finder.find(value)):
                        raise self._unfound(table, row, value is None, sibling, chunk.encodings)
                    self._offsets.append(place.offset)
                    self._runs.extend(place[1:])
                    self._samples.add(next(names), None, len(value))
                    row += 1
        table.require_rows(row)
        self._counts.append(row)

    def finish(self, files: Listing) -> Listing:
        listing = self._samples.finish()
        file = np.repeat(np.arange(len(self._counts), dtype=np.int32), self._counts)
        listing = replace(listing, packing=Packing(files, file, np.asarray(self._offsets)))
        if not len(listing.names):
            listing = replace(listing, name_ends=listing.name_ends[:0].copy())
        runs = np.asarray(self._runs).reshape(-1, len(RUN_COLUMNS))
        if not runs[:, 0].any():
            return listing
        columns = {name: runs[:, i].astype(dtype) for i, (name, dtype) in enumerate(RUN_COLUMNS.items())}
        return replace(listing, columns=columns, warnings=self._slowness(listing.sizes, columns["run.size"]))

    def _names(self, table: ParquetFile, column: str) -> Iterator[str]:
        """Hugging Face keeps each file's former name beside its bytes."""
        if column in table.names and (names := table.read(table.names.index(column))).type == TEXT:
            for name in names.fill_null("").to_pylist():
                yield os.fsdecode(name.encode())
        yield from itertools.repeat("")

    def _unfound(self, table: ParquetFile, row: int, is_null: bool, sibling: str, encodings: tuple[str]) -> DataError:
        where = f"{table.path}, row {row}, column {brief(self._column)}"
        if is_null:
            other = f", or give data_column={sibling!r} to read files" * (sibling in table.names)
            return DataError(f"{where}: the bytes are missing. Remove the row{other}.")
        return DataError(
            f"{where}: its encoding ({', '.join(encodings)}) stores a value in pieces, so that it cannot be read "
            "alone. Write the table again with pyarrow's default encoding."
        )

    def _slowness(self, sizes: np.ndarray, run_sizes: np.ndarray) -> list[str]:
        wanted, unpacked = sizes.mean(), run_sizes.mean()
        if sizes.sum() <= PAGE_CACHE_BYTES or unpacked <= _TOLERABLE_WASTE * max(wanted, snappy.BLOCK):
            return []
        return [
            f"shuffled reading of the column {brief(self._column)} will be slow: a value of {wanted / 1024:,.0f} KiB "
            f"needs a page of {unpacked / 1024:,.0f} KiB decompressed. {_REWRITE}."
        ]


class _Finder:
    """Is asked for a chunk's values in their order."""

    def __init__(self, pages: Iterator[Page], fixed_length: int) -> None:
        self._pages = pages
        self._fixed = max(0, fixed_length)
        self._dictionary: dict[memoryview, _Place] = {}
        self._page = Page(0, b"", 0, b"", False)
        self._blocks: list[int] = []
        self._cursor = 0

    def find(self, value: bytes) -> _Place | None:
        while not (self._dictionary and (place := self._dictionary.get(value))):  # type: ignore[call-overload]
            if (start := self._search(value)) >= 0:
                self._cursor = start + len(value)
                return self._place(start, len(value))
            if not (page := next(self._pages, None)):
                return None
            self._turn_to(page)
        return place

    def _search(self, value: bytes) -> int:
        # As a rule only its length comes first, and a comparison is much faster than a search.
        for start in range(self._cursor, self._cursor + 5):
            if self._page.contents.startswith(value, start):
                return start
        return self._page.contents.find(value, self._cursor)

    def _turn_to(self, page: Page) -> None:
        self._page, self._cursor = page, 0
        if page.codec == SNAPPY:
            self._blocks = snappy.block_starts(np.frombuffer(page.stored, np.uint8), len(page.contents)).tolist()
        if page.is_dictionary:
            # Its values may be asked for again at any time. Each follows its length, unless all have the same.
            view, start = memoryview(page.contents), 0
            while start < len(view):
                length = self._fixed or int.from_bytes(view[start : start + 4], "little")
                start += 0 if self._fixed else 4
                if start + length <= len(view):
                    self._dictionary[view[start : start + length]] = self._place(start, length)
                start += length
            self._cursor = len(view)

    def _place(self, start: int, length: int) -> _Place:
        page, blocks = self._page, self._blocks
        if not page.codec or not length:
            return _Place(page.offset + (start if length else 0), 0, length, length, 0)
        if page.codec != SNAPPY:
            return _Place(page.offset, page.codec, len(page.stored), len(page.contents), start)
        block = snappy.BLOCK if len(blocks) > 2 else len(page.contents)
        first, last = start // block, (start + length - 1) // block + 1
        size = min(last * block, len(page.contents)) - first * block
        return _Place(page.offset + blocks[first], SNAPPY, blocks[last] - blocks[first], size, start - first * block)
