"""One Arrow file: a stream, as Hugging Face's library saves, or Feather. This module needs pyarrow."""

import functools
import io
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from feedline_server.data.formats.tables.arrow_columns import BYTES, only_leaf, plain
from feedline_server.data.formats.tables.finder import Finder
from feedline_server.data.formats.tables.pages import Page, decompress
from feedline_server.data.formats.tables.parts import ArrowPart
from feedline_server.data.formats.tables.runs import CODECS
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots

REWRITE = "Write the table with compression='uncompressed'"
_FAILURE = "a dictionary, or a compressed buffer over 2 GiB, keeps a value from being read alone. Write plain values"
_FILE_MARK = b"ARROW1"
# Small batches are joined up to either, since each part has a cost of its own.
_PART_ROWS, _PART_BYTES = 1 << 14, 16 << 20
# From Arrow's Message.fbs: the kind of message that has rows, the codecs, and the numbers of fields.
_RECORD_BATCH = 3
_CODECS = CODECS.index("LZ4_FRAME"), CODECS.index("ZSTD")
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_BUFFERS, _COMPRESSION, _CODEC = 2, 3, 0


def arrow_parts(roots: Roots, path: str) -> Iterator[ArrowPart]:
    """At least one. A stream has no index, so all columns are read together."""
    with _File(roots.open(path)) as file, _File(roots.open(path)) as again:
        if file.peek(len(_FILE_MARK)).startswith(_FILE_MARK):
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        finder_of = functools.cache(lambda leaf: Finder(_buffers(again), _FAILURE))
        waiting, first, rows, nbytes = [], 0, 0, 0
        for batch in batches:
            advance()
            batch.validate(full=True)  # pyarrow trusts the offsets in a file
            waiting.append(batch)
            rows, nbytes = rows + len(batch), nbytes + batch.get_total_buffer_size()
            if rows >= _PART_ROWS or nbytes >= _PART_BYTES:
                yield _Batches(path, pa.Table.from_batches(waiting), first, finder_of)
                waiting, first, rows, nbytes = [], first + rows, 0, 0
        if rows or not first:
            yield _Batches(path, pa.Table.from_batches(waiting, reader.schema), first, finder_of)


class _File(io.BufferedReader):
    """Makes no room for more than it has, whatever a damaged length asks for."""

    def __init__(self, raw: io.RawIOBase) -> None:
        super().__init__(raw)
        self._size = self.seek(0, io.SEEK_END)
        self.seek(0)

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(max(0, min(self._size if size is None else size, self._size - self.tell())))


class _Batches(ArrowPart):
    def __init__(self, path: str, table: Any, first: int, finder_of: Callable[[int], Finder]) -> None:
        super().__init__(path, table.schema, np.arange(first, first + len(table)))
        self._table, self._finder_of = table, finder_of
        self._places = [(field, leaf) for field, own in enumerate(self._fields) for leaf in range(len(own))]

    def read(self, leaf: int) -> Any:
        return pa.concat_arrays(list(self._chunks(leaf)))

    def stretches(self, leaf: int) -> Iterator[tuple[Finder, Any]]:
        for chunk in self._chunks(leaf):
            for start in range(0, len(chunk), 256):
                yield self._finder_of(leaf), chunk[start : start + 256]

    def is_bytes(self, leaf: int) -> bool:
        field, inner = self._places[leaf]
        return plain(only_leaf(pa.nulls(0, self._schema.field(field).type), inner)).type == BYTES

    def _chunks(self, leaf: int) -> Iterator[Any]:
        field, inner = self._places[leaf]
        return (plain(only_leaf(chunk, inner)) for chunk in self._table.column(field).chunks)


def _buffers(file: IO[bytes]) -> Iterator[Page]:
    """Those of every column of every batch, which pyarrow reads but does not place. Others may move in `file`."""
    file.seek(0)
    start = file.read(72)
    # Writers differ in how far they pad the mark.
    offset = len(start) - len(start.removeprefix(_FILE_MARK).lstrip(b"\0"))
    while True:
        file.seek(offset)
        if (length := int.from_bytes(file.read(4), "little", signed=True)) == -1:
            length = int.from_bytes(file.read(4), "little", signed=True)
        if length <= 0:
            return
        try:
            spans, codec, body_length = _body_of(file.read(length))
        except struct.error:
            return
        body = file.tell()
        for place, size in spans:
            if not 0 <= place <= place + size <= body_length:
                return
            file.seek(body + place)
            plain_size = int.from_bytes(file.read(8), "little", signed=True) if codec and size else -1
            at = file.tell()
            stored = file.read(body + place + size - at)
            advance()
            if plain_size < 0:
                yield Page(at, stored, 0, stored, False)
            elif 0 < max(plain_size, size) < 2**31:
                yield Page(at, stored, codec, decompress(stored, codec, plain_size, asbytes=True), False)
        offset = body + max(body_length, 0)


def _body_of(message: bytes) -> tuple[list[tuple[int, int]], int, int]:
    """From a message's FlatBuffer: the start and size of each buffer of a batch, their codec, and the body's length."""

    def number(form: str, at: int | None) -> int:
        return 0 if at is None else struct.unpack_from(f"<{form}", message, at)[0]

    def field(table: int, index: int) -> int | None:
        layout, entry = table - number("i", table), 4 + 2 * index
        return table + shift if entry < number("H", layout) and (shift := number("H", layout + entry)) else None

    def target(at: int | None) -> int:
        return (at or 0) + number("I", at)

    root = target(0)
    body_length = number("q", field(root, _BODY_LENGTH))
    if number("B", field(root, _HEADER_TYPE)) != _RECORD_BATCH:
        return [], 0, body_length
    batch = target(field(root, _HEADER))
    buffers, compression = target(field(batch, _BUFFERS)), field(batch, _COMPRESSION)
    spans = list(struct.iter_unpack("<qq", message[buffers + 4 : buffers + 4 + 16 * number("I", buffers)]))
    return spans, _CODECS[number("B", field(target(compression), _CODEC))] if compression else 0, body_length
