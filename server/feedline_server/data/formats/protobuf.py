"""Takes fields out of serialised protocol buffers, a batch at a time.

The bytes may be anything: every position is checked against the end of the message that it lies in.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from feedline_server.graph.context import refuse_rows
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.primitives import inner, native

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
# What is known of a field: how often it occurs, and its last number or the bounds of its bytes.
FIELD = np.dtype([(name, np.int64) for name in ("count", "value", "start", "end")])


class Messages(NamedTuple):
    """One for each row. Its methods raise SampleError for one that is malformed."""

    data: np.ndarray
    bounds: np.ndarray  # a row of starts, and one of ends
    what: str  # as in "a Caffe Datum"

    @classmethod
    def of(cls, records: Ragged, what: str) -> "Messages":
        return cls(records.data, np.stack([records.offsets[:-1], records.offsets[1:]]), what)

    def inside(self, fields: np.ndarray) -> "Messages":
        return self._replace(bounds=np.stack([fields["start"], fields["end"]]))

    def fields(self, below: int) -> np.ndarray:
        """A row of FIELD for each field number below this."""
        return self._walk(below, 0)

    def repeated(self, number: int, most: int) -> np.ndarray:
        """A row of FIELD for each of the first occurrences of a field of bytes or messages."""
        return self._walk(most, number)

    def numbers(self, number: int, dtype: np.dtype) -> Ragged:
        """The values of a repeated field of float32, int32 or int64, whether or not they are packed."""
        wire, counts = FIXED32 if dtype.kind == "f" else VARINT, np.empty((self.bounds.shape[1], 1), np.int64)
        _numbers(self.data, self.bounds, number, wire, counts, np.empty(0, np.int64))
        self._refuse(counts < 0)
        values = np.empty(counts.sum(), np.int64)
        _numbers(self.data, self.bounds, number, wire, counts, values)
        return Extents.of(Spec(dtype, ()), counts).on_host(values.astype(f"i{dtype.itemsize}"))

    def _walk(self, rows: int, number: int) -> np.ndarray:
        table, is_damaged = np.zeros((rows, self.bounds.shape[1]), FIELD), np.empty(self.bounds.shape[1], bool)
        _walk(self.data, self.bounds, number, table, is_damaged)
        self._refuse(is_damaged)
        return table

    def _refuse(self, is_damaged: np.ndarray) -> None:
        refuse_rows(is_damaged, lambda row: f"the record is damaged, or is not {self.what}.")


@native
def _walk(data: np.ndarray, bounds: np.ndarray, number: int, table: np.ndarray, is_damaged: np.ndarray) -> None:
    for row in range(len(is_damaged)):
        at, end, seen = bounds[0, row], bounds[1, row], 0
        while 0 <= at < end:
            tag, start, at = field_at(data, at, end)
            place = tag >> 3
            if number:
                is_wanted = tag == number << 3 | DELIMITED
                place, seen = seen if is_wanted else -1, seen + is_wanted
            if 0 <= place < len(table):
                field = table[place, row]
                field.count += 1
                if tag & 7 == VARINT:
                    field.value = varint_at(data, start, at)[0]
                elif tag & 7 == DELIMITED:
                    field.start, field.end = start, at
        is_damaged[row] = at < 0


@native
def _numbers(
    data: np.ndarray, bounds: np.ndarray, number: int, wire: int, counts: np.ndarray, values: np.ndarray
) -> None:
    """Count them, with -1 for damage, and write them unless `values` is empty. A float is given as its bits."""
    total = 0
    for row in range(len(counts)):
        at, end, first = bounds[0, row], bounds[1, row], total
        while 0 <= at < end:
            tag, start, at = field_at(data, at, end)
            while tag >> 3 == number and tag & 7 in (wire, DELIMITED) and start < at:
                value, start = varint_at(data, start, at) if wire == VARINT else _fixed32_at(data, start, at)
                if start < 0:
                    at = -1
                elif len(values):
                    values[total] = value
                total += 1
        counts[row, 0] = total - first if at >= 0 else -1


@inner
def _fixed32_at(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    if at + 4 > end:
        return 0, -1
    value = 0
    for i in range(4):
        value |= int64(data[at + i]) << 8 * i
    return value, at + 4


@inner
def field_at(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """A field's tag, and where its value starts and ends. All are -1 on damage."""
    tag, at = varint_at(data, at, end)
    wire, after = tag & 7, -1
    if at < 0 or not 8 <= tag < 1 << 32:
        return -1, -1, -1
    if wire == VARINT:
        after = varint_at(data, at, end)[1]
    elif wire == DELIMITED:
        length, at = varint_at(data, at, end)
        after = at + length if at >= 0 and 0 <= length <= end - at else -1
    elif wire in (FIXED32, FIXED64):
        after = at + (4 if wire == FIXED32 else 8)
    return (tag, at, after) if 0 <= after <= end else (-1, -1, -1)


@inner
def varint_at(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The number, and where it ends, or -1."""
    value = 0
    for i in range(min(10, end - at)):
        value |= int64(data[at + i] & 127) << 7 * i
        if data[at + i] < 128:
            return value, at + i + 1
    return 0, -1
