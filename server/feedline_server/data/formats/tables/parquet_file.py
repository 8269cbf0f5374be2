"""One Parquet file, as pyarrow reads it. This module needs pyarrow."""

import io
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline_server.data.formats.tables.arrow_columns import plain
from feedline_server.data.formats.tables.finder import Finder
from feedline_server.data.formats.tables.pages import read_pages
from feedline_server.data.formats.tables.parts import ArrowPart
from feedline_server.data.formats.tables.runs import CODECS
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots

REWRITE = "Write the table with compression='snappy' or 'none'"
# With this, and without reading ahead, pyarrow holds a page at a time and not a row group.
_BUFFER_BYTES = 4 << 20
_BATCH_BYTES = 8 << 20


def parquet_parts(roots: Roots, path: str) -> Iterator[ArrowPart]:
    with roots.open(path) as file:
        yield ParquetFile(roots, path, file)


class ParquetFile(ArrowPart):
    def __init__(self, roots: Roots, path: str, file: io.RawIOBase) -> None:
        self._roots = roots
        self._parquet = pq.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self._metadata = metadata = self._parquet.metadata
        self._require_rows(sum(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)))
        super().__init__(path, self._parquet.schema_arrow, np.arange(metadata.num_rows))

    def read(self, leaf: int) -> Any:
        column = self._parquet.reader.read_all(column_indices=[leaf], use_threads=False).column(0)
        advance()
        self._require_rows(len(column))
        return pa.concat_arrays([plain(chunk) for chunk in column.chunks])

    def stretches(self, leaf: int) -> Iterator[tuple[Finder, Any]]:
        count = 0
        with io.BufferedReader(self._roots.open(self.path), 1 << 20) as file:
            for group in range(self._metadata.num_row_groups):
                about, finder = self._metadata.row_group(group), None
                # A dictionary makes repeated values look small, so the number of rows has a limit of its own.
                rows = min(max(1, _BATCH_BYTES * about.num_rows // max(1, about.total_byte_size)), 256)
                for batch in self._parquet.reader.iter_batches(rows, [group], [leaf], use_threads=False):
                    # Read first: that raises for a damaged description, where asking for it would end the process.
                    finder = finder or self._finder(file, about.column(leaf), leaf)
                    count += len(batch)
                    advance()
                    yield finder, plain(batch.column(0))
        self._require_rows(count)

    def is_bytes(self, leaf: int) -> bool:
        column = self._metadata.schema.column(leaf)
        is_raw = column.physical_type.endswith("BYTE_ARRAY") and column.logical_type.type == "NONE"
        return bool(is_raw and not column.max_repetition_level)

    def _finder(self, file: IO[bytes], chunk: Any, leaf: int) -> Finder:
        if chunk.compression not in CODECS:
            return Finder(iter(()), f"its compression, {chunk.compression}, is not read. {REWRITE}")
        failure = (
            f"its encoding ({', '.join(chunk.encodings)}) stores a value in pieces, so that it cannot be read "
            "alone. Write the table again with pyarrow's default encoding"
        )
        return Finder(read_pages(file, chunk), failure, self._metadata.schema.column(leaf).length)

    def _require_rows(self, count: int) -> None:
        if count != self._metadata.num_rows:
            raise pa.ArrowInvalid(f"it has {count:,} rows, and the footer states {self._metadata.num_rows:,}")
