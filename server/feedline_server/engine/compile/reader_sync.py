"""Keeps a pipeline's readers in step, so that each image comes with its own mask."""

from collections.abc import Iterator, Sequence

from feedline.errors import ArgumentError, DataError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.pairing import first_out_of_step
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.grouping.keys import key_finder

_WAY_OUT = "If a reader's samples do not belong to the other's, as noise beside speech, give it independent=True."


def align(readers: Sequence[Reader]) -> None:
    """Have all follow the one with weights or groups, or else refuse orders that differ, unless their seeds say so."""
    weighted = [reader for reader in readers if reader.is_weighted]
    if len(weighted) > 1:
        raise ArgumentError(
            f"{weighted[1].node.label}: {weighted[0].node.label} has weights too. Give them to one reader, "
            f"and the others follow it. {_WAY_OUT}"
        )
    deciding = weighted or [reader for reader in readers if reader.group_size]
    leader = key_finder(deciding, deciding[0].group_by) if deciding else None
    for reader in readers:
        first, label = readers[0], reader.node.label
        if reader.sharding != first.sharding:
            raise ArgumentError(f"{label}: its shard differs from {first.node.label}'s. {_WAY_OUT}")
        if leader:
            if reader.group_size and (reader.group_by, reader.group_size) != (leader.group_by, leader.group_size):
                raise ArgumentError(
                    f"{label}: it has groups, and {leader.node.label} has weights or other groups. Give them to one "
                    f"reader, and the others follow it. {_WAY_OUT}"
                )
            reader.leader = None if reader is leader else leader
        elif reader.shuffling != first.shuffling and reader.seed == first.seed:
            ours, theirs = reader.shuffling, first.shuffling
            name = next(name for name in ours if ours[name] != theirs.get(name))
            raise ArgumentError(
                f"{label}: its '{name}' differs from {first.node.label}'s, so their samples would not stay together. "
                f"Give both the same. {_WAY_OUT}"
            )


def require_equally_many(readers: Sequence[Reader], listings: Sequence[Listing]) -> None:
    """Before filters, for listings that are still being chosen from."""
    counts = [listing.kept.total if listing.kept else len(listing) for listing in listings]
    for reader, count in zip(readers, counts, strict=True):
        if count != counts[0]:
            raise DataError(
                f"{reader.node.label}: it has {count:,} samples and {readers[0].node.label} has {counts[0]:,}"
                f"{' before filters' * any(one.kept for one in listings)}. Readers in step must have equally many, "
                f"so look for a missing file. {_WAY_OUT}"
            )


def alignment_warnings(readers: Sequence[Reader], listings: Sequence[Listing]) -> Iterator[str]:
    """For listings before a part is chosen, in which too few partners might be left to show anything."""
    for reader, listing in zip(readers[1:], listings[1:], strict=True):
        first = readers[0]
        both = f"{first.node.label} and {reader.node.label}"
        is_copy = (reader.node.op, reader.node.args) == (first.node.op, first.node.args)
        if reader.shuffling != first.shuffling and not (reader.leader or first.leader):
            yield f"{both} have different seeds, so their samples do not stay together"
        elif is_copy and reader.random_shuffle and reader.seed < 0:
            yield (
                f"{both} have the same arguments, so they give the same sample in every row, where DALI would shuffle "
                "each on its own. For independent orders, give them different seeds"
            )
        elif (index := first_out_of_step(listings[0], listing)) is not None:
            yield (
                f"{both} seem to hold pairs, but list them out of step: sample {index} is {listings[0].name(index)} "
                f"with {listing.name(index)}. Look for a missing file, or name the pairs in a table"
            )
