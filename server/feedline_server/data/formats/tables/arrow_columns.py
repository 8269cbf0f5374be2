"""Turns Arrow's arrays into columns of labels. This module needs pyarrow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.schema import brief
from feedline.errors import DataError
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


def only_leaf(array: Any, leaf: int) -> Any:
    """Without the other leaves of its structs, as Parquet reads one."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return only_leaf(array.storage, leaf)
    if pa.types.is_struct(kind):
        for child in array.flatten():
            if leaf < (count := len(list(leaves("", child.type)))):
                return only_leaf(child, leaf)
            leaf -= count
    if not isinstance(kind, _LISTS) or len(list(leaves("", kind))) == 1:
        return array
    offsets = np.cumsum(np.append(0, pc.list_value_length(array).fill_null(0)), dtype=np.int64)
    return pa.LargeListArray.from_arrays(offsets, only_leaf(array.flatten(), leaf), mask=array.is_null())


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
    array = _numbers_as_text(pa.concat_arrays(parts), wanted)
    if array.type == TEXT:
        if wanted.type not in ("auto", "text") and wanted.classes is None:
            raise where.refusal(
                0,
                name,
                f"it holds text, not {wanted.type}. Give 'auto' in 'label_types' to read it as classes, "
                "or move it to 'text_columns'.",
            )
        coded = array.dictionary_encode()
        return Column(np.asarray(coded.indices.fill_null(0)), missing, coded.dictionary.to_pylist(), tuple(shape), ends)
    is_number = _is_number(array.type)
    if not is_number or wanted.is_text:
        remedy = "Bytes are read by 'data_column'." if array.type == BYTES else "Convert it, or choose another."
        raise where.refusal(
            0, name, f"it holds {array.type}, which cannot be {'classes' if is_number else 'labels'}. {remedy}"
        )
    present = np.asarray(array.drop_null())
    values = np.zeros(len(array), present.dtype)
    values[~missing] = present
    return Column(values, missing, None, tuple(shape), ends)


def words_in(array: Any, wanted: Wanted) -> list[str]:
    """Those that `to_column` would make classes of."""
    while isinstance((array := plain(array)).type, _LISTS):
        array = array.flatten()
    array = _numbers_as_text(array, wanted)
    return array.drop_null().unique().to_pylist() if array.type == TEXT else []


def group_keys(array: Any, name: str, path: str) -> np.ndarray:
    """Numbers as they are, and the lengths of anything that has one. NaN for a null."""
    kind = (array := plain(array)).type
    if isinstance(kind, _LISTS):
        array = pc.list_value_length(array)
    elif kind in (TEXT, BYTES):
        array = pc.binary_length(array)
    elif not (_is_number(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        raise DataError(f"{path}: the column {brief(name)} holds {kind}. Give 'group_by' numbers, text or lists.")
    return np.asarray(array.cast(pa.float64(), safe=False).fill_null(np.nan))


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _numbers_as_text(array: Any, wanted: Wanted) -> Any:
    return (
        array.cast(TEXT)
        if wanted.is_text and _is_number(array.type) and not pa.types.is_floating(array.type)
        else array
    )


def _outline(kind: Any) -> str:
    if isinstance(kind, pa.FixedSizeListType):
        return f"lists of {kind.list_size}"
    return "lists" if isinstance(kind, _LISTS) else "text" if kind == TEXT else str(kind)
