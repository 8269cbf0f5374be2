"""Takes images, labels and further tensors out of Caffe's and Caffe2's records. A bad one raises SampleError.

Datum { 1: channels, 2: height, 3: width, 4: bytes, 5: label, 6: floats, 7: whether the bytes are an image file }
TensorProtos { 1, repeated: Tensor { 1: extents, 2: type, 3: floats, 4: int32s, 5: bytes, 6: strings, 10: int64s }}

Images overwrite the records, so they are to be taken last.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline_server.data.formats.payloads import keep_only
from feedline_server.data.formats.protobuf import Messages
from feedline_server.graph.context import refuse_rows
from feedline_server.graph.ragged import Extents, Ragged, Spec

# How an image is stored. These and the names of types go into listings.
ENCODED, PIXELS = "encoded", "pixels"
SINGLE, SPARSE, DENSE, WEIGHTED, NO_LABEL = range(5)

_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOAT_DATA, _ENCODED = range(1, 8)
_EXTENTS, _TYPE, _BYTES, _STRINGS = 1, 2, 5, 6
_KINDS = {1: "float32", 2: "int32", 3: PIXELS, 4: ENCODED, 10: "int64"}
_CODES = {kind: code for code, kind in _KINDS.items()}
_NUMBER_FIELDS = {"float32": 3, "int32": 4, "int64": 10}


def spec_of(kind: str) -> Spec:
    return Spec(np.dtype("uint8" if kind in (ENCODED, PIXELS) else kind), (None,) * (3 if kind == PIXELS else 1))


class Datums:
    def __init__(self, records: Ragged) -> None:
        self._messages = Messages.of(records, "a Caffe Datum")
        self._fields = self._messages.fields(_ENCODED + 1)
        # As in DALI, a record that does not say counts as encoded.
        self._has_pixels = (self._fields["count"][_ENCODED] > 0) & (self._fields["value"][_ENCODED] == 0)

    def kind(self, row: int = 0) -> str:
        return PIXELS if self._has_pixels[row] else ENCODED

    def images(self, kind: str) -> Ragged:
        fields = self._fields
        refuse_rows(
            fields["count"][_FLOAT_DATA] > fields["count"][_DATA],
            lambda row: "the Datum holds 'float_data', and only its bytes in 'data' are read. Write those.",
        )
        refuse_rows(self._has_pixels != (kind == PIXELS), lambda row: _other_kind("the image", self.kind(row), kind))
        shapes = fields["value"][[_HEIGHT, _WIDTH, _CHANNELS]].T if kind == PIXELS else None
        return _images(self._messages, fields[_DATA], shapes)

    def labels(self) -> Ragged:
        is_there = self._fields["count"][_LABEL] > 0
        return Ragged.from_flat(self._fields["value"][_LABEL, is_there].astype(np.int32), is_there[:, None])


@dataclass(frozen=True)
class Tensors:
    """The tensor at one place of each record."""

    messages: Messages
    fields: np.ndarray
    name: str

    @classmethod
    def each_of(cls, records: Ragged, names: list[str]) -> list["Tensors"]:
        outer = Messages.of(records, "a Caffe2 TensorProtos")
        found = outer.repeated(1, len(names))
        refuse_rows(
            found["count"].T == 0,
            lambda row: (
                f"the record has {found['count'][:, row].sum()} tensors, and the reader's arguments ask for "
                f"{len(names)}: {', '.join(names)}."
            ),
        )
        each = map(outer.inside, found)
        return [cls(one, one.fields(_STRINGS), name) for one, name in zip(each, names, strict=True)]

    @property
    def _codes(self) -> np.ndarray:
        return np.where(self.fields["count"][_TYPE], self.fields["value"][_TYPE], _CODES["float32"])

    def kind(self, row: int = 0) -> str:
        return _KINDS.get(code := int(self._codes[row]), f"of the type {code}")

    def take(self, kind: str) -> Ragged:
        refuse_rows(self._codes != _CODES[kind], lambda row: _other_kind(self.name, self.kind(row), kind))
        if kind == ENCODED:
            (first,) = self.messages.repeated(_STRINGS, 1)
            refuse_rows(first["count"] == 0, lambda row: f"{self.name} has no string.")
            return _images(self.messages, first, None)
        if kind != PIXELS:
            return self.messages.numbers(_NUMBER_FIELDS[kind], np.dtype(kind))
        extents = self.messages.numbers(_EXTENTS, np.dtype(np.int64))
        counts, values = extents.counts, np.append(extents.data, 1)
        refuse_rows((counts < 2) | (counts > 3), lambda row: f"{self.name} has {counts[row]} axes, and needs 2 or 3.")
        shapes = values[np.where(np.arange(3) < counts[:, None], extents.starts[:, None] + np.arange(3), -1)]
        return _images(self.messages, self.fields[_BYTES], shapes)


def dense_labels(indices: Ragged, weights: Ragged | None, count: int, allocate: Callable[[Extents], Ragged]) -> Ragged:
    """1 or the weight at each of the indices, and else 0."""
    rows, is_wrong = np.repeat(np.arange(len(indices)), indices.counts), np.zeros(len(indices), bool)
    is_wrong[rows[~((indices.data >= 0) & (indices.data < count))]] = True
    refuse_rows(
        is_wrong, lambda row: f"its labels are {indices[row][:16].tolist()}, and 'num_labels' allows 0 to {count - 1}."
    )
    if weights is not None:
        refuse_rows(weights.counts != indices.counts, lambda row: "it does not have one weight for each label.")
    dtype = indices.dtype if weights is None else weights.dtype
    labels = allocate(Extents.dense(dtype, (len(indices), count)))
    labels.data[:] = 0
    labels.data[rows * count + indices.data.astype(np.int64)] = 1 if weights is None else weights.data
    return labels


def _images(messages: Messages, fields: np.ndarray, shapes: np.ndarray | None) -> Ragged:
    """Without `shapes` they are files."""
    sizes = fields["end"] - fields["start"]
    if shapes is not None:
        refuse_rows(
            (shapes.prod(axis=1, dtype=float) != sizes) | ((shapes < 0) | (shapes > np.fmax(sizes, 1)[:, None])).any(1),
            lambda row: f"the image has {sizes[row]:,} bytes, which do not fit its shape {shapes[row].tolist()}.",
        )
    extents = Extents.of(spec_of(ENCODED), sizes[:, None] if shapes is None else shapes)
    return keep_only(messages.data, fields["start"], extents)


def _other_kind(name: str, found: str, kind: str) -> str:
    return f"{name} is {found} here, but {kind} in most records. Write all alike."
