"""MXNet's RecordIO files, and the index that says where their records begin.

A record is one or more parts: a magic number, 3 bits that place the part, 29 bits of length, and the data padded to 4
bytes. The writer cuts a record where its data holds the magic number. The data is a count of labels, one label, 16
bytes of ids, so many labels more, and the payload. A sample's run of bytes reaches to the next indexed record.
Samples have no names and the listing has no columns.
"""

import itertools
import re
from dataclasses import replace

import numpy as np
from numba import int64

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.payloads import keep_only
from feedline_server.data.formats.text import Text
from feedline_server.data.listing.listing import Listing, ListingBuilder, Packing, Progress
from feedline_server.data.listing.shards import name_shards, open_shard
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import refuse_rows
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.primitives import copy_bytes, inner, native

PAYLOAD, LABELS = Spec(np.dtype(np.uint8), (None,)), Spec(np.dtype(np.float32), (None,))

_MAGIC = 0xCED7230A
_PART_HEADER, _HEADER = 8, 24
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_NO_MAGIC, _CUT_SHORT, _OUT_OF_ORDER, _NO_HEADER = range(-4, 0)
_FAULTS = {
    _NO_MAGIC: "the record lacks RecordIO's magic number, so the file or its index is damaged. Write them again.",
    _CUT_SHORT: "the record does not end before the next one or the file does. Copy or write the file again.",
    _OUT_OF_ORDER: "the record's parts are out of order, so the file or its index is damaged. Write them again.",
    _NO_HEADER: "the record is too short for its header and labels. Write it with mxnet.recordio.pack or im2rec.",
}
_LINES = re.compile(r"(?:[ \t]*+(?:\S++[ \t]++[0-9]{1,18}+[ \t]*+)?+(?:\n|\Z))*+")
_LINES_AT_ONCE, _LONGEST_LINE, _RECORDS_PROBED = 1 << 14, 1024, 16
_REMEDY = "Name the .idx file that was written with the records, or make it again with rec2idx."


def list_records(roots: Roots, files: Listing, index_path: str, progress: Progress) -> Listing:
    """The index counts its offsets through all the files, as if they were one."""
    for number in np.flatnonzero(files.sizes).tolist():
        if not _begins_a_record(roots, files, number, 0):
            raise DataError(
                f"{files.name(number)} does not begin with a record. Name the .rec file, uncompressed. If it was cut "
                "into pieces within a record, join them with cat."
            )
    index = Text(roots, roots.resolve(index_path), "the index", longest_line=_LONGEST_LINE)
    written, ends = _offsets(index, progress), np.cumsum(files.sizes)
    if (is_wrong := (written >= ends[-1]) | (written % 4 != 0)).any():
        raise _no_record(index, files, int(written[is_wrong.argmax()]))
    starts = np.sort(written)
    starts = starts[np.append(True, starts[1:] != starts[:-1])]
    file = np.searchsorted(ends, starts, side="right").astype(np.int32)
    sizes = np.minimum(np.append(starts[1:], ends[-1]), ends[file]) - starts
    offsets = starts - (ends - files.sizes)[file]
    # One record may be damaged, and is then a bad sample. If many seem so, the index is another file's.
    probed = np.linspace(0, len(starts) - 1, min(len(starts), _RECORDS_PROBED)).astype(int).tolist()
    missed = [row for row in probed if not _begins_a_record(roots, files, file[row], int(offsets[row]))]
    if 2 * len(missed) >= len(probed):
        raise _no_record(index, files, int(starts[missed[0]]))
    return replace(ListingBuilder().finish(), sizes=sizes, packing=Packing(files, file, offsets))


