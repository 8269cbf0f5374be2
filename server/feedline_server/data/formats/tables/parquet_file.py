"""One Parquet file, as pyarrow reads it. This module needs pyarrow."""

import contextlib
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.arrow_columns import leaves, plain
from feedline_server.data.formats.tables.request import find_column, matches, position
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots

# With this, and without reading ahead, pyarrow holds a page at a time and not a row group.
_BUFFER_BYTES = 4 << 20
_BATCH_BYTES = 8 << 20


class ParquetFile:
    def __init__(self, path: str, file: io.RawIOBase) -> None:
        self.path = path
        self._parquet = pq.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.metadata = self._parquet.metadata
        self.require_rows(sum(self.metadata.row_group(i).num_rows for i in range(self.metadata.num_row_groups)))
        self._schema = self._parquet.schema_arrow
        self._fields = [list(leaves(field.name, field.type)) for field in self._schema]
        self.names = [name for field in self._fields for name in field]

    def find(self, name: str, inside: str | None = None) -> int:
        """The number of a leaf. If `name` is a struct, that of its field `inside`."""
        if position(name) is not None or matches(name, self._schema.names):
            field = find_column(name, self._schema.names, self.path)
            own, first = self._fields[field], sum(map(len, self._fields[:field]))
            if (inner := f"{self._schema.names[field]}.{inside}") in own:
                return first + own.index(inner)
            if len(own) == 1:
                return first
            raise DataError(
                f"{self.path}: the column {brief(name)} has parts. Choose from {', '.join(map(brief, own))}."
            )
        return find_column(name, self.names, self.path)

    def read(self, leaf: int) -> Any:
        """Of a file that has rows."""
        column = self._parquet.reader.read_all(column_indices=[leaf], use_threads=False).column(0)
        advance()
        self.require_rows(len(column))
        return pa.concat_arrays([plain(chunk) for chunk in column.chunks])

    def chunks(self, leaf: int) -> Iterator[tuple[Any, Iterator[Any]]]:
        """For each row group with rows: the description of its column chunk, and the values."""
        for group in range(self.metadata.num_row_groups):
            about = self.metadata.row_group(group)
            # A dictionary makes repeated values look small, so the number of rows has a limit of its own.
            rows = min(max(1, _BATCH_BYTES * about.num_rows // max(1, about.total_byte_size)), 256)
            batches = self._parquet.reader.iter_batches(rows, [group], [leaf], use_threads=False)
            values = (value for batch in batches for value in plain(batch.column(0)).to_pylist())
            # Read first: that raises for a damaged description, where asking for it would end the process.
            if first := list(itertools.islice(values, 1)):
                yield about.column(leaf), itertools.chain(first, values)

    def require_rows(self, count: int) -> None:
        if count != self.metadata.num_rows:
            raise pa.ArrowInvalid(f"it has {count:,} rows, and the footer states {self.metadata.num_rows:,}")

    def is_bytes(self, leaf: int) -> bool:
        column = self.metadata.schema.column(leaf)
        is_raw = column.physical_type.endswith("BYTE_ARRAY") and column.logical_type.type == "NONE"
        return bool(is_raw and not column.max_repetition_level)

    def class_names(self, leaf: int) -> list[str] | None:
        """Those that Hugging Face's library noted for a column of integers."""
        try:
            notes = json.loads(self._schema.metadata[b"huggingface"])
            return [str(name) for name in notes["info"]["features"][self.names[leaf]]["names"]]
        except (KeyError, TypeError, ValueError):
            return None


@contextlib.contextmanager
def open_parquet(roots: Roots, path: str) -> Iterator[ParquetFile]:
    try:
        with roots.open(path) as file:
            yield ParquetFile(path, file)
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"cannot read the table {path}: {error.strerror}.") from None
        raise DataError(
            f"{path} cannot be read as Parquet: {str(error).strip().rstrip('.')}. Copy or write it again."
        ) from None
