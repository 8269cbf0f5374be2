"""The stored form of a data set's listings.

Format 1 is a NumPy .npz file without pickles. It holds `format`, `readers` (how many there are) and, for reader i:

- `i.names`, `i.name_ends`, `i.labels` and `i.sizes`, and `i.columns.NAME` for each of its own columns;
- `i.notes`: JSON with `classes` and `warnings` and, where there are any, `column_classes`, `facts` and the names of
  the `columns`;
- if its samples are parts of files, `i.file` and `i.offsets`, and the listing of those files as `i.files.names` and
  so on.

Format 2 adds `i.times`, `i.tags` and `i.inodes` to a listing of files, where there are any; and a listing's Checks, as
`i.sums`, `i.identities` and `checks` in the notes. A Python data set has only notes, with its `length`.

A pipeline with user code adds `user_code.json`, which engine/user_code.py describes.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import StateError
from feedline_server.data.listing.listing import Checks, Listing, Packing
from feedline_server.data.storage.progress import advance

SNAPSHOT_FORMAT = 2
_ARRAYS = {"names": np.uint8, "name_ends": np.int64, "labels": np.int32, "sizes": np.int64}
_STATUS_ARRAYS = {"times": np.int64, "tags": np.int64, "inodes": np.int32}


def dump_snapshot(listings: Sequence[Listing], compress: bool = True) -> bytes:
    arrays = {"format": np.array(SNAPSHOT_FORMAT), "readers": np.array(len(listings))}
    for i, listing in enumerate(listings):
        arrays |= _dump_listing(listing, str(i))
    buffer = io.BytesIO()
    # As np.savez_compressed does, but at the quickest level.
    with zipfile.ZipFile(buffer, "w", compresslevel=1) as archive:
        for name, array in arrays.items():
            is_random = name.endswith(".identities")
            archive.compression = zipfile.ZIP_DEFLATED if compress and not is_random else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
            advance()
    return buffer.getvalue()


def load_snapshot(data: bytes) -> list[Listing]:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
            if (version := int(arrays["format"])) > SNAPSHOT_FORMAT:
                raise StateError(f"the snapshot has format {version}; this release reads up to {SNAPSHOT_FORMAT}.")
            return [_load_listing(arrays, str(reader)) for reader in range(int(arrays["readers"]))]
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError) as error:
        raise StateError(f"the data set snapshot is damaged ({error}). Register the pipeline again.") from None


def _dump_listing(listing: Listing, prefix: str) -> dict[str, np.ndarray]:
    arrays = {f"{prefix}.{field}": getattr(listing, field) for field in _ARRAYS}
    arrays |= {f"{prefix}.columns.{name}": column for name, column in listing.columns.items()}
    optional: dict[str, Any] = {"column_classes": listing.column_classes, "facts": listing.facts}
    optional |= {"columns": list(listing.columns), "length": listing.length}
    notes: dict[str, Any] = {"classes": listing.classes, "warnings": listing.warnings}
    notes |= {name: value for name, value in optional.items() if value}
    arrays |= {f"{prefix}.{field}": column for field in _STATUS_ARRAYS if len(column := getattr(listing, field))}
    if listing.checks:
        notes["checks"] = checks = dict(vars(listing.checks))
        arrays |= {f"{prefix}.{field}": checks.pop(field) for field in ("sums", "identities")}
    arrays[f"{prefix}.notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
    if packing := listing.packing:
        arrays |= {f"{prefix}.file": packing.file, f"{prefix}.offsets": packing.offsets}
        arrays |= _dump_listing(packing.files, f"{prefix}.files")
    return arrays


def _load_listing(arrays: Mapping[str, Any], prefix: str) -> Listing:
    notes = json.loads(arrays[f"{prefix}.notes"].tobytes())
    notes["columns"] = {name: arrays[f"{prefix}.columns.{name}"] for name in notes.get("columns", ())}
    notes |= {field: arrays[f"{prefix}.{field}"] for field in _STATUS_ARRAYS if f"{prefix}.{field}" in arrays}
    if "checks" in notes:
        notes["checks"] = Checks(arrays[f"{prefix}.sums"], arrays[f"{prefix}.identities"], **notes["checks"])
    if f"{prefix}.file" in arrays:
        files = _load_listing(arrays, f"{prefix}.files")
        notes["packing"] = Packing(files, arrays[f"{prefix}.file"], arrays[f"{prefix}.offsets"])
    listing = Listing(**{field: arrays[f"{prefix}.{field}"] for field in _ARRAYS}, **notes)
    _check(listing)
    return listing


def _check(listing: Listing) -> None:
    """Native loops index with these numbers, unchecked."""
    count = listing.sizes.size
    for field, dtype in (_ARRAYS | _STATUS_ARRAYS).items():
        column = getattr(listing, field)
        has_length = column.ndim == 1 and (field == "names" or len(column) in (0, count))
        is_absent = field in _STATUS_ARRAYS and not column.size
        if not has_length or (column.dtype != dtype and not is_absent):
            raise ValueError(f"'{field}' has the wrong type or length")
    ends = listing.name_ends
    if len(ends) and (ends[0] < 0 or ends[-1] != len(listing.names) or (ends[1:] < ends[:-1]).any()):
        raise ValueError("'name_ends' does not match 'names'")
    if listing.length is not None and (count or type(listing.length) is not int or listing.length < 1):
        raise ValueError("'length' is no count, or stands beside samples")
    if (listing.sizes < 0).any():
        raise ValueError("a size is negative")
    if packing := listing.packing:
        file, offsets = packing.file, packing.offsets
        if file.dtype != np.int32 or offsets.dtype != np.int64 or not file.shape == offsets.shape == (count,):
            raise ValueError("'file' or 'offsets' has the wrong type or length")
        if count and (file.min() < 0 or file.max() >= len(packing.files.name_ends) or offsets.min() < 0):
            raise ValueError("a sample lies outside its files")
    if checks := listing.checks:
        sums, identities, files = checks.sums, checks.identities, len(listing.files.times)
        if sums.dtype != np.uint32 or sums.shape[1:] != (count,) or (checks.is_whole and not len(sums)):
            raise ValueError("'sums' has the wrong type or length")
        if identities.dtype != np.uint64 or not files or identities.shape not in ((0,), (files,)):
            raise ValueError("'identities' has the wrong type or length, or the files have no times")
