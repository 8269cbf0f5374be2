"""Lists a graph's data set, and gives its readers the listing."""

from collections.abc import Sequence

from feedline_server.data.listing import Listing, Progress
from feedline_server.data.roots import Roots
from feedline_server.engine.alignment import alignment_warnings
from feedline_server.engine.analysis import CheckedGraph
from feedline_server.engine.label_range import label_range_warnings
from feedline_server.graph.document import blaming


def list_dataset(
    graph: CheckedGraph, roots: Roots, progress: Progress = lambda count: None, earlier: Sequence[Listing] | None = None
) -> list[Listing]:
    """`earlier` is None in-process. For the service it has the listings of the name's earlier versions, if any."""
    listings = []
    for reader in graph.readers:
        with blaming(reader.node.label):
            listings.append(reader.list_samples(roots, progress))
    attach_dataset(graph, listings, roots)
    for reader, listing in zip(graph.readers, listings, strict=True):
        listing.warnings.extend(label_range_warnings(reader))
    for warning in alignment_warnings(graph.readers):
        listings[-1].warnings.append(warning)
    return listings


def attach_dataset(graph: CheckedGraph, listings: Sequence[Listing], roots: Roots) -> None:
    graph.learn(listings)
    for reader in graph.readers:
        with blaming(reader.node.label):
            reader.attach(roots)


def sample_count(graph: CheckedGraph) -> int | None:
    """None for a graph without a reader, which never ends."""
    return len(graph.readers[0].listing) if graph.readers else None
