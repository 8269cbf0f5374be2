"""Gives a table's texts: short ones from the listing, and long ones from the table, each held to its checksum."""

import functools
import threading
import time
from collections.abc import Callable

import numpy as np
from numba import int64

from feedline.errors import DataError
from feedline_server.data.formats.tables import texts as forms
from feedline_server.data.formats.tables.runs import has_runs
from feedline_server.data.formats.tfrecord.crc32c import crc32c, link_crc32c
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.gzipped import Gunzip
from feedline_server.data.storage.retries import with_retries
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, MismatchError
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.primitives import inner, native
from feedline_server.ops.readers.fetch.cache import copy_each
from feedline_server.ops.readers.fetch.local_files import changed, unreadable
from feedline_server.ops.readers.fetch.parquet_values import ParquetValues, cached_page
from feedline_server.ops.readers.fetch.sources import storage_for

_BYTES = Spec(np.dtype(np.uint8), (None,))
_JSON, _CSV = forms.JSON, forms.CSV
_QUOTE, _BACKSLASH, _U = b'"\\u'
_ESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)
_DIGITS = np.frombuffer(bytes.maketrans(b"0123456789abcdefABCDEF", bytes([*range(16), *range(10, 16)])), np.uint8)
# Gzip is read in pages, each from a restart point. These keep a reader's points to about 200 MiB.
_SMALLEST_PAGE, _MOST_PAGES = 256 << 10, 4096


class TableTexts:
    """One column. `tables` has each sample's file."""

    def __init__(self, roots: Roots, listing: Listing, number: int, tables: Callable[[], np.ndarray]) -> None:
        self._short, self._ends = listing.columns[f"text.{number}"], listing.columns[f"text.{number}.ends"]
        self._long = _LongTexts(roots, listing, number, tables()) if forms.has_long_texts(listing, number) else None

    def read(self, batch: Batch, indices: np.ndarray) -> Ragged:
        starts = np.where(indices > 0, self._ends[indices - 1], 0)
        short = self._ends[indices] - starts
        long = self._long.sizes[indices] if self._long else 0 * short
        texts = batch.room_for(Extents.of(_BYTES, (short + long)[:, None]))
        copy_each(texts.addresses, self._short.ctypes.data + starts, short)
        if self._long and long.any():
            self._long.fill(batch, indices, texts)
        return texts


