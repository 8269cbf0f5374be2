"""Lists the values of a column of bytes as parts of their files. This module needs pyarrow."""

import itertools
import os
from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.arrow_columns import TEXT
from feedline_server.data.formats.tables.parts import ArrowPart
from feedline_server.data.formats.tables.runs import RUN_COLUMNS, slowness
from feedline_server.data.listing.listing import Listing, ListingBuilder, Packing, Progress


class EmbeddedBuilder:
    def __init__(self, column: str, progress: Progress) -> None:
        self._column = column
        self._samples = ListingBuilder(progress)
        self._offsets, self._runs = array("q"), array("i")

    def add(self, part: ArrowPart, rows: np.ndarray) -> None:
        leaf = part.find(self._column, "bytes")
        if not part.is_bytes(leaf):
            raise DataError(
                f"{part.path}: the column {brief(self._column)} holds no bytes here. Write all files alike."
            )
        sibling = part.names[leaf].removesuffix("bytes") + "path"
        names = _names(part, sibling, rows)
        for row, value, finder in part.located(leaf, rows):
            if value is None or not (place := finder.find(value)):
                other = f", or give data_column={sibling!r} to read files" * (sibling in part.names)
                missing = f"the bytes are missing. Remove the row or leave it out with 'filters'{other}"
                cause = missing if value is None else finder.failure
                raise DataError(f"{part.where(row)}, column {brief(self._column)}: {cause}.")
            self._offsets.append(place.offset)
            self._runs.extend(place[1:])
            self._samples.add(next(names), None, len(value))

    def finish(self, files: Listing, starts: list[int], rewrite: str) -> Listing:
        """`starts` has each file's first sample."""
        listing = self._samples.finish()
        file = np.repeat(np.arange(len(starts), dtype=np.int32), np.diff(starts, append=len(listing)))
        listing = replace(listing, packing=Packing(files, file, np.asarray(self._offsets)))
        if not len(listing.names):
            listing = replace(listing, name_ends=listing.name_ends[:0].copy())
        runs = np.asarray(self._runs).reshape(-1, len(RUN_COLUMNS))
        if not runs[:, 0].any():
            return listing
        columns = {name: runs[:, i].astype(dtype) for i, (name, dtype) in enumerate(RUN_COLUMNS.items())}
        warnings = slowness(self._column, listing.sizes, columns["run.size"], rewrite)
        return replace(listing, columns=columns, warnings=warnings)


def _names(part: ArrowPart, column: str, rows: np.ndarray) -> Iterator[str]:
    """Hugging Face keeps each file's former name beside its bytes."""
    if (
        column.endswith(".path")
        and column in part.names
        and (names := part.read(part.names.index(column))).type == TEXT
    ):
        for name in names.take(rows).fill_null("").to_pylist():
            yield os.fsdecode(name.encode())
    yield from itertools.repeat("")
