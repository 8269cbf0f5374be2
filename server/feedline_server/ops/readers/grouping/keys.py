"""Finds the numbers that a reader's `group_by` names."""

from collections.abc import Sequence

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.storage.roots import Roots
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.grouping.aspect_ratios import aspect_ratios


def key_finder(readers: Sequence[Reader], group_by: str | None) -> Reader:
    """Which of these readers in step finds the keys: the first or, for a column, the first that has columns."""
    is_column = group_by not in ("size", "aspect_ratio")
    return next((reader for reader in readers if is_column and "filters" in reader.attributes), readers[0])


def group_keys(reader: Reader, roots: Roots) -> np.ndarray:
    """After `learn`. What a reader has listed itself comes first, so a table's column "size" is that column."""
    if (keys := reader.listing.columns.get("group_keys")) is None:
        keys = _built_in(reader, roots)
    if len(missing := np.flatnonzero(~np.isfinite(keys))):
        others = f" and {len(missing) - 1:,} more" * (len(missing) > 1)
        raise DataError(
            f"'group_by' is {brief(reader.group_by)}, which is missing or not a finite number for "
            f'{reader.sample_place(int(missing[0]))}{others}. Fill it in, leave such samples out, or group by "size".'
        )
    return keys


def _built_in(reader: Reader, roots: Roots) -> np.ndarray:
    if reader.group_by == "aspect_ratio":
        return aspect_ratios(reader, roots)
    if reader.group_by != "size":
        raise DataError(
            f"'group_by' is {brief(reader.group_by)}, and this reader has no such column. "
            'Give "size" or "aspect_ratio", or name the samples in a table and use readers.table.'
        )
    if not (sizes := reader.sample_sizes()).any():
        raise DataError("'group_by' is \"size\", and its samples have no bytes in storage. Name a column in its place.")
    return sizes