def _offsets(index: Text, progress: Progress) -> np.ndarray:
    lines, lots = iter(index), list[np.ndarray]()
    while lot := list(itertools.islice(lines, _LINES_AT_ONCE)):
        if not _LINES.fullmatch(text := "".join(lot)):
            row = next(row for row, line in enumerate(lot) if not _LINES.fullmatch(line))
            where = index.where(len(lots) * _LINES_AT_ONCE + row + 1)
            raise DataError(f"{where}: {brief(lot[row].strip())} is not a key and an offset. {_REMEDY}")
        lots.append(np.array(text.split()[1::2], np.int64))
        progress(len(lots[-1]))
    if not any(map(len, lots)):
        raise DataError(f"the index {index.path} is empty. {_REMEDY}")
    return np.concatenate(lots)


def _begins_a_record(roots: Roots, files: Listing, number: int, offset: int) -> bool:
    with open_shard(roots, files, number) as shard:
        return offset + 4 <= shard.size and shard.read(offset, np.empty(4, np.uint8)).view("<u4")[0] == _MAGIC


def _no_record(index: Text, files: Listing, offset: int) -> DataError:
    lines = enumerate(map(str.split, index), start=1)
    number = next(number for number, fields in lines if fields and int(fields[1]) == offset)
    return DataError(
        f"{index.where(number)}: no record begins at byte {offset:,} of the {files.sizes.sum():,} in "
        f"{name_shards(files)}. Check that the copy is complete. {_REMEDY}"
    )


def parse_records(records: Ragged) -> tuple[Ragged, Ragged]:
    """The payloads, which overwrite `records`, and the labels. Raises SampleError for a bad record."""
    places = np.empty((4, len(records)), np.int64)
    _locate(records.data, records.offsets, places)
    refuse_rows(places[0] < 0, lambda row: _FAULTS[places[0, row]])
    labels = Extents.of(LABELS, places[3:].T).on_host()
    _copy_labels(records.data, places[2], labels.offsets, labels.data)
    return keep_only(records.data, places[0], Extents.of(PAYLOAD, places[1:2].T)), labels


@native
def _locate(data: np.ndarray, offsets: np.ndarray, places: np.ndarray) -> None:
    """A column for each record: the start, or a fault, and the length of its payload; and those of its labels."""
    for row in range(places.shape[1]):
        start, end = offsets[row] + _PART_HEADER, _join_parts(data, offsets[row], offsets[row + 1])
        count = _word(data, start) if end >= start + _HEADER else 0
        payload = start + _HEADER + 4 * count
        places[0, row], places[1, row] = end if end < 0 else _NO_HEADER if payload > end else payload, end - payload
        places[2, row], places[3, row] = start + (_HEADER if count else 4), max(count, 1)


@inner
def _join_parts(data: np.ndarray, start: int, limit: int) -> int:
    """Move each later part, with its magic number, up to the one before. Returns where the data ends, or a fault."""
    at = end = start
    while at + _PART_HEADER <= limit:
        if _word(data, at) != _MAGIC:
            return _NO_MAGIC
        kind, length = divmod(_word(data, at + 4), 1 << 29)
        if kind > _LAST or (kind <= _FIRST) != (at == start):
            return _OUT_OF_ORDER
        if at + _PART_HEADER + length > limit:
            break
        if at == start:
            end = at + _PART_HEADER + length
        else:
            for i in range(4 + length):
                data[end + i] = data[at + i + 4 * (i >= 4)]
            end += 4 + length
        if kind in (_WHOLE, _LAST):
            return end
        at += _PART_HEADER + length + -length % 4
    return _CUT_SHORT


@inner
def _word(data: np.ndarray, at: int) -> int:
    return int64(data[at]) | int64(data[at + 1]) << 8 | int64(data[at + 2]) << 16 | int64(data[at + 3]) << 24


@native
def _copy_labels(data: np.ndarray, starts: np.ndarray, offsets: np.ndarray, labels: np.ndarray) -> None:
    source, target = int64(data.ctypes.data), int64(labels.ctypes.data)
    for row in range(len(starts)):
        copy_bytes(target + 4 * offsets[row], source + starts[row], 4 * (offsets[row + 1] - offsets[row]))
