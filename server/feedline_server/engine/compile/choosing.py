"""Applies `split`, `indices` and `limit`, in that order, to what the filters of readers in step have left."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError, FeedlineError
from feedline_server.data.listing.listing import Kept, Listing
from feedline_server.data.order import split
from feedline_server.graph.document import blaming
from feedline_server.ops.readers.base import Reader


def share_choice(readers: Sequence[Reader]) -> None:
    """Refuse choices that differ, and give all the split, since any may be the one whose names it goes by."""
    for name in ("split", "split_parts", "indices", "limit"):
        givers = _givers(readers, name)
        for reader in givers[1:]:
            if reader.choice[name] != givers[0].choice[name]:
                raise ArgumentError(
                    f"{reader.node.label}: its '{name}' differs from {givers[0].node.label}'s, so their samples would "
                    "not stay together. Give both the same, or give it to one reader and the others follow it."
                )
    for giver in _givers(readers, "split")[:1]:
        for reader in readers:
            reader.split_bounds = giver.split_bounds
    for giver in _givers(readers, "split_parts")[:1]:
        for reader in readers:
            reader.split_parts = giver.split_parts


def follow_filters(readers: Sequence[Reader], listings: Sequence[Listing]) -> list[Listing]:
    """Leave each with the samples that all have kept, of data sets that were equally large."""
    filtered = [listing.kept for listing in listings if listing.kept]
    if not filtered:
        return list(listings)
    common = filtered[0]
    for kept in filtered[1:]:
        common = replace(common, rows=np.intersect1d(common.rows, kept.rows, assume_unique=True))
    if not len(common.rows):
        labels = " and ".join(reader.node.label for reader, one in zip(readers, listings, strict=True) if one.kept)
        raise DataError(f"no sample passes the 'filters' of both {labels}. Loosen one of them.")
    results = []
    for reader, listing in zip(readers, listings, strict=True):
        if len(listing) > len(common.rows):
            own = np.searchsorted(listing.kept.rows, common.rows) if listing.kept else common.rows
            listing = _take(reader, listing, own)
        results.append(listing)
    return results


def choose(readers: Sequence[Reader], listings: Sequence[Listing]) -> list[Listing]:
    """For listings that `follow_filters` gave."""
    rows = _chosen_rows(readers, listings)
    results = []
    for reader, listing in zip(readers, listings, strict=True):
        with blaming(reader.node.label):
            results.append(_settled(reader, listing if rows is None else _take(reader, listing, rows)))
    return results


def split_warnings(readers: Sequence[Reader], listings: Sequence[Listing]) -> Iterator[str]:
    """For listings that `follow_filters` gave."""
    givers = _givers(readers, "split")
    if not givers or (namer := _namer(readers, listings)) in givers:
        return
    sides = []
    for reader in (givers[0], namer):
        with contextlib.suppress(FeedlineError):
            sides.append(_split(reader, listings[readers.index(reader)]))
    if len(sides) < 2 or not np.array_equal(sides[0], sides[1]):
        yield (
            f"{givers[0].node.label}: its 'split' goes by the names of {namer.node.label}, which comes first, so a "
            "pipeline without that reader has other sides. Give 'split' to that one, or write this one first"
        )


def _givers(readers: Sequence[Reader], name: str) -> list[Reader]:
    return [reader for reader in readers if name in reader.node.args]


def _namer(readers: Sequence[Reader], listings: Sequence[Listing]) -> Reader:
    """The one that a split goes by. It must not matter which was given it, or two pipelines' sides might overlap."""
    return next((reader for reader, own in zip(readers, listings, strict=True) if reader.has_names(own)), readers[0])


def _chosen_rows(readers: Sequence[Reader], listings: Sequence[Listing]) -> np.ndarray | None:
    """None for all, which a Python data set may have more of than any array."""
    rows, count = None, len(listings[0]) if listings else 0
    if _givers(readers, "split"):
        reader = _namer(readers, listings)
        with blaming(reader.node.label):
            rows = _split(reader, listings[readers.index(reader)])
        count = len(rows)
    for reader in _givers(readers, "indices")[:1]:
        before = ["'filters'"] * bool(listings[0].kept) + ["'split'"] * (rows is not None)
        with blaming(reader.node.label):
            wanted = _in_range(reader.chosen_indices or [], count, " and ".join(before))
        rows, count = wanted if rows is None else rows[wanted], len(wanted)
    for reader in _givers(readers, "limit")[:1]:
        if reader.limit and reader.limit < count:
            rows = np.arange(reader.limit) if rows is None else rows[: reader.limit]
    return rows


def _split(reader: Reader, listing: Listing) -> np.ndarray:
    assert reader.split_bounds
    return split.rows_within(reader.split_keys(listing), reader.split_bounds, "samples", reader.split_by)


def _in_range(indices: list[int], count: int, before: str) -> np.ndarray:
    wanted = np.array(indices, np.int64)
    if (is_outside := (wanted < -count) | (wanted >= count)).any():
        place, left = int(is_outside.argmax()), f" after {before}" * bool(before)
        raise DataError(
            f"indices[{place}] is {brief(indices[place])}, and the data set has {count:,} samples{left}. "
            f"Give indices from 0 to {count - 1}, or negative ones to count from the end."
        )
    return wanted % count


def _take(reader: Reader, listing: Listing, rows: np.ndarray) -> Listing:
    kept = replace(listing.kept, rows=listing.kept.rows[rows]) if listing.kept else Kept(rows, len(listing))
    return replace(reader.take_samples(listing, rows), kept=kept)


def _settled(reader: Reader, listing: Listing) -> Listing:
    """With what must be stored of `kept`. That is little, so that growth elsewhere leaves the digest as it is."""
    if not (kept := listing.kept):
        return listing
    columns = listing.columns | ({"rows": kept.rows.astype(np.int64)} if reader.needs_rows else {})
    if reader.weights is not None and len(reader.weights) == kept.total:
        columns["chosen_weights"] = np.array(reader.weights)[kept.rows]
    elif reader.weights is not None and len(reader.weights) != len(listing):
        raise DataError(
            f"'weights' has {len(reader.weights):,} items. Give one for each of the data set's {kept.total:,} samples, "
            f"or for each of the {len(listing):,} that are chosen."
        )
    return replace(listing, columns=columns, kept=None)
