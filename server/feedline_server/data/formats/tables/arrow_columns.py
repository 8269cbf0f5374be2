"""Turns Arrow's arrays into columns of labels. This module needs pyarrow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.data.formats.tables.columns import Column, Origins
from feedline_server.data.formats.tables.request import Wanted

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
TEXT, BYTES = pa.large_string(), pa.large_binary()


def leaves(name: str, kind: Any) -> Iterator[str]:
    """The names of the columns that Parquet stores for a field, in its order. Dots lead into structs."""
    kind = getattr(kind, "storage_type", kind)
    if not kind.num_fields:
        yield name
    for child in map(kind.field, range(kind.num_fields)):
        yield from leaves(f"{name}.{child.name}" if pa.types.is_struct(kind) else name, child.type)


def plain(array: Any) -> Any:
    """An array of one leaf without the structs around it, and with one type for all text and one for all bytes."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return plain(array.storage)
    if pa.types.is_struct(kind):
        return plain(array.flatten()[0])
    if pa.types.is_dictionary(kind):
        return plain(array.dictionary).take(array.indices)
    if "string" in str(kind) and not kind.num_fields:
        return array.cast(TEXT)
    return array.cast(BYTES) if "binary" in str(kind) and not kind.num_fields else array


def to_column(parts: list[Any], wanted: Wanted, where: Origins) -> Column:
    """`parts` hold one leaf, of all samples in order."""
    name = wanted.name
    shape: list[int | None] = []
    ends = None
    starts = np.cumsum([0, *map(len, parts)])
    rows = np.arange(starts[-1])  # the sample of each item at this depth
    while True:
        parts = [plain(part) for part in parts]
        kinds = [_outline(part.type) for part in parts]
        for start, kind in zip(starts, kinds, strict=False):
            if kind != kinds[0]:
                raise where.refusal(
                    start, name, f"it holds {kind} here, but {kinds[0]} at {where(0)}. Write all files alike."
                )
        missing = np.concatenate([np.asarray(part.is_null()) for part in parts])
        if not isinstance(parts[0].type, _LISTS):
            break
        lengths = np.concatenate([np.asarray(pc.list_value_length(p).fill_null(0), np.int64) for p in parts])
        varies = not shape and not isinstance(parts[0].type, pa.FixedSizeListType)
        if missing.any() and not (varies and wanted.fill is not None):
            remedy = "Supply it, or give 'fill_value' to read it as an empty list." if varies else "Supply it."
            raise where.refusal(rows[missing.argmax()], name, f"a list is missing. {remedy}")
        if varies:
            ends = np.cumsum(lengths)
        elif (uneven := lengths != lengths[:1]).any():
            counts = f"{lengths[uneven.argmax()]} items, and the first has {lengths[0]}"
            raise where.refusal(rows[uneven.argmax()], name, f"an inner list has {counts}. Pad them to one length.")
        shape.append(None if varies else int(lengths[0]) if len(lengths) else getattr(parts[0].type, "list_size", 0))
        parts, rows = [part.flatten() for part in parts], np.repeat(rows, lengths)
    array = pa.concat_arrays(parts)
    if wanted.is_text and (pa.types.is_integer(array.type) or pa.types.is_boolean(array.type)):
        array = array.cast(TEXT)
    if array.type == TEXT:
        if wanted.type not in ("auto", "text") and wanted.classes is None:
            raise where.refusal(
                0, name, f"it holds text, not {wanted.type}. Give 'auto' in 'label_types' to read it as classes."
            )
        coded = array.dictionary_encode()
        return Column(np.asarray(coded.indices.fill_null(0)), missing, coded.dictionary.to_pylist(), tuple(shape), ends)
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)
    if not is_number or wanted.is_text:
        remedy = "Bytes are read by 'data_column'." if array.type == BYTES else "Convert it, or choose another."
        raise where.refusal(
            0, name, f"it holds {array.type}, which cannot be {'classes' if is_number else 'labels'}. {remedy}"
        )
    present = np.asarray(array.drop_null())
    values = np.zeros(len(array), present.dtype)
    values[~missing] = present
    return Column(values, missing, None, tuple(shape), ends)


def _outline(kind: Any) -> str:
    if isinstance(kind, pa.FixedSizeListType):
        return f"lists of {kind.list_size}"
    return "lists" if isinstance(kind, _LISTS) else "text" if kind == TEXT else str(kind)
