"""Tells whether two listings are of the same data, without touching the storage."""

import hashlib
import json
from collections.abc import Iterator, Sequence

import numpy as np

from feedline_server.data.listing import Listing


def contents_digest(listings: Sequence[Listing]) -> str:
    """Equal for copies of one data set, whatever their file times. Checkpoints store it, so it never changes."""
    digest = hashlib.sha256()
    for number, listing in enumerate(listings):
        for name, array in _contents(listing, str(number)):
            digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def is_unchanged(earlier: Sequence[Listing], later: Sequence[Listing], since: float) -> bool:
    """Whether `later` proves the data to be what `earlier` listed, at the Unix time `since`."""
    return contents_digest(earlier) == contents_digest(later)


def _contents(listing: Listing, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    notes = json.dumps([listing.classes, listing.column_classes, listing.facts], sort_keys=True)
    yield f"{prefix}.notes", np.frombuffer(notes.encode(), np.uint8)
    for field in ("names", "name_ends", "labels", "sizes"):
        yield f"{prefix}.{field}", getattr(listing, field)
    for name in sorted(listing.columns):
        yield f"{prefix}.columns.{name}", listing.columns[name]
    if packing := listing.packing:
        yield f"{prefix}.file", packing.file
        yield f"{prefix}.offsets", packing.offsets
        yield from _contents(packing.files, f"{prefix}.files")
