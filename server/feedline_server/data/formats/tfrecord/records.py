"""Lists the records of TFRecord files.

A record is its length in 8 bytes, their checksum, its data, and the data's checksum. A sample's run of bytes is the
last two. Samples have no names and the listing has no columns.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numba import int64

from feedline._core.schema import brief, suggestion
from feedline.errors import DataError
from feedline_server.data.formats.text import index_lines
from feedline_server.data.formats.tfrecord.crc32c import checksum_holds, link_crc32c, little_endian
from feedline_server.data.formats.tfrecord.examples import CHECKSUM_BYTES, Feature, feature_types, parse_examples
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.shards import (
    LARGEST_WINDOW,
    Found,
    Shard,
    list_shards,
    name_shards,
    open_shard,
)
from feedline_server.data.storage.entries import some
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import SampleError, refuse_rows
from feedline_server.graph.ragged import Ragged
from feedline_server.native.compiling import cached_jit

_LENGTH_BYTES, HEADER_BYTES = 8, 12
_RECORDS_AT_ONCE = 1 << 13
_RECORDS_SEARCHED = 1000
_LABELLED_BYTES_AT_ONCE = 1 << 22
_MORE, _BAD_HEADER, _CUT_SHORT = range(3)


def list_records(
    roots: Roots, files: Listing, indices: Sequence[str], label: Feature | None, progress: Progress
) -> Listing:
    """`indices` is empty, or names an index file for each shard. With a `label`, every record is read."""

    def scan(number: int, shard: Shard, report: Progress) -> Found:
        lots = []
        for lot in _find_records(shard):
            lots.append(lot.copy())
            report(len(lot))
        records, notes = np.concatenate(lots), {}
        lots.clear()
        if indices:
            rows = _indexed_rows(roots, indices[number], records)
            if len(left_out := np.setdiff1d(np.arange(len(records)), rows)):
                notes["the index leaves records out"] = len(left_out), f"record {left_out[0]}"
            records = records[rows]
        arrays = {"offsets": records[:, 0].copy(), "sizes": records[:, 1].copy()}
        return Found(arrays | ({"labels": _read_labels(shard, records, label)} if label else {}), notes)

    listing = list_shards(roots, files, scan, progress)
    if not len(listing):
        raise DataError(f"there are no records in {name_shards(files)}.")
    return listing


def check_features(roots: Roots, files: Listing, features: Sequence[Feature], optional: Collection[str]) -> None:
    """Refuse a name or a type that the first records do not bear out. Damaged ones are left for when they are read."""
    unseen, there, count = {feature.name: feature.dtype for feature in features}, dict[str, str | None](), 0
    for count, record in enumerate(_first_records(roots, files), start=1):  # noqa: B007
        for name, dtype in feature_types(record).items():
            there[name] = dtype or there.get(name)
            if name in unseen and dtype in (unseen[name], None):
                del unseen[name]
        if there and all(name in optional for name in unseen):
            break
    where = f"the first {count:,} records of {name_shards(files)}"
    if count and not there:
        raise DataError(f"none of {where} is a tf.train.Example with features.")
    for name, dtype in unseen.items():
        if name in there:
            raise DataError(f"the feature '{name}' holds {there[name]} in {where}, but 'features' says {dtype}.")
        if count and name not in optional:
            close = hint if (hint := suggestion(name, there)).startswith("Did") else ""
            known = some([f"{key} ({kind or 'empty'})" for key, kind in sorted(there.items())], 40)
            raise DataError(
                f"none of {where} has the feature '{name}'. {close}{' ' * bool(close)}They have: {known}. "
                "If it is meant to be rare or absent, name it in 'optional_features'."
            )


def _first_records(roots: Roots, files: Listing) -> Iterator[np.ndarray]:
    left = _RECORDS_SEARCHED
    for number in range(len(files)):
        with open_shard(roots, files, number) as shard:
            for lot in _find_records(shard, at_once=1):
                for offset, size in lot[:left].tolist():
                    yield shard.read(offset, np.empty(size, np.uint8))
                if (left := left - len(lot)) <= 0:
                    return


def _find_records(shard: Shard, at_once: int = _RECORDS_AT_ONCE) -> Iterator[np.ndarray]:
    """Rows of a run's offset and size. Each lot is valid until the next is asked for."""
    link_crc32c()
    table = np.empty((at_once + LARGEST_WINDOW // HEADER_BYTES, 2), np.int64)
    position = count = total = 0
    while position < shard.size:
        state, position, count = _walk(shard.window(position), position, shard.size, table, count)
        if state != _MORE:
            raise _fault(shard, state, position, total + count)
        if count >= at_once:
            yield table[:count]
            count, total = 0, total + count
    yield table[:count]


def _fault(shard: Shard, state: int, position: int, record: int) -> DataError:
    if state == _CUT_SHORT:
        return DataError(
            f"it is cut short: record {record}, at byte {position:,}, does not fit. Copy or write it again."
        )
    if position:
        return DataError(f"the length of record {record}, at byte {position:,}, is damaged. Copy or write it again.")
    if compression := shard.compression():
        return DataError(
            f"it is compressed with {compression}, so a record cannot be read without all before it. "
            "Decompress it, or write it without a compression_type."
        )
    return DataError("it is not a TFRecord file: the checksum of its first length is wrong.")


@cached_jit(nogil=True)
def _walk(data: np.ndarray, base: int, file_size: int, table: np.ndarray, count: int) -> tuple[int, int, int]:
    """Add the records whose headers lie in `data`. Returns why it stopped, where in the file, and the new `count`."""
    at = int64(0)
    while at + HEADER_BYTES <= len(data):
        if not checksum_holds(data, at, at + _LENGTH_BYTES):
            return _BAD_HEADER, base + at, count
        length, start = little_endian(data, at, at + _LENGTH_BYTES), base + at + HEADER_BYTES
        if not 0 <= length <= file_size - start - CHECKSUM_BYTES:
            return _CUT_SHORT, base + at, count
        table[count, 0], table[count, 1] = start, length + CHECKSUM_BYTES
        at, count = at + HEADER_BYTES + length + CHECKSUM_BYTES, count + 1
    return _CUT_SHORT if 0 < file_size - base - at < HEADER_BYTES else _MORE, base + at, count


def _indexed_rows(roots: Roots, path: str, records: np.ndarray) -> np.ndarray:
    """The records that an index of DALI's `tfrecord2idx` names, in its order."""
    known = {(offset - HEADER_BYTES, size + HEADER_BYTES): row for row, (offset, size) in enumerate(records.tolist())}
    rows = []
    for number, fields in index_lines(roots, path):
        are_numbers = len(fields) == 2 and all(re.fullmatch("[0-9]{1,18}", field) for field in fields)
        if not are_numbers or (row := known.get((int(fields[0]), int(fields[1])))) is None:
            raise DataError(
                f"its index {path}, line {number}: {brief(' '.join(fields))} is not the offset and size of one of its "
                "records. Make the index again with tfrecord2idx, or leave 'index_path' out: none is needed."
            )
        rows.append(row)
    if known and not rows:
        raise DataError(f"its index {path} is empty. Make it again with tfrecord2idx, or leave 'index_path' out.")
    return np.array(rows, np.int64)


def _read_labels(shard: Shard, records: np.ndarray, label: Feature) -> np.ndarray:
    labels, ends, first = np.empty(len(records), np.int32), records[:, 1].cumsum(), 0
    while first < len(records):
        last = max(first + 1, int(np.searchsorted(ends, ends[first] + _LABELLED_BYTES_AT_ONCE)))
        offsets, sizes = records[first:last].T
        lot = Ragged.from_flat(np.empty(sizes.sum(), np.uint8), sizes[:, None])
        for offset, start, end in zip(offsets.tolist(), lot.offsets.tolist(), lot.offsets[1:].tolist(), strict=False):
            shard.read(offset, lot.data[start:end])
        try:
            labels[first:last] = values = parse_examples(lot, [label])[0].data
            refuse_rows(labels[first:last] != values, lambda row: "its label does not fit in 32 bits.")
        except SampleError as error:
            raise DataError(f"record {first + error.row}, read for 'label_feature': {error}") from None
        first = last
    return labels
