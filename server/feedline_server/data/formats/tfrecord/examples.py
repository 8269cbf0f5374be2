"""Takes features out of serialised `tf.train.Example`s, a batch at a time and without TensorFlow.

    Example { 1: Features { 1, repeated: Entry { 1: name, 2: Feature { 1: bytes, 2: floats or 3: int64s { 1: ... }}}}}

The bytes may be anything: every position is checked against the end of the message that it lies in.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_server.data.formats.protobuf import DELIMITED, FIXED32, VARINT, field_at, varint_at
from feedline_server.data.formats.tfrecord.crc32c import checksum_holds, link_crc32c
from feedline_server.graph.context import as_single, refuse_rows
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.compiling import cached_jit, jit

CHECKSUM_BYTES = 4
_MOST_FEATURES_NAMED = 1 << 16

# The field numbers of a Feature. A feature can also be there with no list at all.
_ABSENT, _NO_LIST, _BYTES, _FLOATS, _INTEGERS = range(-1, 4)
_KINDS = {"string": _BYTES, "float32": _FLOATS, "int64": _INTEGERS}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_FIRST, _SECOND = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED  # tags of fields that hold messages
_NO_STRING, _DAMAGE = -1, -2  # in place of a count
_SOUND, _BAD_CHECKSUM, _MALFORMED = range(3)
_FAULTS = {
    _BAD_CHECKSUM: "the record's checksum is wrong, so the file is damaged. Copy or write it again.",
    _MALFORMED: "the record is not a tf.train.Example.",
}
# Where a feature's lists lie in the batch's bytes, and how many values they have: for a string, how many bytes.
_PLACE = np.dtype([(field, np.int64) for field in ("kind", "start", "end", "count")])

_native = cached_jit(nogil=True)
_inner = jit()


@dataclass(frozen=True)
class Feature:
    name: str
    dtype: str
    shape: Sequence[int]  # starts with -1 if the length varies
    default: Any = None

    @property
    def spec(self) -> Spec:
        if self.dtype == "string":
            return Spec(np.dtype(np.uint8), (None,))
        return Spec(np.dtype(self.dtype), tuple(None if extent < 0 else extent for extent in self.shape))


def parse_examples(
    records: Ragged, features: Sequence[Feature], allocate: Callable[[Extents], Ragged] = Extents.on_host
) -> list[Ragged]:
    """Each record is followed by its checksum. Raises SampleError for a bad one."""
    link_crc32c()
    names = [_encoded(feature.name) for feature in features]
    places, faults = np.zeros((len(features), len(records)), _PLACE), np.zeros(len(records), np.int64)
    places["kind"] = _ABSENT
    text, bounds = np.frombuffer(bytearray(b"".join(names)), np.uint8), np.cumsum([0, *map(len, names)])
    _locate(records.data, records.offsets, text, bounds, places, faults)
    refuse_rows(faults != _SOUND, lambda row: _FAULTS[faults[row]])
    return [_extract(records.data, *pair, allocate) for pair in zip(features, places, strict=True)]


def feature_types(record: np.ndarray) -> dict[str, str | None]:
    """Every feature of one record that is followed by its checksum. A damaged record has none."""
    link_crc32c()
    entries = np.empty((_MOST_FEATURES_NAMED, 4), np.int64)
    count = _entries_of(record, 0, len(record) - CHECKSUM_BYTES, entries)
    found = {}
    for name, name_end, start, end in entries[: max(count, 0)].tolist():
        found[record[name:name_end].tobytes().decode(errors="replace")] = _NAMES.get(_kind_of(record, start, end)[0])
    return found


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _extract(data: np.ndarray, feature: Feature, places: np.ndarray, allocate: Callable[[Extents], Ragged]) -> Ragged:
    kinds, counts, subject = places["kind"], places["count"], f"the feature '{feature.name}'"
    spec, is_missing = feature.spec, kinds <= _NO_LIST
    refuse_rows(
        ~is_missing & (kinds != _KINDS[feature.dtype]),
        lambda row: f"{subject} holds {_NAMES[kinds[row]]}, but 'features' says {feature.dtype}.",
    )
    shapes = np.full((len(places), spec.ndim), [extent or 0 for extent in spec.shape], np.int64)
    is_variable = -1 in feature.shape
    if feature.default is None and not is_variable:
        refuse_rows(is_missing, lambda row: f"the record lacks {subject}, which has no default.")
    if feature.dtype == "string":
        default = np.frombuffer(_encoded(feature.default or ""), np.uint8)
        shapes[:, 0] = np.where(is_missing, len(default), counts)
    else:
        number = 0 if feature.default is None else feature.default
        default = as_single(number) if feature.dtype == "float32" else np.array(number, np.int64)
        size = abs(math.prod(feature.shape))
        needs = f"a multiple of {size}" if is_variable else f"{size}. If their number varies, use VarLenFeature"
        refuse_rows(
            counts % size != 0 if is_variable else ~is_missing & (counts != size),
            lambda row: f"{subject} has {counts[row]} values, but the shape {list(feature.shape)} needs {needs}.",
        )
        if is_variable:
            shapes[:, 0] = counts // size
    result = allocate(Extents.of(spec, shapes))
    filler = np.frombuffer(bytearray(default.tobytes()), np.uint8)
    _fill(data, places, filler, result.data.view(np.uint8), result.offsets * spec.dtype.itemsize)
    return result


@_native
def _locate(
    data: np.ndarray, offsets: np.ndarray, names: np.ndarray, bounds: np.ndarray, places: np.ndarray, faults: np.ndarray
) -> None:
    nowhere = data[:0]
    for row in range(len(faults)):
        at, end = offsets[row], offsets[row + 1] - CHECKSUM_BYTES
        if end < at or not checksum_holds(data, at, end):
            faults[row] = _BAD_CHECKSUM
            continue
        features_end = at
        while 0 <= at < end:
            at, features_end, name, name_end, start, stop = _next_entry(data, at, features_end, end)
            for number in range(len(places) if name >= 0 else 0):
                length, same = bounds[number + 1] - bounds[number], 0
                while length == name_end - name and same < length and data[name + same] == names[bounds[number] + same]:
                    same += 1
                if same == length == name_end - name:  # a later entry replaces an earlier one
                    kind, first = _kind_of(data, start, stop)
                    count = _values(data, kind, first, stop, nowhere) if first >= 0 else _DAMAGE
                    place = places[number, row]
                    place.kind, place.start, place.end = kind if count >= 0 else _NO_LIST, first, stop
                    place.count = max(count, 0)
                    at = -1 if count == _DAMAGE else at
        if at < 0:
            faults[row] = _MALFORMED


@_native
def _fill(data: np.ndarray, places: np.ndarray, default: np.ndarray, target: np.ndarray, offsets: np.ndarray) -> None:
    for row in range(len(places)):
        place, own = places[row], target[offsets[row] : offsets[row + 1]]
        if place.kind > _NO_LIST:
            _values(data, place.kind, place.start, place.end, own)
        else:
            for i in range(len(own)):
                own[i] = default[i % len(default)]


@_native
def _entries_of(data: np.ndarray, at: int, end: int, entries: np.ndarray) -> int:
    """How many it wrote, or -1."""
    count, features_end = 0, at
    if not checksum_holds(data, at, end):
        return -1
    while 0 <= at < end:
        at, features_end, name, name_end, start, stop = _next_entry(data, at, features_end, end)
        if name >= 0 and count < len(entries):
            entries[count, 0], entries[count, 1], entries[count, 2], entries[count, 3] = name, name_end, start, stop
            count += 1
    return count if at >= 0 else -1


@_inner
def _next_entry(data: np.ndarray, at: int, features_end: int, end: int) -> tuple[int, int, int, int, int, int]:
    """One step through an Example. Returns the new `at`, which is -1 on damage, and the new `features_end`.

    If the step was over an entry, there follow the bounds of its name and of its Feature, and otherwise -1.
    """
    is_inside = at < features_end
    tag, start, after = field_at(data, at, features_end if is_inside else end)
    if tag != _FIRST:
        return after, features_end, -1, -1, -1, -1
    if not is_inside:
        return start, after, -1, -1, -1, -1
    at = name = name_end = feature = feature_end = start
    while at < after:
        tag, start, at = field_at(data, at, after)
        if at < 0:
            return at, features_end, -1, -1, -1, -1
        if tag == _FIRST:
            name, name_end = start, at
        elif tag == _SECOND:
            feature, feature_end = start, at
    return after, features_end, name, name_end, feature, feature_end


@_native
def _kind_of(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """A Feature's kind and where its lists start, or -1 on damage. A list of another kind replaces those before."""
    kind, first = _NO_LIST, at
    while at < end:
        tag, _, after = field_at(data, at, end)
        if after < 0:
            return _NO_LIST, after
        if tag & 7 == DELIMITED and tag >> 3 <= _INTEGERS and tag >> 3 != kind:
            kind, first = tag >> 3, at
        at = after
    return kind, first