class _LongTexts:
    def __init__(self, roots: Roots, listing: Listing, number: int, tables: np.ndarray) -> None:
        link_crc32c()
        self.sizes, self._sums = listing.columns[f"text.{number}.size"], listing.columns[f"text.{number}.sum"]
        self._written = written = forms.written_texts(listing, number, tables)
        assert written.packing
        self._tables, self._offsets, self._folder = written.packing.file, written.packing.offsets, roots.resolve("")
        spellings = [forms.Spelling(*one) for one in listing.facts["spellings"]]
        self._escapes, self._encodings = spellings[0].escapes, [one.encoding for one in spellings]
        self._is_utf8 = set(self._encodings) == {"utf-8"}
        self._is_zipped = np.array([one.is_zipped for one in spellings])
        storage = functools.partial(storage_for(self._folder, written.files), roots, self._folder)
        self._pages = ParquetValues(written, storage, are_small=True) if has_runs(written) else None
        self._source = self._pages or storage(written)
        ends = np.zeros(len(spellings), np.int64)
        np.maximum.at(ends, self._tables, self._offsets + written.sizes)
        page_size = max(_SMALLEST_PAGE, int(ends[self._is_zipped].sum()) // _MOST_PAGES)
        self._open_zipped = lambda table: _ZippedFile(roots, self._path(table), page_size)
        self._zipped: dict[int, _ZippedFile] = {}

    def fill(self, batch: Batch, indices: np.ndarray, texts: Ragged) -> None:
        extents = Extents.of(_BYTES, self._written.sizes[indices, None])
        batch.claim(extents.nbytes)
        batch.read(functools.partial(self._read, indices, extents.on_host(), texts))

    def _read(self, indices: np.ndarray, written: Ragged, texts: Ragged, rows: slice) -> float:
        is_long, is_zipped = written.counts > 0, self._is_zipped[self._tables[indices]]
        # The source passes over a row that is its own copy.
        waited = self._source.read(indices, np.where(is_long & ~is_zipped, 0, written.addresses), written, rows)
        if len(zipped := rows.start + np.flatnonzero((is_long & is_zipped)[rows])):
            began = time.perf_counter()
            for row in zipped[np.argsort(indices[zipped])].tolist():
                self._unzip(row, indices[row], written[row])
            waited += time.perf_counter() - began
        samples, some = indices[rows], written.part(rows)
        if not self._is_utf8:
            encodings = [self._encodings[table] for table in self._tables[samples].tolist()]
            recoded = [str(some[row].data, encoding, "replace").encode() for row, encoding in enumerate(encodings)]
            some = Ragged.from_samples([np.frombuffer(text, np.uint8) for text in recoded], "")
        ours = texts.part(rows)
        wrong = _first_wrong(some.data, some.offsets, ours.data, ours.offsets, self._escapes, self._sums[samples])
        if wrong >= 0:
            # What was kept of the file may be wrong too, and must not outlast its repair.
            self._zipped.pop(table := int(self._tables[samples[wrong]]), None)
            if self._pages:
                self._pages.forget()
            raise MismatchError(rows.start + wrong, changed(self._path(table), "the sample's text differs"))
        return waited

    def _unzip(self, row: int, index: int, target: np.ndarray) -> None:
        table = int(self._tables[index])
        try:
            file = self._zipped.get(table) or self._zipped.setdefault(table, self._open_zipped(table))
            file.read(int(self._offsets[index]), target)
        except OSError as error:
            raise unreadable(row, self._path(table), error) from None
        except DataError as error:
            self._zipped.pop(table, None)
            raise MismatchError(row, str(error)) from None

    def _path(self, table: int) -> str:
        return Roots.join(self._folder, self._written.files.name(table))


class _ZippedFile:
    """Gzip cannot be read at an offset, so the first read of a page leaves a restart point for each before it."""

    def __init__(self, roots: Roots, path: str, page_size: int) -> None:
        self._roots, self._path, self._page_size = roots, path, page_size
        self._points, self._extending = [Gunzip(path)], threading.Lock()
        self._token = object()

    def read(self, offset: int, target: np.ndarray) -> None:
        while len(target):
            number, start = divmod(offset, self._page_size)
            load = functools.partial(with_retries, self._page, number)
            if not len(piece := cached_page((self._token, number), self._page_size, load)[start : start + len(target)]):
                raise DataError(changed(self._path, "it ends before the sample's text"))
            target[: len(piece)] = piece
            offset, target = offset + len(piece), target[len(piece) :]

    def _page(self, number: int) -> np.ndarray:
        with self._roots.open(self._roots.resolve(self._path)) as file:

            def fetch(position: int, size: int) -> bytes:
                file.seek(position)
                return file.read(size) or b""

            while len(self._points) <= number + 1:
                with self._extending:
                    point, passed = self._points[-1].copy(), len(self._points) - 1
                    if passed > number:
                        break
                    page = point.read(fetch, self._page_size)
                    self._points.append(point)
                if passed == number:
                    return np.frombuffer(page, np.uint8)
            return np.frombuffer(self._points[number].copy().read(fetch, self._page_size), np.uint8)


@native
def _first_wrong(
    written: np.ndarray, starts: np.ndarray, texts: np.ndarray, places: np.ndarray, escapes: int, sums: np.ndarray
) -> int:
    """Fill each text from its written form, if it has one. Returns the first row that is not as listed, or -1."""
    for row in range(len(sums)):
        source, target = written[starts[row] : starts[row + 1]], texts[places[row] : places[row + 1]]
        if not len(source):
            continue
        # Every escape is longer than what it stands for.
        size = _unescape(source, target, escapes if len(source) != len(target) else 0)
        if size != len(target) or crc32c(int64(target.ctypes.data), size) != sums[row]:
            return row
    return -1


@inner
def _unescape(source: np.ndarray, target: np.ndarray, escapes: int) -> int:
    """The bytes that it wrote, or -1 if they do not fit. `source` may be anything, since its file may have changed."""
    at = size = 0
    while at < len(source):
        code, at, count = int64(source[at]), at + 1, 1
        if escapes == _CSV and code == _QUOTE:
            at += 1
        elif escapes == _JSON and code == _BACKSLASH and at < len(source):
            code, at = int64(_ESCAPED[source[at]]), at + 1
            if code == _U:
                code, at = _four_digits(source, at), at + 4
                if 0xD800 <= code < 0xDC00:
                    code, at = 0x10000 + ((code & 0x3FF) << 10 | _four_digits(source, at + 2) & 0x3FF), at + 6
                count = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        if size + count > len(target):
            return -1
        target[size] = code if count == 1 else (0xF00 >> count | code >> 6 * (count - 1)) & 0xFF
        for place in range(1, count):
            target[size + place] = 0x80 | code >> 6 * (count - 1 - place) & 0x3F
        size += count
    return size


@inner
def _four_digits(source: np.ndarray, at: int) -> int:
    code = 0
    for digit in source[at : at + 4]:
        code = code << 4 | int64(_DIGITS[digit]) & 15
    return code
