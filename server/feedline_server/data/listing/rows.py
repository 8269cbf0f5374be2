"""Makes a listing of some of another's samples.

A reader's column is taken by its form. One with a companion `NAME_ends` or `NAME.ends` has a varying number of rows for
each sample, and any other has equally many for each, unless the reader says that it is of the whole data set.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from feedline_server.data.listing.listing import Listing, Packing

_FOR_EACH_SAMPLE = ("labels", "sizes", "times", "tags", "inodes")
# Bounds the memory of the index that gathers ragged rows, which has 8 bytes for each byte of a name.
_SAMPLES_AT_ONCE = 1 << 14


def take_rows(listing: Listing, rows: np.ndarray, whole_columns: Collection[str] = (), span: int = 1) -> Listing:
    """`rows` may be in any order, and repeat. Only the files that they need stay: `span` from each sample's own on."""
    fields = {name: values[rows] for name in _FOR_EACH_SAMPLE if len(values := getattr(listing, name))}
    if len(listing.name_ends):
        fields["names"], fields["name_ends"] = take_ragged(listing.names, listing.name_ends, rows)
    return replace(
        listing,
        **fields,
        columns=_take_columns(listing, rows, whole_columns),
        packing=listing.packing and _take_packing(listing.packing, rows, span),
        length=listing.length and len(rows),
        kept=None,
    )


def take_ragged(values: np.ndarray, ends: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values and the ends of these samples. Each unit that `ends` counts may be several of `values`."""
    total = int(ends[-1])
    unit = len(values) // total if total else 0
    counts = ends[rows] - np.where(rows > 0, ends[rows - 1], 0)
    new_ends = np.cumsum(counts, dtype=ends.dtype)
    units = values.reshape(total, unit, *values.shape[1:])
    taken, done = np.empty((int(counts.sum()), *units.shape[1:]), values.dtype), 0
    for start in range(0, len(rows), _SAMPLES_AT_ONCE):
        part = slice(start, start + _SAMPLES_AT_ONCE)
        places = np.repeat(ends[rows[part]] - new_ends[part], counts[part])
        taken[done : done + len(places)] = units[places + np.arange(done, done + len(places))]
        done += len(places)
    return taken.reshape(len(taken) * unit, *values.shape[1:]), new_ends


def _take_columns(listing: Listing, rows: np.ndarray, whole: Collection[str]) -> dict[str, np.ndarray]:
    columns = listing.columns
    taken = {name: columns[name] for name in whole if name in columns}
    for name, values in columns.items():
        for ends in (f"{name}_ends", f"{name}.ends"):
            if ends in columns and name not in whole:
                taken[name], taken[ends] = take_ragged(values, columns[ends], rows)
    for name in columns.keys() - taken.keys():
        values = columns[name]
        each = len(values) // len(listing)
        by_sample = values.reshape(len(listing), each, *values.shape[1:])
        taken[name] = by_sample[rows].reshape(len(rows) * each, *values.shape[1:])
    return {name: taken[name] for name in columns}


def _take_packing(packing: Packing, rows: np.ndarray, span: int) -> Packing:
    file, count = packing.file[rows], len(packing.files)
    begun = np.bincount(file, minlength=count).cumsum()
    is_needed = begun > np.pad(begun, (span, 0))[:count]
    numbers = (np.cumsum(is_needed) - 1).astype(np.int32)
    return Packing(take_rows(packing.files, np.flatnonzero(is_needed)), numbers[file], packing.offsets[rows])