@_inner
def _values(data: np.ndarray, kind: int, at: int, end: int, target: np.ndarray) -> int:
    """Count a Feature's values, and write them unless `target` is empty."""
    count = 0
    while at < end:
        tag, item, at = field_at(data, at, end)
        while tag == kind << 3 | DELIMITED and item < at:
            own, start, item = field_at(data, item, at)
            if item < 0:
                return _DAMAGE
            # Numbers come packed, or each in a field of its own. Either way they lie between `start` and `item`.
            if kind == _INTEGERS and own in (_FIRST, 1 << 3 | VARINT):
                while start < item:
                    value, start = varint_at(data, start, item)
                    if start < 0:
                        return _DAMAGE
                    for i in range(8 if len(target) else 0):
                        target[8 * count + i] = value >> 8 * i & 255
                    count += 1
            elif kind == _FLOATS and own in (_FIRST, 1 << 3 | FIXED32):
                if (item - start) % 4:
                    return _DAMAGE
                _copy(target[4 * count :], data[start:item])
                count += (item - start) // 4
            elif kind == _BYTES and own == _FIRST:
                _copy(target, data[start:item])
                return item - start
    return _NO_STRING if kind == _BYTES else count


@_inner
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(min(len(target), len(source))):
        target[i] = source[i]
