"""Lists a graph's data set, and gives its readers the listing."""

from collections.abc import Sequence
from dataclasses import replace

from feedline.errors import DataError
from feedline_server.data.listing.comparison import have_one_layout
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.choosing import choose, follow_filters, split_warnings
from feedline_server.engine.compile.independence import as_listed, independence_warnings, noted, without_sources
from feedline_server.engine.compile.label_range import label_range_warnings
from feedline_server.engine.compile.reader_sync import alignment_warnings, require_equally_many
from feedline_server.graph.document import blaming
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.fetch.summing import SumProgress, has_changed, with_checks
from feedline_server.ops.readers.grouping.keys import group_keys


def list_dataset(
    graph: CheckedGraph,
    roots: Roots,
    progress: Progress = lambda count: None,
    earlier: Sequence[Listing] | None = None,
    sum_progress: SumProgress = lambda done, total: None,
) -> list[Listing]:
    """`earlier` is None in-process. For the service it has the listings of the name's earlier versions, if any."""
    tokenizers, wholes = [], []
    for op in graph.tokenizers:
        with blaming(op.node.label):
            tokenizers.append(op.list_file(roots))
    for reader in graph.readers:
        reader.earlier, reader.is_alone = earlier, [reader] in graph.pairings
        with blaming(reader.node.label):
            wholes.append(reader.list_samples(roots, progress))
    chosen = dict(zip(graph.readers, wholes, strict=True))
    graph.pair_up(as_listed(graph.row_pairings, chosen))
    warnings = list(independence_warnings(graph.row_pairings, chosen))
    for readers in graph.pairings:
        own, doubts = _chosen(readers, [chosen[reader] for reader in readers])
        chosen.update(zip(readers, own, strict=True))
        warnings += doubts
    listings = [noted(own, reader, graph.row_pairings, graph.document.batch_size) for reader, own in chosen.items()]
    listings += tokenizers
    graph.learn(listings)
    keys = {}  # before the checksums, which may take long, so that a refusal is quick
    for reader in graph.readers:
        with blaming(reader.node.label):
            is_grouped = reader.group_by is not None and not reader.leader
            keys[reader] = {"group_keys": group_keys(reader, roots)} if is_grouped else {}
    for number, reader in enumerate(graph.readers):
        with blaming(reader.node.label):
            checked = _with_checks(reader, wholes[number], roots, earlier, sum_progress)
        listings[number] = replace(checked, columns=checked.columns | keys[reader])
    attach_dataset(graph, listings, roots)
    for reader in graph.every_row_reader:
        reader.listing.warnings.extend(label_range_warnings(reader))
    for warning in [*warnings, *(graph.mix.listing.warnings if graph.mix else ())]:
        listings[len(graph.readers) - 1].warnings.append(warning)
    return listings


def _chosen(readers: Sequence[Reader], wholes: Sequence[Listing]) -> tuple[list[Listing], list[str]]:
    """For readers in step: the listings of the samples that they read, and doubts about their being pairs."""
    listings = dict(zip(readers, wholes, strict=True))
    # A served external source counts the rows that it is asked for, as it does in-process, where it is no reader.
    followers = without_sources(readers)
    own = [listings[reader] for reader in followers]
    require_equally_many(followers, own)
    listings.update(zip(followers, own := follow_filters(followers, own), strict=True))
    warnings = [*alignment_warnings(readers, list(listings.values())), *split_warnings(followers, own)]
    listings.update(zip(followers, choose(followers, own), strict=True))
    return list(listings.values()), warnings


def _with_checks(
    reader: Reader, whole: Listing, roots: Roots, earlier: Sequence[Listing] | None, progress: SumProgress
) -> Listing:
    found = reader.listing
    if reader.reads_several_files and found.packing:
        earlier = earlier and [one.checked for one in earlier]
        files = with_checks(
            roots, reader.folder(roots), [found.files], found.files, reader.checksums, earlier, progress
        )
        return replace(found, packing=replace(found.packing, files=files))
    listing = with_checks(roots, reader.folder(roots), reader.runs(), found, reader.checksums, earlier, progress)
    # Sums that were taken after a shard was rewritten would vouch for the new bytes under the old labels.
    if found.packing and listing.checks and listing.checks.sums.any() and (name := has_changed(roots, found.files)):
        # Mirrors differ in their times, and some servers give none, so only another look at the members can tell.
        again = reader.list_samples(roots, lambda count: None)
        if not have_one_layout(whole, again):
            raise DataError(f"{name} changed while it was being listed. Register again once it is written.")
    return listing


def attach_dataset(graph: CheckedGraph, listings: Sequence[Listing], roots: Roots) -> None:
    graph.learn(listings)
    for reader in dict.fromkeys([*graph.readers, *graph.row_readers]):
        with blaming(reader.node.label):
            reader.attach(roots)
    for op in graph.file_reads:
        op.attach(roots)
    for tokenizer in graph.tokenizers:
        with blaming(tokenizer.node.label):
            tokenizer.attach()


def sample_count(graph: CheckedGraph) -> int | None:
    """In an epoch. None for a graph without a reader, which never ends."""
    return graph.row_readers[0].epoch_length if graph.readers else None


def entry_count(graph: CheckedGraph) -> int | None:
    """How many indices there are. With a mix or independent readers, that is not an epoch's samples."""
    return sum(len(readers[0].listing) for readers in graph.row_pairings) if graph.readers else None
