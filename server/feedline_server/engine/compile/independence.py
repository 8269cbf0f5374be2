"""Decides which readers are not in step with the leading one, and so go round at their own length.

That can depend on the data, so it is decided once, when a version is listed, and stored with the listings.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from feedline.errors import ArgumentError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.pairing import are_mostly_pairs, may_be_pairs
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.dataset import DatasetReader

_FACT = "independent"

# Readers in step form a pairing. The first pairing leads.
Pairings = list[list[Reader]]


def as_declared(readers: Sequence[Reader]) -> Pairings:
    """By their `independent` and `leads` alone. If all are independent, the first leads."""
    leading = [reader for reader in readers if not reader.independent] or list(readers[:1])
    if len(chosen := [reader for reader in leading if reader.leads]) > 1:
        raise ArgumentError(f"{chosen[1].node.label}: {chosen[0].node.label} has 'leads' too. Give it to one reader.")
    if chosen:  # those in step with it stay in written order, which a split goes by
        leading.sort(key=lambda reader: _order(reader) != _order(chosen[0]))
    return [leading, *([reader] for reader in readers if reader not in leading)]


def depends_on_data(declared: Pairings) -> bool:
    return bool(_with_other_orders(declared[0]))


def as_listed(declared: Pairings, listings: Mapping[Reader, Listing]) -> Pairings:
    """Without those in the lead whose order, length and names all speak against their being its partners."""
    leading, *others = (list(readers) for readers in declared)
    for reader in _with_other_orders(leading):
        if not may_be_pairs(listings[without_sources(leading)[0]], listings[reader]):
            leading.remove(reader)
            for readers in others:
                if _order(readers[0]) == _order(reader) or may_be_pairs(listings[readers[0]], listings[reader]):
                    readers.append(reader)
                    break
            else:
                others.append([reader])
    return [leading, *others]


def noted(listing: Listing, reader: Reader, pairings: Pairings, batch_size: int) -> Listing:
    """With what `as_stored` needs. Padding makes the order depend on the batch size, which digests then must cover."""
    for number, readers in enumerate(pairings[1:], 1):
        if reader in readers:
            pads = any(one.pad_last_batch for one in [*pairings[0], *readers])
            return replace(listing, facts=listing.facts | {_FACT: {"pairing": number, "batch_size": batch_size * pads}})
    return listing


def as_stored(declared: Pairings, listings: Mapping[Reader, Listing]) -> Pairings:
    readers = [reader for own in declared for reader in own]
    numbers = {
        reader: listings[reader].facts.get(_FACT, {}).get("pairing", 0) for reader in readers if reader in listings
    }
    return [[reader for reader in readers if numbers.get(reader, 0) == own] for own in sorted({0, *numbers.values()})]


def set_going(pairings: Pairings) -> None:
    """After `learn`: number the pairings' entries end to end, and have the others count the rows of the first."""
    leading, *others = pairings
    first_entry = len(leading[0].listing)
    for readers in others:
        batch_size = readers[0].listing.facts[_FACT]["batch_size"]
        lead, own = (
            each[0].rounds(batch_size * any(reader.pad_last_batch for reader in each)) for each in (leading, readers)
        )
        for reader in readers:
            reader.first_entry, reader.going_round = first_entry, (lead, own)
        first_entry += len(readers[0].listing)


def independence_warnings(pairings: Pairings, listings: Mapping[Reader, Listing]) -> Iterator[str]:
    """For listings before a part is chosen."""
    for number, (reader, *_) in enumerate(pairings[1:], 1):
        if not reader.independent:
            yield (
                f"{reader.node.label} has another order and length than {pairings[0][0].node.label}, which makes the "
                "epochs. So it goes round on its own, and their samples do not stay together. Give it independent=True "
                "if that is meant, or leads=True if the epochs should be its own"
            )
        for earlier, *_ in pairings[1:number]:
            one, other = listings[earlier], listings[reader]
            if len(one) != len(other) and are_mostly_pairs(one, other):
                yield (
                    f"{earlier.node.label} and {reader.node.label} seem to hold pairs, but have {len(one):,} and "
                    f"{len(other):,} samples, so those do not stay together. Look for a missing file"
                )


def _order(reader: Reader) -> tuple[object, ...]:
    return reader.sharding, reader.shuffling


def without_sources(readers: Sequence[Reader]) -> list[Reader]:
    """A served external source is no reader in-process, so it must not change what is decided."""
    return [reader for reader in readers if not (isinstance(reader, DatasetReader) and reader.is_source)]


def _with_other_orders(readers: Sequence[Reader]) -> list[Reader]:
    """Weights and groups are followed whatever the others' shuffling is."""
    readers = without_sources(readers)
    if any(reader.is_weighted or reader.group_size for reader in readers):
        return [reader for reader in readers if reader.sharding != readers[0].sharding]
    return [reader for reader in readers if _order(reader) != _order(readers[0])]
