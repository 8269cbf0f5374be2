"""Tells whether two listings are of the same data, without touching the storage."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.status import NO_TIME, S3_TAG, follows_contents, has_only_a_generation, kind_of

_Part = tuple[str, np.ndarray]


def contents_digest(listings: Sequence[Listing]) -> str:
    """Equal for copies of one data set, whatever their file times. Checkpoints store it, so it never changes."""
    return _digest(part for i, one in enumerate(listings) for part in (*_layout(one, str(i)), *_proofs(one, str(i))))


def is_unchanged(earlier: Sequence[Listing], later: Sequence[Listing], since: float) -> bool:
    """Whether `later` proves the data to be what `earlier` listed, at the Unix time `since`."""
    if len(earlier) != len(later):
        return False
    return all(_is_unchanged(one, other, since) for one, other in zip(earlier, later, strict=True))


def have_one_layout(one: Listing, other: Listing) -> bool:
    """Whether they agree in names, sizes, labels and all else but what shows the bytes."""
    return _digest(_layout(one, "")) == _digest(_layout(other, ""))


def _is_unchanged(earlier: Listing, later: Listing, since: float) -> bool:
    before, now = earlier.files, later.files
    old, new = earlier.checked.checks, later.checked.checks
    if not (old and new):
        is_old = (now.times != NO_TIME) & (now.times <= since * 1e9)
        return bool(is_old.all()) and have_one_layout(earlier, later)
    if contents_digest([earlier]) != contents_digest([later]):
        return False
    if old.is_whole and new.is_whole:
        return True
    if not np.array_equal(before.tags, now.tags):
        return False
    # Of all tags, only S3's follow the contents and come with every read too.
    if len(now.tags) and (kind_of(now.tags) == S3_TAG).all():
        return True
    # An inode shows a time that was set back.
    has_same_inodes = old.place != new.place or np.array_equal(before.inodes, now.inodes)
    return has_same_inodes and np.array_equal(before.times, now.times)


def _digest(parts: Iterable[_Part]) -> str:
    digest = hashlib.sha256()
    for name, array in parts:
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _proofs(listing: Listing, prefix: str) -> Iterator[_Part]:
    checks, files = listing.checked.checks, listing.files.status(slice(None))
    if checks and len(checks.sums):
        yield f"{prefix}.sums", checks.sums
    if not checks or checks.is_whole:
        return
    if follows_contents(files.tag).any():
        yield f"{prefix}.tags", files.tag * follows_contents(files.tag)
    if checks.is_strict and has_only_a_generation(files).any():
        yield f"{prefix}.generations", files.time * has_only_a_generation(files)


def _layout(listing: Listing, prefix: str) -> Iterator[_Part]:
    notes = json.dumps([listing.classes, listing.column_classes, listing.facts], sort_keys=True)
    yield f"{prefix}.notes", np.frombuffer(notes.encode(), np.uint8)
    for field in ("names", "name_ends", "labels", "sizes"):
        yield f"{prefix}.{field}", getattr(listing, field)
    for name in sorted(listing.columns):
        # Such a column follows from bytes that another one vouches for, and may differ with a library's release.
        if not name.startswith("derived."):
            yield f"{prefix}.columns.{name}", listing.columns[name]
    if packing := listing.packing:
        yield f"{prefix}.file", packing.file
        yield f"{prefix}.offsets", packing.offsets
        yield from _layout(packing.files, f"{prefix}.files")
